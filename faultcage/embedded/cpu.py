"""Host memory, and a CPU backend that emulates one fully synchronous device."""

import contextlib
import os
from typing import Any

import numpy as np
from numpy.random import RandomState

from faultcage.embedded.generators import DeviceGenerator
from faultcage.embedded.kernels import Array, ArrayModule, TorchError

#: Torch7 leaves a new storage uninitialized, so `--poison` applies to it.
_IS_POISONED = bool(os.environ.get("POISON_MEMORY"))


def assign_converted(xp: ArrayModule, target: Array, values: Array) -> None:
    """Store `values` in `target` on the same device, converting the element type as C does on x86."""
    if values.dtype.kind == "f" and target.dtype.kind != "f" and target.itemsize < 4:
        # A direct conversion of an out-of-range value saturates on some hardware and wraps around on other hardware.
        values = values.astype("int64")
    xp.copyto(target, values, casting="unsafe")


class Cpu:
    """The CPU backend, and the base class of `Gpu`. Indices start at 0, and stream 0 is the default stream."""

    xp: ArrayModule = np

    def __init__(self) -> None:
        self._random_state = RandomState()
        self._generator: DeviceGenerator | None = None

    # Memory

    def allocate_buffer(self, dtype: str, element_count: int) -> tuple[Array, int | None]:
        """Return a flat buffer of `element_count` elements, and its address if Lua may read it directly."""
        buffer = np.zeros(element_count, dtype)
        if _IS_POISONED:
            buffer.view("uint8").fill(0xFF)
        return buffer, buffer.ctypes.data

    def allocate_pinned_buffer(self, dtype: str, element_count: int) -> tuple[Array, int | None]:
        return self.allocate_buffer(dtype, element_count)

    def create_view(self, buffer: Array, byte_offset: int, shape: tuple[int, ...], byte_strides: list[int]) -> Array:
        """Return a strided view of `buffer` that starts at `byte_offset`."""
        return np.ndarray(shape, buffer.dtype, buffer, byte_offset, byte_strides)

    def use_device_of(self, array: Array) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager in which the device that holds `array` is current."""
        return contextlib.nullcontext()

    def store_values(self, target: Array, values: Array) -> None:
        assign_converted(np, target, values)

    def copy_async(self, target: Array, source: Array) -> None:
        self.store_values(target, source)

    def get_generator(self) -> DeviceGenerator:
        """Return the random number generator of the current device."""
        if self._generator is None:
            self._generator = DeviceGenerator(self._random_state)
        return self._generator

    # Devices

    def get_device_count(self) -> int:
        return 1

    def set_current_stream(self, device_index: int, stream_index: int) -> None:
        """Make device `device_index` and its stream `stream_index` current."""

    def get_properties(self, device_index: int) -> tuple[bytes, int, int, int, int]:
        """Return the name, major and minor compute capability, and free and total bytes of device `device_index`."""
        page_size = os.sysconf("SC_PAGE_SIZE")
        return b"CPU", 0, 0, page_size * os.sysconf("SC_AVPHYS_PAGES"), page_size * os.sysconf("SC_PHYS_PAGES")

    def can_access_peer(self, device_index: int, peer_index: int) -> bool:
        return False

    def set_peer_access(self, device_index: int, peer_index: int, enabled: bool) -> None:
        raise TorchError(f"cannot set peer access to device {peer_index + 1}: the CPU backend has only one device")

    def synchronize_device(self) -> None:
        """Wait for the current device."""

    def synchronize_used_devices(self) -> None:
        """Wait for every device that has been current."""

    # Streams and events

    def add_stream(self, non_blocking: bool) -> None:
        """Add one stream to every device. A `non_blocking` stream does not synchronize with the default stream."""

    def synchronize_stream(self, device_index: int, stream_index: int) -> None:
        """Wait for stream `stream_index` of device `device_index`."""

    def record_event(self, device_index: int, stream_index: int) -> object:
        """Return an event that completes with the work queued so far on stream `stream_index`."""
        return True

    def wait_for_event(self, device_index: int, stream_index: int, event: object) -> None:
        """Make subsequent work on stream `stream_index` wait for `event`."""

    def launch_faulty_kernel(self, kernel_name: bytes) -> None:
        raise TorchError(f"cutorch.embedded.{kernel_name.decode()} needs a GPU, and this runtime is on the CPU")
