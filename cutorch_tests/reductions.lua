-- Sums, products, moments and norms: of an entire tensor, along a dimension, and cumulative.
local array = require 'cutorch_tests.array'
local check = require 'cutorch_tests.check'
local layout = require 'cutorch_tests.layout'
local types = require 'cutorch_tests.types'

local tests = {}

local markApproximate = array.markApproximate
local computeSum = array.computeSum

local function computeProduct(list)
   local total = 1
   for n = 1, #list do
      total = total * list[n]
   end
   return total
end

local function computeMean(list)
   return computeSum(list) / #list
end

local function computeVariance(list, biased)
   local mean = computeMean(list)
   local degreesOfFreedom = #list - 1
   if biased then
      degreesOfFreedom = #list
   end
   return computeSum(list, function(value)
      return (value - mean) ^ 2
   end) / degreesOfFreedom
end

local function computeNorm(list, p)
   if p == 0 then
      local nonzeroCount = 0
      for n = 1, #list do
         if list[n] ~= 0 then
            nonzeroCount = nonzeroCount + 1
         end
      end
      return nonzeroCount
   end
   return computeSum(list, function(value)
      return math.abs(value) ^ p
   end) ^ (1 / p)
end

local function reduceAlong(x, dim, reduceList, option)
   return array.mapLanes(dim, function(lane)
      return { reduceList(lane, option) }
   end, x)
end

-- Iterate over the dimensions to test: all of them for Float, and one for each other type.
local function iterateDimensions(tensorType)
   if tensorType == types.Float then
      return ipairs { 1, 2, 3 }
   end
   return ipairs { tensorType.index % 3 + 1 }
end

-- Multiples of 1/4 add exactly in any order, so a sum needs no tolerance and a missing element is detected.
local function drawAddends(tensorType, size)
   if not tensorType.isFloat then
      return tensorType:drawArray(size)
   end
   return array.new(size, function()
      local magnitude = math.random(1, 8) / 4
      if math.random(3) == 1 then
         return -magnitude
      end
      return magnitude
   end)
end

-- The product is exact too: the factors are 1 or -1, with few enough twos and threes that a byte does not overflow.
local function drawFactors(tensorType, size)
   local x = array.new(size, function()
      if tensorType.isUnsigned then
         return 1
      end
      return math.random(0, 1) * 2 - 1
   end)
   local largerFactors = { 3, 3, 2, 2, 2 }
   for n, index in ipairs(array.drawPermutation(#x, #largerFactors)) do
      x[index] = largerFactors[n]
   end
   return x
end

local REDUCTION_CASES = {
   sum = { reduceList = computeSum, drawInput = drawAddends },
   prod = { reduceList = computeProduct, drawInput = drawFactors },
   mean = { reduceList = computeMean, drawInput = drawAddends, isApproximate = true },
}

for name, case in pairs(REDUCTION_CASES) do
   local function applyTolerance(expected)
      if case.isApproximate then
         return markApproximate(expected)
      end
      return expected
   end
   tests[name] = function()
      for tensorType, size in types.iterateCases(types.all) do
         local x = case.drawInput(tensorType, size)
         -- The mean of an entire integer tensor is truncated by cutorch but not by Torch7.
         if name == 'mean' and not tensorType.isFloat then
            x[1] = x[1] + -computeSum(x) % #x
         end
         check.kernel(
            tensorType,
            name,
            'method functional',
            { x },
            applyTolerance(array.fromNumber(case.reduceList(x)))
         )
         if name == 'mean' and not tensorType.isFloat then
            x[1] = 1
         end
         for _, dim in iterateDimensions(tensorType) do
            check.kernel(
               tensorType,
               name,
               'method result functional resized',
               { x, dim },
               applyTolerance(reduceAlong(x, dim, case.reduceList))
            )
         end
      end
   end
end

local SCAN_CASES = {
   cumsum = {
      combineValues = function(a, b)
         return a + b
      end,
      drawInput = drawAddends,
   },
   cumprod = {
      combineValues = function(a, b)
         return a * b
      end,
      drawInput = drawFactors,
   },
}

for name, case in pairs(SCAN_CASES) do
   local function scanLane(lane)
      for n = 2, #lane do
         lane[n] = case.combineValues(lane[n - 1], lane[n])
      end
      return lane
   end
   tests[name] = function()
      for tensorType, size in types.iterateCases(types.all) do
         local x = case.drawInput(tensorType, size)
         for _, dim in iterateDimensions(tensorType) do
            -- The first dimension is the default.
            local arguments = { x }
            if dim > 1 then
               arguments = { x, dim }
            end
            check.kernel(tensorType, name, 'method result resized', arguments, array.mapLanes(dim, scanLane, x))
         end
      end
   end
end

local function computeStandardDeviation(list, biased)
   return math.sqrt(computeVariance(list, biased))
end

for name, reduceList in pairs { var = computeVariance, std = computeStandardDeviation } do
   tests[name] = function()
      for tensorType, size in types.iterateCases(types.floats) do
         -- Adjacent elements in every dimension differ widely, because one-pass formulas lose a small variance.
         local x = array.fromSubscripts(size, function(subscripts)
            return tensorType:drawScalar(0.5, 2) * (-1) ^ (subscripts[1] + subscripts[2] + subscripts[3])
         end)
         check.kernel(
            tensorType,
            name,
            'method functional',
            { x },
            markApproximate(array.fromNumber(reduceList(x)), math.sqrt(#x))
         )
         for _, dim in iterateDimensions(tensorType) do
            check.kernel(
               tensorType,
               name,
               'method resized',
               { x, dim },
               markApproximate(reduceAlong(x, dim, reduceList), size[dim])
            )
            check.kernel(
               tensorType,
               name,
               'result functional',
               { x, dim, true },
               markApproximate(reduceAlong(x, dim, reduceList, true), size[dim])
            )
         end
      end
   end
end

-- The rounding error of a sum of n positive terms grows about as the square root of n.
local function applyNormTolerance(expected, termCount)
   return markApproximate(expected, math.max(unpack(expected)) * math.sqrt(termCount))
end

function tests.norm()
   for tensorType, size in types.iterateCases(types.floats) do
      local x = tensorType:drawArray(size)
      x[2] = 0
      check.kernel(tensorType, 'norm', 'method', { x }, applyNormTolerance(array.fromNumber(computeNorm(x, 2)), #x))
      for p = 0, 3 do
         local dim = (p + tensorType.index) % 3 + 1
         check.kernel(
            tensorType,
            'norm',
            'functional',
            { x, p },
            applyNormTolerance(array.fromNumber(computeNorm(x, p)), #x)
         )
         check.kernel(
            tensorType,
            'norm',
            'method result resized',
            { x, p, dim },
            applyNormTolerance(reduceAlong(x, dim, computeNorm, p), size[dim])
         )
      end
   end
end

function tests.dist()
   for tensorType, size in types.iterateCases(types.floats) do
      local x, y = tensorType:drawArray(size), tensorType:drawArray(size)
      local difference = array.mapElements(function(a, b)
         return a - b
      end, x, y)
      check.kernel(
         tensorType,
         'dist',
         'method',
         { x, y },
         applyNormTolerance(array.fromNumber(computeNorm(difference, 2)), #x)
      )
      for _, p in ipairs { 1, 3 } do
         check.kernel(
            tensorType,
            'dist',
            'functional',
            { x, y, p },
            applyNormTolerance(array.fromNumber(computeNorm(difference, p)), #x)
         )
      end
   end
end

-- Slices whose norm exceeds `maxNorm` are scaled down to it; the others are unchanged.
function tests.renorm()
   for tensorType, size in types.iterateCases(types.floats) do
      for _, dim in iterateDimensions(tensorType) do
         local p, slices = dim, array.new({ size[dim] }, function()
            return {}
         end)
         local x = array.fromSubscripts(size, function(subscripts)
            local scale = 0.125
            if subscripts[dim] % 2 == 0 then
               scale = -1
            end
            local value = tensorType:convertValue(tensorType:drawScalar(1, 2) * scale)
            table.insert(slices[subscripts[dim]], value)
            return value
         end)
         local maxNorm = tensorType:convertValue((#slices[1]) ^ (1 / p) / 2)
         local norms = array.mapElements(function(slice)
            return computeNorm(slice, p)
         end, slices)
         local expected = array.fromSubscripts(size, function(subscripts)
            local value, sliceNorm = array.getElement(x, subscripts), norms[subscripts[dim]]
            if sliceNorm <= maxNorm then
               return value
            end
            -- Torch7 adds 1e-7 to the divisor, which is visible in double precision.
            return value * (maxNorm / (sliceNorm + 1e-7))
         end)
         check.kernel(
            tensorType,
            'renorm',
            'inplace result functional',
            { x, p, dim, maxNorm },
            markApproximate(expected, math.sqrt(#slices[1]))
         )
      end
   end
end

function tests.allAndAny()
   for _, size in ipairs { { 1 }, types.drawSmallSize(), { 37, 41 } } do
      for _, name in ipairs(layout.names) do
         for _, case in ipairs { { 2, 1 }, { 1, 0 }, { 0, 2 }, { 0, 0 } } do
            local x = array.createFilled(size, case[1])
            x[math.random(#x)] = case[2]
            local tensor, nonzeroCount = layout.createTensor(types.Byte, x, name), computeNorm(x, 0)
            local label = ('of %d elements, %d of them set, %s'):format(#x, nonzeroCount, name)
            check.equal(tensor:all(), nonzeroCount == #x, 'all ' .. label)
            check.equal(tensor:any(), nonzeroCount > 0, 'any ' .. label)
         end
      end
   end
end

return tests
