"""The kernel's record of a process's peak resident size."""

from contextlib import suppress

# This is bound now, since a test file may mock it.
from io import FileIO

_KB_PER_MB = 1024


def reset_peak_memory() -> bool:
    """Lower this process's peak resident size to its current one. Return False if the kernel cannot do that."""
    with suppress(OSError), FileIO("/proc/self/clear_refs", "w") as control_file:
        control_file.write(b"5")
        return True
    return False


def convert_to_megabytes(kilobytes: int) -> int:
    """Return `kilobytes` in MiB, rounded up."""
    return -(-kilobytes // _KB_PER_MB)
