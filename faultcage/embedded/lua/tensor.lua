-- The tensor classes: construction, geometry, views and conversion. Nothing here runs a kernel other than `copy`.
local tensorTypes = require 'faultcage.tensor_types'
local memory = require 'faultcage.memory'
local runtime = require 'faultcage.runtime'
local storages = require 'faultcage.storage'

local checkCondition = runtime.checkCondition
local toInteger = runtime.toInteger
local getState = debug.getfenv
local getTensorState = tensorTypes.getTensorState
local Tensor = {}

local function wrapState(tensor)
   return tensor.tensorType.wrapTensor(tensor)
end

local function copyList(list)
   return { unpack(list) }
end

local function getArgumentState(value)
   return checkCondition(getTensorState(value), 'tensor expected, got %s', type(value))
end

local function validateDimension(tensor, dim)
   dim = toInteger(dim)
   checkCondition(tensor.size[dim], 'dimension %d out of range of %dD tensor', dim, #tensor.size)
   return dim
end

-- Return a new view of the storage of `tensor` that starts `relativeOffset` elements after it.
local function createView(tensor, relativeOffset, size, stride)
   return wrapState(
      memory.createTensor(tensor.tensorType, tensor.storage, tensor.offset + relativeOffset, size, stride)
   )
end

-- Return the sizes in the arguments, and the strides if a second LongStorage follows.
local function parseSizesAndStrides(first, ...)
   local sizes = storages.readLongStorage(first)
   if not sizes then
      return storages.parseSizes(first, ...)
   end
   local strides = ... and checkCondition(storages.readLongStorage(...), 'strides must be a torch.LongStorage')
   checkCondition(not strides or #strides == #sizes, 'provided stride and size are inconsistent')
   return sizes, strides
end

-- Make `tensor` share the memory of `source`, which is a tensor, a storage or nil. `...` gives sizes and strides.
local function setSource(tensor, source, offset, ...)
   local other, storage = getTensorState(source), tensorTypes.getStorageState(source)
   if source == nil then
      return memory.setGeometry(tensor, nil, 0, {})
   end
   checkCondition(
      (other or storage or {}).tensorType == tensor.tensorType,
      'expecting number or torch.%sTensor or torch.%sStorage',
      tensor.tensorType.name,
      tensor.tensorType.name
   )
   if other then
      return memory.setGeometry(tensor, other.storage, other.offset, other.size, other.stride)
   end
   if not offset then
      return memory.setGeometry(tensor, storage, 0, { storage.size })
   end
   checkCondition(toInteger(offset) >= 1, 'invalid storage offset')
   local sizes, strides = {}, {}
   if type(...) == 'number' then
      local sizeStridePairs = storages.parseSizes(...)
      for dim = 1, math.ceil(#sizeStridePairs / 2) do
         sizes[dim], strides[dim] = sizeStridePairs[2 * dim - 1], sizeStridePairs[2 * dim]
      end
   elseif ... then
      sizes, strides = parseSizesAndStrides(...)
   end
   return memory.setGeometry(tensor, storage, toInteger(offset) - 1, sizes, strides)
end

local function constructState(tensorType, first, ...)
   if type(first) == 'table' then
      return memory.fromTable(tensorType, first)
   end
   -- A LongTensor interprets a LongStorage as its elements; every other type interprets it as its sizes.
   if type(first) == 'number' or (tensorType ~= tensorTypes.host.Long and storages.readLongStorage(first)) then
      return memory.resizeTensor(memory.createTensor(tensorType), parseSizesAndStrides(first, ...))
   end
   local offset, size = ...
   return setSource(memory.createTensor(tensorType), first, offset, size, select(3, ...))
end

function Tensor:set(source, offset, size, ...)
   setSource(getState(self), source, offset, size, ...)
   return self
end

function Tensor:resize(...)
   memory.resizeTensor(getState(self), parseSizesAndStrides(...))
   return self
end

function Tensor:resizeAs(other)
   memory.resizeTensor(getState(self), getArgumentState(other).size)
   return self
end

-- Geometry

for _, field in ipairs { 'size', 'stride' } do
   Tensor[field] = function(self, dim)
      local tensor = getState(self)
      if dim then
         return tensor[field][validateDimension(tensor, dim)]
      end
      return storages.fromTable(tensorTypes.host.Long, tensor[field])
   end
end

function Tensor:__len()
   return self:size()
end

function Tensor:dim()
   return #getState(self).size
end

function Tensor:nElement()
   return memory.countElements(getState(self))
end

function Tensor:elementSize()
   return getState(self).tensorType.elementSize
end

function Tensor:storageOffset()
   return getState(self).offset + 1
end

function Tensor:storage()
   return getState(self).storage and storages.getObject(getState(self).storage)
end

function Tensor:isContiguous()
   return memory.isContiguous(getState(self))
end

function Tensor:isSameSizeAs(other)
   return memory.areListsEqual(getState(self).size, getArgumentState(other).size)
end

Tensor.nDimension, Tensor.numel = Tensor.dim, Tensor.nElement

function Tensor:isSize(sizes)
   local expectedSizes = checkCondition(storages.readLongStorage(sizes), 'isSize expects a torch.LongStorage')
   return memory.areListsEqual(getState(self).size, expectedSizes)
end

function Tensor:isSetTo(other)
   local a, b = getState(self), getArgumentState(other)
   return a.storage ~= nil
      and a.storage == b.storage
      and a.offset == b.offset
      and memory.areListsEqual(a.size, b.size)
      and memory.areListsEqual(a.stride, b.stride)
end

-- Views

function Tensor:narrow(dim, first, length)
   local tensor = getState(self)
   dim, first, length = validateDimension(tensor, dim), toInteger(first), toInteger(length)
   checkCondition(first >= 1 and length >= 1 and first + length - 1 <= tensor.size[dim], 'narrow is out of range')
   local size = copyList(tensor.size)
   size[dim] = length
   return createView(tensor, (first - 1) * tensor.stride[dim], size, tensor.stride)
end

function Tensor:select(dim, index)
   local tensor = getState(self)
   dim, index = validateDimension(tensor, dim), toInteger(index)
   checkCondition(index >= 1 and index <= tensor.size[dim], 'index out of range')
   local relativeOffset, size, stride = (index - 1) * tensor.stride[dim], {}, {}
   if #tensor.size == 1 then
      return memory.readElement(tensor.storage, tensor.offset + relativeOffset)
   end
   for sourceDim = 1, #tensor.size do
      if sourceDim ~= dim then
         size[#size + 1], stride[#stride + 1] = tensor.size[sourceDim], tensor.stride[sourceDim]
      end
   end
   return createView(tensor, relativeOffset, size, stride)
end

function Tensor:sub(...)
   local bounds, ranges = { ... }, {}
   for dim = 1, #bounds / 2 do
      ranges[dim] = { bounds[2 * dim - 1], bounds[2 * dim] }
   end
   return self[ranges]
end

function Tensor:permute(...)
   local tensor, size, stride, seen = getState(self), {}, {}, {}
   checkCondition(select('#', ...) == #tensor.size, 'Invalid permutation')
   for targetDim, sourceDim in ipairs { ... } do
      checkCondition(tensor.size[sourceDim] and not seen[sourceDim], 'Invalid permutation')
      size[targetDim], stride[targetDim], seen[sourceDim] = tensor.size[sourceDim], tensor.stride[sourceDim], true
   end
   return createView(tensor, 0, size, stride)
end

function Tensor:transpose(firstDim, secondDim)
   local tensor = getState(self)
   local size, stride = copyList(tensor.size), copyList(tensor.stride)
   firstDim, secondDim = validateDimension(tensor, firstDim), validateDimension(tensor, secondDim)
   size[firstDim], size[secondDim] = size[secondDim], size[firstDim]
   stride[firstDim], stride[secondDim] = stride[secondDim], stride[firstDim]
   return createView(tensor, 0, size, stride)
end

function Tensor:t()
   checkCondition(self:dim() == 2, 'Tensor must have 2 dimensions')
   return self:transpose(1, 2)
end

function Tensor:unfold(dim, length, step)
   local tensor = getState(self)
   local size, stride = copyList(tensor.size), copyList(tensor.stride)
   dim, length, step = validateDimension(tensor, dim), toInteger(length), toInteger(step)
   checkCondition(length >= 1 and length <= size[dim] and step >= 1, 'unfold is out of range')
   size[#size + 1], stride[#stride + 1] = length, stride[dim]
   size[dim], stride[dim] = math.floor((size[dim] - length) / step) + 1, step * stride[dim]
   return createView(tensor, 0, size, stride)
end

-- Wrap `method` to accept an optional result tensor as its first argument, which is set to the view.
-- `tensorCount` is the number of tensor arguments of `method` itself.
local function withOptionalResult(tensorCount, method)
   return function(...)
      if not getTensorState((select(tensorCount + 1, ...))) then
         return method(...)
      end
      local result = method(select(2, ...))
      if not getTensorState(result) then
         return result
      end
      return (...):set(result)
   end
end

Tensor.view = withOptionalResult(1, function(self, ...)
   local tensor, sizes = getState(self), storages.parseSizes(...)
   local explicitSizeProduct, inferredDim = 1, nil
   checkCondition(memory.isContiguous(tensor), 'expecting a contiguous tensor')
   for dim, size in ipairs(sizes) do
      if size == -1 and not inferredDim then
         inferredDim = dim
      else
         explicitSizeProduct = explicitSizeProduct * math.max(size, 0)
      end
   end
   local count = memory.countElements(tensor)
   local countMatches = count == explicitSizeProduct
   if inferredDim then
      sizes[inferredDim] = count / explicitSizeProduct
      countMatches = countMatches or count % explicitSizeProduct == 0
   end
   checkCondition(
      countMatches,
      'Wrong size for view. Input size: %s. Output size: %s',
      table.concat(tensor.size, 'x'),
      table.concat(sizes, 'x')
   )
   return wrapState(memory.setGeometry(memory.createTensor(tensor.tensorType), tensor.storage, tensor.offset, sizes))
end)

Tensor.expand = withOptionalResult(1, function(self, ...)
   local tensor, sizes = getState(self), storages.parseSizes(...)
   checkCondition(#sizes == #tensor.size, 'the number of dimensions provided must equal tensor:dim()')
   local stride = copyList(tensor.stride)
   for dim, size in ipairs(tensor.size) do
      checkCondition(size == 1 or size == sizes[dim], 'incorrect size: only supporting singleton expansion (size=1)')
      if size == 1 then
         stride[dim] = 0
      end
   end
   return wrapState(
      memory.setGeometry(memory.createTensor(tensor.tensorType), tensor.storage, tensor.offset, sizes, stride)
   )
end)

Tensor.viewAs = withOptionalResult(2, function(self, other)
   return self:view(unpack(getArgumentState(other).size))
end)
Tensor.expandAs = withOptionalResult(2, function(self, other)
   return self:expand(unpack(getArgumentState(other).size))
end)

Tensor.squeeze = withOptionalResult(1, function(self, dim)
   local tensor, size, stride = getState(self), {}, {}
   dim = dim and validateDimension(tensor, dim)
   if memory.countElements(tensor) == 1 and (not dim or #tensor.size == 1) then
      return memory.readElement(tensor.storage, tensor.offset)
   end
   for sourceDim, length in ipairs(tensor.size) do
      if length ~= 1 or (dim and sourceDim ~= dim) then
         size[#size + 1], stride[#stride + 1] = length, tensor.stride[sourceDim]
      end
   end
   return createView(tensor, 0, size, stride)
end)

-- For `split` and `chunk`: the length of each piece, from the dimension's size and the method's argument.
local PIECE_LENGTH_FUNCTIONS = {
   split = function(_, length)
      return length
   end,
   chunk = function(dimensionSize, pieceCount)
      return math.ceil(dimensionSize / pieceCount)
   end,
}

-- Both methods take an optional first argument: the table that receives the pieces.
for name, getPieceLength in pairs(PIECE_LENGTH_FUNCTIONS) do
   local function splitIntoPieces(pieces, self, lengthOrCount, dim)
      local dimensionSize = self:size(dim or 1)
      checkCondition(toInteger(lengthOrCount) >= 1, '%s expects a positive number, got %s', name, lengthOrCount)
      local length = getPieceLength(dimensionSize, toInteger(lengthOrCount))
      for key in pairs(pieces) do
         pieces[key] = nil
      end
      for first = 1, dimensionSize, length do
         table.insert(pieces, self:narrow(dim or 1, first, math.min(length, dimensionSize - first + 1)))
      end
      return pieces
   end
   Tensor[name] = function(...)
      if type((...)) == 'table' then
         return splitIntoPieces(...)
      end
      return splitIntoPieces({}, ...)
   end
end

-- Copies and conversions

function Tensor:copy(source)
   memory.copyTensor(getState(self), getArgumentState(source))
   return self
end

function Tensor:clone()
   return wrapState(memory.convertTensor(getState(self), getState(self).tensorType))
end

function Tensor:contiguous()
   if self:isContiguous() then
      return self
   end
   return self:clone()
end

function Tensor:totable()
   return memory.toTable(getState(self))
end

function Tensor:typeAs(other)
   return self:type(other:type())
end

function Tensor:type(name)
   local currentName = torch.typename(self)
   if not name then
      return currentName
   end
   if name == currentName then
      return self
   end
   local class = checkCondition(torch.getmetatable(name), '%s is not a tensor type', tostring(name))
   return wrapState(memory.convertTensor(getState(self), getArgumentState(class.new()).tensorType))
end

-- Replace each element with the result of `callback` on it and on the corresponding elements of the tensors `...`.
-- A nil result leaves the element unchanged.
local function mapElements(self, callback, ...)
   local tensor, others = getState(self), { ... }
   local data, owner = memory.getElementPointer(tensor)
   for i, other in ipairs(others) do
      checkCondition(other:nElement() == memory.countElements(tensor), 'inconsistent tensor size')
      local otherData, otherOwner = memory.getElementPointer(getState(other))
      others[i] = { data = otherData, owner = otherOwner }
   end
   local second, third = others[1], others[2]
   local changed = false
   for i = 0, memory.countElements(tensor) - 1 do
      local value
      if third then
         value = callback(tonumber(data[i]), tonumber(second.data[i]), tonumber(third.data[i]))
      elseif second then
         value = callback(tonumber(data[i]), tonumber(second.data[i]))
      else
         value = callback(tonumber(data[i]))
      end
      if value ~= nil then
         data[i], changed = checkCondition(tonumber(value), 'given function should return a number or nil'), true
      end
   end
   if changed and owner ~= tensor then
      memory.copyTensor(tensor, owner)
   end
   return self
end

function Tensor:apply(callback)
   return mapElements(self, callback)
end

function Tensor:map(other, callback)
   return mapElements(self, callback, other)
end

function Tensor:map2(second, third, callback)
   return mapElements(self, callback, second, third)
end

for _, tensorType in ipairs(tensorTypes.all) do
   for name, method in pairs(Tensor) do
      tensorType.Tensor[name] = method
   end
   function tensorType.Tensor.new(...)
      return wrapState(constructState(tensorType, ...))
   end
end

return Tensor
