-- Arrays in plain Lua, used to compute expected results. An array is a row-major list with a `size` field.
local array = {}

function array.countElements(size)
   local elementCount = 1
   for _, extent in ipairs(size) do
      elementCount = elementCount * extent
   end
   return elementCount
end

-- Return a copy of `size` in which dimension `dim` has `extent`.
function array.replaceExtent(size, dim, extent)
   local copy = { unpack(size) }
   copy[dim] = extent
   return copy
end

-- Create an array of `size` whose element n, in row-major order, is `getValue(n)`.
function array.new(size, getValue)
   local result = { size = size }
   for n = 1, array.countElements(size) do
      result[n] = getValue(n)
   end
   return result
end

function array.createFilled(size, value)
   return array.new(size, function()
      return value
   end)
end

function array.fromList(list)
   return array.new({ #list }, function(n)
      return list[n]
   end)
end

-- Create an array with no dimension, which represents a Lua number that a kernel returns.
function array.fromNumber(value)
   return { value, size = {} }
end

-- Return the elements of `source` in the shape `size`, repeated as often as needed.
function array.reshape(source, size)
   return array.new(size, function(n)
      return source[(n - 1) % #source + 1]
   end)
end

-- Create an array of `size` whose element at the subscripts {i, j, ...} is `getValue{i, j, ...}`.
function array.fromSubscripts(size, getValue)
   local subscripts = array.createFilled({ #size }, 1)
   return array.new(size, function()
      local value, dim = getValue(subscripts), #size
      while dim > 1 and subscripts[dim] == size[dim] do
         subscripts[dim], dim = 1, dim - 1
      end
      subscripts[dim] = subscripts[dim] + 1
      return value
   end)
end

-- Return the element of `source` at `subscripts`. A subscript past its extent wraps around, as in expanding and tiling.
function array.getElement(source, subscripts)
   local offset = 0
   for dim, extent in ipairs(source.size) do
      offset = offset * extent + (subscripts[dim] - 1) % extent
   end
   return source[offset + 1]
end

function array.mapElements(callback, first, second, third)
   if not second then
      return array.new(first.size, function(n)
         return callback(first[n])
      end)
   end
   return array.new(first.size, function(n)
      return callback(first[n], second[n], third and third[n])
   end)
end

-- Call `callback` on each lane along `dim`, with one list from each of the arrays `...`, and assemble the lists that it
-- returns into an array. A lane is the list of elements whose subscripts differ only in `dim`.
function array.mapLanes(dim, callback, ...)
   local arrays, result = { ... }, {}
   local size = arrays[1].size
   local innerCount = array.countElements { unpack(size, dim + 1) }
   for outerIndex = 0, array.countElements { unpack(size, 1, dim - 1) } - 1 do
      for offset = 1, innerCount do
         local lanes = {}
         for arrayIndex, source in ipairs(arrays) do
            local lane, extent = {}, source.size[dim]
            for i = 1, extent do
               lane[i] = source[(outerIndex * extent + i - 1) * innerCount + offset]
            end
            lanes[arrayIndex] = lane
         end
         local lane = callback(unpack(lanes))
         result.size = result.size or array.replaceExtent(size, dim, #lane)
         for i = 1, #lane do
            result[(outerIndex * #lane + i - 1) * innerCount + offset] = lane[i]
         end
      end
   end
   return result
end

-- Return the sum of `list`, after applying the optional `transform` to each element.
function array.computeSum(list, transform)
   local total = 0
   for n = 1, #list do
      local value = list[n]
      if transform then
         value = transform(value)
      end
      total = total + value
   end
   return total
end

-- Return `count` distinct integers from 1 to `maxIndex` (all of them by default), in random order.
function array.drawPermutation(maxIndex, count)
   local pool = array.new({ maxIndex }, function(i)
      return i
   end)
   return array.new({ count or maxIndex }, function(i)
      local j = math.random(i, maxIndex)
      pool[i], pool[j] = pool[j], pool[i]
      return pool[i]
   end)
end

-- Mark `expected` as subject to rounding. `scale` is the magnitude of the terms that may have cancelled in it.
function array.markApproximate(expected, scale)
   expected.scale = scale or 0
   return expected
end

return array
