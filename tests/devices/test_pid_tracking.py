from contextlib import closing
from pathlib import Path

from faultcage.driver.host.pid_tracker import PidTracker, ProcessTreeUsage


def test_pid_above_pid_max_is_not_traced_after_wraparound():
    pid_max = int(Path("/proc/sys/kernel/pid_max").read_text())
    with closing(PidTracker()) as tracker:
        tracker.begin_usage(-1, usage := ProcessTreeUsage(("0",), [1]))
        tracker.end_usage(-1)
        usage.newest_pid_at_start, usage.newest_pid_at_end = pid_max - 5, 1
        assert tracker.trace_pid(pid_max + 5, ("0",), since_start=True, used_gpu=True)[0] == []
