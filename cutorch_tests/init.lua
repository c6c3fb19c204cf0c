-- The kernel suite. `cutorch.test(names, seed)` calls the function that this module returns.
local check = require 'cutorch_tests.check'

local TEST_MODULES = {
   'unary',
   'pointwise',
   'reductions',
   'ordering',
   'blas',
   'indexing',
   'shapes',
   'copies',
   'random',
   'streams',
}

return function(namePatterns, seed)
   seed = seed or os.time()
   print('seed: ', seed)
   -- Most loops here are too short for JIT compilation to save time.
   if jit then
      jit.opt.start('hotloop=1000', 'hotexit=200')
   end
   local tester, suite = torch.Tester(), torch.TestSuite()
   for _, moduleName in ipairs(TEST_MODULES) do
      for name, test in pairs(require('cutorch_tests.' .. moduleName)) do
         suite[name] = function()
            -- Reseeding before each test gives it the same data whether it runs alone or with other tests.
            math.randomseed(seed)
            torch.manualSeed(seed)
            cutorch.manualSeedAll(seed)
            check.tester = tester
            test()
         end
      end
   end
   tester:add(suite)
   return tester:run(namePatterns)
end
