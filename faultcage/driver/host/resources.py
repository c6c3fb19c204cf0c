"""The cores and the memory that a run may use on this host, within the limits of its cgroups."""

import os
from functools import cache

from faultcage.driver.host.cgroups import Cgroups

_BYTES_PER_MB = 2**20
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


@cache
def get_cgroups() -> Cgroups:
    return Cgroups()


def count_usable_cores() -> int:
    return _apply_limit(len(os.sched_getaffinity(0)), get_cgroups().read_core_limit())


def measure_total_memory_mb() -> int:
    """Return the memory, in MiB, that all processes together can have."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES
    return _apply_limit(physical_bytes, get_cgroups().read_memory_limit_bytes()) // _BYTES_PER_MB


def measure_available_memory_mb() -> int:
    """Return the memory, in MiB, that new processes can take now without swapping."""
    with open("/proc/meminfo") as memory_info:
        kilobytes_by_name = dict(line.split()[:2] for line in memory_info)
    available_bytes = int(kilobytes_by_name["MemAvailable:"]) * 1024
    return _apply_limit(available_bytes, get_cgroups().read_available_memory_bytes()) // _BYTES_PER_MB


def measure_private_memory_mb(pid: int) -> int:
    """Return the resident memory of process `pid` that no file backs, in MiB, or 0 if the process has exited."""
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as statistics:
            _, resident_pages, file_pages, *_ = statistics.read(256).split()
    except OSError, ValueError:
        return 0
    return (int(resident_pages) - int(file_pages)) * _PAGE_BYTES // _BYTES_PER_MB


def _apply_limit(amount: int, limit: int | None) -> int:
    if limit is None:
        return amount
    return min(amount, limit)
