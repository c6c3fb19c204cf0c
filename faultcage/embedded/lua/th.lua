-- Prepares the Lua state, and returns the function that acts as the `th` command.
local pathsByModule, exports = ...

-- Compiled now, before any fork, and preloaded so that files in the current directory cannot shadow them.
for name, path in pairs(pathsByModule) do
   local chunk, errorMessage = loadfile(path)
   package.preload[name] = chunk or function()
      error(errorMessage, 0)
   end
end

package.loaded['faultcage.exports'] = exports
package.loaded.python, python = nil, nil
table.unpack = unpack

torch = require 'faultcage.torch'
package.loaded.torch = torch
package.preload.cutorch = require 'faultcage.cutorch'
print = require('faultcage.display').printValues

local USAGE = [=[
Usage: faultcage-th [options] [script.lua [arguments]]

Options:
  -l name        load a library
  -e statement   execute a statement
  -h, --help     print this help
]=]

local function reportUsageError(errorMessage)
   io.stderr:write('th: ', errorMessage, '\n', USAGE)
   return 2
end

local function addTraceback(errorMessage)
   return debug.traceback(tostring(errorMessage), 2)
end

-- Lua read these variables when the state was created, which may have been in another process.
local function getSearchPath(variableName, defaultPath)
   local path = os.getenv(variableName) or ';;'
   local expandedPath = path:gsub(';;', ';' .. defaultPath .. ';')
   return expandedPath:match('^;*(.-);*$')
end

return function(deviceType, ...)
   torch.embedded.device = deviceType
   package.path = getSearchPath('LUA_PATH', './?.lua;./?/init.lua')
   package.cpath = getSearchPath('LUA_CPATH', './?.so')
   io.stdout:setvbuf('line')
   local args, statements, argumentIndex = { ... }, {}, 1
   arg = { [0] = 'faultcage-th', ... }
   if #args == 0 then
      return reportUsageError('there is no interactive mode: give a script or -e')
   end

   while args[argumentIndex] and args[argumentIndex]:sub(1, 1) == '-' do
      local option = args[argumentIndex]
      local optionLetter, value = option:match('^%-([le])(.*)')
      if option == '-h' or option == '--help' then
         io.write(USAGE)
         return 0
      elseif not optionLetter then
         return reportUsageError('unrecognized flag ' .. option)
      elseif value == '' then
         argumentIndex = argumentIndex + 1
         value = args[argumentIndex]
         if not value then
            return reportUsageError(option .. ' needs a value')
         end
      end
      if optionLetter == 'e' then
         table.insert(statements, value)
      else
         local ok, errorMessage = xpcall(require, addTraceback, value)
         if not ok then
            io.write('could not load ', value, ', skipping\n', errorMessage, '\n')
         end
      end
      argumentIndex = argumentIndex + 1
   end

   for _, statement in ipairs(statements) do
      local chunk, errorMessage = loadstring(statement)
      local ok = false
      if chunk then
         ok, errorMessage = pcall(chunk)
      end
      if not ok then
         print(errorMessage)
         return 0 -- As the real `th` does: its exit code does not reflect an error in a statement.
      end
   end

   if args[argumentIndex] then
      arg = { [0] = args[argumentIndex], unpack(args, argumentIndex + 1) }
      local ok, errorMessage = xpcall(dofile, addTraceback, args[argumentIndex])
      if not ok then
         io.stderr:write('th: ', errorMessage, '\n')
         return 1
      end
   end
   return 0
end
