"""Stopping a native test as it crashes, or at its timeout, for long enough to put its stack in the log.

The supervisor does this itself, since most machines let only a process's ancestors trace it.
"""

import contextlib
import os
import re
import signal
from collections.abc import Callable
from pathlib import Path

from faultcage.agent.child_crashes import CRASH_SIGNALS
from faultcage.process import ptrace
from faultcage.process.unwinding import load_libdw, unwind_threads

_MAX_STACK_COUNT = 16


class StackTracer:
    """Writes native stacks. A traced thread stops at each signal, until `handle_stop` is given its wait status."""

    def __init__(self, write_output: Callable[[bytes], None]) -> None:
        self._write_output = write_output
        self._can_unwind = bool(load_libdw())
        #: During `write_all_stacks`: the wait status of each thread that has stopped.
        self._stopped_threads: dict[int, int] | None = None

    def attach_process(self, pid: int) -> None:
        """Trace the threads of `pid`, but not its child processes."""
        if self._can_unwind:
            ptrace.seize_thread(pid, ptrace.TRACE_CLONE)

    def handle_stop(self, thread_id: int, wait_status: int) -> None:
        """Resume `thread_id`, after writing its stack if `wait_status` shows a fatal signal."""
        if self._stopped_threads is not None:
            self._stopped_threads[thread_id] = wait_status
            return
        signal_number = os.WSTOPSIG(wait_status)
        is_crash_signal = not ptrace.get_event(wait_status) and signal_number in CRASH_SIGNALS
        if is_crash_signal and not _is_signal_handled(thread_id, signal_number):
            self._write_stacks([thread_id], f"at {signal.Signals(signal_number).name}")
        ptrace.resume_thread(thread_id, wait_status)

    def write_all_stacks(self, pid: int, wait_until: Callable[[Callable[[], object], float], bool]) -> None:
        """Write the stack of each thread of `pid`, except those that are stuck in a driver and never stop.

        `wait_until` runs the event loop until a condition holds or a timeout expires.
        """
        if not self._can_unwind:
            return
        stopped_threads: dict[int, int] = {}
        self._stopped_threads = stopped_threads
        try:
            with contextlib.suppress(OSError):
                thread_ids = sorted(map(int, os.listdir(f"/proc/{pid}/task")))
                for thread_id in thread_ids:
                    ptrace.seize_thread(thread_id)
                interrupted_ids = set(filter(ptrace.interrupt_thread, thread_ids))
                wait_until(lambda: interrupted_ids <= stopped_threads.keys(), 1.0)
            self._write_stacks(sorted(stopped_threads), "at the time limit")
        finally:
            self._stopped_threads = None
            for thread_id, wait_status in stopped_threads.items():
                self.handle_stop(thread_id, wait_status)

    def _write_stacks(self, thread_ids: list[int], event_description: str) -> None:
        self._write_output(_format_stacks(thread_ids, event_description))


def format_blocked_thread_stack(thread_id: int) -> bytes:
    """Return the stack of `thread_id`, an untraced thread that is blocked in the handler of a fatal signal.

    The thread is traced only during this call. The result is empty if it cannot be traced or unwound.
    """
    ptrace.seize_thread(thread_id)
    if not ptrace.interrupt_thread(thread_id):
        return b""
    try:
        # WNOWAIT leaves an exit status for the event loop to collect.
        os.waitid(os.P_PID, thread_id, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        return _format_stacks([thread_id], "at the fatal signal")
    finally:
        ptrace.detach_thread(thread_id)


def _format_stacks(thread_ids: list[int], event_description: str) -> bytes:
    """Return each distinct stack of the stopped `thread_ids`, under a heading that ends in `event_description`."""
    text = ""
    stacks = list(unwind_threads(thread_ids).items())
    for frames, (first_id, *other_ids) in stacks[:_MAX_STACK_COUNT]:
        heading = f"Stack of thread {first_id}"
        if other_ids:
            heading += f" and {len(other_ids)} more"
        frame_lines = "".join(f"  #{index} {frame}\n" for index, frame in enumerate(frames))
        text += f"\n{heading} {event_description}:\n{frame_lines}"
    return os.fsencode(text)


def _is_signal_handled(thread_id: int, signal_number: int) -> bool:
    """Return True if `thread_id` catches or ignores `signal_number`.

    A handler that only reports a crash raises the signal again, and the stack is written then.
    """
    with contextlib.suppress(OSError):
        masks = re.findall(rb"^Sig(?:Cgt|Ign):\s*(\w+)", Path(f"/proc/{thread_id}/status").read_bytes(), re.M)
        return any(int(mask, 16) >> (signal_number - 1) & 1 for mask in masks)
    return False
