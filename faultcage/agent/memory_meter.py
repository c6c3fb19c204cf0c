"""The peak host and device memory of each test in a harness."""

from __future__ import annotations

import functools
import os
import sys
from contextlib import suppress

# These are bound now, since a test file may mock them.
from os import wait4
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from typing import Any, Iterator

from .fork_safety import has_jax_started
from .frameworks import find_torch_backends
from .peak_memory import convert_to_megabytes, reset_peak_memory

_BYTES_PER_MB = 2**20


class MemoryMeter:
    """Measures each test. Create it before `subprocess` is imported, since that binds `os.waitpid`."""

    def __init__(self) -> None:
        self._test_count = 0
        self._is_peak_valid = False
        #: The kernel's peak over all reaped children cannot be reset, so it describes a test only if it rises.
        self._earlier_children_peak_kb = 0
        self._reaped_child_peak_kb = 0
        #: The same holds for each allocator's peak, which a test may read and so must not be reset.
        self._earlier_device_peaks: dict[tuple[str, int], int] = {}

        @functools.wraps(os.waitpid)
        def wait_and_measure(pid: int, options: int, /) -> tuple[int, int]:
            child_pid, wait_status, usage = wait4(pid, options)
            if child_pid and usage.ru_maxrss > self._reaped_child_peak_kb:
                self._reaped_child_peak_kb = usage.ru_maxrss
            return child_pid, wait_status

        os.waitpid = wait_and_measure

    def start_test(self) -> None:
        self._is_peak_valid = reset_peak_memory() or not self._test_count
        self._test_count += 1
        self._earlier_children_peak_kb = getrusage(RUSAGE_CHILDREN).ru_maxrss
        self._reaped_child_peak_kb = 0

    def build_report(self, used_accelerator: bool) -> dict[str, int]:
        """Return the reply's fields for the test that has just ended. `used_accelerator` adds the device memory."""
        report = {}
        if self._is_peak_valid:
            report["host_memory_mb"] = self._measure_host_memory_mb()
        if used_accelerator and (device_memory_mb := self._measure_device_memory_mb()):
            report["device_memory_mb"] = device_memory_mb
        return report

    def _measure_host_memory_mb(self) -> int:
        """Return the peak resident size of the test's largest process."""
        peak_kb = max(getrusage(RUSAGE_SELF).ru_maxrss, self._reaped_child_peak_kb)
        children_peak_kb = getrusage(RUSAGE_CHILDREN).ru_maxrss
        if children_peak_kb > self._earlier_children_peak_kb:
            peak_kb = max(peak_kb, children_peak_kb)
        return convert_to_megabytes(peak_kb)

    def _measure_device_memory_mb(self) -> int:
        """Return the most that a framework's allocator held on one device during the test, or 0 if none can say."""
        largest_bytes = 0
        for name, read_allocator in _ALLOCATOR_READERS.items():
            if name not in sys.modules:
                continue
            with suppress(Exception):  # The backend keeps no statistics, or its device has faulted.
                for index, (current_bytes, peak_bytes) in enumerate(read_allocator(sys.modules[name])):
                    largest_bytes = max(largest_bytes, current_bytes)
                    if peak_bytes != self._earlier_device_peaks.get((name, index)):
                        largest_bytes = max(largest_bytes, peak_bytes)
                    self._earlier_device_peaks[name, index] = peak_bytes
        return -(-largest_bytes // _BYTES_PER_MB)


def _read_torch_allocator(torch: Any) -> Iterator[tuple[int, int]]:
    for backend in find_torch_backends(torch):
        if getattr(backend, "is_initialized", bool)():
            for index in range(backend.device_count()):
                statistics = backend.memory_stats_as_nested_dict(index)["reserved_bytes"]["all"]
                yield statistics["current"], statistics["peak"]


def _read_jax_allocator(jax: Any) -> Iterator[tuple[int, int]]:
    if has_jax_started():
        for device in jax.local_devices():
            statistics = device.memory_stats()
            yield statistics["bytes_in_use"], statistics["peak_bytes_in_use"]


def _read_paddle_allocator(paddle: Any) -> Iterator[tuple[int, int]]:
    backend_name = paddle.device.get_device().partition(":")[0].replace("gpu", "cuda")
    backend = getattr(paddle.device, backend_name)
    yield backend.memory_reserved(), backend.max_memory_reserved()


def _read_cupy_allocator(cupy: Any) -> Iterator[tuple[int, int]]:
    yield cupy.get_default_memory_pool().total_bytes(), 0


#: For each framework, a function that yields its allocator's current and peak bytes on each device.
_ALLOCATOR_READERS = {
    "torch": _read_torch_allocator,
    "jax": _read_jax_allocator,
    "paddle": _read_paddle_allocator,
    "cupy": _read_cupy_allocator,
}
