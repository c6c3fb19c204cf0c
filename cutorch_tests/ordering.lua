-- Kernels that return values together with their indices.
local array = require 'cutorch_tests.array'
local check = require 'cutorch_tests.check'
local layout = require 'cutorch_tests.layout'
local types = require 'cutorch_tests.types'

local tests = {}

-- Return a random array with no duplicate in any lane along `dim`, because the order of ties is unspecified.
local function drawDistinctValues(tensorType, size, dim)
   local shift, step = 20, 1
   if tensorType.isUnsigned then
      shift = 0
   end
   if tensorType.isFloat then
      step = 0.25
   end
   return array.mapLanes(dim, function(lane)
      return array.mapElements(function(value)
         return (value - shift) * step
      end, array.drawPermutation(math.max(100, #lane), #lane))
   end, array.createFilled(size, 0))
end

-- Return the first `k` values of each sorted lane along `dim`, and their indices.
local function computeTopK(x, dim, descending, k)
   local indices = array.mapLanes(dim, function(lane)
      local order = array.new({ #lane }, function(n)
         return n
      end)
      local sign = 1
      if descending then
         sign = -1
      end
      table.sort(order, function(a, b)
         return sign * lane[a] < sign * lane[b]
      end)
      return { unpack(order, 1, k) }
   end, x)
   local values = array.mapLanes(dim, function(order, lane)
      for n = 1, k do
         order[n] = lane[order[n]]
      end
      return order
   end, indices, x)
   return values, types.Long:assignType(indices)
end

local FORMS = 'method result functional resized'

for name, largest in pairs { max = true, min = false } do
   tests[name] = function()
      for tensorType, size in types.iterateCases(types.all) do
         local dim = tensorType.index % 3 + 1
         local x = drawDistinctValues(tensorType, size, dim)
         check.kernel(tensorType, name, FORMS, { x, dim }, computeTopK(x, dim, largest, 1))
         -- All values are on one side of zero, which detects a reduction that uses zero as its initial value.
         if largest and not tensorType.isUnsigned then
            x = tensorType:drawArray(size, -100, -1)
         else
            x = tensorType:drawArray(size, 1, 100)
         end
         check.kernel(tensorType, name, 'method functional', { x }, array.fromNumber(math[name](unpack(x))))
      end
   end
end

function tests.sort()
   for tensorType, size in types.iterateCases(types.all) do
      local dim, descending = tensorType.index % 3 + 1, tensorType.index % 2 == 0
      local x = drawDistinctValues(tensorType, size, dim)
      check.kernel(tensorType, 'sort', FORMS, { x, dim, descending }, computeTopK(x, dim, descending, size[dim]))
   end
   -- cutorch changes algorithm above 2048 elements per lane. The default is the last dimension, ascending.
   local longLane = drawDistinctValues(types.Float, { 1, 2100 }, 2)
   check.kernel(types.Float, 'sort', 'method', { longLane }, computeTopK(longLane, 2, false, 2100))

   local ties = types.Int:drawArray({ 50 }, 1, 5)
   local values, indices = layout.createTensor(types.Int, ties, 'strided'):sort()
   check.values(types.Int, values, (computeTopK(ties, 1, false, #ties)), 'sort with ties')
   local order, seen = layout.readTensor(indices), {}
   check.values(
      types.Int,
      values,
      array.mapElements(function(n)
         return ties[n] or 0
      end, order),
      'indices of ties'
   )
   for _, n in ipairs(order) do
      seen[n] = 1
   end
   check.equal(
      array.computeSum(array.new({ #ties }, function(n)
         return seen[n] or 0
      end)),
      #ties,
      'number of distinct indices'
   )
end

function tests.topk()
   for tensorType, size in types.iterateCases(types.all) do
      local dim, largest = tensorType.index % 2 + 2, tensorType.index % 4 < 2
      local x = drawDistinctValues(tensorType, size, dim)
      local kValues
      if tensorType == types.Double then
         kValues = { 1, 2, size[dim] }
      else
         kValues = { math.random(2, size[dim] - 1) }
      end
      for _, k in ipairs(kValues) do
         check.kernel(tensorType, 'topk', FORMS, { x, k, dim, largest, true }, computeTopK(x, dim, largest, k))
      end
   end
   -- Unless asked to sort, topk may return its k smallest in any order.
   local x = drawDistinctValues(types.Float, { 300 }, 1)
   local values, indices = layout.createTensor(types.Float, x, 'contiguous'):topk(40)
   check.values(
      types.Float,
      values,
      array.mapElements(function(n)
         return x[n] or 0
      end, layout.readTensor(indices)),
      'unsorted'
   )
   local actual = layout.readTensor(values)
   table.sort(actual)
   check.equal(table.concat(actual, ' '), table.concat(computeTopK(x, 1, false, 40), ' '), 'the 40 smallest')
end

return tests
