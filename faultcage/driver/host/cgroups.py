"""The CPU and memory limits that the cgroups of this process impose, in cgroup v1 and v2.

The limit of every ancestor applies too, so the lowest one counts. A cpuset is already part of the CPU affinity.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

#: In /proc/self/cgroup, the v2 hierarchy has an empty list of controllers.
_V2_CONTROLLER = ""
_OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")


class _MemoryLimit(NamedTuple):
    limit_bytes: int
    #: The usage that the kernel cannot reclaim, which excludes the page cache.
    used_bytes: int


class Cgroups:
    """The cgroups of this process. `root` is the directory that contains `proc` and the cgroup mounts."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cpu_directories = self._find_directories("cpu")
        self._memory_directories = self._find_directories("memory")

    def read_core_limit(self) -> int | None:
        """Return the CPU quota in cores, rounded up, or None if there is no quota."""
        core_counts = []
        for directory in self._cpu_directories:
            fields = _read_text(directory / "cpu.max").split()
            if not fields:
                fields = [_read_text(directory / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
            quota, period = fields
            if quota.isdigit() and period.isdigit():
                core_counts.append(math.ceil(int(quota) / int(period)))
        return min(core_counts, default=None)

    def read_memory_limit_bytes(self) -> int | None:
        """Return the lowest memory limit, or None if there is none. In v1, no limit reads as a very large one."""
        return min((limit.limit_bytes for limit in self._read_memory_limits()), default=None)

    def read_available_memory_bytes(self) -> int | None:
        """Return how much more memory the limits allow now, or None if there is no limit."""
        return min((max(limit.limit_bytes - limit.used_bytes, 0) for limit in self._read_memory_limits()), default=None)

    def find_oom_counter_path(self) -> Path | None:
        """Return the file with the most specific `oom_kill` counter that includes this process, if there is one."""
        names = ("memory.events", "memory.oom_control")
        paths = [directory / name for directory in self._memory_directories for name in names]
        paths.append(self._root / "proc/vmstat")
        return next((path for path in paths if "oom_kill" in _read_counters(path)), None)

    def _read_memory_limits(self) -> Iterator[_MemoryLimit]:
        for directory in self._memory_directories:
            statistics = _read_counters(directory / "memory.stat")
            # Above `memory.high` the kernel throttles every allocation, which turns tests into timeouts.
            limits = _read_integers(directory, "memory.max", "memory.high", "memory.limit_in_bytes")
            # In v1, this also covers the ancestors that a container cannot see.
            if inherited_limit := statistics.get("hierarchical_memory_limit"):
                limits.append(inherited_limit)
            if not limits:
                continue
            used_bytes = sum(_read_integers(directory, "memory.current", "memory.usage_in_bytes"))
            for name in ("active_file", "inactive_file"):
                used_bytes -= statistics.get(f"total_{name}", statistics.get(name, 0))
            yield _MemoryLimit(min(limits), max(used_bytes, 0))

    def _find_directories(self, controller: str) -> list[Path]:
        """Return the directories of this process's cgroup for `controller` and its visible ancestors, inner first."""
        paths_by_controller: dict[str, PurePosixPath] = {}
        for line in _read_text(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            paths_by_controller |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
        if controller not in paths_by_controller:
            controller = _V2_CONTROLLER
        if controller not in paths_by_controller:
            return []
        cgroup_path = paths_by_controller[controller]
        mounts = list(self._iterate_mounts(controller))
        for mounted_cgroup, mount_point in mounts:
            if cgroup_path.is_relative_to(mounted_cgroup):
                relative_path = cgroup_path.relative_to(mounted_cgroup)
                return [mount_point / path for path in (relative_path, *relative_path.parents)]
        # In a cgroup namespace the paths may not be comparable. The mounted cgroup is then the container's.
        return [mount_point for _, mount_point in mounts]

    def _iterate_mounts(self, controller: str) -> Iterator[tuple[str, Path]]:
        """Yield the mounted cgroup and the mount point of each mount of the hierarchy of `controller`."""
        for line in _read_text(self._root / "proc/self/mountinfo").splitlines():
            mount_fields, _, filesystem_fields = line.partition(" - ")
            filesystem_type, *_, options = filesystem_fields.split(" ")
            is_v1_match = filesystem_type == "cgroup" and controller in options.split(",")
            is_v2_match = filesystem_type == "cgroup2" and controller == _V2_CONTROLLER
            if is_v1_match or is_v2_match:
                mounted_cgroup, mount_point = map(_unescape_path, mount_fields.split(" ")[3:5])
                yield mounted_cgroup, self._root / mount_point.lstrip("/")


def _unescape_path(path: str) -> str:
    return _OCTAL_ESCAPE.sub(lambda match: chr(int(match[1], 8)), path)


def _read_text(path: Path) -> str:
    """Return the content of `path`, or an empty string if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _read_integers(directory: Path, *file_names: str) -> list[int]:
    """Return the value of each of `file_names` in `directory` that exists and holds a number."""
    texts = (_read_text(directory / name).strip() for name in file_names)
    return [int(text) for text in texts if text.isdigit()]


def _read_counters(path: Path) -> dict[str, int]:
    """Return the counters in `path`, each of whose lines is a name and a number."""
    return {name: int(value) for name, value in re.findall(r"^(\w+) (\d+)$", _read_text(path), re.MULTILINE)}
