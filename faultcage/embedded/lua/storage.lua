-- The storage classes.
local tensorTypes = require 'faultcage.tensor_types'
local memory = require 'faultcage.memory'
local runtime = require 'faultcage.runtime'

local checkCondition = runtime.checkCondition
local toInteger = runtime.toInteger
local getState = debug.getfenv
local storages, Storage = {}, {}

-- Return the Lua object of `storage`. It is unique, so `a:storage() == b:storage()` tests for a shared storage.
function storages.getObject(storage)
   storage.object = storage.object or storage.tensorType.wrapStorage(storage)
   return storage.object
end

function storages.fromTable(tensorType, values)
   return storages.getObject(memory.fromTable(tensorType, values).storage or memory.createStorage(tensorType, 0))
end

-- Return the elements of `value` as a list if it is a LongStorage, or else nil.
function storages.readLongStorage(value)
   local storage = tensorTypes.getStorageState(value)
   if not storage or storage.tensorType ~= tensorTypes.host.Long then
      return nil
   end
   return memory.toTable(memory.createFlatView(storage))
end

-- Return the list of integer sizes in `...`, which is either numbers or one LongStorage.
function storages.parseSizes(...)
   local sizes = nil
   if select('#', ...) == 1 then
      sizes = storages.readLongStorage(...)
   end
   sizes = sizes or { ... }
   for i, size in ipairs(sizes) do
      sizes[i] = toInteger(size)
   end
   return sizes
end

function Storage:size()
   return getState(self).size
end

function Storage:elementSize()
   return getState(self).tensorType.elementSize
end

function Storage:totable()
   return memory.toTable(memory.createFlatView(getState(self)))
end

function Storage:resize(size)
   memory.resizeStorage(getState(self), toInteger(size))
   return self
end

function Storage:fill(value)
   getState(self).tensorType.wrapTensor(memory.createFlatView(getState(self))):fill(value)
   return self
end

function Storage:copy(source)
   local sourceStorage = checkCondition(tensorTypes.getStorageState(source), 'copy expects a storage')
   memory.copyTensor(memory.createFlatView(getState(self)), memory.createFlatView(sourceStorage))
   return self
end

Storage.__len = Storage.size

function Storage:__newindex(key, value)
   memory.writeElement(getState(self), toInteger(key) - 1, value)
end

for _, tensorType in ipairs(tensorTypes.all) do
   local methods = tensorType.Storage
   for name, method in pairs(Storage) do
      methods[name] = method
   end

   function methods.new(source, ...)
      checkCondition(
         select('#', ...) == 0,
         '%s with several arguments is not covered by the embedded th',
         methods.__typename
      )
      if type(source) == 'table' then
         return storages.fromTable(tensorType, source)
      end
      return storages.getObject(memory.createStorage(tensorType, toInteger(source or 0)))
   end

   function methods:__index(key)
      if type(key) == 'number' then
         return memory.readElement(getState(self), math.floor(key) - 1)
      end
      return methods[key]
   end
end

return storages
