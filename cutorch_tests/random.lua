-- Random numbers, checked against their distribution functions.
local array = require 'cutorch_tests.array'
local check = require 'cutorch_tests.check'
local layout = require 'cutorch_tests.layout'
local types = require 'cutorch_tests.types'

local tests = {}

local Float, reshape = types.Float, array.reshape

-- The probability that one comparison rejects a correct generator. No test makes more than 20 of them.
local FALSE_POSITIVE_RATE = 5e-11

-- The Dvoretzky-Kiefer-Wolfowitz bound on the gap between an empirical distribution function and the true one.
-- It holds at all points at once, and for discrete distributions too.
local function computeGapLimit(sampleCount)
   return math.sqrt(math.log(2 / FALSE_POSITIVE_RATE) / (2 * sampleCount))
end

-- Check the empirical distribution function of `samples` against `cdf` at each of `points`.
local function checkDistribution(samples, cdf, points, label)
   local maxGap, maxGapPoint = 0, nil
   for _, point in ipairs(points) do
      local countAtOrBelow = 0
      for n = 1, #samples do
         if samples[n] <= point then
            countAtOrBelow = countAtOrBelow + 1
         end
      end
      local gap = math.abs(countAtOrBelow / #samples - cdf(point))
      if not (gap <= maxGap) then
         maxGap, maxGapPoint = gap, point
      end
   end
   local gapLimit = computeGapLimit(#samples)
   check.condition(
      maxGap <= gapLimit,
      ('%s: P(X <= %s) is off by %.4f, over %.4f'):format(label, maxGapPoint or '', maxGap, gapLimit)
   )
end

local function checkSupport(samples, isInSupport, label)
   local invalidSample
   for n = 1, #samples do
      if not (math.abs(samples[n]) < math.huge and isInSupport(samples[n])) then
         invalidSample = samples[n]
      end
   end
   check.condition(not invalidSample, ('%s: drew %s'):format(label, tostring(invalidSample)))
end

-- Return `count` evenly spaced numbers from `low` to `high`.
local function createLinspace(low, high, count)
   return array.new({ count }, function(n)
      return low + (high - low) * (n - 1) / (count - 1)
   end)
end

-- Return the standard normal distribution function at `z`, within 1e-7: Abramowitz and Stegun, formula 26.2.17.
local function computeNormalCdf(z)
   local t = 1 / (1 + 0.2316419 * math.abs(z))
   local series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
   local tail = series * math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
   if z < 0 then
      return tail
   end
   return 1 - tail
end

local function acceptAnyValue()
   return true
end

local DISTRIBUTIONS = {
   uniform = {
      parameters = { -1.5, 2.5 },
      points = createLinspace(-1.25, 2.25, 15),
      cdf = function(x)
         return (x + 1.5) / 4
      end,
      isInSupport = function(x)
         return x >= -1.5 and x <= 2.5
      end,
   },
   normal = {
      parameters = { 1.5, 3 },
      points = createLinspace(-5.5, 8.5, 15),
      cdf = function(x)
         return computeNormalCdf((x - 1.5) / 3)
      end,
      isInSupport = acceptAnyValue,
   },
   -- The parameters are those of the logarithm.
   logNormal = {
      parameters = { 0.25, 0.5 },
      points = createLinspace(0.5, 4, 15),
      cdf = function(x)
         return computeNormalCdf((math.log(x) - 0.25) / 0.5)
      end,
      isInSupport = function(x)
         return x > 0
      end,
   },
   exponential = {
      parameters = { 2.5 },
      points = createLinspace(0.1, 1.5, 15),
      cdf = function(x)
         return 1 - math.exp(-2.5 * x)
      end,
      isInSupport = function(x)
         return x >= 0
      end,
   },
   cauchy = {
      parameters = { -1, 2 },
      points = createLinspace(-15, 13, 15),
      cdf = function(x)
         return 0.5 + math.atan((x + 1) / 2) / math.pi
      end,
      isInSupport = acceptAnyValue,
   },
   bernoulli = {
      parameters = { 0.3 },
      points = { 0 },
      cdf = function()
         return 0.7
      end,
      isInSupport = function(x)
         return x == 0 or x == 1
      end,
   },
   -- In Torch7 the parameter is the probability of continuing, whereas NumPy's is the probability of stopping.
   -- cutorch does not round the count down as Torch7 does, so only its integer part is checked.
   geometric = {
      parameters = { 0.7 },
      points = createLinspace(1.9999, 8.9999, 8),
      cdf = function(x)
         return 1 - 0.7 ^ math.floor(x)
      end,
      isInSupport = function(x)
         return x >= 1
      end,
   },
}

-- Kernels without a test of their own, each checked in the test of the related distribution.
local relatedChecks = {}

function relatedChecks.uniform()
   local samples = layout.readTensor(torch.rand(Float.Tensor(), 100, 80))
   checkSupport(samples, function(x)
      return x >= 0 and x <= 1
   end, 'rand')
   checkDistribution(samples, function(x)
      return x
   end, createLinspace(0.1, 0.9, 9), 'rand')
   samples = layout.readTensor(types.Int.Tensor(8000):random(3, 7))
   checkSupport(samples, function(x)
      return x >= 3 and x <= 7
   end, 'random')
   checkDistribution(samples, function(x)
      return (x - 2) / 5
   end, createLinspace(3, 7, 5), 'random')
end

function relatedChecks.normal()
   local samples = layout.readTensor(torch.randn(Float.Tensor(), 100, 80))
   checkSupport(samples, acceptAnyValue, 'randn')
   checkDistribution(samples, computeNormalCdf, createLinspace(-2, 2, 9), 'randn')
end

-- Each case is {type, layout, row count}.
local SAMPLE_CASES = { { Float, 'contiguous', 200 }, { types.Double, 'transposed', 50 }, { Float, 'strided', 50 } }

for name, distribution in pairs(DISTRIBUTIONS) do
   tests[name] = function()
      local allSamples, pairMaxima = {}, {}
      for _, case in ipairs(SAMPLE_CASES) do
         local tensorType, layoutName, rowCount = unpack(case)
         local label = ('%s, %s, %s'):format(name, tensorType.name, layoutName)
         local tensor, snapshot =
            layout.createTensor(tensorType, array.createFilled({ rowCount, 100 }, -77), layoutName)
         tensor[name](tensor, unpack(distribution.parameters))
         local samples = layout.readTensor(tensor)
         check.storageUnchanged(snapshot, true, label)
         checkSupport(samples, distribution.isInSupport, label)
         checkDistribution(samples, distribution.cdf, distribution.points, label)
         for n = 1, #samples do
            allSamples[#allSamples + 1] = samples[n]
         end
      end
      checkDistribution(allSamples, distribution.cdf, distribution.points, name .. ', all samples')
      -- If neighbours are independent, the larger of two has the square of the distribution function.
      for n = 1, #allSamples / 2 do
         pairMaxima[n] = math.max(allSamples[2 * n - 1], allSamples[2 * n])
      end
      checkDistribution(pairMaxima, function(x)
         return distribution.cdf(x) ^ 2
      end, distribution.points, name .. ', larger neighbour')
      if relatedChecks[name] then
         relatedChecks[name]()
      end
   end
end

local function drawNormalSamples()
   return table.concat(layout.readTensor(Float.Tensor(20):normal(0, 1)), ' ')
end

function tests.random_seed()
   local seed = math.random(2 ^ 30)
   cutorch.manualSeed(seed)
   check.equal(cutorch.initialSeed(), seed, 'initialSeed')
   local firstSamples = drawNormalSamples()
   check.condition(drawNormalSamples() ~= firstSamples, 'the generator did not advance')
   cutorch.manualSeed(seed + 1)
   check.condition(drawNormalSamples() ~= firstSamples, 'another seed gave the same numbers')
   cutorch.manualSeed(seed)
   check.equal(drawNormalSamples(), firstSamples, 'numbers from the same seed')
   local generatedSeed = cutorch.seed()
   firstSamples = drawNormalSamples()
   cutorch.manualSeed(generatedSeed)
   check.equal(drawNormalSamples(), firstSamples, 'numbers from the seed that cutorch.seed returned')
end

function tests.restore_rng()
   local seed = math.random(2 ^ 30)
   cutorch.manualSeed(seed)
   -- Draw before saving the state, so that restoring only the seed is not enough.
   local initialSamples = drawNormalSamples()
   local state = cutorch.getRNGState()
   local nextSamples = drawNormalSamples()
   check.condition(nextSamples ~= initialSamples, 'the generator did not advance')
   cutorch.manualSeed(seed + 1)
   cutorch.setRNGState(state)
   check.equal(drawNormalSamples(), nextSamples, 'numbers after restoring the state')
   check.equal(cutorch.initialSeed(), seed, 'seed after restoring the state')
end

-- Weights need not add up to 1, and a category with weight 0 is never drawn.
local WEIGHTS = { { 1, 0, 4, 2, 3 }, { 5, 1, 1, 3, 0 } }

local function sampleMultinomial(weights, layoutName, count, withReplacement)
   local tensor, snapshot = layout.createTensor(Float, weights, layoutName)
   local sampledCategories = layout.readTensor(torch.multinomial(tensor, count, withReplacement))
   check.storageUnchanged(snapshot, false, 'the weights, ' .. layoutName)
   local size = array.replaceExtent(weights.size, #weights.size, count)
   check.equal(table.concat(sampledCategories.size, 'x'), table.concat(size, 'x'), 'size of the sample, ' .. layoutName)
   return sampledCategories
end

local function checkCategories(samples, weights, label)
   checkSupport(samples, function(category)
      return (weights[category] or 0) > 0
   end, label)
   local function cdf(category)
      return array.computeSum { unpack(weights, 1, category) } / array.computeSum(weights)
   end
   checkDistribution(samples, cdf, createLinspace(1, #weights, #weights), label)
end

function tests.multinomial_with_replacement()
   local weights = array.fromSubscripts({ 2, 5 }, function(subscripts)
      return WEIGHTS[subscripts[1]][subscripts[2]]
   end)
   for _, name in ipairs(layout.names) do
      local sampledCategories = sampleMultinomial(weights, name, 4000, true)
      for row = 1, 2 do
         local samples = array.new({ 4000 }, function(n)
            return sampledCategories[(row - 1) * 4000 + n]
         end)
         checkCategories(samples, WEIGHTS[row], ('row %d, %s'):format(row, name))
      end
   end
end

function tests.multinomial_vector()
   for _, name in ipairs { 'contiguous', 'strided' } do
      checkCategories(sampleMultinomial(array.fromList(WEIGHTS[1]), name, 8000, true), WEIGHTS[1], name)
   end
end

-- The probability of drawing i and then j is weights[i] / total * weights[j] / (total - weights[i]), or 0 if i = j.
function tests.multinomial_without_replacement()
   local weights, rowCount = WEIGHTS[1], 3000
   local pairWeights = array.fromSubscripts({ #weights, #weights }, function(subscripts)
      if subscripts[1] == subscripts[2] then
         return 0
      end
      return weights[subscripts[1]] * weights[subscripts[2]] / (array.computeSum(weights) - weights[subscripts[1]])
   end)
   for _, name in ipairs { 'contiguous', 'transposed' } do
      local sampledCategories = sampleMultinomial(reshape(weights, { rowCount, #weights }), name, 2, false)
      checkSupport(sampledCategories, function(category)
         return weights[category]
      end, name)
      local orderedPairs = array.new({ rowCount }, function(n)
         return (sampledCategories[2 * n - 1] - 1) * #weights + sampledCategories[2 * n]
      end)
      checkCategories(orderedPairs, pairWeights, 'ordered pairs, ' .. name)
   end
end

function tests.multinomial_without_replacement_gets_all()
   for _, name in ipairs(layout.names) do
      local categoryCount = math.random(50, 200)
      local sampledCategories =
         sampleMultinomial(Float:drawArray({ 3, categoryCount }, 0.01, 10), name, categoryCount, false)
      local sorted = array.mapLanes(2, function(row)
         table.sort(row)
         return row
      end, sampledCategories)
      local expected = reshape(createLinspace(1, categoryCount, categoryCount), { 3, categoryCount })
      check.equal(table.concat(sorted, ' '), table.concat(expected, ' '), 'each category once, ' .. name)
   end
   local permutation, sortedText =
      layout.readTensor(torch.randperm(Float.Tensor(), 50)), table.concat(createLinspace(1, 50, 50), ' ')
   check.condition(table.concat(permutation, ' ') ~= sortedText, 'randperm did not shuffle')
   table.sort(permutation)
   check.equal(table.concat(permutation, ' '), sortedText, 'randperm, sorted')
end

return tests
