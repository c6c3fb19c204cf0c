"""Finding and terminating every process of a test."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection

#: Between SIGTERM and SIGKILL: time for a Python test to print its stack, or a wrapper to pass the signal on.
GRACE_SECONDS = 2.0
#: A process that survives SIGKILL for this long is stuck in a driver.
KILL_TIMEOUT_SECONDS = 10.0


def find_descendants(excluded_pids: Collection[int]) -> list[int]:
    """Return the live descendants of this process, except `excluded_pids`. It must have adopted orphans."""
    import psutil

    pids = []
    for process in psutil.Process().children(recursive=True):
        if process.pid in excluded_pids:
            continue
        with contextlib.suppress(psutil.Error):
            # A process whose main thread has exited shows as a zombie while its other threads run.
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                pids.append(process.pid)
    return pids


def find_processes_with_variable(name: str, value: str) -> list[int]:
    """Return the live processes that were started with the environment variable `name` set to `value`."""
    import psutil

    processes = psutil.process_iter(["environ"])
    return [process.pid for process in processes if (process.info["environ"] or {}).get(name) == value]


def send_signal(pids: Collection[int], signal_number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal_number)


def terminate_processes(
    find_pids: Callable[[], list[int]], grace_seconds: float, sleep: Callable[[float], object] = time.sleep
) -> bool:
    """Send SIGTERM, and after `grace_seconds` SIGKILL, until `find_pids` finds nothing.

    With no `grace_seconds`, only SIGKILL is sent. Return False if some process survives it.
    """
    start_time = time.monotonic()
    delay_seconds = 0.001
    if grace_seconds:
        pids = find_pids()
        send_signal(pids, signal.SIGTERM)
        send_signal(pids, signal.SIGCONT)
    # The second search catches a process that forked and exited during the first.
    while pids := find_pids() or find_pids():
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > grace_seconds + KILL_TIMEOUT_SECONDS:
            return False
        if elapsed_seconds >= grace_seconds:
            send_signal(pids, signal.SIGKILL)
        sleep(delay_seconds)
        delay_seconds = min(2 * delay_seconds, 0.05)
    return True
