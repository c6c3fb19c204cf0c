"""Device operations for tests, through CUDA's driver API. The error messages match CuPy's.

As a program, it resets the simulated device whose index is its argument.
"""

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

_cuda = ctypes.CDLL("libcuda.so.1")
_contexts = {}
_ERROR_MESSAGES = {
    2: "cudaErrorMemoryAllocation: out of memory",
    3: "cudaErrorInitializationError: initialization error",
    46: "cudaErrorDevicesUnavailable: CUDA-capable device(s) is/are busy or unavailable",
    100: "cudaErrorNoDevice: no CUDA-capable device is detected",
    700: "cudaErrorIllegalAddress: an illegal memory access was encountered",
    710: "cudaErrorAssert: device-side assert triggered",
    716: "cudaErrorMisalignedAddress: misaligned address",
    999: "cudaErrorUnknown: unknown error",
}


class CUDARuntimeError(RuntimeError):
    pass


def _check_status(status):
    if status:
        raise CUDARuntimeError(_ERROR_MESSAGES.get(status, f"CUDA error {status}"))


def get_device_count():
    count = c_int()
    _check_status(_cuda.cuInit(0) or _cuda.cuDeviceGetCount(byref(count)))
    return count.value


def has_context():
    return bool(_contexts)


def set_device(device=0):
    """Make `device` current, and create its context on first use."""
    if device not in _contexts:
        context = c_void_p()
        _check_status(_cuda.cuInit(0) or _cuda.cuDevicePrimaryCtxRetain(byref(context), device))
        _contexts[device] = context
    _check_status(_cuda.cuCtxSetCurrent(_contexts[device]))


def synchronize(device=0):
    set_device(device)
    _check_status(_cuda.cuCtxSynchronize())


def allocate_memory(megabytes, device=0):
    """Allocate `megabytes` on `device` until they are freed or the process exits, and return the address."""
    set_device(device)
    address = c_uint64()
    _check_status(_cuda.cuMemAlloc_v2(byref(address), c_size_t(megabytes << 20)))
    return address


def free_memory(address):
    _check_status(_cuda.cuMemFree_v2(address))


def launch(name, device=0):
    """Launch the kernel `name` on `device`: nothing, writeOutOfBounds, misalign, failAssert or wedge."""
    set_device(device)
    module, kernel = c_void_p(), c_void_p()
    _check_status(_cuda.cuModuleLoadData(byref(module), name.encode()))
    _check_status(_cuda.cuModuleGetFunction(byref(kernel), module, name.encode()))
    _check_status(_cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None))


if __name__ == "__main__" and _cuda.simulated_reset(int(sys.argv[1])):
    sys.exit("The GPU is in use by another client, and cannot be reset.")
