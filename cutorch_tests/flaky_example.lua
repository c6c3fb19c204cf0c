-- A suite that is deliberately flaky, for the list `flaky`. It is not part of the kernel suite, and needs no GPU.
local tester
local suite = torch.TestSuite()

for _, name in ipairs { 'abs', 'ceil', 'cos', 'exp', 'floor', 'log', 'sin', 'sqrt', 'tan', 'tanh' } do
   suite[name] = function()
      local x = torch.uniform(0.5, 1)
      tester:assertalmosteq(torch[name](torch.Tensor { x })[1], math[name](x), 1e-5, name .. ' differs')
   end
end

-- The polluter: it does not restore the default type.
function suite.floatDefault()
   torch.setdefaulttensortype('torch.FloatTensor')
   tester:asserteq(torch.zeros(1):type(), 'torch.FloatTensor', 'the default type is not float')
end

-- Affected by the polluter: the tolerance always holds for doubles, and for about half of all floats.
function suite.roundTrip()
   local x = torch.uniform(1, 2)
   tester:assertalmosteq(torch.Tensor { x }[1], x, 3e-8, 'the value changed on its way through a tensor')
end

-- Determined by the seed: it ignores that the largest value may occur twice.
function suite.argmaxTies()
   local values = torch.rand(4):mul(8):floor()
   tester:asserteq(values:eq(values:max()):sum(), 1, 'the maximum is not unique')
end

-- Simulates a race condition: the outcome does not depend on the seed.
function suite.race()
   local randomDevice = assert(io.open('/dev/urandom', 'rb'))
   local isLate = randomDevice:read(1):byte() < 64
   randomDevice:close()
   tester:assert(not isLate, 'the result was read before the kernel had finished')
end

return {
   test = function(namePatterns, seed)
      torch.manualSeed(seed or os.time())
      tester = torch.Tester()
      tester:add(suite)
      return tester:run(namePatterns)
   end,
}
