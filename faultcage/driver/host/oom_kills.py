"""Recognizing a test that the kernel's OOM killer ended, from the kernel's counter and without its log."""

import math
import os
import re
import time

from faultcage.driver.host import resources
from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import FAILING_OUTCOMES, Cause, Outcome
from faultcage.model.records import Result

_COUNTER = re.compile(rb"^oom_kill (\d+)$", re.MULTILINE)
_MAX_COUNTER_FILE_BYTES = 2**15
#: The duration of a step omits the start of its process, and the shutdown of a worker that it has ended.
_DURATION_MARGIN_SECONDS = 5.0
#: How a program reports that one of its children was killed with SIGKILL.
_KILLED_CHILD_MESSAGE = re.compile(r"SIGKILL|\bKilled\b|signal:? 9\b|(?<![\w.])(?:-9|137)(?![\w.])|BrokenProcessPool")


class OomKillDetector:
    """Records when the OOM killer last killed a process in the driver's cgroup."""

    def __init__(self) -> None:
        self._counter_fd: int | None = None
        if counter_path := resources.get_cgroups().find_oom_counter_path():
            self._counter_fd = os.open(counter_path, os.O_RDONLY)
        self._kill_count = self._read_kill_count()
        self._last_kill_time = -math.inf

    def sample_counter(self) -> None:
        """Read the counter. The kernel increments it before it sends SIGKILL, so call this after receiving exits."""
        kill_count = self._read_kill_count()
        if kill_count != self._kill_count:
            self._kill_count = kill_count
            self._last_kill_time = time.monotonic()

    def mark_if_killed(self, result: Result, process_exit: ProcessExit) -> bool:
        """If the OOM killer explains `result`, which came from `process_exit`, say so in `result` and return True."""
        if result.outcome not in FAILING_OUTCOMES or result.outcome in (Outcome.TIMEOUT, Outcome.GPU_FAULT):
            return False
        if self._last_kill_time < time.monotonic() - process_exit.duration - _DURATION_MARGIN_SECONDS:
            return False
        if result.signal:
            was_killed = result.signal == "SIGKILL"
        else:
            was_killed = process_exit.is_supervisor_lost or bool(_KILLED_CHILD_MESSAGE.search(result.message))
        if was_killed:
            result.cause = Cause.HOST_OOM
            result.signature = "oom-killer"
            result.message = f"ended by the OOM killer: {result.message}"
        return was_killed

    def close(self) -> None:
        if self._counter_fd is not None:
            os.close(self._counter_fd)

    def _read_kill_count(self) -> int:
        if self._counter_fd is None:
            return 0
        return int(_COUNTER.findall(os.pread(self._counter_fd, _MAX_COUNTER_FILE_BYTES, 0))[0])
