-- The comparisons that torch.Tester uses. Each returns nil for equal values, or else a description of the difference.
-- They loop in Lua, so that the result does not depend on the kernels under test.
local tensorTypes = require 'faultcage.tensor_types'
local memory = require 'faultcage.memory'

local compare = {}

-- Compare the elements of the tensor states `a` and `b`. A NaN difference exceeds every `tolerance`.
local function compareElements(typeLabel, a, b, tolerance)
   local left, leftOwner = memory.getElementPointer(a)
   local right, rightOwner = memory.getElementPointer(b)
   local maxDifference = 0
   for i = 0, memory.countElements(a) - 1 do
      local difference = math.abs(tonumber(left[i] - right[i]))
      if difference > maxDifference or difference ~= difference then
         maxDifference = difference
      end
   end
   -- The owners are referenced here so that they are not garbage-collected during the loop over their memory.
   if not (leftOwner and rightOwner and maxDifference <= tolerance) then
      return ('%sEQ(==) violation: max diff=%s, tolerance=%s'):format(typeLabel, maxDifference, tolerance)
   end
end

-- Compare two tensors. With `ignoreShape`, only their element counts have to match, and not their sizes.
function compare.compareTensors(first, second, tolerance, ignoreShape)
   local a, b = tensorTypes.getTensorState(first), tensorTypes.getTensorState(second)
   if not ignoreShape and #a.size ~= #b.size then
      return 'The tensors have different dimensions'
   end
   if a.tensorType ~= b.tensorType then
      return 'The tensors have different types'
   end
   local sizesMatch = ignoreShape or memory.areListsEqual(a.size, b.size)
   if not sizesMatch or memory.countElements(a) ~= memory.countElements(b) then
      return 'The tensors have different sizes'
   end
   return compareElements('Tensor', a, b, tolerance)
end

local function compareStorages(a, b, tolerance)
   if a.size ~= b.size then
      return 'The storages have different sizes'
   end
   if a.tensorType ~= b.tensorType then
      return 'The storages have different types'
   end
   return compareElements('Storage', memory.createFlatView(a), memory.createFlatView(b), tolerance)
end

local function compareTables(a, b, tolerance)
   for key, value in pairs(a) do
      if b[key] == nil then
         return ('Entry %s missing in second table (is %s in first)'):format(key, value)
      end
      local difference = compare.compareValues(value, b[key], tolerance)
      if difference then
         return ('At table location %s: %s'):format(key, difference)
      end
   end
   for key, value in pairs(b) do
      if a[key] == nil then
         return ('Entry %s missing in first table (is %s in second)'):format(key, value)
      end
   end
end

function compare.compareValues(a, b, tolerance)
   if type(a) ~= type(b) then
      return ('EQ failed: values have different types (first: %s, second: %s)'):format(type(a), type(b))
   elseif type(a) == 'table' then
      return compareTables(a, b, tolerance)
   elseif tensorTypes.getTensorState(a) and tensorTypes.getTensorState(b) then
      return compare.compareTensors(a, b, tolerance)
   elseif tensorTypes.getStorageState(a) and tensorTypes.getStorageState(b) then
      return compareStorages(tensorTypes.getStorageState(a), tensorTypes.getStorageState(b), tolerance)
   elseif type(a) == 'number' then
      if math.abs(a - b) <= tolerance then
         return nil
      end
      return ('EQ failed: %s ~= %s with tolerance=%s'):format(a, b, tolerance)
   elseif a ~= b then
      return ('EQ failed: %s ~= %s'):format(a, b)
   end
end

return compare
