-- Copies arrays to and from the device. Addresses are computed here and only entire storages are copied,
-- so the strided kernels under test are not used to set up their own inputs or to read their results.
local array = require 'cutorch_tests.array'

local layout = { names = { 'contiguous', 'transposed', 'strided' } }

-- Fills the cells around and between a strided tensor's elements, to detect out-of-range reads and writes.
local PADDING = 99

-- Return the storage index of each element, in row-major order.
local function listAddresses(size, stride, offset)
   local addresses = { offset }
   for dim = #size, 1, -1 do
      local blockLength, step = #addresses, stride[dim]
      for n = blockLength + 1, blockLength * size[dim] do
         addresses[n] = addresses[n - blockLength] + step
      end
   end
   return addresses
end

-- Return the strides, the storage offset and the storage length for a tensor of `size` in layout `layoutName`.
local function computeGeometry(size, layoutName)
   local gap = 0
   if layoutName == 'strided' then
      gap = 1
   end
   local stride, span = {}, 1 + gap
   for n = 1, #size do
      local dim = #size + 1 - n
      if layoutName == 'transposed' then
         dim = n
      end
      stride[dim] = span
      span = span * size[dim] + gap
   end
   return stride, 1 + 3 * gap, span + 3 * gap
end

function layout.readStorage(storage)
   return torch.DoubleStorage(storage:size()):copy(storage):totable()
end

-- Copy the array `source` to a new tensor. Return it, and a snapshot of its storage for `layout.findModifiedCell`.
function layout.createTensor(tensorType, source, layoutName)
   local stride, offset, length = computeGeometry(source.size, layoutName)
   local cells, addresses = {}, listAddresses(source.size, stride, offset)
   for n = 1, length do
      cells[n] = PADDING
   end
   for n = 1, #addresses do
      cells[addresses[n]] = source[n]
   end
   local storage = tensorType.Storage(length):copy(torch.DoubleStorage(cells))
   local tensor = tensorType.Tensor(storage, offset, torch.LongStorage(source.size), torch.LongStorage(stride))
   return tensor, { storage = storage, cells = cells, addresses = addresses }
end

function layout.readTensor(tensor)
   if type(tensor) == 'number' then
      return array.fromNumber(tensor)
   end
   if tensor:dim() == 0 then
      return { size = { 0 } }
   end
   local size, cells = tensor:size():totable(), layout.readStorage(tensor:storage())
   local elementAddresses = listAddresses(size, tensor:stride():totable(), tensor:storageOffset())
   local result = { size = size }
   for n = 1, #elementAddresses do
      result[n] = cells[elementAddresses[n]]
   end
   return result
end

-- Return the index of the first cell that differs from `snapshot`, or nil.
-- With `isWritten`, ignore the tensor's elements.
function layout.findModifiedCell(snapshot, isWritten)
   if isWritten and #snapshot.addresses == #snapshot.cells then
      return nil
   end
   local originalCells, currentCells = snapshot.cells, layout.readStorage(snapshot.storage)
   if isWritten then
      for _, address in ipairs(snapshot.addresses) do
         currentCells[address] = originalCells[address]
      end
   end
   for n = 1, #originalCells do
      if currentCells[n] ~= originalCells[n] then
         return n
      end
   end
end

return layout
