-- Copies between layouts and types, and between the device, the host and Lua tables.
local array = require 'cutorch_tests.array'
local check = require 'cutorch_tests.check'
local layout = require 'cutorch_tests.layout'
local types = require 'cutorch_tests.types'

local tests = {}

local Float, reshape = types.Float, array.reshape

function tests.copyNoncontiguous()
   for tensorType, size in types.iterateCases(types.all) do
      local x = tensorType:drawArray(size, 10, 100)
      check.kernel(tensorType, 'copy', 'inplace', { tensorType:drawArray(size), x }, x)
      check.kernel(tensorType, 'clone', 'method', { x }, x)
   end
   local cube = Float:drawArray { 4, 4, 4 }
   local window = array.fromSubscripts({ 2, 3 }, function(subscripts)
      return array.getElement(cube, { subscripts[1] + 1, 3, subscripts[2] })
   end)
   check.expression(Float, 'x[{{2, 3}, 3, {1, 3}}]:contiguous()', { cube }, window)
   check.statement(
      Float,
      'x:copy(y:narrow(1, 2, 2):select(2, 3):narrow(2, 1, 3))',
      { Float:drawArray { 6 }, cube },
      reshape(window, { 6 })
   )
end

-- A copy pairs elements in row-major order, whatever the two shapes are.
function tests.copyRandomizedTest()
   local function drawSize()
      local size = {}
      for _, n in ipairs(array.drawPermutation(6)) do
         local factor, dim = ({ 1, 2, 2, 3, 3, 5 })[n], math.random(math.max(1, #size), #size + 1)
         size[dim] = (size[dim] or 1) * factor
      end
      return size
   end
   for _, tensorType in ipairs(types.all) do
      local target, source = tensorType:drawArray(drawSize()), tensorType:drawArray(drawSize(), 10, 100)
      check.kernel(tensorType, 'copy', 'inplace', { target, source }, reshape(source, target.size))
   end
end

-- More elements than 65,535, the largest 16-bit count, using strides of zero.
function tests.largeNoncontiguous()
   local x = Float:drawArray { 9, 1, 31 }
   local target = Float.Tensor(9, 240, 31):copy(layout.createTensor(Float, x, 'strided'):expand(9, 240, 31))
   local expected = array.new({ 9, 240, 31 }, function(n)
      return x[math.floor((n - 1) / (240 * 31)) * 31 + (n - 1) % 31 + 1]
   end)
   check.values(Float, target, expected, 'copy of an expanded tensor')
end

-- Return values of `sourceType` whose conversion to `targetType` is defined in C: narrowing an integer wraps it, and a
-- fraction is truncated, but a float outside the target's range is undefined.
local function getConvertibleValues(sourceType, targetType)
   local values = { 0, 1, 100, 127, 57 }
   if sourceType.isFloat then
      values[5] = 57.75
      if not targetType.isUnsigned then
         values[6] = -2.75
      end
   elseif not sourceType.isUnsigned then
      values[6] = -3
      if sourceType.elementSize > 1 then
         values[7] = 500
      end
   end
   if sourceType.elementSize == 8 and targetType.elementSize == 8 then
      values[#values + 1] = 2 ^ 40 + 1
   end
   return reshape(values, { 2, 4 })
end

local function getHostTypeName(tensorType)
   if tensorType == types.Half then
      return 'Float'
   end
   return tensorType.name
end

function tests.cudaTypeCopy()
   for _, sourceType in ipairs(types.all) do
      for _, targetType in ipairs(types.all) do
         local x, label = getConvertibleValues(sourceType, targetType), sourceType.name .. ' to ' .. targetType.name
         local source = layout.createTensor(sourceType, x, layout.names[(sourceType.index + targetType.index) % 3 + 1])
         local converted = source[(targetType.cudaName:gsub('^C', 'c'))](source)
         check.type(targetType, converted, label)
         check.values(targetType, converted, x, label)
         local hostTensor = source[getHostTypeName(targetType):lower()](source)
         check.equal(
            torch.type(hostTensor),
            'torch.' .. getHostTypeName(targetType) .. 'Tensor',
            label .. ' on the host'
         )
         check.values(targetType, hostTensor, x, label .. ' on the host')
         local fromHost = torch[getHostTypeName(sourceType) .. 'Tensor'](x):view(2, 4)
         check.values(
            targetType,
            layout.createTensor(targetType, array.createFilled(x.size, 7), 'transposed'):copy(fromHost),
            x,
            'host ' .. label
         )
      end
   end
end

local function formatList(list)
   return table.concat(list, ' ')
end

function tests.cudaStorageTypeCopy()
   for _, sourceType in ipairs(types.all) do
      for _, targetType in ipairs(types.all) do
         local x, label =
            getConvertibleValues(sourceType, targetType), sourceType.name .. ' storage to ' .. targetType.name
         local expected = formatList(array.mapElements(function(v)
            return targetType:convertValue(v)
         end, x))
         local source = sourceType.Storage(#x):copy(torch[getHostTypeName(sourceType) .. 'Storage'](x))
         check.equal(formatList(layout.readStorage(targetType.Storage(#x):copy(source))), expected, label)
         check.equal(
            formatList(torch[getHostTypeName(targetType) .. 'Storage'](#x):copy(source):totable()),
            expected,
            label .. ' on the host'
         )
      end
   end
end

local function formatNestedList(value)
   if type(value) ~= 'table' then
      return tostring(value)
   end
   return '{' .. formatList(array.new({ #value }, function(n)
      return formatNestedList(value[n])
   end)) .. '}'
end

function tests.tensorToTable()
   for _, tensorType in ipairs(types.all) do
      for _, name in ipairs(layout.names) do
         local x = tensorType:drawArray { 2, 3, 2 }
         local expected = array.new({ 2 }, function(i)
            return array.new({ 3 }, function(j)
               return { array.getElement(x, { i, j, 1 }), array.getElement(x, { i, j, 2 }) }
            end)
         end)
         check.equal(
            formatNestedList(layout.createTensor(tensorType, x, name):totable()),
            formatNestedList(expected),
            ('totable, %s, %s'):format(tensorType.name, name)
         )
      end
      check.equal(
         formatNestedList(tensorType.Tensor():totable()),
         '{}',
         'totable of an empty tensor, ' .. tensorType.name
      )
   end
end

function tests.storageToTable()
   for _, tensorType in ipairs(types.all) do
      local x = tensorType:drawArray { math.random(3, 12) }
      local storage = tensorType.Storage(#x)
      for n, value in ipairs(x) do
         storage[n] = value
      end
      check.equal(formatNestedList(storage:totable()), formatNestedList(x), 'totable, ' .. tensorType.name)
      check.equal(storage[#x], x[#x], 'last element, ' .. tensorType.name)
   end
end

return tests
