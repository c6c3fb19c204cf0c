-- Shared by every other module: calls into Python, errors, and the current device.
local runtime = { python = {}, device = 1, kernelPeerAccess = false }

local RUNTIME_DIRECTORY = debug.getinfo(1, 'S').source:match('^(.*/)')

-- Return true if the stack frame `frame` runs Lua code from outside this runtime.
function runtime.isUserFrame(frame)
   return frame.currentline > 0 and frame.source:sub(1, #RUNTIME_DIRECTORY) ~= RUNTIME_DIRECTORY
end

-- Raise `message:format(...)` at the line of the innermost user frame, as a C function would.
function runtime.raiseError(message, ...)
   local level, frame = 1, nil
   repeat
      level = level + 1
      frame = debug.getinfo(level, 'Sl')
   until not frame or runtime.isUserFrame(frame)
   if not frame then
      level = 0
   end
   error(message:format(...), level)
end

-- Return `condition` if it is true, or else raise `message:format(...)`.
function runtime.checkCondition(condition, message, ...)
   if not condition then
      runtime.raiseError(message, ...)
   end
   return condition
end

-- Truncate the finite number `value` towards zero, as C does with a size or an index.
function runtime.toInteger(value)
   if type(value) ~= 'number' or value - value ~= 0 then
      runtime.raiseError('integer expected, got %s', tostring(value))
   end
   if value < 0 then
      return math.ceil(value)
   end
   return math.floor(value)
end

local function unwrapPythonResult(ok, ...)
   if not ok then
      runtime.raiseError('%s', ...)
   end
   return ...
end

for name, pythonFunction in pairs(require 'faultcage.exports') do
   runtime.python[name] = function(...)
      return unwrapPythonResult(pythonFunction(...))
   end
end

-- Define each of the space-separated `names` in `owner` as a function that raises an "is not covered" error.
function runtime.defineUnsupported(owner, prefix, names)
   for name in names:gmatch('%S+') do
      owner[name] = function()
         runtime.raiseError('%s%s is not covered by the embedded th', prefix, name)
      end
   end
end

return runtime
