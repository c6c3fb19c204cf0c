"""Code that the probe programs share."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Callable, Iterable, NoReturn, Sequence, Tuple

ELEMENT_COUNT = 1024
BUFFER_SIZE = ctypes.c_size_t(4 * ELEMENT_COUNT)
HostBuffer = ctypes.c_uint32 * ELEMENT_COUNT

EXIT_HEALTHY = 0
EXIT_UNHEALTHY = 1
#: Other processes prevent the check. hardware.py defines the same value.
EXIT_BUSY = 75
#: The runtime library is missing. hardware.py defines the same value.
EXIT_UNAVAILABLE = 77

#: CUDA and HIP use the same error code.
OUT_OF_MEMORY_ERROR = 2
#: Runs a computation on a device for the input values, and returns the actual and the expected output.
Workload = Callable[[Sequence[int]], Tuple[Sequence[int], Sequence[int]]]


class ProbeError(Exception):
    def __init__(self, message: str, exit_status: int = EXIT_UNHEALTHY) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class RuntimeLibrary:
    """Calls the functions of `library` and checks their error codes, which `get_error_name` converts to text."""

    def __init__(self, library: ctypes.CDLL, get_error_name: Callable[[int], str]) -> None:
        self._library = library
        self._get_error_name = get_error_name

    def call_function(self, function_name: str, *arguments: object, busy_errors: Sequence[int] = ()) -> None:
        """Call `function_name`, and raise ProbeError if it fails. A code in `busy_errors` means a busy device."""
        error_code = getattr(self._library, function_name)(*arguments)
        if not error_code:
            return
        message = f"{function_name} failed: {self._get_error_name(error_code)} ({error_code})"
        if error_code == OUT_OF_MEMORY_ERROR or error_code in busy_errors:
            raise ProbeError(message, EXIT_BUSY)
        raise ProbeError(message)


def exit_probe(exit_status: int, message: str) -> NoReturn:
    """Print `message` and exit with `exit_status`. Skip the exit handlers, which can hang on an unhealthy device."""
    print(message)
    sys.stdout.flush()
    os._exit(exit_status)


def verify_workload(workload: Workload) -> None:
    """Run `workload`, and raise ProbeError if its output is incorrect."""
    # The input is random, so that memory left by an earlier probe cannot match the expected output.
    input_values = memoryview(os.urandom(BUFFER_SIZE.value)).cast("I")
    actual, expected = workload(input_values)
    mismatch_count = sum(actual[index] != expected[index] for index in range(ELEMENT_COUNT))
    if mismatch_count:
        raise ProbeError(f"the device returned an incorrect result: {mismatch_count} of {ELEMENT_COUNT} values differ")


def run_probe(workloads: Iterable[Workload]) -> NoReturn:
    """Verify `workloads`, one for each visible device, and exit with the resulting status."""
    device_count = 0
    try:
        for workload in workloads:
            verify_workload(workload)
            device_count += 1
    except ProbeError as error:
        exit_probe(error.exit_status, str(error))
    if device_count == 0:
        exit_probe(EXIT_UNHEALTHY, "no device is visible")
    exit_probe(EXIT_HEALTHY, "ok")
