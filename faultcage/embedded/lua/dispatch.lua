-- Turns the signatures in signatures.lua into tensor methods, and returns the matching `torch.*` functions.
local tensorTypes = require 'faultcage.tensor_types'
local memory = require 'faultcage.memory'
local runtime = require 'faultcage.runtime'
local storages = require 'faultcage.storage'

local python = runtime.python
local checkCondition = runtime.checkCondition
local toInteger = runtime.toInteger
local getTensorState = tensorTypes.getTensorState

local function returnUnchanged(value)
   return value
end

local function getLongType(tensorType)
   return tensorType.family.Long
end

local function getByteType(tensorType)
   return tensorType.family.Byte
end

local function isNumber(value)
   return type(value) == 'number'
end

local function isBoolean(value)
   return type(value) == 'boolean'
end

-- Return the type of multinomial's result: the input's type in cutorch, and Long in Torch7.
local function getSampleType(tensorType)
   if tensorType.isCuda then
      return tensorType
   end
   return getLongType(tensorType)
end

-- Return `tensor`, or raise an error if kernels on the current device may not access it.
local function checkDevice(tensor)
   local device = tensor.tensorType.isCuda and tensor.storage and tensor.storage.device
   if device and device ~= runtime.device and not runtime.kernelPeerAccess then
      runtime.raiseError('a tensor is on device %d, but the current device is %d', device, runtime.device)
   end
   return tensor
end

local function toKernelArray(value)
   return memory.getArray(checkDevice(getTensorState(value)))
end

-- Create the parameter type of a tensor that is an input, a result or both, as `role` says.
-- `getRequiredType` maps the tensor type of the call to that of the parameter.
local function createTensorParameterType(getRequiredType, role)
   return {
      getResultType = role.isResult and getRequiredType,
      isInputTensor = role.isInput,
      convertValue = role.isInput and toKernelArray,
      acceptsValue = function(value, tensorType, parameter)
         local tensor = getTensorState(value)
         if not tensor or tensor.tensorType ~= getRequiredType(tensorType) then
            return false
         end
         return parameter.rank == nil or parameter.rank == #tensor.size
      end,
   }
end

-- Create the parameter type of an index or mask tensor. cutorch also accepts these from the host, or in any Cuda type.
local function createSelectorParameterType(getRequiredType)
   return {
      acceptsValue = function(value, tensorType)
         local tensor = getTensorState(value)
         if not tensor then
            return false
         end
         local hostType = tensorTypes.host[getRequiredType(tensorType).elementName]
         return tensor.tensorType == hostType or (tensorType.isCuda and tensor.tensorType.isCuda)
      end,
      convertValue = function(value, tensorType)
         local tensor = checkDevice(getTensorState(value))
         local requiredType = getRequiredType(tensorType)
         if tensor.tensorType ~= requiredType then
            tensor = memory.convertTensor(tensor, requiredType)
         end
         return memory.getArray(tensor)
      end,
   }
end

-- For each parameter type, `acceptsValue` tests a Lua argument, and `convertValue` gives the kernel's argument.
local PARAMETER_TYPES = {
   x = createTensorParameterType(returnUnchanged, { isInput = true }),
   self = createTensorParameterType(returnUnchanged, { isInput = true }),
   inout = createTensorParameterType(returnUnchanged, { isInput = true, isResult = true }),
   out = createTensorParameterType(returnUnchanged, { isResult = true }),
   bytes = createTensorParameterType(getByteType, { isResult = true }),
   longs = createTensorParameterType(getLongType, { isResult = true }),
   samples = createTensorParameterType(getSampleType, { isResult = true }),
   index = createSelectorParameterType(getLongType),
   mask = createSelectorParameterType(getByteType),
   real = {
      acceptsValue = isNumber,
      convertValue = function(value, tensorType)
         return tensorType.castNumber(value)
      end,
   },
   number = { acceptsValue = isNumber, convertValue = returnUnchanged },
   int = { acceptsValue = isNumber, convertValue = toInteger },
   bool = { acceptsValue = isBoolean, convertValue = returnUnchanged },
   draw = {
      convertValue = function(_, tensorType)
         return python.getDrawFunction(tensorType.isCuda)
      end,
   },
   cuda = {
      convertValue = function(_, tensorType)
         return tensorType.isCuda
      end,
   },
   dim = {
      acceptsValue = isNumber,
      convertValue = function(dim, _, firstInput)
         if dim == 'last' then
            dim = #firstInput.size
         else
            dim = toInteger(dim)
         end
         checkCondition(firstInput.size[dim], 'dimension %d out of range of %dD tensor', dim, #firstInput.size)
         return dim - 1
      end,
   },
   sizes = {
      isVariadic = true,
      acceptsValue = function(value)
         return type(value) == 'number' or storages.readLongStorage(value)
      end,
      convertValue = function(sizeArguments)
         return python.createList(unpack(storages.parseSizes(unpack(sizeArguments))))
      end,
   },
   tensors = {
      acceptsValue = function(values, tensorType)
         if type(values) ~= 'table' or #values == 0 then
            return false
         end
         for _, value in ipairs(values) do
            if getmetatable(value) ~= tensorType.Tensor then
               return false
            end
         end
         return true
      end,
      convertValue = function(values)
         local arrays = {}
         for i, value in ipairs(values) do
            arrays[i] = toKernelArray(value)
         end
         return python.createList(unpack(arrays))
      end,
   },
}

-- Parse the parameter list `text` of a signature for `callForm`, which is 'method' or 'function'.
local function parseParameters(text, callForm)
   local implicitlyOptionalType = 'out'
   if callForm == 'method' then
      implicitlyOptionalType = 'self'
   end
   local parameters = {}
   local declarations = text:gsub('%a+:', '')
   for hiddenMark, typeName, rank, optionalMark, default in declarations:gmatch('(@?)(%a+)(%d?)([?=]?)(%S*)') do
      if default == 'false' then
         default = false
      end
      local isHidden = hiddenMark ~= ''
      table.insert(parameters, {
         type = PARAMETER_TYPES[typeName],
         rank = tonumber(rank),
         isHidden = isHidden,
         isOptional = not isHidden and (optionalMark ~= '' or typeName == implicitlyOptionalType),
         default = tonumber(default) or default,
      })
   end
   return parameters
end

-- Return one overload for each subset of the optional `parameters`. An overload maps each parameter's index to its
-- argument's index, or to false if the argument is omitted.
-- Torch7 resolves an ambiguous call in this order, in which earlier optional parameters are tried first.
local function listOverloads(parameters)
   local optionalCount = 0
   for _, parameter in ipairs(parameters) do
      if parameter.isOptional then
         optionalCount = optionalCount + 1
      end
   end
   local overloads = {}
   for subsetMask = 0, 2 ^ optionalCount - 1 do
      local overload = { argumentCount = 0 }
      local remainingBits = subsetMask
      for i, parameter in ipairs(parameters) do
         local hasArgument = not parameter.isHidden
         if parameter.isOptional then
            hasArgument = remainingBits % 2 == 1
            remainingBits = math.floor(remainingBits / 2)
         end
         if hasArgument then
            overload.argumentCount = overload.argumentCount + 1
            overload[i] = overload.argumentCount
         else
            overload[i] = false
         end
      end
      table.insert(overloads, overload)
   end
   return overloads
end

local function matchesOverload(parameters, overload, tensorType, args, argumentCount)
   if argumentCount < overload.argumentCount then
      return false
   end
   if argumentCount > overload.argumentCount and not parameters[#parameters].type.isVariadic then
      return false
   end
   for i, parameter in ipairs(parameters) do
      local argumentIndex = overload[i]
      if argumentIndex and not parameter.type.acceptsValue(args[argumentIndex], tensorType, parameter) then
         return false
      end
   end
   return true
end

-- Resize the tensors in `results` to the sizes `...`, store `values` in the first and `indices` in the second, and
-- return them. Without a result tensor, `values` is a scalar and is returned as it is.
local function storeResults(results, values, indices, ...)
   if #results == 0 then
      return values
   end
   local resultArray = values
   for _, result in ipairs(results) do
      local tensor = memory.resizeTensor(getTensorState(result), { ... })
      if #tensor.size > 0 then
         python.storeValues(memory.getArray(tensor), resultArray)
      end
      resultArray = indices
   end
   return unpack(results)
end

-- Run the kernel of `signature` on `args`, which match `overload`, and return the Lua results.
local function invokeKernel(signature, overload, tensorType, args)
   local results, kernelArguments = {}, {}
   local firstInput = nil
   for i, parameter in ipairs(signature.parameters) do
      local parameterType = parameter.type
      local argumentIndex = overload[i]
      local value = parameter.default
      if argumentIndex and parameterType.isVariadic then
         value = { unpack(args, argumentIndex) }
      elseif argumentIndex then
         value = args[argumentIndex]
      elseif parameterType.getResultType then
         value = parameterType.getResultType(tensorType).Tensor.new()
      elseif parameterType == PARAMETER_TYPES.self then
         value = results[1]
      end
      if parameterType.getResultType then
         checkDevice(getTensorState(value))
         table.insert(results, value)
      end
      if parameterType.isInputTensor and not firstInput then
         firstInput = getTensorState(value)
      end
      if parameterType.convertValue then
         kernelArguments[#kernelArguments + 1] = parameterType.convertValue(value, tensorType, firstInput)
      end
   end
   return storeResults(results, python.runKernel(signature.kernelName, tensorType.isCuda, unpack(kernelArguments)))
end

local function supportsType(signature, tensorType)
   if signature.elementTypes == 'float' then
      return tensorType.isFloating
   end
   return signature.elementTypes == 'all' or signature.elementTypes == tensorType.elementName
end

-- Return the first of `signatures` that matches `args`, and its matching overload.
local function findOverload(signatures, tensorType, args, argumentCount)
   for _, signature in ipairs(signatures) do
      if supportsType(signature, tensorType) then
         for _, overload in ipairs(signature.overloads) do
            if matchesOverload(signature.parameters, overload, tensorType, args, argumentCount) then
               return signature, overload
            end
         end
      end
   end
end

local function raiseInvalidArguments(functionName, signatures, args, argumentCount)
   local actualTypes, expectedSignatures = {}, {}
   for i = 1, argumentCount do
      actualTypes[i] = torch.type(args[i])
   end
   for i, signature in ipairs(signatures) do
      expectedSignatures[i] = ('%s (%s types)'):format(signature.text, signature.elementTypes)
   end
   runtime.raiseError(
      'invalid arguments to %s: %s\nexpected arguments: %s',
      functionName,
      table.concat(actualTypes, ' '),
      table.concat(expectedSignatures, ' | ')
   )
end

-- Return the signatures that apply to `callForm` ('method' or 'function'), as a list for each function name.
local function loadSignatures(callForm)
   local signaturesByName = {}
   for names, elementTypes, text in require('faultcage.signatures'):gmatch('([^|]+)| (%a+) *| ([^\n]+)') do
      local requiredForm = text:match('^(%a+):')
      if not requiredForm or requiredForm == callForm then
         local parameters = parseParameters(text, callForm)
         local overloads = listOverloads(parameters)
         for name, kernelName in names:gmatch('(%w+)>?(%w*)') do
            if kernelName == '' then
               kernelName = name
            end
            signaturesByName[name] = signaturesByName[name] or {}
            table.insert(signaturesByName[name], {
               kernelName = kernelName,
               elementTypes = elementTypes,
               text = text,
               parameters = parameters,
               overloads = overloads,
            })
         end
      end
   end
   return signaturesByName
end

for name, signatures in pairs(loadSignatures('method')) do
   local function callMethod(...)
      local args, argumentCount = { ... }, select('#', ...)
      local tensorType =
         checkCondition(getTensorState(args[1]), '%s expects a tensor as its first argument', name).tensorType
      local signature, overload = findOverload(signatures, tensorType, args, argumentCount)
      if not signature then
         raiseInvalidArguments(name, signatures, args, argumentCount)
      end
      return invokeKernel(signature, overload, tensorType, args)
   end
   for _, tensorType in ipairs(tensorTypes.all) do
      if supportsType(signatures[1], tensorType) then
         tensorType.Tensor[name] = callMethod
      end
   end
end

local functions = {}
for name, signatures in pairs(loadSignatures('function')) do
   -- The call's tensor type is that of the first tensor for which a signature matches. The default type is tried last.
   functions[name] = function(...)
      local args, argumentCount = { ... }, select('#', ...)
      for i = 1, argumentCount + 1 do
         local value = args[i]
         if i > argumentCount then
            value = torch.Tensor()
         elseif type(value) == 'table' then
            value = value[1]
         end
         local tensor = getTensorState(value)
         if tensor then
            local signature, overload = findOverload(signatures, tensor.tensorType, args, argumentCount)
            if signature then
               return invokeKernel(signature, overload, tensor.tensorType, args)
            end
         end
      end
      raiseInvalidArguments(name, signatures, args, argumentCount)
   end
end

return functions
