"""Finding the child processes that crashed during a Python test, and whose exit status the test never used.

`subprocess`, `multiprocessing` and `asyncio` reap children for the test, so the exit code that they store for a crash
is replaced by an integer that records its first use. A child that nothing has reaped is still a zombie. A test that
calls `os.waitpid` itself has obtained the status. The supervisor finds the crashes of orphans.

A harness reports crashes in its replies. Any other Python process of a test records them as `process_events`.
"""

from __future__ import annotations

import atexit
import functools
import importlib.util
import os
import signal
import sys
import traceback
from contextlib import suppress

# These are bound now, since a test file may mock them.
from os import _exit, getpid, listdir, waitid, write
from typing import Any, Callable, Collection

from .channel import flush_output
from .process_events import CHECKED, KILLED, record_event

#: The signals that a fault in the process itself raises.
CRASH_SIGNALS = frozenset(
    (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP, signal.SIGSYS)
)
#: A SIGKILL that the test did not send is usually the out-of-memory killer's.
_REPORTED_SIGNALS = CRASH_SIGNALS | {signal.SIGKILL}
_INTEGER_METHODS = (
    *("bool", "eq", "ge", "gt", "hash", "le", "lt", "ne"),
    *("abs", "add", "and", "mod", "mul", "neg", "or", "radd", "rand", "rmul", "ror", "rshift", "rsub", "sub"),
    *("format", "int", "repr"),
)
_PEEK_OPTIONS = os.WEXITED | os.WNOHANG | os.WNOWAIT
#: `os.CLD_KILLED`, which Python 3.8 lacks.
_CLD_KILLED = 2
#: Stands for every pid, when a signal is sent to a process group.
_ANY_PID = 0

#: The signal that killed each child whose exit code is still unused.
_unused_crashes: dict[int, int] = {}
#: The (pid, signal) pairs that are no crash, or no new one: the test sent the signal, or it was reported.
_accounted_signals: set[tuple[int, int]] = set()
#: The pids that were added to `_accounted_signals` since the last report.
_new_accounted_pids: set[int] = set()
#: The children that existed when the previous test ended.
_earlier_child_pids: set[int] = set()
_reporting_pid = 0
_is_harness = True


def watch_children(is_harness: bool = True) -> None:
    """Record the crashes of children, and the signals that this process sends. Call it before loading tests.

    Without `is_harness`, the process never calls `collect_crash_report`.
    """
    global _is_harness
    _is_harness = is_harness
    os.kill = _record_sent_signals(os.kill, targets_group=False)
    os.killpg = _record_sent_signals(os.killpg, targets_group=True)
    for module_name in _MODULE_WATCHERS:
        if module_name in sys.modules:
            _watch_exit_codes(sys.modules[module_name])
    sys.meta_path.insert(0, _WatchingFinder())
    atexit.register(_fail_on_late_crash)


def collect_crash_report() -> dict[str, Any]:
    """Return the fields of a test's reply that describe the crashes since the last call.

    `child_crashes` has the signal of each crash. `accounted_pids` has the children that the supervisor is to ignore if
    it inherits them. The crash of a child that an earlier test started is not this test's, and is reported at exit.
    """
    global _reporting_pid
    _reporting_pid = getpid()
    child_signals = _inspect_children()
    signal_numbers = _take_crashes(child_signals, _earlier_child_pids)
    _earlier_child_pids.intersection_update(_unused_crashes)
    _earlier_child_pids.update(child_signals)
    _accounted_signals.difference_update((_ANY_PID, signal_number) for signal_number in _REPORTED_SIGNALS)
    if not (signal_numbers or _new_accounted_pids):
        return {}
    accounted_pids = sorted(_new_accounted_pids)
    _new_accounted_pids.clear()
    return {"child_crashes": signal_numbers, "accounted_pids": accounted_pids}


def _take_crashes(child_signals: dict[int, int], deferred_pids: Collection[int]) -> list[int]:
    """Return the signal of each new crash, reaped or in `child_signals`, and leave those of `deferred_pids`."""
    signal_numbers = []
    for pid, signal_number in {**child_signals, **_unused_crashes}.items():
        if signal_number not in _REPORTED_SIGNALS:
            continue
        if not _is_accounted_for(pid, signal_number):
            if pid in deferred_pids:
                continue
            signal_numbers.append(signal_number)
        _unused_crashes.pop(pid, None)
        _account_for_signal(pid, signal_number)
    return signal_numbers


def _is_accounted_for(pid: int, signal_number: int) -> bool:
    return not _accounted_signals.isdisjoint([(pid, signal_number), (_ANY_PID, signal_number)])


def _account_for_signal(pid: int, signal_number: int) -> None:
    _accounted_signals.add((pid, signal_number))
    _new_accounted_pids.add(pid)


def _inspect_children() -> dict[int, int]:
    """Return the signal that killed each unreaped child, or 0 if none did, by pid. The children stay unreaped."""
    try:
        waitid(os.P_ALL, 0, _PEEK_OPTIONS)
    except ChildProcessError:
        return {}
    child_signals = {}
    for pid in map(int, filter(str.isdigit, listdir("/proc"))):
        try:
            child = waitid(os.P_PID, pid, _PEEK_OPTIONS)
        except ChildProcessError:
            continue
        child_signals[pid] = 0
        if child and child.si_code in (_CLD_KILLED, os.CLD_DUMPED):
            child_signals[pid] = child.si_status
    return child_signals


def _fail_on_late_crash() -> None:
    """Exit with a failing status for a crash that is no single test's, such as one in a module's teardown."""
    if getpid() != _reporting_pid:
        return
    for signal_number in _take_crashes(_inspect_children(), deferred_pids=()):
        flush_output()
        signal_name = signal.Signals(signal_number).name
        write(2, f"A child process was killed by {signal_name}, and no test checked its exit status.\n".encode())
        _exit(128 + signal_number)


def _record_sent_signals(send_signal: Callable[[int, int], None], targets_group: bool) -> Callable[[int, int], None]:
    @functools.wraps(send_signal)
    def record_and_send(target_id: int, signal_number: int, /) -> None:
        if signal_number in _REPORTED_SIGNALS:
            if targets_group or target_id <= 0:
                _account_for_signal(_ANY_PID, signal_number)
            else:
                _account_for_signal(int(target_id), signal_number)
        send_signal(target_id, signal_number)

    return record_and_send


class _CrashExitCode(int):
    """The exit code of the crashed child `pid`. Comparing, printing or computing with it counts as obtaining it."""

    pid = 0

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def _record_use(method_name: str) -> Callable[..., Any]:
    def record_and_call(exit_code: _CrashExitCode, *arguments: Any) -> Any:
        # Launchers poll for their own failure status, and `exit_code == 10` does not tell a crash from a success.
        is_blind = method_name in ("__eq__", "__ne__") and isinstance(arguments[0], int) and arguments[0] > 0
        if not is_blind and _unused_crashes.pop(exit_code.pid, 0):
            record_event(CHECKED, exit_code.pid)
        return getattr(int, method_name)(exit_code, *arguments)

    return record_and_call


for _name in _INTEGER_METHODS:
    setattr(_CrashExitCode, f"__{_name}__", _record_use(f"__{_name}__"))


def _track_exit_code(pid: Any, exit_code: Any) -> Any:
    """Return `exit_code`, as a `_CrashExitCode` if it shows that the child `pid` crashed."""
    is_crash = type(pid) is int and type(exit_code) is int and -exit_code in _REPORTED_SIGNALS
    if not is_crash or _is_reporting_broken_pool():
        return exit_code
    _unused_crashes[pid] = -exit_code
    if not _is_accounted_for(pid, -exit_code):
        record_event(KILLED, pid, signal=-exit_code, needs_check=not _is_harness)
    tracked_exit_code = _CrashExitCode(exit_code)
    tracked_exit_code.pid = pid
    return tracked_exit_code


class _ReturnCodeAttribute:
    """Intercepts assignments to `returncode`. Having no `__get__`, it leaves reads to the instance's dictionary."""

    def __set__(self, process: Any, exit_code: Any) -> None:
        attributes = vars(process)
        attributes["returncode"] = _track_exit_code(attributes.get("pid"), exit_code)

    def __delete__(self, process: Any) -> None:
        del vars(process)["returncode"]


def _is_reporting_broken_pool() -> bool:
    """Return True if the caller is a `ProcessPoolExecutor`, which gives the test `BrokenProcessPool` for a crash."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "concurrent.futures.process" for frame, _ in frames)


def _watch_popen(module: Any) -> None:
    module.Popen.returncode = _ReturnCodeAttribute()


def _watch_transport(module: Any) -> None:
    handle_exit = module.BaseSubprocessTransport._process_exited

    def track_and_handle_exit(transport: Any, exit_code: int) -> None:
        handle_exit(transport, _track_exit_code(transport.get_pid(), exit_code))

    module.BaseSubprocessTransport._process_exited = track_and_handle_exit


#: For each module that reaps children, the function that makes it track their exit codes.
_MODULE_WATCHERS = {
    "subprocess": _watch_popen,
    "multiprocessing.popen_fork": _watch_popen,
    "asyncio.base_subprocess": _watch_transport,
}


def _watch_exit_codes(module: Any) -> None:
    with suppress(AttributeError):  # The user has another module of that name.
        _MODULE_WATCHERS[module.__name__](module)


class _WatchingFinder:
    """Calls `_watch_exit_codes` when a module is imported, so that tests that start no child do not pay for it."""

    def __init__(self) -> None:
        self._names_in_progress: set[str] = set()

    def find_spec(self, module_name: str, path: Any = None, target: Any = None) -> Any:
        if module_name not in _MODULE_WATCHERS or module_name in self._names_in_progress:
            return None
        self._names_in_progress.add(module_name)
        try:
            spec: Any = importlib.util.find_spec(module_name)
        finally:
            self._names_in_progress.remove(module_name)
        if spec and spec.loader:
            execute_module = spec.loader.exec_module

            def execute_and_watch(module: Any) -> None:
                execute_module(module)
                if module.__name__ == module_name:
                    _watch_exit_codes(module)

            spec.loader.exec_module = execute_and_watch
        return spec
