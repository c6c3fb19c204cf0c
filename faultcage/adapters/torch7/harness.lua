-- The harness for Torch7 tests: th harness.lua LIBRARY FUNCTION [MODULE...]
-- It handles the commands `list` and `run SEED NAME-IN-HEX` on the channel that faultcage.agent.channel describes.
local libraryName, functionName = arg[1], arg[2]
local commandsPath, repliesPath = os.getenv('FAULTCAGE_CHANNEL'):match('(%S+) (%S+)')
local commandStream, replyStream = assert(io.open(commandsPath, 'r')), assert(io.open(repliesPath, 'w'))
-- Unbuffered, so that a partial line of output is not lost if a test crashes.
io.stdout:setvbuf('no')

local function escapeCharacter(character)
   return ('\\u%04x'):format(character:byte())
end

local function encodeJsonString(text)
   return '"' .. tostring(text):gsub('[%c"\\]', escapeCharacter) .. '"'
end

-- Send one JSON object. `fields` is its members, without the braces.
local function sendReply(fields)
   replyStream:write('{', fields, '}\n')
   replyStream:flush()
end

-- Return the JSON members of a verdict. `testNotReached` is true if the test itself never started.
local function formatVerdict(outcome, message, assertionCount, testNotReached)
   return ('"outcome":"%s","message":%s,"asserts":%s,"unreached":%s'):format(
      outcome,
      encodeJsonString(message or ''),
      assertionCount or 'null',
      tostring(testNotReached or false)
   )
end

local originalRun

-- Load the library and the extra modules, and return the library's test function.
local function loadLibrary()
   require 'torch'
   originalRun = torch.Tester.run
   -- A library that runs its tests as it loads would run the known faults too.
   torch.Tester.run = function()
      return 0
   end
   for i = 3, #arg do
      require(arg[i])
   end
   -- In `th -lcunn -e "foo.test()"` the table may come from a module of another name.
   local module = nil
   if #arg > 2 then
      module = rawget(_G, libraryName)
   end
   if not module then
      module = require(libraryName)
   end
   for _, candidate in ipairs { rawget(_G, libraryName) or false, module } do
      if type(candidate) == 'table' and candidate[functionName] then
         return candidate[functionName]
      end
   end
   error(('%s has no function %s'):format(libraryName, functionName), 0)
end

local loaded, testFunction = pcall(loadLibrary)
if not loaded then
   print(testFunction)
   return sendReply(formatVerdict('error', testFunction, nil, true))
end

-- Call the library's test function with `...`, while `replacementRun` replaces torch.Tester.run.
local function callTestFunction(replacementRun, ...)
   local function interceptRun(tester)
      torch.Tester.run = originalRun -- a test may use a Tester of its own
      local ok, errorMessage = pcall(replacementRun, tester)
      torch.Tester.run = interceptRun
      if not ok then
         error(errorMessage, 0)
      end
      return 0
   end
   torch.Tester.run = interceptRun
   local ok, errorMessage = pcall(testFunction, ...)
   torch.Tester.run = originalRun
   return ok, errorMessage
end

local function listTests()
   local names = {}
   local ok, errorMessage = callTestFunction(function(tester)
      for name in pairs(tester.tests) do
         names[#names + 1] = encodeJsonString(name)
      end
   end)
   if not ok then
      return formatVerdict('error', errorMessage, nil, true)
   end
   return ('"names":[%s],"embedded":%s'):format(table.concat(names, ','), tostring(rawget(torch, 'embedded') ~= nil))
end

-- Wait for queued GPU work, so that an asynchronous fault is raised now. Return false if cutorch cannot synchronize.
local function synchronizeDevices()
   local cutorch = rawget(_G, 'cutorch')
   if type(cutorch) ~= 'table' then
      return false
   end
   local synchronizeFunction = cutorch.synchronizeAll or cutorch.synchronize
   if not synchronizeFunction then
      return false
   end
   synchronizeFunction()
   return true
end

-- Run the test `name` with the random seed `seed`, and return the JSON members of its verdict.
local function runTest(name, seed)
   math.randomseed(seed)
   torch.manualSeed(seed)
   local cutorch = rawget(_G, 'cutorch')
   if type(cutorch) == 'table' and cutorch.manualSeedAll then
      cutorch.manualSeedAll(seed)
   end
   -- Libraries that take no seed read one from the clock, before their tests start.
   local originalTime = os.time
   os.time = function(date)
      if not date then
         return seed
      end
      return originalTime(date) or seed
   end

   local pattern = '^' .. name:gsub('%p', '%%%0') .. '$'
   local testReached, failed, raised = false, false, false
   local assertionCount = 0
   local failureMessage, skipReason = nil, nil
   local ok, errorMessage = callTestFunction(function(tester)
      os.time = originalTime
      if not tester.tests[name] then
         return
      end
      local previousErrorCount = #tester.errors
      local completed, runError = pcall(originalRun, tester, pattern)
      testReached = true
      assertionCount = assertionCount + tester.assertionPass[name] + tester.assertionFail[name]
      failed = failed or tester.assertionFail[name] > 0 or #tester.errors > previousErrorCount
      if tester.testError[name] > 0 then
         raised, failureMessage = true, tester.errors[#tester.errors]
      elseif failed then
         failureMessage = failureMessage or tester.errors[previousErrorCount + 1]
      elseif not completed then
         raised, failureMessage = true, runError
      end
      if tester.disabledTests[name] then
         skipReason = 'disabled by its suite'
      else
         skipReason = (rawget(tester, 'skipped') or {})[name]
      end
   end, pattern, seed)
   os.time = originalTime

   local synchronizeOk, synchronizeResult = pcall(synchronizeDevices)
   if not synchronizeOk or not ok then
      if not synchronizeOk then
         errorMessage = synchronizeResult or errorMessage
      end
      print(errorMessage)
      return formatVerdict('error', failureMessage or errorMessage, assertionCount, not testReached)
   end
   if not testReached then
      return formatVerdict('error', libraryName .. ' has no test ' .. name, nil, true)
   end
   if raised then
      return formatVerdict('error', failureMessage, assertionCount)
   end
   if failed then
      return formatVerdict('fail', failureMessage, assertionCount)
   end
   local outcome
   if skipReason then
      outcome = 'skip'
   elseif assertionCount > 0 then
      outcome = 'pass'
   else
      outcome = 'no_asserts'
   end
   return formatVerdict(outcome, skipReason, assertionCount) .. ',"synchronised":' .. tostring(synchronizeResult)
end

sendReply('"ready":true')
for line in commandStream:lines() do
   local seed, hexName = line:match('^run (%d+) (%x+)$')
   if seed then
      local name = hexName:gsub('..', function(byte)
         return string.char(tonumber(byte, 16))
      end)
      local ok, result = pcall(runTest, name, tonumber(seed))
      if ok then
         sendReply(result)
      else
         sendReply(formatVerdict('error', result, nil, true))
      end
   elseif line == 'list' then
      sendReply(listTests())
   else
      break
   end
end
