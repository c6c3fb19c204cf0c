-- Subscripts and arithmetic operators on tensors.
local tensorTypes = require 'faultcage.tensor_types'
local memory = require 'faultcage.memory'
local runtime = require 'faultcage.runtime'
local storages = require 'faultcage.storage'

local checkCondition = runtime.checkCondition
local toInteger = runtime.toInteger
local getState = debug.getfenv
local getTensorState = tensorTypes.getTensorState
local operators = {}

-- Return `index` as a position from 1 to `size`. A negative index counts from the end.
local function normalizeIndex(index, size)
   index = toInteger(index)
   if index < 0 then
      index = size + index + 1
   end
   checkCondition(index >= 1 and index <= size, 'index out of range')
   return index
end

-- Resolve `key`, a number or a list of numbers and ranges. Return the offset of one element, or else nil and a view.
local function resolveSubscript(tensor, key)
   checkCondition(#tensor.size > 0, 'empty tensor')
   if type(key) == 'number' then
      if #tensor.size == 1 then
         return tensor.offset + (normalizeIndex(key, tensor.size[1]) - 1) * tensor.stride[1]
      end
      key = { key }
   elseif type(key) ~= 'table' then
      key = checkCondition(storages.readLongStorage(key), 'a tensor cannot be indexed by a %s', type(key))
      checkCondition(#key == #tensor.size, 'invalid size')
   end
   checkCondition(#key <= #tensor.size, 'too many indices provided')
   local offset, size, stride = tensor.offset, {}, {}
   for dim = 1, #tensor.size do
      local selector, length, firstIndex = key[dim], tensor.size[dim], 1
      if type(selector) == 'number' then
         firstIndex, length = normalizeIndex(selector, length), nil
      elseif selector and selector[1] then
         firstIndex = normalizeIndex(selector[1], length)
         length = normalizeIndex(selector[2] or firstIndex, length) - firstIndex + 1
         checkCondition(length >= 1, 'end index must be greater or equal to start index')
      end
      offset = offset + (firstIndex - 1) * tensor.stride[dim]
      if length then
         size[#size + 1], stride[#stride + 1] = length, tensor.stride[dim]
      end
   end
   if #size == 0 then
      return offset
   end
   return nil,
      tensor.tensorType.wrapTensor(memory.createTensor(tensor.tensorType, tensor.storage, offset, size, stride))
end

local function readSubscript(self, key)
   if getTensorState(key) then
      return self:maskedSelect(key)
   end
   local tensor = getState(self)
   local offset, view = resolveSubscript(tensor, key)
   return view or memory.readElement(tensor.storage, offset)
end

function operators:__newindex(key, value)
   local isScalar = type(value) == 'number'
   if getTensorState(key) then
      if isScalar then
         self:maskedFill(key, value)
      else
         self:maskedCopy(key, value)
      end
      return
   end
   local tensor = getState(self)
   local offset, view = resolveSubscript(tensor, key)
   if offset and getTensorState(value) then
      memory.copyTensor(memory.createFlatView(tensor.storage, offset, 1), getState(value))
   elseif offset then
      memory.writeElement(tensor.storage, offset, value)
   elseif isScalar then
      view:fill(value)
   else
      view:copy(value)
   end
end

function operators.__add(a, b)
   if not getTensorState(a) then
      a, b = b, a
   end
   return torch.add(a, b)
end

function operators.__sub(a, b)
   if not getTensorState(a) then
      return b:clone():fill(a):csub(b)
   end
   return torch.csub(a, b)
end

function operators.__mul(a, b)
   if not getTensorState(a) then
      a, b = b, a
   end
   if not getTensorState(b) then
      return torch.mul(a, b)
   end
   local functionsByRanks = { ['1x1'] = torch.dot, ['2x1'] = torch.mv, ['2x2'] = torch.mm }
   local multiplyTensors = functionsByRanks[a:dim() .. 'x' .. b:dim()]
   checkCondition(multiplyTensors, 'multiplication between %dD and %dD tensors not yet supported', a:dim(), b:dim())
   return multiplyTensors(a, b)
end

function operators.__div(a, b)
   return torch.div(a, b)
end

function operators.__unm(a)
   return torch.mul(a, -1)
end

for _, tensorType in ipairs(tensorTypes.all) do
   local methods = tensorType.Tensor
   for name, operator in pairs(operators) do
      methods[name] = operator
   end
   function methods:__index(key)
      if type(key) == 'string' then
         return methods[key]
      end
      return readSubscript(self, key)
   end
end
