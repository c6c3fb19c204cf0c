-- th generated_cases.lua SEED ROUNDS host|cuda
-- Calls functions on tensors of generated shapes, strides and types, and prints one line for each call: its name, its
-- results and the entire storage of every operand. Two equivalent runtimes print the same lines.
local seed, roundCount, useCuda = tonumber(arg[1]), tonumber(arg[2]), arg[3] == 'cuda'
if useCuda then
   require 'cutorch'
end

local function drawInteger(low, high)
   seed = seed * 16807 % 2147483647
   return low + math.floor(seed / 64) % (high - low + 1)
end

local function drawElement(list)
   return list[drawInteger(1, #list)]
end

local function drawBoolean()
   return drawInteger(0, 1) == 1
end

local function drawPermutation(length)
   local list = {}
   for i = 1, length do
      local j = drawInteger(1, i)
      list[i] = list[j]
      list[j] = i
   end
   return list
end

local function getClass(elementType, className)
   local typeName = elementType
   if useCuda then
      typeName = 'Cuda' .. elementType:gsub('Float', '')
   end
   return torch[typeName .. className]
end

local function drawSizes(rank)
   local sizes = {}
   for dim = 1, rank or drawInteger(1, 4) do
      sizes[dim] = drawInteger(1, 4)
   end
   return sizes
end

local function countElements(sizes)
   local total = 1
   for _, size in ipairs(sizes) do
      total = total * size
   end
   return total
end

local function replaceSize(sizes, dim, size)
   local newSizes = { unpack(sizes) }
   newSizes[dim] = size
   return newSizes
end

-- The state of the current case. `operandStorages` collects the storages that it creates.
local elementType, isFloat, operandStorages

local function drawNumber(isPositive)
   local low = -9
   if isPositive or elementType == 'Byte' then
      low = 1
   end
   local value = drawInteger(low, 9)
   if isFloat then
      return value + drawInteger(0, 3) / 4
   end
   return value
end

local function drawPositive()
   return drawNumber(true)
end

-- Create a tensor with a random offset, a random dimension order in memory, and possibly gaps between its elements.
-- `drawValue` and `typeName` default to `drawNumber` and the element type of the current case.
local function drawTensor(sizes, drawValue, typeName)
   local strides, extent = {}, 1
   local offset = drawInteger(0, 2)
   local isContiguous = drawInteger(1, 3) == 1
   for i, dim in ipairs(drawPermutation(#sizes)) do
      if isContiguous then
         dim = #sizes + 1 - i
         strides[dim] = extent
      else
         strides[dim] = extent * drawInteger(1, 2)
      end
      extent = strides[dim] * sizes[dim]
      -- Torch7's own fill treats a tensor with gaps as dense if a dimension of size 1 has the largest stride.
      if sizes[dim] == 1 then
         strides[dim] = 1
      end
   end
   local values = {}
   for i = 1, offset + extent do
      values[i] = (drawValue or drawNumber)()
   end
   local storage = getClass(typeName or elementType, 'Storage')(values)
   table.insert(operandStorages, storage)
   return getClass(typeName or elementType, 'Tensor')(
      storage,
      offset + 1,
      torch.LongStorage(sizes),
      torch.LongStorage(strides)
   )
end

-- Create a tensor without duplicate values: Torch7 does not specify the order of ties.
local function drawDistinct(sizes)
   local values = drawPermutation(countElements(sizes))
   return drawTensor(sizes):copy(torch.DoubleTensor(values))
end

local function drawIndices(sizes, maxIndex)
   return drawTensor(sizes, function()
      return drawInteger(1, maxIndex)
   end, 'Long')
end

local function drawMask(sizes)
   return drawTensor(sizes, function()
      return drawInteger(0, 1)
   end, 'Byte')
end

-- Create a tensor of indices up to `maxIndex` with no duplicates along `dim`.
local function drawUniqueIndices(sizes, dim, maxIndex)
   local index, rows = drawTensor(sizes, drawPositive, 'Long'), {}
   for row = 1, countElements(sizes) / sizes[dim] do
      rows[row] = { unpack(drawPermutation(maxIndex), 1, sizes[dim]) }
   end
   index:transpose(dim, #sizes):copy(torch.LongTensor(rows))
   return index
end

-- Create a second operand, which has the same element count as `sizes` but sometimes a different shape.
local function drawOperand(sizes, drawValue)
   if drawInteger(1, 4) == 1 then
      return drawTensor({ countElements(sizes) }, drawValue)
   end
   return drawTensor(sizes, drawValue)
end

local function drawScalarOrOperand(sizes)
   if drawBoolean() then
      return drawNumber()
   end
   return drawOperand(sizes)
end

-- Call function `name` on `x` and `...` in a random calling form. `sizes` is the size of its result.
local function callInAnyForm(name, sizes, x, ...)
   local formIndex = drawInteger(1, 5)
   if formIndex == 1 then
      return torch[name](x, ...)
   end
   if formIndex == 2 then
      return x[name](x, ...)
   end
   if formIndex == 3 then
      return torch[name](x.new(), x, ...)
   end
   local result = drawTensor(sizes)
   if formIndex == 4 then
      return torch[name](result, x, ...)
   end
   return result[name](result, x, ...)
end

local cases = {}
local ALL = 'Byte Char Short Int Long Float Double'
local SIGNED = 'Int Long Float Double'
local FLOATS = 'Float Double'

-- Add a case for each of the space-separated `names`. It calls `body(name, sizes, dim)` with one of `types`.
local function addCases(names, types, body)
   local elementTypes = {}
   for name in types:gmatch('%a+') do
      table.insert(elementTypes, name)
   end
   for name in names:gmatch('%S+') do
      table.insert(cases, { name = name, elementTypes = elementTypes, body = body })
   end
end

addCases(
   'log log1p exp sqrt rsqrt sigmoid cinv neg sin cos tan asin acos atan sinh cosh tanh ceil floor round trunc frac',
   FLOATS,
   function(name, sizes)
      return callInAnyForm(name, sizes, drawTensor(sizes))
   end
)
addCases('abs', SIGNED, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes))
end)
addCases('sign', ALL, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes))
end)
addCases('add csub mul', ALL, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes), drawNumber() + 0.5)
end)
addCases('add csub', ALL, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes), drawNumber(), drawOperand(sizes))
end)
addCases('add csub cmul', ALL, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes), drawOperand(sizes))
end)
addCases('div', ALL, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes), drawPositive())
end)
addCases('cdiv', ALL, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes), drawOperand(sizes, drawPositive))
end)
addCases('cpow', SIGNED, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes, drawPositive), drawOperand(sizes, drawPositive))
end)
addCases('pow', FLOATS, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes, drawPositive), drawNumber())
end)
addCases('pow', FLOATS, function(_, sizes)
   return torch.pow(drawPositive(), drawTensor(sizes)), drawTensor(sizes):pow(2, drawTensor(sizes))
end)
addCases('atan2', FLOATS, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes), drawOperand(sizes))
end)
addCases('lerp', FLOATS, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes), drawOperand(sizes), drawNumber())
end)
addCases('addcmul addcdiv', ALL, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes), drawOperand(sizes), drawOperand(sizes, drawPositive))
end)
addCases('addcmul addcdiv', ALL, function(name, sizes)
   return callInAnyForm(
      name,
      sizes,
      drawTensor(sizes),
      drawNumber(),
      drawTensor(sizes),
      drawTensor(sizes, drawPositive)
   )
end)
addCases('clamp', ALL, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes), 2, 6)
end)
addCases('cmin cmax', ALL, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes), drawScalarOrOperand(sizes))
end)
addCases('lt le gt ge eq ne', ALL, function(name, sizes)
   return callInAnyForm(name, sizes, drawTensor(sizes), drawScalarOrOperand(sizes))
end)
addCases('fill', ALL, function(_, sizes)
   return drawTensor(sizes):fill(drawInteger(-300, 300) + 0.5), drawTensor(sizes):zero()
end)
addCases('operators', ALL, function(_, sizes)
   local a, b = drawTensor(sizes), drawOperand(sizes)
   return a + b, a - b, a + 2, 2 + a, a - 2, 2 - a, a * 3, 3 * a, a / 2, -a
end)
addCases('products', FLOATS, function()
   local n, m = unpack(drawSizes(2))
   return drawTensor { n } * drawTensor { n },
      drawTensor { n, m } * drawTensor { m },
      drawTensor { n, m } * drawTensor { m, n }
end)

addCases('sum min max', ALL, function(name, sizes)
   return torch[name](drawTensor(sizes))
end)
addCases('prod', ALL, function()
   return drawTensor(drawSizes(1)):prod()
end)
addCases('mean var std norm', FLOATS, function(name, sizes)
   return torch[name](drawTensor(sizes))
end)
addCases('sum prod', ALL, function(name, sizes, dim)
   return callInAnyForm(name, replaceSize(sizes, dim, 1), drawTensor(sizes), dim)
end)
addCases('mean', FLOATS, function(name, sizes, dim)
   return callInAnyForm(name, replaceSize(sizes, dim, 1), drawTensor(sizes), dim)
end)
addCases('var std', FLOATS, function(name, sizes, dim)
   return callInAnyForm(name, replaceSize(sizes, dim, 1), drawTensor(replaceSize(sizes, dim, 3)), dim, drawBoolean())
end)
addCases('norm', FLOATS, function(name, sizes, dim)
   return callInAnyForm(name, replaceSize(sizes, dim, 1), drawTensor(sizes), drawInteger(0, 3), dim)
end)
addCases('norm', FLOATS, function(_, sizes)
   return drawTensor(sizes):norm(drawInteger(0, 6) / 2), drawTensor(sizes):dist(drawOperand(sizes), drawInteger(1, 3))
end)
addCases('renorm', FLOATS, function(name, sizes, dim)
   return callInAnyForm(name, sizes, drawTensor(sizes), drawInteger(1, 3), dim, 2 * drawPositive())
end)
addCases('cumsum cumprod', ALL, function(name, sizes, dim)
   return callInAnyForm(name, sizes, drawTensor(sizes), dim)
end)
addCases('min max', SIGNED, function(name, sizes, dim)
   return torch[name](drawDistinct(sizes), dim)
end)
addCases('min max', SIGNED, function(name, sizes, dim)
   return torch[name](
      drawTensor(replaceSize(sizes, dim, 1)),
      drawIndices(replaceSize(sizes, dim, 1), 1),
      drawDistinct(sizes),
      dim
   )
end)
addCases('sort', SIGNED, function(_, sizes, dim)
   return drawDistinct(sizes):sort(dim, drawBoolean())
end)
addCases('sort', SIGNED, function(_, sizes)
   return torch.sort(drawDistinct(sizes))
end)
addCases('topk', SIGNED, function(_, sizes, dim)
   return drawDistinct(sizes):topk(drawInteger(1, sizes[dim]), dim, drawBoolean(), true)
end)
addCases('all any', 'Byte', function(name)
   return torch[name](drawMask(drawSizes(1)))
end)
addCases('dot', ALL, function(_, sizes)
   return drawTensor(sizes, function()
      return drawInteger(0, 1)
   end):dot(drawMask(sizes):type(drawTensor(sizes):type()))
end)
addCases('equal', ALL, function(_, sizes)
   local x = drawTensor(sizes)
   return x:equal(x:clone()), x:equal(drawOperand(sizes))
end)
addCases('trace', ALL, function()
   return drawTensor(drawSizes(2)):trace()
end)
addCases('diag', ALL, function()
   return torch.diag(drawTensor(drawSizes(1)), drawInteger(-2, 2)), drawTensor { 3, 4 }:diag(drawInteger(-2, 2))
end)

-- Each row has the product function, the accumulating function, and the shapes of the result and of the two operands.
local PRODUCT_CASES = {
   { 'mv', 'addmv', 'n', 'nk', 'k' },
   { 'mm', 'addmm', 'nm', 'nk', 'km' },
   { 'ger', 'addr', 'nm', 'n', 'm' },
   { 'bmm', 'baddbmm', 'bnm', 'bnk', 'bkm' },
   { false, 'addbmm', 'nm', 'bnk', 'bkm' },
}

for _, row in ipairs(PRODUCT_CASES) do
   local productName, accumulateName, resultShape, leftShape, rightShape = unpack(row)
   addCases(accumulateName, FLOATS, function(functionName)
      local size = { b = drawInteger(1, 3), n = drawInteger(2, 4), k = drawInteger(2, 4), m = drawInteger(2, 4) }
      local function drawShapedTensor(letters)
         local sizes = {}
         for letter in letters:gmatch('.') do
            table.insert(sizes, size[letter])
         end
         return drawTensor(sizes)
      end
      local function accumulateIntoResult(...)
         return torch.getmetatable(drawShapedTensor('n'):type())[functionName](drawShapedTensor(resultShape), ...)
      end
      local c, a, b = drawShapedTensor(resultShape), drawShapedTensor(leftShape), drawShapedTensor(rightShape)
      return productName and torch[productName](a, b),
         torch[functionName](c, a, b),
         torch[functionName](2, c, a, b),
         torch[functionName](c, 3, a, b),
         accumulateIntoResult(a, b),
         accumulateIntoResult(2, a, b),
         accumulateIntoResult(2, 3, a, b),
         accumulateIntoResult(c, a, b),
         accumulateIntoResult(c, 3, a, b),
         accumulateIntoResult(2, c, 3, a, b)
   end)
end

addCases('cross', SIGNED, function(_, sizes, dim)
   sizes = replaceSize(sizes, dim, 3)
   return torch.cross(drawTensor(sizes), drawTensor(sizes), dim), drawTensor(sizes):cross(drawTensor(sizes))
end)
addCases('inverse', FLOATS, function()
   local x = drawTensor { 3, 3 }
   for i = 1, 3 do
      x[i][i] = 30
   end
   return torch.inverse(x):contiguous()
end)

addCases('index', ALL, function(_, sizes, dim)
   return drawTensor(sizes):index(dim, drawIndices(drawSizes(1), sizes[dim]))
end)
-- Torch7's in-place index and mask functions return their last argument, so these cases look only at the storages.
addCases('indexCopy indexAdd', ALL, function(name, sizes, dim)
   local x, n = drawTensor(sizes), drawInteger(1, 5)
   x[name](x, dim, drawIndices({ n }, sizes[dim]), drawTensor(replaceSize(sizes, dim, n)))
end)
addCases('indexFill', ALL, function(_, sizes, dim)
   drawTensor(sizes):indexFill(dim, drawIndices(drawSizes(1), sizes[dim]), drawNumber())
end)
addCases('gather', ALL, function(_, sizes, dim)
   return drawTensor(sizes):gather(dim, drawIndices(replaceSize(sizes, dim, drawInteger(1, 5)), sizes[dim]))
end)
addCases('scatter', ALL, function(_, sizes, dim)
   local scatterSizes = replaceSize(sizes, dim, drawInteger(1, sizes[dim]))
   local target = drawTensor(sizes)
   local index = drawUniqueIndices(scatterSizes, dim, sizes[dim])
   if drawBoolean() then
      return target:scatter(dim, index, drawTensor(scatterSizes))
   end
   return target:scatter(dim, index, drawNumber())
end)
addCases('masks', ALL, function(_, sizes)
   local x, y = drawTensor(sizes), drawTensor(sizes)
   x[drawMask(sizes)], y[drawMask(sizes)] = drawNumber(), drawTensor(sizes)
   drawTensor(sizes):maskedFill(drawMask(sizes), 7)
   drawTensor(sizes):maskedCopy(drawMask(sizes), x)
   return x:maskedSelect(drawMask { countElements(sizes) }), y[drawMask(sizes)]
end)

addCases('copy', ALL, function(_, sizes)
   return drawTensor(sizes):copy(
      drawTensor({ countElements(sizes) }, drawPositive, drawElement { 'Byte', 'Long', 'Float' })
   )
end)
addCases('type', ALL, function(_, sizes)
   local x = drawTensor(sizes)
   return x:byte():clone(),
      x:char():clone(),
      x:long():clone(),
      x:float():clone(),
      x:clone(),
      x:contiguous(),
      x:totable()
end)
addCases('reshape', ALL, function(_, sizes)
   return drawTensor(sizes):reshape(countElements(sizes), 1),
      torch.reshape(drawTensor { countElements(sizes) }, torch.LongStorage(sizes))
end)
addCases('repeatTensor', ALL, function()
   return drawTensor(drawSizes(2)):repeatTensor(drawInteger(1, 2), 2, drawInteger(1, 3))
end)
addCases('cat', ALL, function(_, sizes, dim)
   local x, y = drawTensor(sizes), drawTensor(replaceSize(sizes, dim, 2))
   return torch.cat(x, y, dim), torch.cat({ x, x.new(), y, x }, dim), x:cat(x), torch.cat(x, x, #sizes + 1)
end)
addCases('make', ALL, function(_, sizes)
   local Tensor = getClass(elementType, 'Tensor')
   return Tensor():zeros(unpack(sizes)),
      Tensor():ones(torch.LongStorage(sizes)),
      Tensor():eye(sizes[1]),
      Tensor():eye(sizes[1], 3),
      Tensor():range(1, 9, drawInteger(1, 4)),
      Tensor { { 1, 2.5 }, { 3, 4 } },
      Tensor(),
      isFloat and Tensor():linspace(drawNumber(), 20, 5)
end)
addCases('views', ALL, function(_, sizes, dim)
   local x, first = drawTensor(sizes), drawInteger(1, sizes[dim])
   return x:narrow(dim, first, drawInteger(1, sizes[dim] - first + 1)),
      #sizes > 1 and x:select(dim, first),
      x:transpose(dim, 1),
      x:permute(unpack(drawPermutation(#sizes))),
      x:unfold(dim, first, drawInteger(1, 2)),
      x:squeeze(),
      x:squeeze(dim),
      x:sub(1, -1),
      x:split(first, dim),
      x:chunk(drawInteger(1, 4), dim),
      drawTensor(replaceSize(sizes, dim, 1)):expand(unpack(sizes)),
      x:isContiguous(),
      x:isSameSizeAs(drawOperand(sizes)),
      x:isSetTo(x.new(x)),
      x:nElement(),
      x:storageOffset(),
      x:elementSize()
end)
addCases('view', ALL, function(_, sizes)
   return drawTensor(sizes):view(-1, drawElement { 1, 2, sizes[1] })
end)
addCases('resize', ALL, function(_, sizes)
   return drawTensor(sizes):resize(countElements(sizes)), drawTensor(sizes):resizeAs(drawTensor(sizes))
end)
addCases('subscripts', ALL, function(_, sizes)
   local x, key = drawTensor(sizes), {}
   for dim = 1, drawInteger(1, #sizes) do
      local index = drawInteger(1, sizes[dim])
      key[dim] = drawElement { index, -index, {}, { index }, { index, -1 }, { 1, index } }
   end
   x[key], x[1] = drawNumber(), drawNumber()
   return x[key], x[-1]
end)
addCases('apply', ALL, function(_, sizes)
   local callCount = 0
   return drawTensor(sizes):apply(function(value)
      callCount = callCount + 1
      if value > 2 then
         return value + callCount % 5
      end
   end),
      drawTensor(sizes):map(drawOperand(sizes), math.max)
end)
addCases('misuse', FLOATS, function(_, sizes, dim)
   local x = drawTensor(sizes)
   return drawElement {
      function()
         return x:add(drawTensor { countElements(sizes) + 1 })
      end,
      function()
         return x:sum(#sizes + 1)
      end,
      function()
         return x:sum(0)
      end,
      function()
         return x[sizes[1] + 1]
      end,
      function()
         return x[0]
      end,
      function()
         return x:narrow(dim, sizes[dim], 2)
      end,
      function()
         return x:view(countElements(sizes) + 1)
      end,
      function()
         return x:copy(drawTensor { countElements(sizes) + 1 })
      end,
      function()
         return x:add(drawMask(sizes))
      end,
      function()
         return x:index(dim, drawIndices({ 1 }, 1):fill(sizes[dim] + 1))
      end,
      function()
         return x:gather(dim, drawIndices(sizes, 1):zero())
      end,
      function()
         return x:topk(sizes[dim] + 1, dim)
      end,
      function()
         return torch.mm(drawTensor { 2, 3 }, drawTensor { 2, 3 })
      end,
      function()
         return x.new():max()
      end,
      function()
         return x:maskedFill(drawMask(sizes):fill(2), 1)
      end,
      function()
         return x.new { { 1, 2 }, { 3 } }
      end,
      function()
         return torch.inverse(drawTensor { 2, 2 }:zero())
      end,
   }()
end)

-- The host's generator matches Torch7's. Normal samples are generated in pairs, and only Torch7 caches an unused one.
if not useCuda then
   addCases('random', FLOATS, function(_, sizes)
      torch.manualSeed(seed)
      local evenSizes = replaceSize(sizes, 1, 2)
      return torch.uniform(),
         torch.uniform(2, 5),
         torch.random(),
         torch.random(7),
         torch.random(3, 9),
         drawTensor(sizes):uniform(-1, 2),
         drawTensor(sizes):rand(unpack(sizes)),
         drawTensor(evenSizes):normal(1, 2),
         drawTensor(evenSizes):logNormal(),
         drawTensor(sizes):exponential(2),
         drawTensor(sizes):cauchy(),
         drawTensor(sizes):geometric(0.7),
         drawTensor(sizes):bernoulli(0.3),
         drawTensor(sizes):random(5),
         drawTensor(sizes, nil, drawElement { 'Byte', 'Char', 'Short', 'Int', 'Long', 'Float' }):random()
   end)
end

local function formatValue(value)
   if torch.isTensor(value) or torch.isStorage(value) then
      local name = torch.type(value):gsub('CudaT', 'FloatT'):gsub('CudaSt', 'FloatSt'):gsub('Cuda', '')
      if torch.isStorage(value) then
         return name .. ' ' .. formatValue(value:totable())
      end
      local strides = value:stride():totable()
      for dim = 1, value:dim() do
         if value:size(dim) <= 1 then
            strides[dim] = 0
         end
      end
      return name .. ' ' .. formatValue { value:size():totable(), strides, value:totable() }
   elseif type(value) == 'table' then
      local parts = {}
      for i = 1, table.maxn(value) do
         parts[i] = formatValue(value[i])
      end
      return '( ' .. table.concat(parts, ' ') .. ' )'
   end
   if type(value) == 'number' then
      return ('%.17g'):format(value)
   end
   return tostring(value)
end

local initialSeed = seed
for round = 1, roundCount do
   for caseIndex, case in ipairs(cases) do
      -- Reseed for each call, so that an error on only one runtime does not change the data of later calls.
      seed = (initialSeed * 7919 + round * 1009 + caseIndex) * 48271 % 2147483647
      elementType, operandStorages = drawElement(case.elementTypes), {}
      isFloat = elementType == 'Float' or elementType == 'Double'
      local sizes = drawSizes()
      local callResults = { pcall(case.body, case.name, sizes, drawInteger(1, #sizes)) }
      local description = 'raised'
      if callResults[1] then
         description = formatValue { callResults, operandStorages }
      end
      io.write(('%s/%s/%s/round%d '):format(case.name, elementType, table.concat(sizes, 'x'), round), description, '\n')
   end
end
