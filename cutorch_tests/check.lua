-- Calls a kernel in each layout and calling form, and compares its result with one computed in plain Lua.
local array = require 'cutorch_tests.array'
local layout = require 'cutorch_tests.layout'
local types = require 'cutorch_tests.types'

local check = {} -- `check.tester` is set before each test.

-- CUDA's powf and tanf may be 4 ULPs from the correctly rounded result, which is itself rounded.
local TOLERANCE_ULPS = 5
local INITIAL_RESULT_VALUE = 77 -- The value of a result argument before the call.

function check.condition(condition, message)
   check.tester:assert(not not condition, message)
end

function check.equal(actual, expected, label)
   check.condition(actual == expected, ('%s: got %s, expected %s'):format(label, tostring(actual), tostring(expected)))
end

-- Return a description of the first difference between the arrays `actual` and `expected`, or nil.
local function findDifference(tensorType, actual, expected)
   local actualSize, expectedSize = table.concat(actual.size, 'x'), table.concat(expected.size, 'x')
   if actualSize ~= expectedSize then
      return ('size is [%s], expected [%s]'):format(actualSize, expectedSize)
   end
   local epsilon = nil
   if tensorType.isFloat and expected.scale then
      epsilon = TOLERANCE_ULPS * 2 ^ (1 - tensorType.significandBits)
   end
   for n = 1, #expected do
      local expectedValue = expected[n]
      if not tensorType.isFloat and #expected.size > 0 then
         expectedValue = tensorType:convertValue(expectedValue)
      end
      local tolerance = 0
      if epsilon then
         tolerance = epsilon * (math.abs(expectedValue) + expected.scale + tensorType.minNormal)
      end
      -- NaN fails both comparisons, and only the same infinity matches an infinite expected value.
      local matches = actual[n] == expectedValue
         or (tolerance < math.huge and math.abs(actual[n] - expectedValue) <= tolerance)
      if not matches then
         return ('element %d is %.17g, expected %.17g within %.3g'):format(
            n,
            actual[n] or 0 / 0,
            expectedValue,
            tolerance
         )
      end
   end
end

-- Compare `actual`, a tensor or a number, with the array `expected`: exactly, unless it is marked as approximate.
function check.values(tensorType, actual, expected, label)
   local difference = findDifference(expected.type or tensorType, layout.readTensor(actual), expected)
   check.condition(not difference, difference and label .. ': ' .. difference)
end

function check.type(tensorType, tensor, label)
   tensorType.typename = tensorType.typename or torch.type(tensorType.Tensor())
   check.equal(torch.type(tensor), tensorType.typename, label .. ': type')
end

-- Check that the storage in `snapshot` is unchanged. With `isWritten`, the tensor's own elements may change.
function check.storageUnchanged(snapshot, isWritten, label)
   local cellIndex = layout.findModifiedCell(snapshot, isWritten)
   check.condition(not cellIndex, cellIndex and ('%s: storage cell %d was overwritten'):format(label, cellIndex))
end

-- The calling forms. `destination` says which leading arguments receive the result.
local CALL_FORMS = {
   inplace = { destination = 'self' }, -- x:f(y)
   method = {}, -- r = x:f(y)
   view = { sharesStorage = true }, -- r = x:f(y), on the storage of x
   result = { destination = 'sized' }, -- r:f(x, y), where r has the result's size
   functional = { isFunction = true }, -- r = torch.f(x, y)
   resized = { isFunction = true, destination = 'empty' }, -- torch.f(r, x, y), where r is empty
}

-- Operands alternate between the two layouts of a pair, so that non-contiguous operands have different strides.
local LAYOUT_PAIRS = { { 'contiguous', 'contiguous' }, { 'transposed', 'strided' }, { 'strided', 'transposed' } }

-- Call `kernel` once in `form`, with the arrays in `arguments` converted to tensors in the layouts of `layoutPair`.
-- Check the results against `expectedResults`, and check that no other memory was modified.
local function checkCall(tensorType, label, kernel, form, layoutPair, arguments, expectedResults)
   label = ('%s, %s, %s'):format(label, tensorType.name, layoutPair[1])
   local callArguments, snapshots = {}, {}
   local function convertArgument(argument)
      local isArray = type(argument) == 'table' and argument[1] and type(argument.size) == 'table'
      if not isArray then
         return argument
      end
      local tensor, snapshot =
         layout.createTensor(argument.type or tensorType, argument, layoutPair[#snapshots % 2 + 1])
      snapshots[#snapshots + 1] = snapshot
      return tensor
   end
   for n, expected in ipairs(expectedResults) do
      local resultType = expected.type or tensorType
      if form.destination == 'sized' then
         callArguments[n] =
            convertArgument(resultType:assignType(array.createFilled(expected.size, INITIAL_RESULT_VALUE)))
      elseif form.destination == 'empty' then
         callArguments[n] = resultType.Tensor()
      end
   end
   local writtenTensorCount = #snapshots
   if form.destination == 'self' then
      writtenTensorCount = 1
   end
   for _, argument in ipairs(arguments) do
      callArguments[#callArguments + 1] = convertArgument(argument)
   end

   local results = { kernel(unpack(callArguments)) }
   for n, expected in ipairs(expectedResults) do
      local actual = results[n]
      if form.destination then
         actual = callArguments[n] or actual
      elseif #expected.size > 0 then
         check.type(expected.type or tensorType, actual, label)
      end
      local resultLabel = label
      if n > 1 then
         resultLabel = label .. ', result ' .. n
      end
      check.values(tensorType, actual, expected, resultLabel)
   end
   for n, snapshot in ipairs(snapshots) do
      check.storageUnchanged(snapshot, n <= writtenTensorCount, label .. ', tensor ' .. n)
   end
   if form.sharesStorage then
      snapshots[1].storage:fill(INITIAL_RESULT_VALUE)
      check.values(
         tensorType,
         results[1],
         array.createFilled(expectedResults[1].size, INITIAL_RESULT_VALUE),
         label .. ', after a write to its source'
      )
   end
end

local function getKernelFunction(name, form)
   if form.isFunction and torch[name] then
      return torch[name]
   end
   return function(self, ...)
      return self[name](self, ...)
   end
end

-- Check kernel `name` in the space-separated calling forms `formList`. `...` are the expected results.
-- Every type is tested in every layout and in every form. Float, at small sizes, is tested in every combination.
function check.kernel(tensorType, name, formList, arguments, ...)
   local expectedResults = { ... }
   local formNames = {}
   for formName in formList:gmatch('%a+') do
      formNames[#formNames + 1] = formName
   end
   local elementCount = #expectedResults[1]
   if type(arguments[1]) == 'table' then
      elementCount = #arguments[1]
   end
   local testsAllCombinations = tensorType == types.Float and elementCount < 200
   local callCount = math.max(#LAYOUT_PAIRS, #formNames)
   if testsAllCombinations then
      callCount = #LAYOUT_PAIRS * #formNames
   end

   for callIndex = 0, callCount - 1 do
      local formIndex = callIndex + tensorType.index
      if testsAllCombinations then
         formIndex = math.floor(callIndex / #LAYOUT_PAIRS)
      end
      local formName = formNames[formIndex % #formNames + 1]
      local form = CALL_FORMS[formName]
      local layoutPair = LAYOUT_PAIRS[callIndex % #LAYOUT_PAIRS + 1]
      local label = ('%s (%s)'):format(name, formName)
      checkCall(tensorType, label, getKernelFunction(name, form), form, layoutPair, arguments, expectedResults)
   end
end

-- Return a check function that compiles its `source` argument within `template`, and calls that in `form`.
local function createSourceCheck(template, form)
   return function(tensorType, source, arguments, ...)
      local compiledSource = assert(loadstring(template:format(source), source))
      for _, layoutPair in ipairs(LAYOUT_PAIRS) do
         checkCall(tensorType, source, compiledSource, form, layoutPair, arguments, { ... })
      end
   end
end

-- Like `check.kernel`, for Lua source over the arguments x, y and z. A statement stores its result in x.
check.expression = createSourceCheck('local x, y, z = ...; return %s', CALL_FORMS.method)
check.statement = createSourceCheck('local x, y, z = ...; %s', CALL_FORMS.inplace)
check.view = createSourceCheck('local x, y, z = ...; return %s', CALL_FORMS.view)

return check
