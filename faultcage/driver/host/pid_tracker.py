"""Tracing a pid to the test that it belongs to, even after its process has exited."""

import math
import os
import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

_INITIAL_PID_NAMESPACE_INODE = 0xEFFFFFFC
_MAX_REMEMBERED_USAGES = 2000
_MAX_REMEMBERED_PIDS = 20_000
_MAX_PIDS_PER_SAMPLE = 1000
#: In a container the kernel log has the host's pids, which may equal local ones by chance. There, a process tree
#: matches only for this long after it has ended.
_CONTAINER_MATCH_SECONDS = 5.0


@dataclass(eq=False)
class ProcessTreeUsage:
    """One process tree under a supervisor. It runs attempts, a discovery, or one of the driver's own programs."""

    devices: tuple[str, ...]
    attempt_ids: list[int] = field(default_factory=list)
    discovery_subject: str = ""
    pid: int = 0
    #: The newest pid on the host when the tree began and when it ended. The tree's own pids lie between them.
    newest_pid_at_start: int = 0
    newest_pid_at_end: int = 0
    end_time: float = math.inf
    #: The tree is a spare, which runs no command.
    is_idle: bool = False
    #: Its device memory in the latest sample, and the most in any sample of its current step.
    device_memory_mb: int | None = None
    peak_device_memory_mb: int | None = None
    #: At some time during its current step, over half of a device's memory was in use.
    memory_was_low: bool = False

    @property
    def is_attributable(self) -> bool:
        """Whether a fault of this tree can be attributed to a test or a discovery."""
        return bool(self.attempt_ids or self.discovery_subject)


class PidTracker:
    def __init__(self) -> None:
        #: False in a container, whose pids differ from those that the kernel and its drivers report.
        self._has_kernel_pids = os.stat("/proc/self/ns/pid").st_ino == _INITIAL_PID_NAMESPACE_INODE
        self._load_average_fd = os.open("/proc/loadavg", os.O_RDONLY)
        self._pid_max = int(Path("/proc/sys/kernel/pid_max").read_text())
        self._newest_pid_at_start = self._read_newest_pid()
        self._newest_sampled_pid = self._newest_pid_at_start
        self._has_wrapped_around = False
        self._usage_by_supervisor_pid: dict[int, ProcessTreeUsage] = {}
        self._recent_usages: deque[ProcessTreeUsage] = deque(maxlen=_MAX_REMEMBERED_USAGES)
        #: The processes that were seen alive. None marks another program's.
        self._owner_by_pid: dict[int, ProcessTreeUsage | None] = {}

    @property
    def current_usages(self) -> Iterable[ProcessTreeUsage]:
        return self._usage_by_supervisor_pid.values()

    def begin_usage(self, supervisor_pid: int, usage: ProcessTreeUsage) -> None:
        """Assign to `usage` the processes below the supervisor `supervisor_pid` from now on."""
        usage.newest_pid_at_start = self._read_newest_pid()
        self._usage_by_supervisor_pid[supervisor_pid] = usage
        self._recent_usages.append(usage)

    def end_usage(self, supervisor_pid: int) -> None:
        """End the usage of the supervisor `supervisor_pid`, if it has one."""
        if usage := self._usage_by_supervisor_pid.pop(supervisor_pid, None):
            usage.newest_pid_at_end = self._read_newest_pid()
            usage.end_time = time.monotonic()

    def sample_new_processes(self) -> None:
        """Record the owner of each process that is new since the last call. One that uses a GPU outlives many calls."""
        newest_pid = self._read_newest_pid()
        first_new_pid = self._newest_sampled_pid + 1
        if newest_pid < self._newest_sampled_pid:
            self._has_wrapped_around = True
            first_new_pid = 1
        for pid in range(max(first_new_pid, newest_pid - _MAX_PIDS_PER_SAMPLE), newest_pid + 1):
            self._owner_by_pid.pop(pid, None)
            self._record_owner(pid)
        self._newest_sampled_pid = newest_pid
        while len(self._owner_by_pid) > _MAX_REMEMBERED_PIDS:
            del self._owner_by_pid[next(iter(self._owner_by_pid))]

    def find_device_owners(self, pids: Collection[int], device: str) -> dict[int, ProcessTreeUsage]:
        """Return the usage of each of `pids` that has one. A GPU driver lists them as the processes on `device`.

        In a container the list may have the host's pids, one of which can equal a local pid by chance. There it counts
        only if every pid is alive and belongs to a usage that was given `device`.
        """
        owners = {}
        for pid in pids:
            is_alive = self._record_owner(pid)
            owner = self._owner_by_pid.get(pid)
            if not (self._has_kernel_pids or (is_alive and owner and device in owner.devices)):
                return {}
            if owner:
                owners[pid] = owner
        return owners

    def trace_pid(
        self, pid: int, devices: tuple[str, ...], since_start: bool, used_gpu: bool
    ) -> tuple[list[ProcessTreeUsage], bool]:
        """Return the usages that `pid`, which used one of `devices`, may belong to, and whether there are no others.

        `since_start` says that the process was alive during this session. One that `used_gpu` lived long enough to be
        seen if it was another program's, so it can be traced by when it was created.
        """
        min_end_time = -math.inf
        if not self._has_kernel_pids:
            min_end_time = time.monotonic() - _CONTAINER_MATCH_SECONDS
        owner = None
        if not self._record_owner(pid):
            owner = next((usage for usage in reversed(self._recent_usages) if usage.pid == pid), None)
        if owner := owner or self._owner_by_pid.get(pid):
            if owner.end_time <= min_end_time:
                return [], False
            return [owner], owner.is_attributable
        if pid in self._owner_by_pid:
            return [], self._has_kernel_pids
        if not used_gpu:
            return [], False
        return self._trace_by_creation_order(pid, devices, since_start, min_end_time)

    def close(self) -> None:
        os.close(self._load_average_fd)

    def _trace_by_creation_order(
        self, pid: int, devices: tuple[str, ...], since_start: bool, min_end_time: float
    ) -> tuple[list[ProcessTreeUsage], bool]:
        """Do `trace_pid` for a `pid` that was never seen, among the usages that ended after `min_end_time`."""
        newest_pid = self._read_newest_pid()
        usages = [
            usage
            for usage in self._recent_usages
            if usage.end_time > min_end_time and not usage.is_idle
            if self._is_in_range(pid, usage.newest_pid_at_start, usage.newest_pid_at_end or newest_pid)
        ]
        usages = [usage for usage in usages if set(usage.devices) & set(devices)] or usages
        if usages:
            return usages, self._has_kernel_pids and all(usage.is_attributable for usage in usages)
        was_created_in_run = self._has_wrapped_around or self._is_in_range(pid, self._newest_pid_at_start, newest_pid)
        return [], self._has_kernel_pids and since_start and not was_created_in_run

    def _record_owner(self, pid: int) -> bool:
        """Record the owner of `pid` and return True, or return False if the process is not alive."""
        ancestor_pid = pid
        while ancestor_pid > 0 and ancestor_pid not in self._usage_by_supervisor_pid and ancestor_pid != os.getpid():
            try:
                with open(f"/proc/{ancestor_pid}/stat", "rb") as status_file:
                    ancestor_pid = int(status_file.read().rpartition(b")")[2].split()[1])
            except OSError, IndexError:
                return False
        owner = self._usage_by_supervisor_pid.get(ancestor_pid)
        if owner is None and ancestor_pid:
            # It descends from the driver but from no busy supervisor, as an idle fork server does.
            owner = ProcessTreeUsage(())
        self._owner_by_pid[pid] = owner
        return True

    def _read_newest_pid(self) -> int:
        return int(os.pread(self._load_average_fd, 200, 0).split()[-1])

    def _is_in_range(self, pid: int, exclusive_start: int, inclusive_end: int) -> bool:
        """Return True if `pid` is in the range, which wraps around if `inclusive_end` is below `exclusive_start`."""
        if exclusive_start <= inclusive_end:
            return exclusive_start < pid <= inclusive_end
        return exclusive_start < pid < self._pid_max or pid <= inclusive_end
