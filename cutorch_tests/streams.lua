-- Streams, events, pinned memory and several GPUs: the only tests that may skip.
local array = require 'cutorch_tests.array'
local check = require 'cutorch_tests.check'
local layout = require 'cutorch_tests.layout'
local types = require 'cutorch_tests.types'

local tests = {}

local Float = types.Float

-- Enough queued work that a stream is still busy when the host continues, so that a missing wait is detected.
local TENSOR_LENGTH = 2 ^ 24
local INCREMENT_COUNT = 20
local STREAMS = { 1, 2, 3 }

local function countGpus()
   if torch.embedded and torch.embedded.device == 'cpu' then
      return 0
   end
   return cutorch.getDeviceCount()
end

-- Create a test that runs `body`, or skips if there are fewer than `requiredGpuCount` GPUs. `body` may return another
-- reason to skip. Device 1 and the default stream are current afterwards, even after an error.
local function createGpuTest(requiredGpuCount, feature, body)
   return function()
      local gpuCount = countGpus()
      if gpuCount < requiredGpuCount then
         local requirement = requiredGpuCount .. ' GPUs'
         if requiredGpuCount == 1 then
            requirement = 'a GPU'
         end
         return check.tester:skip(('%s: needs %s, found %d'):format(feature, requirement, gpuCount))
      end
      cutorch.reserveStreams(#STREAMS + 1)
      local ok, errorOrSkipReason = xpcall(body, debug.traceback)
      for device = gpuCount, 1, -1 do
         cutorch.setDevice(device)
         cutorch.setStream(0)
      end
      if not ok then
         error(errorOrSkipReason, 0)
      end
      if errorOrSkipReason then
         check.tester:skip(feature .. ': ' .. errorOrSkipReason)
      end
   end
end

local function selectStream(device, stream)
   cutorch.setDevice(device)
   cutorch.setStream(stream)
end

local function synchronizeDevices(deviceCount)
   for device = 1, deviceCount do
      cutorch.withDevice(device, cutorch.synchronize)
   end
end

-- Return zeroed tensors, indexed by device and stream. Call it before queueing work: allocation may synchronize.
local function allocateZeros(deviceCount, length)
   local tensors = array.new({ deviceCount }, function(device)
      selectStream(device, 0)
      return array.new({ #STREAMS }, function()
         return Float.Tensor(length or TENSOR_LENGTH):zero()
      end)
   end)
   synchronizeDevices(deviceCount)
   return tensors
end

-- Queue the additions that raise the counter of stream s to s * INCREMENT_COUNT, without waiting for them.
local function queueIncrements(counters)
   for _ = 1, INCREMENT_COUNT do
      for device, tensors in ipairs(counters) do
         for stream, tensor in ipairs(tensors) do
            selectStream(device, stream)
            tensor:add(stream)
         end
      end
   end
end

local EXPECTED_TOTAL = INCREMENT_COUNT * array.computeSum(STREAMS)

local function checkAllElements(tensor, value, label)
   check.equal(tensor:min(), value, label .. ', smallest element')
   check.equal(tensor:max(), value, label .. ', largest element')
end

tests.streamWaitFor = createGpuTest(1, 'streams', function()
   local counters, total, readerStream = allocateZeros(1), allocateZeros(1)[1][1], #STREAMS + 1
   queueIncrements(counters)
   cutorch.setStream(readerStream)
   check.equal(cutorch.getStream(), readerStream, 'current stream')
   cutorch.streamWaitFor(readerStream, STREAMS)
   for stream = #STREAMS, 1, -1 do
      total:add(counters[1][stream])
   end
   checkAllElements(total, EXPECTED_TOTAL, 'sum after waiting')
end)

tests.streamBarrier = createGpuTest(1, 'streams', function()
   local counters, totals = allocateZeros(1), allocateZeros(1)[1]
   queueIncrements(counters)
   cutorch.streamBarrier(STREAMS)
   for stream, total in ipairs(totals) do
      cutorch.setStream(stream)
      for otherStream = #STREAMS, 1, -1 do
         total:add(counters[1][otherStream])
      end
   end
   for stream, total in ipairs(totals) do
      cutorch.setStream(stream)
      checkAllElements(total, EXPECTED_TOTAL, 'sum on stream ' .. stream)
   end
end)

tests.cudaEvent = createGpuTest(1, 'events', function()
   local counters, counterCopy = allocateZeros(1), allocateZeros(1)[1][1]
   queueIncrements(counters)
   cutorch.setStream(#STREAMS)
   local event = cutorch.Event()
   cutorch.setStream(#STREAMS + 1)
   event:waitOn()
   checkAllElements(counterCopy:copy(counters[1][#STREAMS]), #STREAMS * INCREMENT_COUNT, 'copy after the event')
end)

-- Sum the counters of `sourceDevice` on `targetDevice`. A copy between devices runs on the source's current stream.
-- That stream does no increments here, so the sum is correct only if `waitForIncrements` orders it after them.
local function checkCrossDeviceSum(sourceDevice, targetDevice, waitForIncrements)
   local counters, receivedCounters, readerStream = allocateZeros(2), allocateZeros(2)[targetDevice], #STREAMS + 1
   queueIncrements(counters)
   waitForIncrements(readerStream)
   selectStream(sourceDevice, readerStream)
   for stream = #STREAMS, 1, -1 do
      receivedCounters[stream]:copy(counters[sourceDevice][stream])
   end
   cutorch.streamWaitForMultiDevice(targetDevice, readerStream, { [sourceDevice] = { readerStream } })
   selectStream(targetDevice, readerStream)
   for stream = 2, #STREAMS do
      receivedCounters[1]:add(receivedCounters[stream])
   end
   checkAllElements(
      receivedCounters[1],
      EXPECTED_TOTAL,
      ('sum from device %d on device %d'):format(sourceDevice, targetDevice)
   )
   synchronizeDevices(2)
end

tests.streamWaitForMultiDevice = createGpuTest(2, 'streams on several devices', function()
   for sourceDevice = 1, 2 do
      checkCrossDeviceSum(sourceDevice, 3 - sourceDevice, function(readerStream)
         cutorch.streamWaitForMultiDevice(sourceDevice, readerStream, { STREAMS, STREAMS })
      end)
   end
end)

tests.streamBarrierMultiDevice = createGpuTest(2, 'streams on several devices', function()
   for sourceDevice = 1, 2 do
      checkCrossDeviceSum(sourceDevice, 3 - sourceDevice, function(readerStream)
         local streams = { readerStream, unpack(STREAMS) }
         cutorch.streamBarrierMultiDevice { streams, streams }
      end)
   end
end)

tests.cudaHostTensor = createGpuTest(1, 'pinned memory', function()
   local x = Float:drawArray(types.drawSmallSize())
   local pinnedTensors = {
      cutorch.createCudaHostTensor(unpack(x.size)),
      cutorch.createCudaHostTensor(torch.LongStorage(x.size)),
   }
   for _, pinnedTensor in ipairs(pinnedTensors) do
      check.equal(torch.type(pinnedTensor), 'torch.FloatTensor', 'type of a pinned tensor')
      check.values(Float, pinnedTensor:copy((layout.createTensor(Float, x, 'strided'))), x, 'copy to pinned memory')
      check.values(Float, pinnedTensor:cuda(), x, 'copy from pinned memory')
   end
   check.equal(cutorch.createCudaHostTensor():nElement(), 0, 'elements of an empty pinned tensor')
end)

tests.copyAsync = createGpuTest(1, 'asynchronous copies', function()
   local x, y = Float:drawArray { 3000 }, Float:drawArray { 3000 }
   for stream = 0, 1 do
      cutorch.setStream(stream)
      local pinnedTensor = cutorch.createCudaHostTensor(#x):copy(torch.FloatTensor(x))
      local target, source = Float.Tensor(#x):zero(), layout.createTensor(Float, y, 'contiguous')
      target:copyAsync(pinnedTensor)
      pinnedTensor:copyAsync(source) -- The stream orders this write after the read above.
      cutorch.streamSynchronize(stream)
      check.values(Float, pinnedTensor, y, 'copy to the host on stream ' .. stream)
      check.values(Float, target, x, 'copy to the device on stream ' .. stream)
   end
end)

tests.get_device = createGpuTest(1, 'device ids', function()
   for device = 1, cutorch.getDeviceCount() do
      cutorch.setDevice(1)
      local tensor = Float.Tensor()
      check.equal(tensor:getDevice(), 0, 'device of a tensor without memory')
      cutorch.setDevice(device)
      check.equal(cutorch.getDevice(), device, 'current device')
      tensor:resize(2, 3)
      cutorch.setDevice(1)
      check.equal(tensor:getDevice(), device, 'device of a tensor')
      check.equal(tensor:storage():getDevice(), device, 'device of its storage')
   end
end)

tests.multi_gpu_random = createGpuTest(2, 'a generator on each device', function()
   local function drawUniformSamples(device)
      cutorch.setDevice(device)
      return table.concat(layout.readTensor(Float.Tensor(20):uniform()), ' ')
   end
   cutorch.manualSeedAll(math.random(2 ^ 30))
   local first, second = drawUniformSamples(1), drawUniformSamples(1)
   check.condition(first ~= second, 'the generator did not advance')
   for device = 2, cutorch.getDeviceCount() do
      check.equal(drawUniformSamples(device), first, 'first numbers on device ' .. device)
      check.equal(drawUniformSamples(device), second, 'next numbers on device ' .. device)
   end
end)

tests.multi_gpu_copy_noncontig = createGpuTest(2, 'copies between devices', function()
   local x = Float:drawArray { 37, 41 }
   for _, sourceLayout in ipairs(layout.names) do
      for _, targetLayout in ipairs(layout.names) do
         cutorch.setDevice(1)
         local source = layout.createTensor(Float, x, sourceLayout)
         cutorch.setDevice(2)
         local target, snapshot = layout.createTensor(Float, x, targetLayout)
         -- On the default streams a copy comes after earlier work on both devices, and before later work.
         target:fill(3)
         target:copy(source)
         cutorch.withDevice(1, function()
            source:fill(4)
         end)
         check.values(Float, target, x, sourceLayout .. ' to ' .. targetLayout)
         check.storageUnchanged(snapshot, true, sourceLayout .. ' to ' .. targetLayout)
      end
   end
end)

tests.kernelP2PAccess = createGpuTest(2, 'peer-to-peer access', function()
   if not cutorch.getPeerToPeerAccess(1, 2) then
      return 'device 1 cannot address device 2'
   end
   local tensors = allocateZeros(2, 8)
   local localTensor, peerTensor = tensors[1][1], tensors[2][1]:fill(5)
   synchronizeDevices(2)
   cutorch.setDevice(1)
   for _, allowed in ipairs { false, true, false } do
      cutorch.setKernelPeerToPeerAccess(allowed)
      localTensor:zero()
      check.equal(pcall(localTensor.add, localTensor, peerTensor), allowed, "a kernel may read another device's memory")
      local expectedSum = 0
      if allowed then
         expectedSum = 5
      end
      checkAllElements(localTensor, expectedSum, 'sum with access ' .. tostring(allowed))
   end
end)

return tests
