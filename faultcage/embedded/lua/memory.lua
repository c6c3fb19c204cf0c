-- The internal state of storages and tensors, without Torch7's argument handling.
--   storage: {tensorType, size, buffer = flat Python array, data = pointer if Lua can read it, device, isPinned}
--   tensor:  {tensorType, storage, offset from 0, size = {...}, stride = {...}}
-- A tensor's size and stride tables are shared among views, so they are replaced and never modified.
local ffi = require 'ffi'
local tensorTypes = require 'faultcage.tensor_types'
local runtime = require 'faultcage.runtime'

local python = runtime.python
local raiseError = runtime.raiseError
local memory = {}
local NO_DIMENSIONS = {}

-- Lua's garbage collector does not count the Python buffers that its small objects keep alive.
local COLLECT_AFTER_BYTES = 2 ^ 27
local uncollectedBytes = 0

function memory.resizeStorage(storage, size)
   if size < 0 then
      raiseError('invalid storage size %d', size)
   end
   local tensorType = storage.tensorType
   uncollectedBytes = uncollectedBytes + size * tensorType.elementSize
   if uncollectedBytes > COLLECT_AFTER_BYTES then
      uncollectedBytes = size * tensorType.elementSize
      collectgarbage()
   end
   local buffer, address = python.allocateBuffer(tensorType.dtype, size, tensorType.isCuda, storage.isPinned or false)
   local preservedCount = math.min(size, storage.size)
   if preservedCount > 0 then
      python.storeValues(
         python.createView(buffer, 0, preservedCount, 1),
         python.createView(storage.buffer, 0, preservedCount, 1)
      )
   end
   storage.buffer, storage.size, storage.device = buffer, size, tensorType.isCuda and runtime.device
   storage.data = address and tensorType.pointerType and ffi.cast(tensorType.pointerType, address)
   return storage
end

function memory.createStorage(tensorType, size, isPinned)
   local storage = { tensorType = tensorType, size = 0, isPinned = isPinned }
   if size == 0 then
      return storage
   end
   return memory.resizeStorage(storage, size)
end

function memory.createTensor(tensorType, storage, offset, size, stride)
   return {
      tensorType = tensorType,
      storage = storage,
      offset = offset or 0,
      size = size or NO_DIMENSIONS,
      stride = stride or NO_DIMENSIONS,
   }
end

-- Return a one-dimensional tensor over `storage`, or over `count` of its elements from `offset`.
function memory.createFlatView(storage, offset, count)
   count = count or storage.size
   if count <= 0 then
      return memory.createTensor(storage.tensorType, storage, offset)
   end
   return memory.createTensor(storage.tensorType, storage, offset, { count }, { 1 })
end

function memory.countElements(tensor)
   local count = math.min(#tensor.size, 1)
   for _, size in ipairs(tensor.size) do
      count = count * size
   end
   return count
end

function memory.areListsEqual(a, b)
   for i = 1, math.max(#a, #b) do
      if a[i] ~= b[i] then
         return false
      end
   end
   return true
end

function memory.isContiguous(tensor)
   local expectedStride = 1
   for dim = #tensor.size, 1, -1 do
      if tensor.size[dim] ~= 1 and tensor.stride[dim] ~= expectedStride then
         return false
      end
      expectedStride = expectedStride * tensor.size[dim]
   end
   return true
end

-- Make `tensor` a view of `storage` at `offset`, growing the storage as needed. `sizes` ends at the first size that is
-- not positive. A missing or negative entry of `strides` means the contiguous stride.
function memory.setGeometry(tensor, storage, offset, sizes, strides)
   local size, stride, extent = {}, {}, 1
   for dim, length in ipairs(sizes) do
      if length <= 0 then
         break
      end
      size[dim] = length
   end
   for dim = #size, 1, -1 do
      local explicitStride = strides and strides[dim]
      if explicitStride and explicitStride >= 0 then
         stride[dim] = explicitStride
      elseif dim == #size then
         stride[dim] = 1
      else
         stride[dim] = size[dim + 1] * stride[dim + 1]
      end
      extent = extent + (size[dim] - 1) * stride[dim]
   end
   if #size > 0 then
      storage = storage or memory.createStorage(tensor.tensorType, 0)
      if storage.size < offset + extent then
         memory.resizeStorage(storage, offset + extent)
      end
   end
   tensor.storage, tensor.offset, tensor.size, tensor.stride, tensor.array = storage, offset, size, stride, nil
   return tensor
end

-- Resize `tensor`. Without `strides`, a tensor that already has `sizes` keeps its strides.
function memory.resizeTensor(tensor, sizes, strides)
   if not strides and memory.areListsEqual(tensor.size, sizes) then
      return tensor
   end
   return memory.setGeometry(tensor, tensor.storage, tensor.offset, sizes, strides)
end

-- Return the Python array that shares the elements of `tensor`. It is cached until the geometry or buffer changes.
function memory.getArray(tensor)
   local storage, geometry = tensor.storage, {}
   if #tensor.size == 0 then
      return (python.allocateBuffer(tensor.tensorType.dtype, 0, tensor.tensorType.isCuda, false))
   end
   if not tensor.array or tensor.buffer ~= storage.buffer then
      local lastOffset = tensor.offset
      for dim, size in ipairs(tensor.size) do
         geometry[2 * dim - 1], geometry[2 * dim] = size, tensor.stride[dim]
         lastOffset = lastOffset + (size - 1) * tensor.stride[dim]
      end
      if lastOffset >= storage.size then
         raiseError('the storage has become too small for its tensor')
      end
      tensor.array, tensor.buffer = python.createView(storage.buffer, tensor.offset, unpack(geometry)), storage.buffer
   end
   return tensor.array
end

function memory.copyTensor(target, source)
   if #target.size > 0 or #source.size > 0 then
      python.copyArray(memory.getArray(target), memory.getArray(source))
   end
   return target
end

-- Return a contiguous copy of `tensor` that has the type `tensorType`.
function memory.convertTensor(tensor, tensorType)
   return memory.copyTensor(memory.resizeTensor(memory.createTensor(tensorType), tensor.size), tensor)
end

function memory.readElement(storage, offset)
   if offset < 0 or offset >= storage.size then
      raiseError('index out of bounds')
   end
   if storage.data then
      return tonumber(storage.data[offset])
   end
   return python.readElement(storage.buffer, offset)
end

function memory.writeElement(storage, offset, value)
   if offset < 0 or offset >= storage.size then
      raiseError('index out of bounds')
   end
   if type(value) ~= 'number' then
      raiseError('number expected, got %s', type(value))
   end
   if storage.data then
      storage.data[offset] = value
   else
      local stagingStorage = memory.createStorage(tensorTypes.getReadableType(storage.tensorType), 1)
      stagingStorage.data[0] = value
      memory.copyTensor(memory.createFlatView(storage, offset, 1), memory.createFlatView(stagingStorage))
   end
end

-- Return a pointer to the elements of `tensor` in order, and the tensor that owns that memory: `tensor` itself if Lua
-- can read it directly, or else a copy.
function memory.getElementPointer(tensor)
   if #tensor.size == 0 then
      return nil, tensor
   end
   local storage = tensor.storage
   if
      not (
         storage.data
         and memory.isContiguous(tensor)
         and tensor.offset + memory.countElements(tensor) <= storage.size
      )
   then
      tensor = memory.convertTensor(tensor, tensorTypes.getReadableType(tensor.tensorType))
   end
   return tensor.storage.data + tensor.offset, tensor
end

function memory.toTable(tensor)
   local data, owner = memory.getElementPointer(tensor)
   local elementIndex = 0
   local function readDimension(dim)
      local values, size = {}, owner.size[dim] or 0
      if dim < #owner.size then
         for i = 1, size do
            values[i] = readDimension(dim + 1)
         end
      else
         for i = 1, size do
            values[i] = tonumber(data[elementIndex + i - 1])
         end
         elementIndex = elementIndex + size
      end
      return values
   end
   return readDimension(1)
end

function memory.fromTable(tensorType, nestedValues)
   local sizes, innerValues = {}, nestedValues
   while type(innerValues) == 'table' and #innerValues > 0 do
      table.insert(sizes, #innerValues)
      innerValues = innerValues[1]
   end
   if #sizes == 0 then
      return memory.createTensor(tensorType)
   end
   local tensor = memory.resizeTensor(memory.createTensor(tensorTypes.getReadableType(tensorType)), sizes)
   local data, elementIndex = tensor.storage.data, 0
   local function writeDimension(values, dim)
      if type(values) ~= 'table' or #values ~= sizes[dim] then
         raiseError('invalid tensor sizes')
      end
      for i = 1, #values do
         if dim < #sizes then
            writeDimension(values[i], dim + 1)
         else
            data[elementIndex] = tonumber(values[i]) or raiseError('invalid element (not a number)')
            elementIndex = elementIndex + 1
         end
      end
   end
   writeDimension(nestedValues, 1)
   if tensor.tensorType == tensorType then
      return tensor
   end
   return memory.convertTensor(tensor, tensorType)
end

return memory
