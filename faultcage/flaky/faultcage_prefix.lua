-- Loaded before a Torch7 library under `bisect commits`. The `th` that LuaRocks installs prepends its own directories to
-- LUA_PATH and LUA_CPATH, so this prepends the directories of the commit under test again.
package.path = os.getenv('FAULTCAGE_LUA_PATH') .. ';' .. package.path
package.cpath = os.getenv('FAULTCAGE_LUA_CPATH') .. ';' .. package.cpath
