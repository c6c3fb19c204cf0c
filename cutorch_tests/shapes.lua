-- Views, concatenation and queries of a tensor's geometry.
local array = require 'cutorch_tests.array'
local check = require 'cutorch_tests.check'
local layout = require 'cutorch_tests.layout'
local types = require 'cutorch_tests.types'

local tests = {}

local Float, reshape = types.Float, array.reshape

local function tileArray(x, size)
   return array.fromSubscripts(size, function(subscripts)
      return array.getElement(x, { unpack(subscripts, #size - #x.size + 1) })
   end)
end

function tests.expand()
   for _, tensorType in ipairs(types.all) do
      local x = tensorType:drawArray { 3, 1, 4, 1 }
      check.kernel(tensorType, 'expand', 'view', { x, 3, 2, 4, 3 }, tileArray(x, { 3, 2, 4, 3 }))
   end
   local column = Float:drawArray { 4, 1 }
   check.kernel(Float, 'expandAs', 'view', { column, Float:drawArray { 4, 5 } }, tileArray(column, { 4, 5 }))
end

function tests.repeatTensor()
   for _, tensorType in ipairs(types.all) do
      local x = tensorType:drawArray { 2, 3 }
      check.kernel(tensorType, 'repeatTensor', 'method', { x, 3, 2 }, tileArray(x, { 6, 6 }))
      if tensorType.isFloat then
         check.kernel(tensorType, 'repeatTensor', 'functional', { x, 2, 1, 3 }, tileArray(x, { 2, 2, 9 }))
      end
   end
end

function tests.permute()
   for _, tensorType in ipairs(types.all) do
      local x, order = tensorType:drawArray { 2, 3, 1, 4, 2 }, array.drawPermutation(5)
      local expected = array.fromSubscripts(
         array.mapElements(function(dim)
            return x.size[dim]
         end, order),
         function(subscripts)
            local source = {}
            for n, dim in ipairs(order) do
               source[dim] = subscripts[n]
            end
            return array.getElement(x, source)
         end
      )
      check.kernel(tensorType, 'permute', 'view', { x, unpack(order) }, expected)
   end
end

function tests.squeeze()
   for _, tensorType in ipairs(types.all) do
      local x = tensorType:drawArray { 3, 1, 4, 1 }
      check.kernel(tensorType, 'squeeze', 'view functional', { x }, reshape(x, { 3, 4 }))
      local dim = tensorType.index % 3 + 2
      local squeezedSizes = { [2] = { 3, 4, 1 }, [3] = x.size, [4] = { 3, 1, 4 } }
      check.kernel(tensorType, 'squeeze', 'view', { x, dim }, reshape(x, squeezedSizes[dim]))
   end
end

function tests.reshape()
   for tensorType, size in types.iterateCases(types.all) do
      local x, shape = tensorType:drawArray(size), { size[3], size[1] * size[2] }
      check.kernel(tensorType, 'reshape', 'method result functional resized', { x, unpack(shape) }, reshape(x, shape))
   end
end

local VIEW_ARGUMENT_FUNCTIONS = {
   view = function(_, rowCount)
      return rowCount, -1
   end,
   viewAs = function(tensorType, rowCount, columnCount)
      return tensorType.Tensor(rowCount, columnCount)
   end,
}

-- Only a contiguous tensor can be viewed in another shape.
for name, getViewArguments in pairs(VIEW_ARGUMENT_FUNCTIONS) do
   tests[name] = function()
      for tensorType, size in types.iterateCases(types.all) do
         local x, label = tensorType:drawArray(size), name .. ', ' .. tensorType.name
         local function createView(tensor)
            return tensor[name](tensor, getViewArguments(tensorType, size[3], #x / size[3]))
         end
         local tensor = layout.createTensor(tensorType, x, 'contiguous')
         local view, expected = createView(tensor), reshape(x, { size[3], #x / size[3] })
         check.values(tensorType, view, expected, label)
         tensor:storage()[2], expected[2] = 50, 50
         check.values(tensorType, view, expected, label .. ', after a write to its source')
         for _, other in ipairs { 'transposed', 'strided' } do
            check.condition(
               not pcall(createView, (layout.createTensor(tensorType, x, other))),
               label .. ': accepted a tensor that is ' .. other
            )
         end
      end
   end
end

-- Each returns the length of a piece. The last piece holds the remainder.
local PIECE_LENGTH_FUNCTIONS = {
   split = function(_, length)
      return length
   end,
   chunk = function(extent, count)
      return math.ceil(extent / count)
   end,
}

for name, getPieceLength in pairs(PIECE_LENGTH_FUNCTIONS) do
   tests[name] = function()
      for _, tensorType in ipairs(types.all) do
         for dim, layoutName in ipairs(layout.names) do
            local x, argument = tensorType:drawArray { 5, 3, 4 }, math.random(2, 3)
            local tensor, extent = layout.createTensor(tensorType, x, layoutName), x.size[dim]
            local pieces, length = tensor[name](tensor, argument, dim), getPieceLength(extent, argument)
            local label = ('%s(%d, %d), %s, %s'):format(name, argument, dim, tensorType.name, layoutName)
            check.equal(#pieces, math.ceil(extent / length), label .. ': pieces')
            for n, piece in ipairs(pieces) do
               local function extractPiece(lane)
                  return { unpack(lane, (n - 1) * length + 1, math.min(n * length, extent)) }
               end
               check.values(tensorType, piece, array.mapLanes(dim, extractPiece, x), label .. ', piece ' .. n)
            end
         end
      end
   end
end

local function concatenateLanes(...)
   local result = {}
   for _, lane in ipairs { ... } do
      for _, value in ipairs(lane) do
         result[#result + 1] = value
      end
   end
   return result
end

function tests.cat()
   for tensorType, size in types.iterateCases(types.all) do
      local dim = tensorType.index % 3 + 1
      local x, y = tensorType:drawArray(size), tensorType:drawArray(array.replaceExtent(size, dim, 3))
      -- The last dimension is the default.
      local arguments = { x, y }
      if dim < 3 then
         arguments = { x, y, dim }
      end
      check.kernel(
         tensorType,
         'cat',
         'method result functional resized',
         arguments,
         array.mapLanes(dim, concatenateLanes, x, y)
      )
   end
end

function tests.catArray()
   for tensorType, size in types.iterateCases(types.all) do
      local dim = tensorType.index % 3 + 1
      local parts = {
         tensorType:drawArray(size),
         tensorType:drawArray(array.replaceExtent(size, dim, 1)),
         tensorType:drawArray(array.replaceExtent(size, dim, 3)),
      }
      local sourceTemplate = 'torch.cat(x.new(), {x, y, z}, %d)'
      if tensorType.index % 2 == 0 then
         sourceTemplate = 'torch.cat({x, y, z}, %d)'
      end
      check.expression(
         tensorType,
         sourceTemplate:format(dim),
         parts,
         array.mapLanes(dim, concatenateLanes, unpack(parts))
      )
   end
end

local SIZE_ARGUMENT_FUNCTIONS = {
   isSize = function(_, size)
      return torch.LongStorage(size)
   end,
   isSameSizeAs = function(tensorType, size)
      return tensorType.Tensor(unpack(size))
   end,
}

for name, createArgument in pairs(SIZE_ARGUMENT_FUNCTIONS) do
   tests[name] = function()
      for _, tensorType in ipairs(types.all) do
         local tensor =
            layout.createTensor(tensorType, tensorType:drawArray { 2, 3, 4 }, layout.names[tensorType.index % 3 + 1])
         for n, size in ipairs { { 2, 3, 4 }, { 4, 3, 2 }, { 2, 3, 5 }, { 2, 3 }, { 2, 3, 4, 1 }, { 24 } } do
            local label = ('%s of 2x3x4 and %s, %s'):format(name, table.concat(size, 'x'), tensorType.name)
            check.equal(tensor[name](tensor, createArgument(tensorType, size)), n == 1, label)
         end
      end
   end
end

function tests.isSetTo()
   for _, tensorType in ipairs(types.all) do
      local parent =
         layout.createTensor(tensorType, tensorType:drawArray { 4, 3 }, layout.names[tensorType.index % 3 + 1])
      local x = parent:narrow(1, 1, 3)
      local alias = tensorType.Tensor():set(x)
      check.equal(x:isSetTo(alias) and alias:isSetTo(x), true, 'isSetTo after set, ' .. tensorType.name)
      local tensorsByDifference = {
         storage = x:clone(),
         offset = parent:narrow(1, 2, 3),
         size = parent,
         stride = x:t(),
         emptiness = tensorType.Tensor(),
      }
      for property, other in pairs(tensorsByDifference) do
         check.equal(
            x:isSetTo(other),
            false,
            ('isSetTo a tensor that differs in %s, %s'):format(property, tensorType.name)
         )
      end
   end
end

function tests.elementSize()
   for _, tensorType in ipairs(types.all) do
      check.equal(
         tensorType.Tensor():elementSize(),
         tensorType.elementSize,
         'bytes in an element of a tensor, ' .. tensorType.name
      )
      check.equal(
         tensorType.Storage():elementSize(),
         tensorType.elementSize,
         'bytes in an element of a storage, ' .. tensorType.name
      )
   end
end

return tests
