"""Stopping a run at its `--max-time`, or at a SIGTERM that the program has no handler for.

Every loop that can wait for long calls `check_stop_conditions`.
"""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class RunStopped(Exception):
    """The run must stop before it has finished. The message names the option or the signal that stops it."""


@dataclass
class _StopConditions:
    #: A value of `time.monotonic`.
    deadline: float
    deadline_description: str
    received_sigterm: bool = False


#: The Python API can execute several runs at once, in different threads.
_current_conditions: ContextVar[_StopConditions | None] = ContextVar("stop_conditions", default=None)


@contextmanager
def enforce_stop_conditions(deadline: float = math.inf, deadline_description: str = "") -> Iterator[None]:
    """Within the block, make `check_stop_conditions` raise after `deadline`, a value of `time.monotonic`.

    A SIGTERM that would kill the process at once has the same effect, and kills the process when the block ends.
    """
    conditions = _StopConditions(deadline, deadline_description)

    def record_sigterm(*_: object) -> None:
        conditions.received_sigterm = True

    is_main_thread = threading.current_thread() is threading.main_thread()
    handles_sigterm = is_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if handles_sigterm:
        signal.signal(signal.SIGTERM, record_sigterm)
    try:
        with _current_conditions.set(conditions):
            yield
    finally:
        if handles_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if conditions.received_sigterm:
            signal.raise_signal(signal.SIGTERM)


def check_stop_conditions() -> None:
    """Raise RunStopped if a condition of the enclosing `enforce_stop_conditions` block is met."""
    conditions = _current_conditions.get()
    if conditions is None:
        return
    if conditions.received_sigterm:
        raise RunStopped("SIGTERM")
    if time.monotonic() >= conditions.deadline:
        raise RunStopped(conditions.deadline_description)
