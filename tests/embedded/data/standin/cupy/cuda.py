"""The part of cupy.cuda that the embedded runtime uses. STANDIN_GPUS is the number of devices.
With STANDIN_TRACE set, each wait is printed as DEVICE.STREAM<DEVICE.STREAM, with streams numbered in order of creation.
With STANDIN_ONE_STREAM set, creating a stream or an event is an error."""

import collections
import ctypes
import os
import types

state = types.SimpleNamespace(device=0, streams={}, stream_counts=collections.Counter(), fault=None, peers=set())


class CUDARuntimeError(RuntimeError):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class runtime:
    CUDARuntimeError = CUDARuntimeError

    def getDeviceCount():
        count = int(os.environ.get("STANDIN_GPUS", "1"))
        if not count:
            raise CUDARuntimeError(100, "cudaErrorNoDevice: no CUDA-capable device is detected")
        return count

    def getDevice():
        return state.device

    def deviceSynchronize():
        if state.fault:
            raise state.fault

    def getDeviceProperties(device):
        return {"name": b"Stand-in", "major": 9, "minor": 0}

    def deviceCanAccessPeer(device, peer):
        return 1

    def deviceEnablePeerAccess(peer):
        if (state.device, peer) in state.peers:
            raise CUDARuntimeError(704, "cudaErrorPeerAccessAlreadyEnabled: peer access is already enabled")
        state.peers.add((state.device, peer))

    def deviceDisablePeerAccess(peer):
        if (state.device, peer) not in state.peers:
            raise CUDARuntimeError(705, "cudaErrorPeerAccessNotEnabled: peer access has not been enabled")
        state.peers.remove((state.device, peer))

    def memcpyPeer(dst, dstDevice, src, srcDevice, size):
        ctypes.memmove(dst, src, size)


class Device:
    mem_info = (2**30, 2**31)

    def __init__(self, device):
        assert 0 <= device < runtime.getDeviceCount()
        self.id = device

    def use(self):
        state.device = self.id

    def synchronize(self):
        runtime.deviceSynchronize()

    def __enter__(self):
        self._previous_device, state.device = state.device, self.id

    def __exit__(self, *_):
        state.device = self._previous_device


class Event:
    def __init__(self, disable_timing=False):
        assert "STANDIN_ONE_STREAM" not in os.environ
        self.device, self.recording_stream = state.device, None


class Stream:
    def __init__(self, null=False, non_blocking=False):
        assert null or "STANDIN_ONE_STREAM" not in os.environ
        self._device = None
        self._stream_number = 0
        if not null:
            self._device = state.device
            state.stream_counts[self._device] += 1
            self._stream_number = state.stream_counts[self._device]

    def check_device(self):
        if self._device not in (None, state.device):
            raise RuntimeError("This stream was not created on the current device")

    def use(self):
        self.check_device()
        state.streams[state.device] = self

    def synchronize(self):
        runtime.deviceSynchronize()

    def record(self, event):
        self.check_device()
        assert event.device == state.device
        event.recording_stream = f"{state.device}.{self._stream_number}"
        return event

    def wait_event(self, event):
        self.check_device()
        assert event.recording_stream
        if "STANDIN_TRACE" in os.environ:
            print(f"{state.device}.{self._stream_number}<{event.recording_stream}", flush=True)


Stream.null = Stream(null=True)


def get_current_stream():
    return state.streams.get(state.device, Stream.null)
