-- torch.Tester and torch.TestSuite, with Torch7's public methods, fields and report, and `tester:skip`.
local compare = require 'faultcage.compare'
local tensorTypes = require 'faultcage.tensor_types'
local runtime = require 'faultcage.runtime'

local checkCondition = runtime.checkCondition
local Tester = {}
local LINE_WIDTH = 80
local SKIP = {} -- The error value that ends a skipped test.

function Tester:__init()
   self.tests, self.disabledTests, self.skipped = {}, {}, {}
   self.errors, self.warnings, self._warningCount = {}, {}, {}
   self._currentTestName = ''
end

function Tester:setEarlyAbort(enabled)
   self.earlyAbort = enabled
end

function Tester:setRethrowErrors(enabled)
   self.rethrow = enabled
end

function Tester:setSummaryOnly(enabled)
   self.summaryOnly = enabled
end

-- Recording

-- Return `message`, preceded by the current test's name and followed by a traceback of the test's own frames.
local function addLocation(self, message)
   local lines = { self._currentTestName, message, 'stack traceback:' }
   for level = 2, math.huge do
      local frame = debug.getinfo(level, 'Slf')
      if not frame or frame.func == Tester._runTest then
         break
      end
      if runtime.isUserFrame(frame) then
         table.insert(lines, ('\t%s:%d'):format(frame.short_src, frame.currentline))
      end
   end
   return table.concat(lines, '\n')
end

function Tester:_warning(message)
   local name = self._currentTestName
   self._warningCount[name] = (self._warningCount[name] or 0) + 1
   table.insert(self.warnings, addLocation(self, message))
end

-- Count one assertion. `format` and `...` are formatted only on failure, because tests assert in tight loops.
local function recordAssertion(self, passed, message, format, ...)
   local name = self._currentTestName
   local counts = self.assertionFail
   if passed then
      counts = self.assertionPass
   end
   checkCondition(counts, 'an assertion was made outside a test')
   if not passed then
      local text = format:format(...)
      if message and message ~= '' then
         text = message .. '\n' .. text
      end
      if self.rethrow then
         runtime.raiseError('%s', text)
      end
      table.insert(self.errors, addLocation(self, text))
   end
   counts[name] = counts[name] + 1
   return not not passed
end

function Tester:skip(reason)
   self.skipped[self._currentTestName] = reason or 'skipped'
   error(SKIP)
end

-- Assertions

local function validateMessage(message, extraArgument)
   checkCondition(extraArgument == nil, 'Unexpected arguments passed to test function')
   checkCondition(not message or type(message) == 'string', 'message parameter must be a string')
   return message
end

-- Return the tolerance and the message from an assertion's optional arguments, which may be in either order.
local function parseToleranceAndMessage(defaultTolerance, first, second, extraArgument)
   if type(first) == 'string' then
      first, second = second, first
   end
   checkCondition(
      first == nil or (type(first) == 'number' and first >= 0),
      'a tolerance must be a number, and not negative'
   )
   return first or defaultTolerance, validateMessage(second, extraArgument)
end

function Tester:assert(condition, ...)
   if type(condition) ~= 'boolean' then
      self:_warning(':assert should only be used for boolean conditions.')
   end
   return recordAssertion(self, condition, validateMessage(...), 'BOOL violation condition=%s', condition)
end

function Tester:assertlt(a, b, ...)
   return recordAssertion(self, a < b, validateMessage(...), 'LT failed: %s >= %s', a, b)
end

function Tester:assertgt(a, b, ...)
   return recordAssertion(self, a > b, validateMessage(...), 'GT failed: %s <= %s', a, b)
end

function Tester:assertle(a, b, ...)
   return recordAssertion(self, a <= b, validateMessage(...), 'LE failed: %s > %s', a, b)
end

function Tester:assertge(a, b, ...)
   return recordAssertion(self, a >= b, validateMessage(...), 'GE failed: %s < %s', a, b)
end

function Tester:asserteq(a, b, ...)
   return recordAssertion(self, a == b, validateMessage(...), 'EQ failed: %s ~= %s', a, b)
end

function Tester:assertne(a, b, ...)
   return recordAssertion(self, a ~= b, validateMessage(...), 'NE failed: %s == %s', a, b)
end

function Tester:assertalmosteq(a, b, ...)
   local tolerance, message = parseToleranceAndMessage(1e-16, ...)
   return recordAssertion(
      self,
      math.abs(a - b) <= tolerance,
      message,
      'ALMOST_EQ failed: %s ~= %s with tolerance=%s',
      a,
      b,
      tolerance
   )
end

-- Each returns nil for equal values, or else a description of the difference.
local COMPARISON_FUNCTIONS = {
   General = function(_, ...)
      return compare.compareValues(...)
   end,
   Table = function(_, a, b, tolerance)
      checkCondition(type(a) == 'table' and type(b) == 'table', 'Both arguments should be tables')
      return compare.compareValues(a, b, tolerance)
   end,
   Tensor = function(self, a, b, tolerance)
      checkCondition(
         tensorTypes.getTensorState(a) and tensorTypes.getTensorState(b),
         'Both arguments should be tensors'
      )
      local difference = compare.compareTensors(a, b, tolerance, true)
      if not difference and not a:isSameSizeAs(b) then
         self:_warning('Tensors have the same content but different dimensions. Use :eq to tell them apart.')
      end
      return difference
   end,
}

for name, findDifference in pairs(COMPARISON_FUNCTIONS) do
   for suffix, expectEqual in pairs { Eq = true, Ne = false } do
      Tester['assert' .. name .. suffix] = function(self, a, b, ...)
         local tolerance, message = parseToleranceAndMessage(0, ...)
         local difference = findDifference(self, a, b, tolerance)
         return recordAssertion(
            self,
            (difference == nil) == expectEqual,
            message,
            '%s',
            difference or 'NE failed: the values are equal'
         )
      end
   end
end

Tester.eq, Tester.ne = Tester.assertGeneralEq, Tester.assertGeneralNe

-- Call `callback` like `pcall`, but let a skip propagate: it is not the error that an assertion expects.
local function callProtected(callback)
   local ok, errorValue = pcall(callback)
   if errorValue == SKIP then
      error(SKIP)
   end
   return ok, errorValue
end

function Tester:assertNoError(callback, ...)
   local ok, errorValue = callProtected(callback)
   return recordAssertion(self, ok, validateMessage(...), 'ERROR violation: err=%s', errorValue)
end

function Tester:assertErrorObj(callback, isExpectedError, ...)
   local ok, errorValue = callProtected(callback)
   return recordAssertion(
      self,
      not ok and isExpectedError(errorValue),
      validateMessage(...),
      'ERROR violation: err=%s',
      errorValue
   )
end

function Tester:assertError(callback, ...)
   return self:assertErrorObj(callback, function()
      return true
   end, ...)
end

function Tester:assertErrorMsg(callback, text, ...)
   return self:assertErrorObj(callback, function(errorValue)
      return errorValue == text
   end, ...)
end

function Tester:assertErrorPattern(callback, pattern, ...)
   return self:assertErrorObj(callback, function(errorValue)
      return tostring(errorValue):find(pattern)
   end, ...)
end

-- Test selection

local function toNameList(names)
   if type(names) == 'string' then
      return { names }
   end
   checkCondition(type(names) == 'table', 'Expecting a name or a list')
   return names
end

function Tester:add(test, name)
   if type(test) == 'table' then
      checkCondition(name == nil, 'A table of tests takes no name')
      if not test.__isTestSuite then
         self:_warning('Should use TestSuite rather than plain lua table')
      end
      for key, member in pairs(test.__tests or test) do
         checkCondition(type(member) ~= 'table', 'Nested sets of tests are not supported')
         self:add(member, key)
      end
      return self
   end
   checkCondition(type(test) == 'function', 'Only tables of functions and functions supported')
   name = name or 'unknown'
   local owner = self.tests
   if name == '_setUp' or name == '_tearDown' then
      owner = self
   end
   checkCondition(owner[name] == nil, 'Test with name %s already exists!', name)
   owner[name] = test
   return self
end

function Tester:disable(names)
   for _, name in ipairs(toNameList(names)) do
      self.disabledTests[name] = checkCondition(self.tests[name] ~= nil, "Unrecognized test '%s'", name)
   end
   return self
end

-- Return the sorted names of the tests that match any of `patterns`, or of all tests if `patterns` is nil.
local function selectTests(self, patterns)
   local selectedTests = self.tests
   if patterns then
      selectedTests = {}
      for _, pattern in ipairs(toNameList(patterns)) do
         local hasMatch = false
         for name in pairs(self.tests) do
            if string.match(name, pattern) then
               selectedTests[name] = true
               hasMatch = true
            end
         end
         checkCondition(hasMatch, "Couldn't find test '%s'", pattern)
      end
   end
   local names = {}
   for name in pairs(selectedTests) do
      table.insert(names, name)
   end
   table.sort(names, function(a, b)
      return tostring(a) < tostring(b)
   end)
   return names
end

-- Running

local function addTraceback(errorValue)
   if errorValue == SKIP then
      return SKIP
   end
   return debug.traceback(tostring(errorValue), 2)
end

-- Run the test `name` between its fixtures, and return its verdict.
function Tester:_runTest(name)
   if self.disabledTests[name] then
      return 'SKIP'
   end
   local ok, errorValue = true, nil
   if self._setUp then
      ok, errorValue = xpcall(self._setUp, addTraceback, name)
   end
   if ok then
      ok, errorValue = xpcall(self.tests[name], addTraceback)
   end
   if not ok and errorValue ~= SKIP then
      if self.rethrow then
         error(errorValue, 0)
      end
      self.testError[name] = 1
      table.insert(self.errors, ('%s\n Function call failed\n%s\n'):format(name, errorValue))
   end
   if self._tearDown then
      self._tearDown(name)
   end
   if self.testError[name] > 0 then
      return 'ERROR'
   end
   if self.assertionFail[name] > 0 then
      return 'FAIL'
   end
   if self.skipped[name] then
      return 'SKIP'
   end
   return 'PASS'
end

local function formatCount(count, noun)
   if count == 1 then
      return '1 ' .. noun
   end
   return ('%d %ss'):format(count, noun)
end

local function printSummary(self, names)
   -- Return the number of tests whose entry in `valuesByTest` is set and is not 0.
   local function countTestsIn(valuesByTest)
      local testCount = 0
      for _, name in ipairs(names) do
         if valuesByTest[name] and valuesByTest[name] ~= 0 then
            testCount = testCount + 1
         end
      end
      return testCount
   end
   self.countasserts = 0
   for _, name in ipairs(names) do
      self.countasserts = self.countasserts + self.assertionPass[name] + self.assertionFail[name]
   end
   io.write(
      ('Completed %s in %s with %s and %s'):format(
         formatCount(self.countasserts, 'assert'),
         formatCount(#names, 'test'),
         formatCount(countTestsIn(self.assertionFail), 'failure'),
         formatCount(countTestsIn(self.testError), 'error')
      )
   )
   if #self.warnings > 0 then
      io.write(' and ', formatCount(#self.warnings, 'warning'))
   end
   if countTestsIn(self.disabledTests) > 0 then
      io.write(' and ', countTestsIn(self.disabledTests), ' disabled')
   end
   if countTestsIn(self.skipped) > 0 then
      io.write(' and ', countTestsIn(self.skipped), ' skipped')
   end
   io.write('\n')
   if self.summaryOnly or #self.errors + #self.warnings == 0 then
      return
   end
   local separator = ('-'):rep(LINE_WIDTH) .. '\n'
   io.write(separator)
   for _, section in ipairs { self.errors, self.warnings } do
      for _, text in ipairs(section) do
         io.write(text, '\n', separator)
      end
   end
end

function Tester:run(patterns)
   local names, failed = selectTests(self, patterns), false
   self.assertionPass, self.assertionFail, self.testError, self.skipped = {}, {}, {}, {}
   for _, name in ipairs(names) do
      self.assertionPass[name], self.assertionFail[name], self.testError[name], self._warningCount[name] = 0, 0, 0, 0
   end
   io.write('Running ', formatCount(#names, 'test'), '\n')
   for testIndex, name in ipairs(names) do
      self._currentTestName = name
      local label = ('%' .. #tostring(#names) .. 'd/%d %s '):format(testIndex, #names, name)
      label = label .. ('.'):rep(LINE_WIDTH - 7 - #label)
      io.write(label, ' [WAIT]')
      io.flush()
      local verdict = self:_runTest(name)
      local skipReason = ''
      if self.skipped[name] then
         skipReason = ' ' .. self.skipped[name]
      end
      io.write('\r', label, ' [', verdict, ']', skipReason, '\n')
      failed = failed or verdict == 'FAIL' or verdict == 'ERROR'
      if failed and self.earlyAbort and testIndex < #names then
         io.write('Aborting on first error, not all tests have been executed\n')
         break
      end
   end
   printSummary(self, names)
   if failed then
      error('An error was found while running tests!', 0)
   end
   return 0
end

-- Create a torch.TestSuite: a table of tests that rejects duplicate names.
local function createTestSuite()
   local tests = {}
   return setmetatable({ __tests = tests, __isTestSuite = true }, {
      __index = tests,
      __newindex = function(_, name, test)
         checkCondition(tests[name] == nil, 'Test %s is already defined.', name)
         checkCondition(type(test) == 'function', 'Only functions are supported as members of a TestSuite')
         tests[name] = test
      end,
   })
end

return function(torch)
   local class = torch.class('torch.Tester')
   for name, method in pairs(Tester) do
      class[name] = method
   end
   torch.TestSuite = createTestSuite
end
