-- Reading and writing through indices and masks.
local array = require 'cutorch_tests.array'
local check = require 'cutorch_tests.check'
local layout = require 'cutorch_tests.layout'
local types = require 'cutorch_tests.types'

local tests = {}

local mapLanes = array.mapLanes
local Byte, Long = types.Byte, types.Long

local function selectElements(lane, indices)
   return array.new({ #indices }, function(n)
      return lane[indices[n]]
   end)
end

-- Iterate like `types.iterateCases`, and also yield a dimension to index along.
local function iterateIndexCases(typeList)
   local nextCase = types.iterateCases(typeList)
   return function()
      local tensorType, size = nextCase()
      if tensorType then
         return tensorType, size, #size - (tensorType.index + size[1]) % 3
      end
   end
end

-- Iterate over (type, size, dimension) for tensors of one to five dimensions.
local function iterateRankCases()
   local sizes = { { 700 }, { 40, 23 }, { 3, 1, 4, 5 }, { 2, 3, 2, 4, 3 } }
   local caseIndex = 0
   return function()
      caseIndex = caseIndex + 1
      local size = sizes[caseIndex]
      if not size then
         return nil
      end
      local tensorType = types.Float
      if caseIndex % 2 == 0 then
         tensorType = Long
      end
      if caseIndex == 3 then
         return tensorType, size, 3
      end
      return tensorType, size, math.random(#size)
   end
end

-- Return indices from 1 to `extent` with a duplicate. cutorch has one kernel up to 16 indices and one above.
local function drawIndicesWithDuplicate(extent)
   local indices = Long:drawArray({ math.min(extent + 1, 40) }, 1, extent)
   indices[#indices] = indices[1]
   return indices
end

-- Return half of the indices from 1 to `extent`, with no duplicate: the order of non-atomic writes is unspecified.
local function drawUniqueIndices(extent)
   return Long:assignType(array.drawPermutation(extent, math.ceil(extent / 2)))
end

local sliceChecks = {}

function sliceChecks.index(tensorType, x, dim)
   local indices = drawIndicesWithDuplicate(x.size[dim])
   local expected = mapLanes(dim, function(lane)
      return selectElements(lane, indices)
   end, x)
   check.kernel(tensorType, 'index', 'method result', { x, dim, indices }, expected)
end

-- Return a copy of `x` in which each slice at `indices` along `dim` is combined with the matching slice of `source`.
local function combineSlices(x, dim, indices, source, combine)
   return mapLanes(dim, function(lane, values)
      for n, index in ipairs(indices) do
         lane[index] = combine(lane[index], values[n])
      end
      return lane
   end, x, source)
end

local function replaceValue(_, newValue)
   return newValue
end

function sliceChecks.indexCopy(tensorType, x, dim)
   local indices = drawUniqueIndices(x.size[dim])
   local source = tensorType:drawArray(array.replaceExtent(x.size, dim, #indices), 10, 20)
   check.kernel(
      tensorType,
      'indexCopy',
      'inplace',
      { x, dim, indices, source },
      combineSlices(x, dim, indices, source, replaceValue)
   )
end

function sliceChecks.indexFill(tensorType, x, dim)
   local indices, value = drawUniqueIndices(x.size[dim]), tensorType:drawScalar(10, 20)
   local source = array.createFilled(array.replaceExtent(x.size, dim, #indices), value)
   check.kernel(
      tensorType,
      'indexFill',
      'inplace',
      { x, dim, indices, value },
      combineSlices(x, dim, indices, source, replaceValue)
   )
end

-- A repeated index must receive every one of its slices, which requires atomic additions on a GPU.
function sliceChecks.indexAdd(tensorType, x, dim)
   local indices = drawIndicesWithDuplicate(x.size[dim])
   local source = tensorType:drawArray(array.replaceExtent(x.size, dim, #indices), 1, 2)
   local expected = combineSlices(x, dim, indices, source, function(oldValue, newValue)
      return oldValue + newValue
   end)
   check.kernel(tensorType, 'indexAdd', 'inplace', { x, dim, indices, source }, array.markApproximate(expected, 4))
end

local function createSliceTest(checkSlices, iterateCases, typeList)
   return function()
      for tensorType, size, dim in iterateCases(typeList) do
         checkSlices(tensorType, tensorType:drawArray(size), dim)
      end
   end
end

for name, checkSlices in pairs(sliceChecks) do
   tests[name] = createSliceTest(checkSlices, iterateIndexCases, types.all)
   local rankTestName = name .. '2'
   if name == 'index' then
      rankTestName = 'indexSelect2'
   end
   tests[rankTestName] = createSliceTest(checkSlices, iterateRankCases)
end

-- Two halves share a 32-bit word, so an atomic add to one can corrupt the other: odd extents shift the pairs.
function tests.indexAddHalf()
   for _, size in ipairs { { 3, 5, 7 }, { 2, 4, 6 } } do
      for dim = 1, 3 do
         sliceChecks.indexAdd(types.Half, types.Half:drawArray(size), dim)
      end
   end
end

function tests.gather()
   for tensorType, size, dim in iterateIndexCases(types.all) do
      local x, indices = tensorType:drawArray(size), Long:drawArray(array.replaceExtent(size, dim, 4), 1, size[dim])
      check.kernel(
         tensorType,
         'gather',
         'method result functional',
         { x, dim, indices },
         mapLanes(dim, selectElements, x, indices)
      )
   end
end

for name, fromTensor in pairs { scatter = true, scatterFill = false } do
   tests[name] = function()
      for tensorType, size, dim in iterateIndexCases(types.all) do
         local x, value = tensorType:drawArray(size), tensorType:drawScalar(10, 20)
         local indices = Long:assignType(mapLanes(dim, function(lane)
            return drawUniqueIndices(#lane)
         end, x))
         local source, sourceArgument = array.createFilled(indices.size, value), value
         if fromTensor then
            source = tensorType:drawArray(indices.size, 10, 20)
            sourceArgument = source
         end
         local expected = mapLanes(dim, function(lane, targets, values)
            for n, target in ipairs(targets) do
               lane[target] = values[n]
            end
            return lane
         end, x, indices, source)
         check.kernel(tensorType, 'scatter', 'inplace', { x, dim, indices, sourceArgument }, expected)
      end
   end
end

-- Create a test that calls `checkMasked(tensorType, x, mask)` for each type. The mask has both zeros and ones.
local function createMaskTest(checkMasked)
   return function()
      for tensorType, size in types.iterateCases(types.all) do
         local mask = Byte:drawArray(size, 0, 1)
         mask[2], mask[3], mask[4] = 1, 0, 1
         checkMasked(tensorType, tensorType:drawArray(size), mask)
      end
   end
end

tests.maskedSelect = createMaskTest(function(tensorType, x, mask)
   local selectedValues = {}
   for n = 1, #x do
      if mask[n] == 1 then
         selectedValues[#selectedValues + 1] = x[n]
      end
   end
   check.kernel(tensorType, 'maskedSelect', 'method', { x, mask }, array.fromList(selectedValues))
   if tensorType == types.Double then
      check.expression(tensorType, 'x[y]', { x, mask }, array.fromList(selectedValues))
      local target = tensorType.Tensor()
      target:maskedSelect(
         layout.createTensor(tensorType, x, 'transposed'),
         (layout.createTensor(Byte, mask, 'strided'))
      )
      check.values(tensorType, target, array.fromList(selectedValues), 'maskedSelect into a result')
      check.kernel(tensorType, 'maskedSelect', 'method', { x, Byte:drawArray(x.size, 0, 0) }, { size = { 0 } })
   end
end)

tests.maskedFill = createMaskTest(function(tensorType, x, mask)
   local value = tensorType:drawScalar(10, 20)
   local expected = array.mapElements(function(oldValue, maskValue)
      if maskValue == 1 then
         return value
      end
      return oldValue
   end, x, mask)
   check.kernel(tensorType, 'maskedFill', 'inplace', { x, mask, value }, expected)
   if tensorType == types.Double then
      check.statement(tensorType, 'x[y] = z', { x, mask, value }, expected)
   end
end)

-- The source is consumed in order, rather than read at the masked positions.
tests.maskedCopy = createMaskTest(function(tensorType, x, mask)
   local source, consumedCount = tensorType:drawArray(x.size, 10, 100), 0
   local expected = array.mapElements(function(oldValue, maskValue)
      consumedCount = consumedCount + maskValue
      if maskValue == 1 then
         return source[consumedCount]
      end
      return oldValue
   end, x, mask)
   check.kernel(tensorType, 'maskedCopy', 'inplace', { x, mask, source }, expected)
   if tensorType == types.Double then
      check.statement(tensorType, 'x[y] = z', { x, mask, source }, expected)
   end
end)

return tests
