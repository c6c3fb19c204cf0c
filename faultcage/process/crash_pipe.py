"""Recording the native stack of a Python process that crashes, without tracing those that do not.

The harness points faulthandler at a pipe that holds one write at a time. A crashing thread therefore blocks in its
signal handler until the supervisor has read the start of the dump, and the supervisor unwinds its stack before that.
"""

import contextlib
import fcntl
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path

from faultcage.process import tree

_DUMP_HEADING = b"Fatal Python error"
#: The time that a thread gets to block in its next write.
_BLOCK_TIMEOUT_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.005


class CrashPipe:
    """The pipe for faulthandler's dumps. They are passed to `write_output`, each after its native stack."""

    def __init__(self, write_output: Callable[[bytes], None]) -> None:
        self._write_output = write_output
        self.read_fd, write_fd = os.pipe()
        fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, mmap.PAGESIZE)
        #: The path by which a harness opens the pipe.
        self.path = f"/proc/{os.getpid()}/fd/{write_fd}"

    def forward_output(self) -> None:
        """Read from `read_fd`, which must be readable, and record the native stack if a dump starts."""
        data = os.read(self.read_fd, mmap.PAGESIZE)
        if data.startswith(_DUMP_HEADING):
            self._write_native_stack()
        self._write_output(data)

    def _write_native_stack(self) -> None:
        from faultcage.process.tracing import format_blocked_thread_stack

        pids = tree.find_descendants(())
        deadline = time.monotonic() + _BLOCK_TIMEOUT_SECONDS
        # Without permission to trace the processes, their threads' system calls cannot be read either.
        with contextlib.suppress(PermissionError):
            while time.monotonic() < deadline:
                if thread_id := self._find_blocked_thread(pids):
                    self._write_output(format_blocked_thread_stack(thread_id))
                    return
                time.sleep(_POLL_INTERVAL_SECONDS)

    def _find_blocked_thread(self, pids: list[int]) -> int | None:
        """Return the id of a thread of `pids` that is blocked in a system call on the pipe, if there is one."""
        pipe_name = os.readlink(self.path)
        for pid in pids:
            for task_directory in Path(f"/proc/{pid}/task").glob("*"):
                with contextlib.suppress(FileNotFoundError, ProcessLookupError, ValueError):
                    _, first_argument, *_ = (task_directory / "syscall").read_text().split()
                    if os.readlink(task_directory / "fd" / str(int(first_argument, 16))) == pipe_name:
                        return int(task_directory.name)
        return None
