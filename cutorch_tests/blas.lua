-- Matrix products and the other linear algebra.
local array = require 'cutorch_tests.array'
local check = require 'cutorch_tests.check'
local types = require 'cutorch_tests.types'

local tests = {}

local markApproximate = array.markApproximate

-- Return the products of `batchSize` pairs of matrices, n x k by k x m, as one array.
local function multiplyMatrices(a, b, batchSize, n, k, m)
   return array.new({ batchSize, n, m }, function(flatIndex)
      local row = math.floor((flatIndex - 1) / m)
      local column = (flatIndex - 1) % m + 1
      local columnStart = math.floor(row / n) * k * m + column
      local total = 0
      for i = 1, k do
         total = total + a[row * k + i] * b[columnStart + (i - 1) * m]
      end
      return total
   end)
end

-- The extents of the two operands and the result, in terms of b(atch), n, k and m. A missing letter means 1.
local OPERAND_SHAPES = {
   mv = { 'nk', 'k', 'n' },
   mm = { 'nk', 'km', 'nm' },
   ger = { 'n', 'm', 'nm' },
   bmm = { 'bnk', 'bkm', 'bnm' },
   addbmm = { 'bnk', 'bkm', 'nm' },
}
OPERAND_SHAPES.addmv = OPERAND_SHAPES.mv
OPERAND_SHAPES.addmm = OPERAND_SHAPES.mm
OPERAND_SHAPES.addr = OPERAND_SHAPES.ger
OPERAND_SHAPES.baddbmm = OPERAND_SHAPES.bmm

-- Extents of 1 make strides ambiguous, so that a BLAS wrapper may compute the wrong leading dimension.
local EXTENTS = {
   { b = 1, n = 1, k = 1, m = 1 },
   { b = 2, n = 1, k = 5, m = 3 },
   { b = 3, n = 4, k = 1, m = 2 },
   { b = 1, n = 3, k = 4, m = 1 },
   { b = 2, n = 17, k = 19, m = 9 },
}

-- Return two random operands for kernel `name`, and their expected product.
local function drawOperands(tensorType, name, extents)
   local usedExtents, sizes = { b = 1, n = 1, k = 1, m = 1 }, {}
   for operand, letters in ipairs(OPERAND_SHAPES[name]) do
      sizes[operand] = {}
      for letter in letters:gmatch('.') do
         usedExtents[letter] = extents[letter]
         table.insert(sizes[operand], extents[letter])
      end
   end
   local a, b = tensorType:drawArray(sizes[1]), tensorType:drawArray(sizes[2])
   local products, total =
      multiplyMatrices(a, b, usedExtents.b, usedExtents.n, usedExtents.k, usedExtents.m),
      array.createFilled(sizes[3], 0)
   for n, value in ipairs(products) do
      total[(n - 1) % #total + 1] = total[(n - 1) % #total + 1] + value
   end
   return a, b, markApproximate(total, 4 * usedExtents.k * #products / #total)
end

local function checkProduct(tensorType, name, extents)
   local a, b, product = drawOperands(tensorType, name, extents)
   if not name:find('add') then
      check.kernel(tensorType, name, 'result functional', { a, b }, product)
      return
   end
   local base, beta, alpha =
      tensorType:drawArray(product.size), tensorType:drawScalar(-2, -0.5), tensorType:drawScalar(1.25, 2)
   local function computeExpected(baseScale, productScale)
      return markApproximate(
         array.mapElements(function(u, v)
            return baseScale * u + productScale * v
         end, base, product),
         2 * product.scale
      )
   end
   check.kernel(
      tensorType,
      name,
      'result functional resized',
      { beta, base, alpha, a, b },
      computeExpected(beta, alpha)
   )
   if extents.n == 3 then
      check.kernel(tensorType, name, 'inplace functional', { base, a, b }, computeExpected(1, 1))
      check.kernel(tensorType, name, 'inplace', { base, alpha, a, b }, computeExpected(1, alpha))
   end
end

for name in pairs(OPERAND_SHAPES) do
   tests[name] = function()
      for _, tensorType in ipairs(types.floats) do
         checkProduct(tensorType, name, { b = 2, n = 3, k = 5, m = 4 })
      end
      for _, extents in ipairs(EXTENTS) do
         checkProduct(types.Double, name, extents)
      end
   end
end

local function transposeArray(a, firstDim, secondDim)
   local size =
      array.replaceExtent(array.replaceExtent(a.size, firstDim, a.size[secondDim]), secondDim, a.size[firstDim])
   return array.fromSubscripts(size, function(subscripts)
      return array.getElement(
         a,
         array.replaceExtent(
            array.replaceExtent(subscripts, firstDim, subscripts[secondDim]),
            secondDim,
            subscripts[firstDim]
         )
      )
   end)
end

-- Operands that reach the kernel through each swap of two dimensions, the batch dimension included.
for _, name in ipairs { 'bmm', 'baddbmm' } do
   local sourceTemplate = 'x:' .. name .. '(y:transpose(%d, %d), z:transpose(%d, %d))'
   tests[name .. 'Transposed'] = function()
      for _, tensorType in ipairs(types.floats) do
         for _, swappedDims in ipairs { { 1, 2, 2, 3 }, { 2, 3, 1, 3 }, { 1, 3, 1, 2 } } do
            local a, b, product = drawOperands(tensorType, name, { b = 5, n = 3, k = 4, m = 2 })
            local base = tensorType:drawArray(product.size)
            local expected = product
            if name == 'baddbmm' then
               expected = array.mapElements(function(u, v)
                  return u + v
               end, base, product)
            end
            local arguments = {
               base,
               transposeArray(a, swappedDims[1], swappedDims[2]),
               transposeArray(b, swappedDims[3], swappedDims[4]),
            }
            check.statement(
               tensorType,
               sourceTemplate:format(unpack(swappedDims)),
               arguments,
               markApproximate(expected, product.scale)
            )
         end
      end
   end
end

local checkMatrixProducts = tests.mm

function tests.mm()
   checkMatrixProducts()
   local tensorType = types.Float
   local row, column = tensorType:drawArray { 1, 4 }, tensorType:drawArray { 4, 1 }
   local innerProduct = multiplyMatrices(row, column, 1, 1, 4, 1)[1]
   -- A stride of zero has no leading dimension that BLAS accepts.
   check.expression(
      tensorType,
      'x:expand(3, 4) * y:expand(4, 5)',
      { row, column },
      markApproximate(array.createFilled({ 3, 5 }, innerProduct), 16)
   )
   check.kernel(
      tensorType,
      'dot',
      'method functional',
      { row, column },
      markApproximate(array.fromNumber(innerProduct), 16)
   )
end

-- The inverse of I + uv' is I - uv' / (1 + v'u). Reversing the rows forces the solver to pivot.
function tests.inverse()
   for _, tensorType in ipairs { types.Float, types.Double } do
      for _, n in ipairs { 1, 5, 12 } do
         local function drawSixteenths()
            return math.random(1, 8) / 16
         end
         local u, v = array.new({ n }, drawSixteenths), array.new({ n }, drawSixteenths)
         -- Return element (i, j) of I + weight * uv'.
         local function getEntry(i, j, weight)
            local update = weight * u[i] * v[j]
            if i == j then
               return 1 + update
            end
            return update
         end
         local weight = -1 / (1 + multiplyMatrices(u, v, 1, 1, n, 1)[1])
         local matrix = array.fromSubscripts({ n, n }, function(subscripts)
            return getEntry(n + 1 - subscripts[1], subscripts[2], 1)
         end)
         local expected = array.fromSubscripts({ n, n }, function(subscripts)
            return getEntry(subscripts[1], n + 1 - subscripts[2], weight)
         end)
         check.kernel(tensorType, 'inverse', 'functional resized', { matrix }, markApproximate(expected, 2 * n))
      end
   end
end

function tests.cross()
   local function computeCrossProduct(a, b)
      return { a[2] * b[3] - a[3] * b[2], a[3] * b[1] - a[1] * b[3], a[1] * b[2] - a[2] * b[1] }
   end
   for tensorType, size in types.iterateCases(types.all) do
      local dim = tensorType.index % 3 + 1
      size[dim] = 3
      local maxValue = 7
      if tensorType.isFloat then
         maxValue = 2
      end
      local x, y = tensorType:drawArray(size, nil, maxValue), tensorType:drawArray(size, nil, maxValue)
      check.kernel(
         tensorType,
         'cross',
         'method result resized',
         { x, y, dim },
         markApproximate(array.mapLanes(dim, computeCrossProduct, x, y), 4)
      )
   end
   -- By default it takes the first dimension of extent 3.
   local x, y = types.Float:drawArray { 2, 3, 3 }, types.Float:drawArray { 2, 3, 3 }
   check.kernel(
      types.Float,
      'cross',
      'functional',
      { x, y },
      markApproximate(array.mapLanes(2, computeCrossProduct, x, y), 4)
   )
end

local function extractDiagonal(matrix, offset)
   local list = {}
   for row = math.max(1, 1 - offset), math.min(matrix.size[1], matrix.size[2] - offset) do
      list[#list + 1] = array.getElement(matrix, { row, row + offset })
   end
   return array.fromList(list)
end

function tests.diag()
   for _, tensorType in ipairs(types.all) do
      local offset = tensorType.index % 5 - 2
      local matrix, vector, matrixSize =
         tensorType:drawArray { 4, 6 }, tensorType:drawArray({ 4 }, 1, 9), 4 + math.abs(offset)
      local diagonalMatrix = array.fromSubscripts({ matrixSize, matrixSize }, function(subscripts)
         if subscripts[2] - subscripts[1] ~= offset then
            return 0
         end
         return vector[math.min(subscripts[1], subscripts[2])]
      end)
      -- An offset of 0 is the default, and is omitted.
      local offsetArgument = nil
      if offset ~= 0 then
         offsetArgument = offset
      end
      check.kernel(
         tensorType,
         'diag',
         'method result resized',
         { matrix, offsetArgument },
         extractDiagonal(matrix, offset)
      )
      check.kernel(tensorType, 'diag', 'functional result resized', { vector, offsetArgument }, diagonalMatrix)
      local identity = array.fromSubscripts({ 3, 4 }, function(subscripts)
         if subscripts[1] == subscripts[2] then
            return 1
         end
         return 0
      end)
      check.kernel(tensorType, 'eye', 'resized', { 3, 4 }, identity)
   end
end

function tests.trace()
   for _, tensorType in ipairs(types.all) do
      for _, size in ipairs { { 4, 6 }, { 7, 3 } } do
         local x = tensorType:drawArray(size)
         check.kernel(
            tensorType,
            'trace',
            'method functional',
            { x },
            markApproximate(array.fromNumber(array.computeSum(extractDiagonal(x, 0))), 8)
         )
      end
   end
end

return tests
