"""A program that exits with 0 only if each visible CUDA device runs a small kernel and returns the correct result."""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from typing import TYPE_CHECKING, Iterator, Sequence

if TYPE_CHECKING:
    from faultcage.devices.probes import common
else:  # It runs as a script, outside the package.
    import common

#: CU_DEVICE_ATTRIBUTE_COMPUTE_MODE.
COMPUTE_MODE_ATTRIBUTE = 20
#: CU_COMPUTEMODE_EXCLUSIVE_PROCESS.
EXCLUSIVE_PROCESS_MODE = 3
#: The errors with which an exclusive device rejects a second context: DEVICE_UNAVAILABLE, or INVALID_DEVICE from older
#: drivers. In any other compute mode they mean that the device is broken or prohibited.
DEVICE_IN_USE_ERRORS = (46, 101)
#: MPS_MAX_CLIENTS_REACHED and MPS_MAX_CONNECTIONS_REACHED.
MPS_LIMIT_ERRORS = (808, 809)
THREADS_PER_BLOCK = 128
#: values[i] = values[i] * 3 + i. The driver compiles PTX for any GPU from Kepler onwards.
KERNEL_PTX = b"""
.version 4.0
.target sm_30
.address_size 64
.visible .entry probe(.param .u64 values)
{
    .reg .u32 %block, %width, %thread, %index, %value;
    .reg .u64 %address;
    ld.param.u64 %address, [values];
    cvta.to.global.u64 %address, %address;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %index, %block, %width, %thread;
    mad.wide.u32 %address, %index, 4, %address;
    ld.global.u32 %value, [%address];
    mad.lo.u32 %value, %value, 3, %index;
    st.global.u32 [%address], %value;
    ret;
}
"""


def create_workloads() -> Iterator[common.Workload]:
    """Create a context on each visible device in turn, and yield that device's workload."""
    # The probe needs one queue, and a context with one queue is created in less than half the time.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    cuda = load_cuda()
    device_count = c_int()
    cuda.call_function("cuInit", 0, busy_errors=MPS_LIMIT_ERRORS)
    cuda.call_function("cuDeviceGetCount", byref(device_count))
    for device_index in range(device_count.value):
        create_context(cuda, device_index)
        yield create_workload(cuda)


def load_cuda() -> common.RuntimeLibrary:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise common.ProbeError(f"cannot load NVIDIA's driver library: {error}") from None

    def get_error_name(error_code: int) -> str:
        name = c_char_p()
        library.cuGetErrorName(error_code, byref(name))
        return (name.value or b"unknown error").decode()

    return common.RuntimeLibrary(library, get_error_name)


def create_context(cuda: common.RuntimeLibrary, device_index: int) -> None:
    """Create the primary context of device `device_index`, and make it current."""
    device = c_int()
    cuda.call_function("cuDeviceGet", byref(device), device_index)
    compute_mode = c_int()
    cuda.call_function("cuDeviceGetAttribute", byref(compute_mode), COMPUTE_MODE_ATTRIBUTE, device)
    busy_errors = list(MPS_LIMIT_ERRORS)
    if compute_mode.value == EXCLUSIVE_PROCESS_MODE:
        busy_errors += DEVICE_IN_USE_ERRORS
    context = c_void_p()
    cuda.call_function("cuDevicePrimaryCtxRetain", byref(context), device, busy_errors=busy_errors)
    cuda.call_function("cuCtxSetCurrent", context)


def create_workload(cuda: common.RuntimeLibrary) -> common.Workload:
    """Allocate all resources in the current context now, so that the workload still runs once memory is full."""
    module = c_void_p()
    cuda.call_function("cuModuleLoadData", byref(module), KERNEL_PTX)
    kernel = c_void_p()
    cuda.call_function("cuModuleGetFunction", byref(kernel), module, b"probe")
    device_buffer = c_uint64()
    cuda.call_function("cuMemAlloc_v2", byref(device_buffer), common.BUFFER_SIZE)
    grid_shape = (common.ELEMENT_COUNT // THREADS_PER_BLOCK, 1, 1)
    block_shape = (THREADS_PER_BLOCK, 1, 1)

    def run_workload(input_values: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        cuda.call_function("cuMemcpyHtoD_v2", device_buffer, common.HostBuffer(*input_values), common.BUFFER_SIZE)
        kernel_parameters = (c_void_p * 1)(ctypes.addressof(device_buffer))
        cuda.call_function("cuLaunchKernel", kernel, *grid_shape, *block_shape, 0, None, kernel_parameters, None)
        cuda.call_function("cuCtxSynchronize")
        output_buffer = common.HostBuffer()
        cuda.call_function("cuMemcpyDtoH_v2", output_buffer, device_buffer, common.BUFFER_SIZE)
        expected = [(value * 3 + index) % 2**32 for index, value in enumerate(input_values)]
        return list(output_buffer), expected

    return run_workload


if __name__ == "__main__":
    common.run_probe(create_workloads())
