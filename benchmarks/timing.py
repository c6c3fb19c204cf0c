"""Run one command, and measure its wall time and peak memory."""

import contextlib
import re
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_MEMORY_SAMPLING_INTERVAL_SECONDS = 0.05


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    #: The peak resident memory of the command's own process, without its descendants.
    peak_memory_mb: float
    exit_status: int
    timed_out: bool
    output: str


class _ProcessMonitor(threading.Thread):
    """Samples the peak memory of process `pid`, and kills it and its descendants after `timeout_seconds`."""

    def __init__(self, pid: int, timeout_seconds: float) -> None:
        super().__init__()
        self._pid = pid
        self._deadline = time.monotonic() + timeout_seconds
        self.process_exited = threading.Event()
        self.peak_memory_mb = 0.0
        self.timed_out = False

    def run(self) -> None:
        while not self.process_exited.wait(_MEMORY_SAMPLING_INTERVAL_SECONDS):
            self.peak_memory_mb = max(self.peak_memory_mb, _read_peak_memory_mb(self._pid))
            if time.monotonic() > self._deadline:
                self.timed_out = True
                _kill_process_tree(self._pid)
                return


def _read_peak_memory_mb(pid: int) -> float:
    """Return the peak resident memory of process `pid`, or 0 if it has exited."""
    with contextlib.suppress(OSError):
        if match := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(match[1]) / 1024
    return 0.0


def _kill_process_tree(pid: int) -> None:
    """Kill process `pid` and its descendants. The root is suspended first, so that it replaces none of them."""
    processes = []
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        root.suspend()
        processes = [*root.children(recursive=True), root]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def time_command(
    argv: Sequence[str], cwd: Path, log_path: Path, timeout_seconds: float, environment: Mapping[str, str] | None = None
) -> CommandResult:
    """Run `argv` in `cwd` with `environment` for at most `timeout_seconds`, and write its output to `log_path`."""
    with log_path.open("w") as log_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            argv, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, stdout=log_file, stderr=subprocess.STDOUT
        )
        monitor = _ProcessMonitor(process.pid, timeout_seconds)
        monitor.start()
        try:
            exit_status = process.wait()
            seconds = time.perf_counter() - start_time
        finally:
            monitor.process_exited.set()
            monitor.join()
    output = log_path.read_text(errors="replace")
    return CommandResult(seconds, monitor.peak_memory_mb, exit_status, monitor.timed_out, output)
