-- Functions of one tensor. NAME1 works in place; NAME2 writes to another tensor.
local array = require 'cutorch_tests.array'
local check = require 'cutorch_tests.check'
local types = require 'cutorch_tests.types'

local tests = {}

local function getSign(x)
   if x > 0 then
      return 1
   end
   if x < 0 then
      return -1
   end
   return 0
end

-- Round as C does. NumPy and CUDA's rint round halves to the nearest even integer.
local function roundHalfAwayFromZero(x)
   local truncated = types.truncateNumber(x)
   if math.abs(x - truncated) >= 0.5 then
      return truncated + getSign(x)
   end
   return truncated
end

-- The second factor cancels the rounding of 1 + x, which would dominate for a small x.
local function computeLog1p(x)
   if 1 + x == 1 then
      return x
   end
   return math.log(1 + x) * (x / ((1 + x) - 1))
end

local ROUNDING_BOUNDARIES = { 0, 0.5, -0.5, 1.5, -1.5, 2.5, -2.5, 3, -3 }

-- Each case is {reference function, lowest input, highest input}.
-- `specialInputs` lists inputs that random data would miss.
local UNARY_CASES = {
   abs = { math.abs, -100, 100, isExact = true, types = types.all, specialInputs = { 0 } },
   sign = { getSign, -100, 100, isExact = true, types = types.all, specialInputs = { 0, 1 } },
   neg = {
      function(x)
         return -x
      end,
      -100,
      100,
      isExact = true,
      specialInputs = { 0 },
   },
   ceil = { math.ceil, -100, 100, isExact = true, specialInputs = ROUNDING_BOUNDARIES },
   floor = { math.floor, -100, 100, isExact = true, specialInputs = ROUNDING_BOUNDARIES },
   round = { roundHalfAwayFromZero, -100, 100, isExact = true, specialInputs = ROUNDING_BOUNDARIES },
   trunc = { types.truncateNumber, -100, 100, isExact = true, specialInputs = ROUNDING_BOUNDARIES },
   frac = {
      function(x)
         return x - types.truncateNumber(x)
      end,
      -100,
      100,
      isExact = true,
      specialInputs = ROUNDING_BOUNDARIES,
   },
   cinv = {
      function(x)
         return 1 / x
      end,
      0.01,
      8,
      specialInputs = { -4, -0.375, 0 },
   },
   sqrt = { math.sqrt, 0, 100, specialInputs = { 0, 1 } },
   rsqrt = {
      function(x)
         return 1 / math.sqrt(x)
      end,
      0.01,
      100,
      specialInputs = { 1, 0 },
   },
   exp = { math.exp, -8, 8, specialInputs = { 0 } },
   log = { math.log, 0.001, 20, specialInputs = { 1, 0 } },
   log1p = { computeLog1p, -0.9, 20, specialInputs = { 0, 1e-4 } },
   sigmoid = {
      function(x)
         return 1 / (1 + math.exp(-x))
      end,
      -8,
      8,
      specialInputs = { 0, 200 },
   },
   sin = { math.sin, -7, 7, specialInputs = { 0 } },
   cos = { math.cos, -7, 7, specialInputs = { 0 } },
   tan = { math.tan, -1.5, 1.5, specialInputs = { 0, 2, -4 } },
   asin = { math.asin, -1, 1, specialInputs = { 0, 1, -1 } },
   acos = { math.acos, -1, 1, specialInputs = { 0, 1, -1 } },
   atan = { math.atan, -20, 20, specialInputs = { 0 } },
   sinh = { math.sinh, -8, 8, specialInputs = { 0 } },
   cosh = { math.cosh, -8, 8, specialInputs = { 0 } },
   tanh = { math.tanh, -4, 4, specialInputs = { 0, 200, -200 } },
}

local function createUnaryTest(name, forms)
   local case = UNARY_CASES[name]
   local computeReference, low, high = unpack(case)
   return function()
      for tensorType, size in types.iterateCases(case.types or types.floats) do
         local x = tensorType:drawArray(size, low, high)
         for n, value in ipairs(case.specialInputs) do
            x[n] = tensorType:convertValue(value)
         end
         local expected = array.mapElements(computeReference, x)
         if not case.isExact then
            array.markApproximate(expected)
         end
         check.kernel(tensorType, name, forms, { x }, expected)
      end
   end
end

-- These have a single test, which covers every form. The name atan2 belongs to the function of two tensors.
local SINGLE_TEST_NAMES = { abs = 'abs1', atan = 'atan1', rsqrt = 'rsqrt' }

for name in pairs(UNARY_CASES) do
   if SINGLE_TEST_NAMES[name] then
      tests[SINGLE_TEST_NAMES[name]] = createUnaryTest(name, 'inplace result functional resized')
   else
      tests[name .. '1'] = createUnaryTest(name, 'inplace')
      tests[name .. '2'] = createUnaryTest(name, 'result functional resized')
   end
end

-- The sign of zero is zero, including in unsigned types.
function tests.sign3()
   for tensorType, size in types.iterateCases(types.all) do
      local x = tensorType:drawArray(size, -1, 1)
      for n = 1, #x, 2 do
         x[n] = 0
      end
      check.kernel(tensorType, 'sign', 'inplace functional', { x }, array.mapElements(getSign, x))
   end
end

return tests
