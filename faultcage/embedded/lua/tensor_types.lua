-- The tensor types: one for each element type, on the host and on Cuda. Each has a tensor class and a storage class.
-- Their objects are userdata, as in Torch7, and store their state in the userdata's environment table.
local ffi = require 'ffi'

local getfenv = debug.getfenv
local setfenv = debug.setfenv
local tensorTypes = { all = {}, host = {}, cuda = {} }
local tensorClasses, storageClasses = {}, {}

-- Create the class `name` and add it to `registry`. Return its metatable and a function that wraps a state.
local function createClass(name, registry)
   local prototype = newproxy(true)
   local methods = getmetatable(prototype)
   methods.__typename = name
   registry[methods] = true
   return methods, function(state)
      return (setfenv(newproxy(prototype), state))
   end
end

for _, definition in ipairs {
   { 'Byte', 'uint8', 'uint8_t' },
   { 'Char', 'int8', 'int8_t' },
   { 'Short', 'int16', 'int16_t' },
   { 'Int', 'int32', 'int32_t' },
   { 'Long', 'int64', 'int64_t' },
   { 'Half', 'float16' },
   { 'Float', 'float32', 'float' },
   { 'Double', 'float64', 'double' },
} do
   local elementName, dtype, ctype = unpack(definition)
   local conversionBuffer = ffi.new((ctype or 'float') .. '[1]')
   for _, family in ipairs { tensorTypes.host, tensorTypes.cuda } do
      local isCuda = family == tensorTypes.cuda
      local typeName = elementName
      if isCuda then
         typeName = 'Cuda' .. elementName:gsub('Float', '')
      end
      local tensorType = {
         name = typeName,
         elementName = elementName,
         family = family,
         isCuda = isCuda,
         dtype = dtype,
         isFloating = dtype:find('float') ~= nil,
         elementSize = dtype:match('%d+') / 8,
         pointerType = ctype and ffi.typeof(ctype .. '*'), -- LuaJIT has no half type.
      }
      -- Convert the Lua number `value` to this type, as a C cast does.
      function tensorType.castNumber(value)
         conversionBuffer[0] = value
         return tonumber(conversionBuffer[0])
      end
      tensorType.Tensor, tensorType.wrapTensor = createClass('torch.' .. tensorType.name .. 'Tensor', tensorClasses)
      tensorType.Storage, tensorType.wrapStorage = createClass('torch.' .. tensorType.name .. 'Storage', storageClasses)
      family[elementName] = tensorType
      table.insert(tensorTypes.all, tensorType)
   end
end

-- Return the state of `value` if it is a tensor, or else nil.
function tensorTypes.getTensorState(value)
   return tensorClasses[getmetatable(value)] and getfenv(value)
end

function tensorTypes.getStorageState(value)
   return storageClasses[getmetatable(value)] and getfenv(value)
end

-- Return a host type whose elements Lua can read, and which can represent every value of `tensorType`.
function tensorTypes.getReadableType(tensorType)
   if not tensorType.pointerType then
      return tensorTypes.host.Float
   end
   return tensorTypes.host[tensorType.elementName]
end

return tensorTypes
