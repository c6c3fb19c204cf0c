"""The GPU backend, which uses CuPy on CUDA or ROCm. Importing this module initializes no device."""

import contextlib
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import Device, Event, Stream, runtime

from faultcage.embedded.cpu import Cpu, assign_converted
from faultcage.embedded.generators import DeviceGenerator
from faultcage.embedded.kernels import Array, TorchError

_GPU_UNAVAILABLE_MESSAGE = (
    "cutorch is to run on the GPU, but none can be used: {cause}. Check the driver (nvidia-smi or rocminfo), that the "
    "CuPy extra matches it, and CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES. To use the CPU instead, pass "
    "--devices cpu to runtests, or set FAULTCAGE_TH_DEVICE=cpu."
)
# The statuses for peer access that is already enabled, or already disabled, in CUDA and in HIP.
_PEER_ACCESS_UNCHANGED_STATUSES = (704, 705)
# writeOutOfBounds writes one terabyte below its buffer: a well-formed address that is not mapped.
_FAULTY_KERNEL_SOURCE = r"""
extern "C" __global__ void writeOutOfBounds(float *data) { data[-(1LL << 38)] = 1.0f; }
extern "C" __global__ void failAssert(float *data) { assert(data[0] != 0.0f); }
"""


class Gpu(Cpu):
    xp = cupy

    def __init__(self) -> None:
        try:
            self._device_count: int = runtime.getDeviceCount()
            if self._device_count:
                Device(0).use()
                # Creates the context, so that a device that is busy or broken is reported here.
                runtime.deviceSynchronize()
        except Exception as error:
            raise TorchError(_GPU_UNAVAILABLE_MESSAGE.format(cause=f"{type(error).__name__}: {error}")) from error
        if not self._device_count:
            raise TorchError(_GPU_UNAVAILABLE_MESSAGE.format(cause="no device is visible"))
        # By default CuPy returns undefined values for a singular matrix.
        cupyx.seterr(linalg="raise")
        self._used_device_indices = {0}
        self._non_blocking_by_stream = [False]
        self._streams: dict[tuple[int, int], Any] = {}
        self._generators: dict[int, DeviceGenerator] = {}

    def allocate_buffer(self, dtype: str, element_count: int) -> tuple[Array, int | None]:
        return cupy.empty(element_count, dtype), None

    def allocate_pinned_buffer(self, dtype: str, element_count: int) -> tuple[Array, int | None]:
        buffer = cupyx.zeros_pinned(element_count, dtype)
        return buffer, buffer.ctypes.data

    def create_view(self, buffer: Array, byte_offset: int, shape: tuple[int, ...], byte_strides: list[int]) -> Array:
        return cupy.ndarray(shape, buffer.dtype, buffer.data + byte_offset, tuple(byte_strides))

    def use_device_of(self, array: Array) -> contextlib.AbstractContextManager[Any]:
        device: contextlib.AbstractContextManager[Any] = Device(array.device.id)
        return device

    def store_values(self, target: Array, values: Array) -> None:
        if isinstance(target, np.ndarray):
            if not isinstance(values, np.ndarray):
                with self.use_device_of(values):
                    values = values.get()
            assign_converted(np, target, values)
            return
        with self.use_device_of(target):
            if isinstance(values, np.ndarray):
                assign_converted(cupy, target, cupy.asarray(np.ascontiguousarray(values), blocking=True))
            elif values.device.id == target.device.id:
                assign_converted(cupy, target, values)
            else:
                self._store_from_peer(target, values)

    def _store_from_peer(self, target: Array, values: Array) -> None:
        """Copy `values` to `target` on another device.

        The copy is synchronous on both devices, which satisfies every ordering that cutorch guarantees.
        """
        with self.use_device_of(values):
            contiguous_source = cupy.ascontiguousarray(values)
            runtime.deviceSynchronize()
        staging_buffer = cupy.empty(contiguous_source.shape, contiguous_source.dtype)
        runtime.deviceSynchronize()
        runtime.memcpyPeer(
            staging_buffer.data.ptr,
            target.device.id,
            contiguous_source.data.ptr,
            contiguous_source.device.id,
            contiguous_source.nbytes,
        )
        runtime.deviceSynchronize()
        assign_converted(cupy, target, staging_buffer)
        runtime.deviceSynchronize()

    def copy_async(self, target: Array, source: Array) -> None:
        if isinstance(source, np.ndarray):
            with self.use_device_of(target):
                target.data.copy_from_host_async(source.ctypes.data, source.nbytes, cupy.cuda.get_current_stream())
        else:
            with self.use_device_of(source):
                source.data.copy_to_host_async(target.ctypes.data, source.nbytes, cupy.cuda.get_current_stream())

    def get_generator(self) -> DeviceGenerator:
        device_index = runtime.getDevice()
        if device_index not in self._generators:
            self._generators[device_index] = DeviceGenerator(cupy.random.RandomState())
        return self._generators[device_index]

    def get_device_count(self) -> int:
        return self._device_count

    def set_current_stream(self, device_index: int, stream_index: int) -> None:
        self._used_device_indices.add(device_index)
        Device(device_index).use()
        self._get_stream(device_index, stream_index).use()

    def get_properties(self, device_index: int) -> tuple[bytes, int, int, int, int]:
        properties = runtime.getDeviceProperties(device_index)
        free_bytes, total_bytes = Device(device_index).mem_info
        return properties["name"], properties["major"], properties["minor"], free_bytes, total_bytes

    def can_access_peer(self, device_index: int, peer_index: int) -> bool:
        return bool(runtime.deviceCanAccessPeer(device_index, peer_index))

    def set_peer_access(self, device_index: int, peer_index: int, enabled: bool) -> None:
        with Device(device_index):
            try:
                if enabled:
                    runtime.deviceEnablePeerAccess(peer_index)
                else:
                    runtime.deviceDisablePeerAccess(peer_index)
            except runtime.CUDARuntimeError as error:
                if error.status not in _PEER_ACCESS_UNCHANGED_STATUSES:
                    raise

    def synchronize_device(self) -> None:
        runtime.deviceSynchronize()

    def synchronize_used_devices(self) -> None:
        for device_index in self._used_device_indices:
            Device(device_index).synchronize()

    def add_stream(self, non_blocking: bool) -> None:
        self._non_blocking_by_stream.append(non_blocking)

    def _get_stream(self, device_index: int, stream_index: int) -> Any:
        """Return a CuPy stream, creating it on first use because that initializes a context on its device."""
        key = (device_index, stream_index)
        if key not in self._streams:
            with Device(device_index):
                if stream_index == 0:
                    self._streams[key] = Stream.null
                else:
                    self._streams[key] = Stream(non_blocking=self._non_blocking_by_stream[stream_index])
        return self._streams[key]

    def synchronize_stream(self, device_index: int, stream_index: int) -> None:
        with Device(device_index):
            self._get_stream(device_index, stream_index).synchronize()

    def record_event(self, device_index: int, stream_index: int) -> object:
        with Device(device_index):
            return self._get_stream(device_index, stream_index).record(Event(disable_timing=True))

    def wait_for_event(self, device_index: int, stream_index: int, event: object) -> None:
        with Device(device_index):
            self._get_stream(device_index, stream_index).wait_event(event)

    def launch_faulty_kernel(self, kernel_name: bytes) -> None:
        kernel = cupy.RawKernel(_FAULTY_KERNEL_SOURCE, kernel_name.decode())
        kernel((1,), (1,), (cupy.zeros(1, "float32"),))
