-- The `torch` table: classes, types, the host's generator, and the functions of the other modules.
local tensorTypes = require 'faultcage.tensor_types'
local runtime = require 'faultcage.runtime'
local Tensor = require 'faultcage.tensor'
require 'faultcage.operators'

local python = runtime.python
local checkCondition = runtime.checkCondition
local toInteger = runtime.toInteger
local torch = { embedded = {} }

-- Classes

local classes, constructors = {}, {}

-- Register the class with the metatable `methods`, and store its constructor table in `module` (by default, the table
-- that the class name's prefix names). The constructor table is callable, and forwards reads and writes to `methods`.
local function registerClass(methods, module)
   local name = methods.__typename
   checkCondition(not classes[name], '%s has been already assigned a factory', name)
   local packageName, shortName = name:match('^(.*)%.(.*)$')
   if not module then
      if packageName == 'torch' then
         module = torch
      else
         module = checkCondition(_G[packageName or '_G'], '%s names no global table', name)
      end
   end
   classes[name] = methods
   constructors[name] = setmetatable({}, {
      __index = methods,
      __newindex = methods,
      __typename = name,
      __call = function(_, ...)
         return methods.new(...)
      end,
   })
   module[shortName or name] = constructors[name]
end

function torch.class(name, parentName, module)
   if type(parentName) == 'table' then
      parentName, module = nil, parentName
   end
   local parent = parentName and checkCondition(classes[parentName], 'unknown parent class %s', parentName)
   local methods = setmetatable({ __typename = name }, parent)
   methods.__index = methods
   function methods.new(...)
      local self = setmetatable({}, methods)
      if self.__init then
         self:__init(...)
      end
      return self
   end
   registerClass(methods, module)
   return methods, parent
end

function torch.typename(value)
   local methods = getmetatable(value)
   if type(methods) ~= 'table' then
      return nil
   end
   local name = rawget(methods, '__typename')
   if name and classes[name] == methods then
      return name
   end
   return nil
end

function torch.type(value)
   return torch.typename(value) or type(value)
end

function torch.getmetatable(name)
   return classes[name]
end

function torch.getconstructortable(name)
   return constructors[name]
end

function torch.isTensor(value)
   return tensorTypes.getTensorState(value) ~= nil
end

function torch.isStorage(value)
   return tensorTypes.getStorageState(value) ~= nil
end

function torch.totable(value)
   return value:totable()
end

-- Register the classes and conversion methods of the types in `family`, such as `torch.IntTensor` and `x:int()`.
function tensorTypes.registerFamily(family)
   for _, tensorType in pairs(family) do
      registerClass(tensorType.Tensor)
      registerClass(tensorType.Storage)
      local function convertTensor(self)
         return self:type(tensorType.Tensor.__typename)
      end
      local methodName = tensorType.name:gsub('^.', string.lower)
      for _, sourceType in ipairs(tensorTypes.all) do
         sourceType.Tensor[methodName] = convertTensor
      end
   end
end

function torch.setdefaulttensortype(name)
   checkCondition(
      constructors[name] and name:find('Tensor$'),
      '<%s> is not a string describing a tensor type',
      tostring(name)
   )
   torch.Tensor, torch.Storage = constructors[name], constructors[name:gsub('Tensor$', 'Storage')]
end

function torch.getdefaulttensortype()
   return torch.Tensor.__typename
end

tensorTypes.registerFamily(tensorTypes.host)
torch.setdefaulttensortype('torch.DoubleTensor')

-- Functions

local functions = require 'faultcage.dispatch'
for name, mathFunction in pairs(functions) do
   torch[name] = mathFunction
end

for name in ('view viewAs expand expandAs squeeze permute split chunk numel'):gmatch('%S+') do
   torch[name] = Tensor[name]
end

-- These also work on a plain number.
for name in
   ([[abs log log1p exp sqrt rsqrt sigmoid sin cos tan asin acos atan sinh cosh tanh
               ceil floor round trunc frac]]):gmatch('%S+')
do
   torch[name] = function(...)
      if type((...)) ~= 'number' then
         return functions[name](...)
      end
      return functions[name](torch.DoubleTensor { ... })[1]
   end
end

-- Without a tensor to fill, the samplers return one number. These two bypass the kernels, because tests call them in
-- tight loops.
local scalarSamplers = {
   uniform = function(low, high)
      low, high = low or 0, high or 1
      return python.drawUint32() * 2 ^ -32 * (high - low) + low
   end,
   random = function(low, high)
      if not low then
         return python.drawUint32()
      end
      if not high then
         low, high = 1, low
      end
      low, high = toInteger(low), toInteger(high)
      checkCondition(high >= low, 'upper bound must be larger than lower bound')
      return python.drawUint32() % (high + 1 - low) + low
   end,
}
for name in ('uniform random normal logNormal cauchy exponential bernoulli geometric'):gmatch('%S+') do
   local sampleScalar = scalarSamplers[name]
      or function(...)
         return functions[name](torch.DoubleTensor(1), ...)[1]
      end
   torch[name] = function(...)
      if torch.isTensor((...)) then
         return functions[name](...)
      end
      return sampleScalar(...)
   end
end

function torch.manualSeed(seed)
   python.callGenerator(false, 'set_seed', toInteger(seed))
end

function torch.initialSeed()
   return python.callGenerator(false, 'get_initial_seed')
end

function torch.seed()
   torch.manualSeed(python.generateSeed())
   return torch.initialSeed()
end

function torch.getnumthreads()
   return 1
end

function torch.setnumthreads() end

local UNSUPPORTED_MATH_FUNCTIONS = [[
   bhistc bitand bitor bitxor cbitand cbitor cbitxor cfmod clshift cmod conv2 conv3 cremainder crshift fmod histc
   kthvalue logspace lshift match median mod mode nonzero remainder rshift tril triu xcorr2 xcorr3
]]
for _, tensorType in ipairs(tensorTypes.all) do
   runtime.defineUnsupported(tensorType.Tensor, 'Tensor.', UNSUPPORTED_MATH_FUNCTIONS .. ' data cdata')
end

runtime.defineUnsupported(torch, 'torch.', UNSUPPORTED_MATH_FUNCTIONS .. [[
   eig gels geqrf gesv orgqr ormqr potrf potri potrs pstrf qr svd symeig trtrs
   CmdLine DiskFile Generator MemoryFile PipeFile Timer deserialize getRNGState isTypeOf load pointer save serialize
   setRNGState test tic toc
]])

require('faultcage.tester')(torch)

return torch
