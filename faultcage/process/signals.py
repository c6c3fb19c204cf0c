"""Ctrl-C, SIGTERM and SIGHUP, for the command. The Python API leaves signals to its caller."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_SECONDS = 0.005
#: An exception in these files could leave a lock held, so it is retried later, up to `_MAX_ATTEMPTS` times.
_LOCK_HOLDING_FILES = ("<frozen importlib._bootstrap>", "threading.py")
_MAX_ATTEMPTS = 40


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.signal_number = number


class _StopSignalHandler:
    def __init__(self) -> None:
        self.interruption: Interrupted | None = None
        self.is_deferring = False
        self.is_ignoring = False
        self._attempt_count = 0

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if not self.interruption:
            self.interruption = Interrupted(signal_number)
            self.raise_interruption(signal_number, frame)

    def raise_interruption(self, _signal_number: int, frame: FrameType | None) -> None:
        """Raise the pending interruption, unless it is deferred or `frame` may hold a lock."""
        if self.is_ignoring or self.is_deferring or not self.interruption:
            return
        self._attempt_count += 1
        if frame and frame.f_code.co_filename.endswith(_LOCK_HOLDING_FILES) and self._attempt_count < _MAX_ATTEMPTS:
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
        else:
            raise self.interruption

    def handle_unraisable(self, unraisable: sys.UnraisableHookArgs) -> None:
        """Retry an interruption that was raised inside a finalizer, where Python discards exceptions."""
        if isinstance(unraisable.exc_value, Interrupted):
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
        else:
            sys.__unraisablehook__(unraisable)


_handler = _StopSignalHandler()


def is_stop_requested() -> bool:
    return _handler.interruption is not None


def install_stop_handlers() -> None:
    """Make the first stop signal raise Interrupted in the main thread. Later ones must not interrupt the cleanup."""
    sys.unraisablehook = _handler.handle_unraisable
    signal.signal(signal.SIGALRM, _handler.raise_interruption)
    for signal_number in STOP_SIGNALS:
        # Under nohup SIGHUP must stay ignored.
        if not (signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN):
            signal.signal(signal_number, _handler.handle_signal)


def ignore_interruptions() -> None:
    """Ignore stop signals from now on, since the remaining cleanup is brief and must complete."""
    _handler.is_ignoring = True


@contextmanager
def defer_stop_signals() -> Iterator[Callable[[], bool]]:
    """Defer Interrupted to the end of the block, and yield a function that tells whether one is pending."""
    _handler.is_deferring = True
    try:
        yield lambda: bool(_handler.interruption) and not _handler.is_ignoring
    finally:
        _handler.is_deferring = False
    if _handler.interruption and not _handler.is_ignoring:
        raise _handler.interruption
