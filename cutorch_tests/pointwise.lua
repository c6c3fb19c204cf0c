-- Element-by-element arithmetic and comparisons of tensors and numbers.
local array = require 'cutorch_tests.array'
local check = require 'cutorch_tests.check'
local layout = require 'cutorch_tests.layout'
local types = require 'cutorch_tests.types'

local tests = {}

local mapElements = array.mapElements
local markApproximate = array.markApproximate
local ALL_FORMS, OUT_OF_PLACE_FORMS = 'inplace result functional resized', 'result functional resized'

local function drawDivisors(tensorType, size)
   local y = tensorType:drawArray(size, 1, 4)
   if not tensorType.isUnsigned then
      for n = 1, #y, 2 do
         y[n] = -y[n]
      end
   end
   return y
end

local ADDITION_CASES = { add = { sign = 1, operator = 'x + y' }, csub = { sign = -1, operator = 'x - y' } }

for name, case in pairs(ADDITION_CASES) do
   tests[name] = function()
      for tensorType, size in types.iterateCases(types.all) do
         local x, y, scalar = tensorType:drawArray(size), tensorType:drawArray(size), tensorType:drawScalar(2, 3)
         local function computeExpected(scale, other)
            return markApproximate(
               mapElements(function(a, b)
                  return a + case.sign * scale * (b or 1)
               end, x, other),
               4
            )
         end
         check.kernel(tensorType, name, 'inplace functional', { x, scalar }, computeExpected(scalar))
         check.kernel(tensorType, name, ALL_FORMS, { x, y }, computeExpected(1, y))
         check.kernel(tensorType, name, 'inplace result', { x, scalar, y }, computeExpected(scalar, y))
         if tensorType == types.Double then
            check.expression(tensorType, case.operator, { x, y }, computeExpected(1, y))
         end
      end
   end
end

function tests.cmul()
   for tensorType, size in types.iterateCases(types.all) do
      local x, y, scalar = tensorType:drawArray(size), tensorType:drawArray(size), tensorType:drawScalar(2, 3)
      check.kernel(
         tensorType,
         'cmul',
         ALL_FORMS,
         { x, y },
         markApproximate(mapElements(function(a, b)
            return a * b
         end, x, y))
      )
      check.kernel(
         tensorType,
         'mul',
         'inplace functional',
         { x, scalar },
         markApproximate(mapElements(function(a)
            return a * scalar
         end, x))
      )
   end
end

-- Integer quotients are truncated towards zero, where NumPy's would be floored.
for name, forms in pairs { cdiv = 'inplace', cdiv3 = OUT_OF_PLACE_FORMS } do
   tests[name] = function()
      for tensorType, size in types.iterateCases(types.all) do
         local x, y, scalar = tensorType:drawArray(size), drawDivisors(tensorType, size), tensorType:drawScalar(2, 3)
         check.kernel(
            tensorType,
            'cdiv',
            forms,
            { x, y },
            markApproximate(mapElements(function(a, b)
               return a / b
            end, x, y))
         )
         check.kernel(
            tensorType,
            'div',
            forms,
            { x, scalar },
            markApproximate(mapElements(function(a)
               return a / scalar
            end, x))
         )
      end
   end
end

local ADDEND_FUNCTIONS = {
   addcmul = function(b, c)
      return b * c
   end,
   addcdiv = function(b, c)
      return b / c
   end,
}

for name, computeAddend in pairs(ADDEND_FUNCTIONS) do
   tests[name] = function()
      for tensorType, size in types.iterateCases(types.all) do
         local x, y, z, scalar =
            tensorType:drawArray(size),
            tensorType:drawArray(size),
            drawDivisors(tensorType, size),
            tensorType:drawScalar(2, 3)
         -- With integer quotients, it does not matter whether an integer kernel scales or divides first.
         if not tensorType.isFloat then
            y = mapElements(function(b, c)
               return b * c
            end, y, z)
         end
         local function computeExpected(scale)
            return markApproximate(
               mapElements(function(a, b, c)
                  return a + scale * computeAddend(b, c)
               end, x, y, z),
               4
            )
         end
         check.kernel(tensorType, name, 'inplace functional', { x, y, z }, computeExpected(1))
         check.kernel(tensorType, name, 'inplace result resized', { x, scalar, y, z }, computeExpected(scalar))
      end
   end
end

function tests.cpow()
   for tensorType, size in types.iterateCases(types.all) do
      local x, y = tensorType:drawArray(size, 1, 3), tensorType:drawArray(size, 0, 4)
      check.kernel(tensorType, 'cpow', ALL_FORMS, { x, y }, markApproximate(mapElements(math.pow, x, y)))
   end
end

for name, forms in pairs { pow1 = 'inplace', pow2 = OUT_OF_PLACE_FORMS } do
   tests[name] = function()
      for tensorType, size in types.iterateCases(types.floats) do
         -- A negative base requires an integer exponent.
         for _, case in ipairs {
            { tensorType:drawArray(size, 0.25, 3), tensorType:drawScalar(-3, 3) },
            { tensorType:drawArray(size), 3 },
         } do
            check.kernel(
               tensorType,
               'pow',
               forms,
               case,
               markApproximate(mapElements(function(a)
                  return a ^ case[2]
               end, case[1]))
            )
         end
      end
   end
end

function tests.powExponentTensor()
   for tensorType, size in types.iterateCases(types.floats) do
      local base, x = tensorType:drawScalar(1.5, 4), tensorType:drawArray(size)
      check.kernel(
         tensorType,
         'pow',
         OUT_OF_PLACE_FORMS,
         { base, x },
         markApproximate(mapElements(function(a)
            return base ^ a
         end, x))
      )
   end
end

function tests.atan2()
   for tensorType, size in types.iterateCases(types.floats) do
      local y, x = tensorType:drawArray(size), tensorType:drawArray(size)
      y[1], x[1], y[2], x[2] = 0, -1, -1, 0
      check.kernel(
         tensorType,
         'atan2',
         ALL_FORMS,
         { y, x },
         markApproximate(mapElements(math.atan2, y, x), tensorType.minNormal)
      )
   end
end

function tests.lerp()
   for tensorType, size in types.iterateCases(types.floats) do
      local x, y = tensorType:drawArray(size), tensorType:drawArray(size)
      for _, weight in ipairs { tensorType:drawScalar(0.1, 0.4), 1.5 } do
         local expected = markApproximate(
            mapElements(function(a, b)
               return a * (1 - weight) + b * weight
            end, x, y),
            4
         )
         check.kernel(tensorType, 'lerp', OUT_OF_PLACE_FORMS, { x, y, weight }, expected)
      end
   end
end

-- Each case is {types, lower bound, upper bound, calling forms}.
local CLAMP_CASES = {
   clamp1 = { types.signed, -1, 1, 'inplace' },
   clamp2 = { types.signed, -1, 1, OUT_OF_PLACE_FORMS },
   clamp3 = { types.all, 1, 3, 'inplace' },
   clamp4 = { types.all, 1, 3, OUT_OF_PLACE_FORMS },
}

for name, case in pairs(CLAMP_CASES) do
   tests[name] = function()
      local typeList, low, high, forms = unpack(case)
      for tensorType, size in types.iterateCases(typeList) do
         local x = tensorType:drawArray(size, low - 1, high + 1)
         x[1], x[2] = low - 1, high + 1
         local expected = mapElements(function(a)
            return math.max(low, math.min(high, a))
         end, x)
         check.kernel(tensorType, 'clamp', forms, { x, low, high }, expected)
      end
   end
end

for name, selectExtremum in pairs { cmax = math.max, cmin = math.min } do
   tests[name] = function()
      for tensorType, size in types.iterateCases(types.all) do
         local x, y = tensorType:drawArray(size), tensorType:drawArray(size)
         check.kernel(
            tensorType,
            name,
            ALL_FORMS,
            { x, y },
            mapElements(function(a, b)
               return selectExtremum(a, b)
            end, x, y)
         )
         check.kernel(
            tensorType,
            name,
            ALL_FORMS,
            { x, 1 },
            mapElements(function(a)
               return selectExtremum(a, 1)
            end, x)
         )
      end
   end
end

-- The result of each comparison when its left operand is less than, equal to or greater than the right one.
local COMPARISONS = {
   { name = 'lt', less = 1, equal = 0, greater = 0 },
   { name = 'le', less = 1, equal = 1, greater = 0 },
   { name = 'eq', less = 0, equal = 1, greater = 0 },
   { name = 'ne', less = 1, equal = 0, greater = 1 },
   { name = 'ge', less = 0, equal = 1, greater = 1 },
   { name = 'gt', less = 0, equal = 0, greater = 1 },
}

local function evaluateComparison(comparison, left, right)
   if left < right then
      return comparison.less
   end
   if left == right then
      return comparison.equal
   end
   return comparison.greater
end

local function checkEqual(tensorType, x)
   local tensor, other = layout.createTensor(tensorType, x, 'transposed'), array.reshape(x, x.size)
   check.equal(
      tensor:equal((layout.createTensor(tensorType, other, 'strided'))),
      true,
      'equal to its copy, ' .. tensorType.name
   )
   other[math.random(#other)] = 50
   check.equal(
      tensor:equal((layout.createTensor(tensorType, other, 'strided'))),
      false,
      'equal except for one element, ' .. tensorType.name
   )
end

for name, againstTensor in pairs { logicalValue = false, logicalTensor = true } do
   tests[name] = function()
      for _, tensorType in ipairs(types.all) do
         local size = types.drawSmallSize()
         local x = tensorType:drawArray(size, 0, 2)
         local y = array.createFilled(size, 1)
         local arguments = { x, 1 }
         if againstTensor then
            y = tensorType:drawArray(size, 0, 2)
            arguments = { x, y }
         end
         x[1], x[2], x[3] = 0, 1, 2
         y[1], y[2], y[3] = 1, 1, 1
         for _, comparison in ipairs(COMPARISONS) do
            local expected = mapElements(function(a, b)
               return evaluateComparison(comparison, a, b)
            end, x, y)
            -- A result argument has the operands' type, whereas a new result is a byte mask.
            if tensorType == types.Byte or tensorType == types.Double then
               check.kernel(tensorType, comparison.name, 'result', arguments, expected)
            end
            check.kernel(tensorType, comparison.name, 'method functional', arguments, types.Byte:assignType(expected))
         end
         if againstTensor then
            checkEqual(tensorType, x)
         end
      end
   end
end

function tests.fill()
   for tensorType, size in types.iterateCases(types.all) do
      local value = tensorType:drawScalar(10, 20)
      check.kernel(
         tensorType,
         'fill',
         'inplace',
         { tensorType:drawArray(size), value },
         array.createFilled(size, value)
      )
   end
   local oddNumbers = array.fromList { 3, 5, 7, 9, 11 }
   for _, tensorType in ipairs { types.Byte, types.Float, types.Double } do
      check.kernel(tensorType, 'range', 'result resized', { 3, 12, 2 }, oddNumbers)
      if tensorType.isFloat then
         check.kernel(tensorType, 'linspace', 'result resized', { 3, 11, 5 }, oddNumbers)
      end
   end
end

function tests.zero()
   for tensorType, size in types.iterateCases(types.all) do
      check.kernel(tensorType, 'zero', 'inplace', { tensorType:drawArray(size, 1, 9) }, array.createFilled(size, 0))
   end
end

for name, value in pairs { zeros = 0, ones = 1 } do
   tests[name] = function()
      for tensorType, size in types.iterateCases(types.all) do
         check.kernel(tensorType, name, 'result resized', size, array.createFilled(size, value))
      end
      local size, defaultType = types.drawSmallSize(), torch.getdefaulttensortype()
      torch.setdefaulttensortype(torch.type(torch.CudaTensor()))
      local ok, result = pcall(torch[name], unpack(size))
      torch.setdefaulttensortype(defaultType)
      assert(ok, result)
      check.type(types.Float, result, name .. ' of the default type')
      check.values(types.Float, result, array.createFilled(size, value), name .. ' of the default type')
   end
end

return tests
