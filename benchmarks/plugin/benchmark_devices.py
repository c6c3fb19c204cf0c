"""The device that each test uses under the benchmark's plugin. This module runs in the interpreter under test."""

import ctypes
import os
import threading

ILLEGAL_ADDRESS_MESSAGE = "CUDA error: an illegal memory access was encountered"
_ILLEGAL_ADDRESS_STATUS = 700
#: A kernel that stores to the unmapped address 8.
_FAULTING_KERNEL_PTX = b"""
.version 4.0
.target sm_30
.address_size 64
.visible .entry writeOutOfBounds()
{
    .reg .u32 %value;
    .reg .u64 %address;
    mov.u32 %value, 1;
    mov.u64 %address, 8;
    st.global.u32 [%address], %value;
    ret;
}
"""


class EmulatedDevice:
    """Emulates a device runtime on a host without a GPU. A sticky error is a flag of the process."""

    def __init__(self) -> None:
        self._is_open = False
        self._has_sticky_error = False

    def open_device(self) -> None:
        """Open a device node and start a thread, as a real runtime does. The process cannot be forked afterwards."""
        if self._is_open:
            return
        os.open("/dev/full", os.O_RDONLY)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        self._is_open = True

    def synchronize(self) -> None:
        """Raise RuntimeError if this process has a sticky error."""
        if self._has_sticky_error:
            raise RuntimeError(ILLEGAL_ADDRESS_MESSAGE)

    def write_illegal_address(self) -> None:
        """Make every later call of `synchronize` in this process raise."""
        self._has_sticky_error = True


class SimulatedDevice:
    """The simulated GPU, through its fake CuPy. That is how faultcage sees that a test used this device."""

    def open_device(self) -> None:
        """Create the context, once in each process."""
        self.synchronize()

    def synchronize(self) -> None:
        """Wait for the device, and raise RuntimeError if the context has an error."""
        import cupy

        cupy.cuda.runtime.deviceSynchronize()

    def write_illegal_address(self) -> None:
        """Launch a kernel that faults, which makes every later call of `synchronize` in this process raise."""
        import cupy

        cupy.RawKernel("", "writeOutOfBounds")((1,), (1,), ())


class CudaDevice:
    """The first visible CUDA device. It shares the primary context with the suite's framework."""

    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None

    def open_device(self) -> None:
        """Initialize the driver and make the primary context current, once in each process."""
        if self._library is not None:
            return
        self._library = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self._call_driver("cuInit", 0)
        self._call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call_driver("cuCtxSetCurrent", context)

    def synchronize(self) -> None:
        """Wait for the device, and raise RuntimeError if the context has an error."""
        self.open_device()
        self._call_driver("cuCtxSynchronize")

    def write_illegal_address(self) -> None:
        """Launch a kernel that faults, which makes every later call of `synchronize` in this process raise."""
        module = ctypes.c_void_p()
        kernel = ctypes.c_void_p()
        self._call_driver("cuModuleLoadData", ctypes.byref(module), _FAULTING_KERNEL_PTX)
        self._call_driver("cuModuleGetFunction", ctypes.byref(kernel), module, b"writeOutOfBounds")
        self._call_driver("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)

    def _call_driver(self, function_name: str, *arguments: object) -> None:
        """Call the driver function `function_name` with `arguments`, and raise RuntimeError if it fails."""
        status = getattr(self._library, function_name)(*arguments)
        if status == _ILLEGAL_ADDRESS_STATUS:
            raise RuntimeError(ILLEGAL_ADDRESS_MESSAGE)
        if status:
            raise RuntimeError(f"CUDA error: {function_name} returned {status}")
