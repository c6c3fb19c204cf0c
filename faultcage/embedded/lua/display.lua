-- String formatting of tensors, storages and tables.
local tensorTypes = require 'faultcage.tensor_types'

local display = {}

-- Append one line to `lines` for each innermost list of `values`. `indexPrefix` holds the enclosing indices.
local function appendRows(values, lines, indexPrefix)
   if type(values[1]) ~= 'table' then
      local cells = {}
      for i, value in ipairs(values) do
         cells[i] = ('%10.6g'):format(value)
      end
      return table.insert(lines, table.concat(cells, ' '))
   end
   if indexPrefix ~= '' and type(values[1][1]) ~= 'table' then
      table.insert(lines, '(' .. indexPrefix .. '.,.) =')
   end
   for i, nestedValue in ipairs(values) do
      appendRows(nestedValue, lines, indexPrefix .. i .. ',')
   end
end

local function formatTensorOrStorage(object)
   local sizes
   if tensorTypes.getTensorState(object) then
      sizes = object:size():totable()
   else
      sizes = { object:size() }
   end
   local lines = {}
   if #sizes == 0 then
      return ('[%s with no dimension]\n'):format(torch.type(object))
   end
   appendRows(object:totable(), lines, '')
   return ('%s\n[%s of size %s]\n'):format(table.concat(lines, '\n'), torch.type(object), table.concat(sizes, 'x'))
end

for _, tensorType in ipairs(tensorTypes.all) do
   tensorType.Tensor.__tostring, tensorType.Storage.__tostring = formatTensorOrStorage, formatTensorOrStorage
end

local MAX_DEPTH = 5

local function formatValue(value, depth)
   if type(value) ~= 'table' or getmetatable(value) or depth > MAX_DEPTH then
      return tostring(value)
   end
   local lines = { '{' }
   for key, nestedValue in pairs(value) do
      table.insert(lines, ('%s%s : %s'):format(('  '):rep(depth), tostring(key), formatValue(nestedValue, depth + 1)))
   end
   return table.concat(lines, '\n') .. '\n' .. ('  '):rep(depth - 1) .. '}'
end

-- Like the `print` of `th`, this prints the contents of tables.
function display.printValues(...)
   local parts = {}
   for i = 1, select('#', ...) do
      parts[i] = formatValue((select(i, ...)), 1)
   end
   io.stdout:write(table.concat(parts, '\t'), '\n')
end

return display
