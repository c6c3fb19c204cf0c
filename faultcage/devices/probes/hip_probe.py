"""A program that exits with 0 only if each visible HIP device fills and copies memory correctly.

AMD has no portable kernel format, but HIP implements a memory fill with its own kernel, built for the device.
"""

from __future__ import annotations

import ctypes
import glob
import os
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import partial
from typing import TYPE_CHECKING, Iterator, Sequence

if TYPE_CHECKING:
    from faultcage.devices.probes import common
else:  # It runs as a script, outside the package.
    import common


def load_hip_library() -> ctypes.CDLL:
    """Load the HIP runtime from the loader's search path or from ROCM_PATH. Exit if there is none."""
    rocm_directory = os.environ.get("ROCM_PATH", "/opt/rocm")
    installed_paths = sorted(glob.glob(os.path.join(rocm_directory, "lib", "libamdhip64.so*")))
    versioned_names = [f"libamdhip64.so.{major_version}" for major_version in range(9, 3, -1)]
    for library_name in ("libamdhip64.so", *installed_paths, *versioned_names):
        with suppress(OSError):
            return ctypes.CDLL(library_name)
    # A framework may bundle its own HIP runtime, so a missing library says nothing about the device.
    common.exit_probe(
        common.EXIT_UNAVAILABLE, "cannot load libamdhip64.so: set ROCM_PATH or LD_LIBRARY_PATH, or specify --health"
    )


def create_workloads() -> Iterator[common.Workload]:
    """Yield a workload for each visible device."""
    library = load_hip_library()
    library.hipGetErrorName.restype = c_char_p
    hip = common.RuntimeLibrary(library, lambda error_code: str(library.hipGetErrorName(error_code).decode()))
    device_count = c_int()
    hip.call_function("hipGetDeviceCount", byref(device_count))
    for device_index in range(device_count.value):
        yield partial(run_workload, hip, device_index)


def run_workload(
    hip: common.RuntimeLibrary, device_index: int, input_values: Sequence[int]
) -> tuple[Sequence[int], Sequence[int]]:
    """Copy `input_values` to device `device_index`, overwrite their first half there, and copy them back."""
    source_buffer = c_void_p()
    target_buffer = c_void_p()
    output_buffer = common.HostBuffer()
    # The shift makes the value fit a signed int.
    fill_value = input_values[0] >> 1
    fill_count = common.ELEMENT_COUNT // 2
    hip.call_function("hipSetDevice", device_index)
    hip.call_function("hipMalloc", byref(source_buffer), common.BUFFER_SIZE)
    hip.call_function("hipMalloc", byref(target_buffer), common.BUFFER_SIZE)
    hip.call_function("hipMemcpyHtoD", source_buffer, common.HostBuffer(*input_values), common.BUFFER_SIZE)
    hip.call_function("hipMemsetD32", source_buffer, fill_value, c_size_t(fill_count))
    hip.call_function("hipMemcpyDtoD", target_buffer, source_buffer, common.BUFFER_SIZE)
    hip.call_function("hipDeviceSynchronize")
    hip.call_function("hipMemcpyDtoH", output_buffer, target_buffer, common.BUFFER_SIZE)
    expected = [fill_value] * fill_count + list(input_values[fill_count:])
    return list(output_buffer), expected


if __name__ == "__main__":
    common.run_probe(create_workloads())
