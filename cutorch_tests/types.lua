-- The device's tensor types, and random data that each of them represents exactly.
local array = require 'cutorch_tests.array'

local Type = {}
Type.__index = Type

local types = { all = {}, floats = {}, integers = {}, signed = {} }

-- `significandBits` and `minNormal` are set for floating-point types only.
local DEFINITIONS = {
   { name = 'Byte', elementSize = 1, isUnsigned = true },
   { name = 'Char', elementSize = 1 },
   { name = 'Short', elementSize = 2 },
   { name = 'Int', elementSize = 4 },
   { name = 'Long', elementSize = 8 },
   { name = 'Float', elementSize = 4, significandBits = 24, minNormal = 2 ^ -126, cudaName = 'Cuda' },
   { name = 'Double', elementSize = 8, significandBits = 53, minNormal = 2 ^ -1022 },
   { name = 'Half', elementSize = 2, significandBits = 11, minNormal = 2 ^ -14 },
}

for index, tensorType in ipairs(DEFINITIONS) do
   tensorType.index = index
   tensorType.cudaName = tensorType.cudaName or 'Cuda' .. tensorType.name
   tensorType.isFloat = tensorType.significandBits ~= nil
   tensorType.Tensor, tensorType.Storage =
      torch[tensorType.cudaName .. 'Tensor'], torch[tensorType.cudaName .. 'Storage']
   types[tensorType.name] = setmetatable(tensorType, Type)
   if tensorType.name ~= 'Half' or cutorch.hasHalf then
      table.insert(types.all, tensorType)
      if tensorType.isFloat then
         table.insert(types.floats, tensorType)
      else
         table.insert(types.integers, tensorType)
      end
      if not tensorType.isUnsigned then
         table.insert(types.signed, tensorType)
      end
   end
end

function types.truncateNumber(x)
   if x < 0 then
      return math.ceil(x)
   end
   return math.floor(x)
end

-- Return `x` converted to this type: floats round to nearest; integers truncate, and wrap as in C.
function Type:convertValue(x)
   if self.isFloat then
      if math.abs(x) < self.minNormal then
         return 0
      end -- Devices may flush subnormal numbers.
      if self.elementSize == 8 then
         return x
      end
      local fraction, exponent = math.frexp(x)
      local significand = math.floor(fraction * 2 ^ self.significandBits + 0.5)
      return math.ldexp(significand, exponent - self.significandBits)
   end
   if self.elementSize == 8 then
      return types.truncateNumber(x)
   end
   local valueCount = 256 ^ self.elementSize
   local minValue = -valueCount / 2
   if self.isUnsigned then
      minValue = 0
   end
   return (types.truncateNumber(x) - minValue) % valueCount + minValue
end

-- Return a random value from `low` to `high`: by default within 2 of zero for floats, and within 9 for integers.
function Type:drawScalar(low, high)
   if not high then
      if self.isFloat then
         high = 2
      else
         high = 9
      end
   end
   low = low or -high
   if self.isFloat then
      return self:convertValue(low + (high - low) * math.random())
   end
   if self.isUnsigned then
      low = math.max(0, low)
   end
   return math.random(low, high)
end

function Type:drawArray(size, low, high)
   return self:assignType(array.new(size, function()
      return self:drawScalar(low, high)
   end))
end

-- Give the array `values` this type, which overrides the type under test. Masks and indices need that.
function Type:assignType(values)
   values.type = self
   return values
end

-- Return a size with three different extents, so that swapping two dimensions changes the result.
function types.drawSmallSize()
   return { 2, math.random(3, 4), math.random(5, 7) }
end

-- Iterate over (type, size): each of `typeList` at a small size, then Float at a size that needs several thread blocks.
function types.iterateCases(typeList)
   local caseIndex = 0
   return function()
      caseIndex = caseIndex + 1
      if typeList[caseIndex] then
         return typeList[caseIndex], types.drawSmallSize()
      end
      if caseIndex == #typeList + 1 then
         return types.Float, { 3, 11, math.random(33, 37) }
      end
   end
end

return types
