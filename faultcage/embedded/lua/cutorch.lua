-- The `cutorch` table: devices, streams, events, pinned memory and generators. Returns the loader for `require`; no
-- device is initialized before the loader runs. Device numbers start at 1, and stream numbers at 0, the default stream.
local tensorTypes = require 'faultcage.tensor_types'
local memory = require 'faultcage.memory'
local runtime = require 'faultcage.runtime'
local storages = require 'faultcage.storage'

local python = runtime.python
local checkCondition = runtime.checkCondition
local toInteger = runtime.toInteger
local getState = debug.getfenv
local cutorch = { hasHalf = true, embedded = {} }
local deviceCount, streamCount, currentStream = 0, 0, 0

local function validateDevice(device)
   checkCondition(
      toInteger(device) >= 1 and device <= deviceCount,
      '%d is not a device: the device count is %d',
      device,
      deviceCount
   )
   return toInteger(device)
end

local function validateStream(stream)
   checkCondition(
      toInteger(stream) >= 0 and stream <= streamCount,
      '%d is not a stream: the reserved stream count is %d',
      stream,
      streamCount
   )
   return toInteger(stream)
end

local function setCurrentStream(device, stream)
   python.callBackend('set_current_stream', validateDevice(device) - 1, validateStream(stream))
   runtime.device, currentStream = toInteger(device), toInteger(stream)
end

-- Devices

function cutorch.getDeviceCount()
   return deviceCount
end

function cutorch.getDevice()
   return runtime.device
end

function cutorch.setDevice(device)
   setCurrentStream(device, currentStream)
end

function cutorch.synchronize()
   python.callBackend('synchronize_device')
end

function cutorch.synchronizeAll()
   python.callBackend('synchronize_used_devices')
end

-- Make `device` current again, then return the results of a `pcall` or rethrow its error.
local function restoreDevice(device, ok, ...)
   cutorch.setDevice(device)
   if not ok then
      error((...), 0)
   end
   return ...
end

function cutorch.withDevice(device, callback)
   local previousDevice = runtime.device
   cutorch.setDevice(device)
   return restoreDevice(previousDevice, pcall(callback))
end

function cutorch.getDeviceProperties(device)
   local name, major, minor, freeBytes, totalBytes = python.callBackend('get_properties', validateDevice(device) - 1)
   return { name = name, major = major, minor = minor, freeGlobalMem = freeBytes, totalGlobalMem = totalBytes }
end

function cutorch.getMemoryUsage(device)
   local properties = cutorch.getDeviceProperties(device or runtime.device)
   return properties.freeGlobalMem, properties.totalGlobalMem
end

local peerAccessByPair = {}

function cutorch.setPeerToPeerAccess(device, peer, enabled)
   checkCondition(validateDevice(device) ~= validateDevice(peer), 'cannot set p2p access of a device to itself')
   python.callBackend('set_peer_access', device - 1, peer - 1, enabled)
   peerAccessByPair[device .. ' ' .. peer] = enabled
end

-- As in cutorch, peer access is enabled by default wherever the hardware supports it.
function cutorch.getPeerToPeerAccess(device, peer)
   if validateDevice(device) == validateDevice(peer) then
      return true
   end
   local key = device .. ' ' .. peer
   if peerAccessByPair[key] == nil and python.callBackend('can_access_peer', device - 1, peer - 1) then
      cutorch.setPeerToPeerAccess(device, peer, true)
   end
   return peerAccessByPair[key] or false
end

function cutorch.getKernelPeerToPeerAccess()
   return runtime.kernelPeerAccess
end

function cutorch.setKernelPeerToPeerAccess(enabled)
   runtime.kernelPeerAccess = enabled
end

-- Streams and events

function cutorch.getNumStreams()
   return streamCount
end

function cutorch.getStream()
   return currentStream
end

function cutorch.setStream(stream)
   setCurrentStream(runtime.device, stream)
end

function cutorch.setDefaultStream()
   setCurrentStream(runtime.device, 0)
end

function cutorch.streamSynchronize(stream)
   python.callBackend('synchronize_stream', runtime.device - 1, validateStream(stream))
end

function cutorch.reserveStreams(count, nonBlocking)
   while streamCount < toInteger(count) do
      python.callBackend('add_stream', nonBlocking or false)
      streamCount = streamCount + 1
   end
end

-- Call `callback(deviceIndex, stream)` for each stream in `streamsByDevice`, with the backend's 0-based device index.
local function forEachStream(streamsByDevice, callback)
   for device, streams in pairs(streamsByDevice) do
      for _, stream in pairs(streams) do
         callback(validateDevice(device) - 1, validateStream(stream))
      end
   end
end

-- Make each of `waitingStreams` wait for the work queued on `awaitedStreams`. Both map devices to lists of streams.
local function makeStreamsWait(waitingStreams, awaitedStreams)
   local events = {}
   forEachStream(awaitedStreams, function(device, stream)
      table.insert(events, python.callBackend('record_event', device, stream))
   end)
   forEachStream(waitingStreams, function(device, stream)
      for _, event in ipairs(events) do
         python.callBackend('wait_for_event', device, stream, event)
      end
   end)
end

function cutorch.streamWaitForMultiDevice(device, stream, awaitedStreams)
   makeStreamsWait({ [device] = { stream } }, awaitedStreams)
end

function cutorch.streamWaitFor(stream, awaitedStreams)
   makeStreamsWait({ [runtime.device] = { stream } }, { [runtime.device] = awaitedStreams })
end

function cutorch.streamBarrierMultiDevice(streams)
   makeStreamsWait(streams, streams)
end

function cutorch.streamBarrier(streams)
   cutorch.streamBarrierMultiDevice { [runtime.device] = streams }
end

local Event = torch.class('cutorch.Event', cutorch)
function Event:__init()
   self.event = python.callBackend('record_event', runtime.device - 1, currentStream)
end

function Event:waitOn()
   python.callBackend('wait_for_event', runtime.device - 1, currentStream, self.event)
end

-- Pinned memory

function cutorch.createCudaHostTensor(...)
   local tensorType = tensorTypes.host.Float
   local pinnedStorage = memory.createStorage(tensorType, 0, true)
   local tensor = memory.setGeometry(memory.createTensor(tensorType), pinnedStorage, 0, storages.parseSizes(...))
   return tensorType.wrapTensor(tensor)
end

local function copyAsync(self, other)
   local target, source = getState(self), tensorTypes.getTensorState(other)
   checkCondition(
      source
         and source.tensorType.isCuda ~= target.tensorType.isCuda
         and source.tensorType.elementName == target.tensorType.elementName,
      'copyAsync copies between a host tensor and a Cuda tensor of the same element type'
   )
   checkCondition(memory.countElements(source) == memory.countElements(target), 'inconsistent tensor size')
   checkCondition(memory.isContiguous(source) and memory.isContiguous(target), 'copyAsync needs contiguous tensors')
   local count = memory.countElements(source)
   if count > 0 then
      python.callBackend(
         'copy_async',
         memory.getArray(memory.createFlatView(target.storage, target.offset, count)),
         memory.getArray(memory.createFlatView(source.storage, source.offset, count))
      )
   end
   return self
end

-- Random number generators, one per device

function cutorch.manualSeed(seed)
   python.callGenerator(true, 'set_seed', toInteger(seed))
end

function cutorch.initialSeed()
   return python.callGenerator(true, 'get_initial_seed')
end

function cutorch.manualSeedAll(seed)
   for device = 1, deviceCount do
      cutorch.withDevice(device, function()
         cutorch.manualSeed(seed)
      end)
   end
end

for name, setterName in pairs { seed = 'manualSeed', seedAll = 'manualSeedAll' } do
   cutorch[name] = function()
      local seed = python.generateSeed()
      cutorch[setterName](seed)
      return seed
   end
end

function cutorch.getRNGState()
   return torch.ByteTensor { python.callGenerator(true, 'get_state'):byte(1, -1) }
end

function cutorch.setRNGState(bytes)
   python.callGenerator(true, 'set_state', string.char(unpack(bytes:totable())))
end

-- Faults are asynchronous, like any kernel: they are reported at the next synchronization.
for _, name in ipairs { 'writeOutOfBounds', 'failAssert' } do
   cutorch.embedded[name] = function()
      python.callBackend('launch_faulty_kernel', name)
   end
end

function cutorch.test(...)
   return require('cutorch_tests')(...)
end

runtime.defineUnsupported(
   cutorch,
   'cutorch.',
   [[
   deviceReset getBlasHandle getNumBlasHandles getState hasFastHalfInstructions hasHalfInstructions reserveBlasHandles
   setBlasHandle setHeapTracking
]]
)

for _, tensorType in pairs(tensorTypes.cuda) do
   function tensorType.Storage:getDevice()
      return getState(self).device or 0
   end
   function tensorType.Tensor:getDevice()
      local storage = self:storage()
      if not storage then
         return 0
      end
      return storage:getDevice()
   end
end

return function()
   if not _G.cutorch then
      if torch.embedded.device == 'gpu' then
         python.openGpu()
      end
      deviceCount = python.callBackend('get_device_count')
      tensorTypes.registerFamily(tensorTypes.cuda)
      for _, tensorType in ipairs(tensorTypes.all) do
         tensorType.Tensor.copyAsync = copyAsync
      end
      _G.cutorch = cutorch
   end
   local suitePath = os.getenv('FAULTCAGE_TH_SUITE')
   if suitePath and suitePath ~= '' then
      -- If the suite fails to load, the shipped tests must not run under its name.
      cutorch.test, package.loaded.cutorch = nil, cutorch
      local ok, errorMessage = pcall(dofile, suitePath)
      package.loaded.cutorch = nil
      checkCondition(ok, 'cannot load the suite %s: %s', suitePath, errorMessage)
      checkCondition(cutorch.test, '%s does not define cutorch.test', suitePath)
   end
   return cutorch
end
