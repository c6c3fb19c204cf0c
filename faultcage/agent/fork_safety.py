"""Inspecting this process for anything that a fork would lose, or that one child could corrupt for the next."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import sys

# These are bound now, since a test file may mock them.
from fcntl import F_GETFL, fcntl
from io import FileIO
from os import _exit, listdir, lseek, readlink, waitid, waitpid
from threading import active_count
from time import sleep
from typing import Any, Callable, Iterator

from .forks import default_sigchld

_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/pts/")
_native_fork = ctypes.PyDLL(None).fork
_temporary_paths: list[str] = []


def track_temporary_files() -> None:
    """Record what `tempfile` creates from now on. Call it before the loading that `find_fork_obstacle` judges."""
    import tempfile

    def add_tracking(create: Callable[..., Any]) -> Any:
        @functools.wraps(create)
        def create_and_record(*arguments: Any, **keywords: Any) -> Any:
            path = result = create(*arguments, **keywords)
            if isinstance(result, tuple):
                _, path = result
            _temporary_paths.append(os.path.abspath(path))
            return result

        return create_and_record

    tempfile.mkdtemp = add_tracking(tempfile.mkdtemp)
    tempfile.mkstemp = add_tracking(tempfile.mkstemp)


def find_fork_obstacle() -> str:
    """Return why a fork of this process would differ from a cold start; empty if it would not."""
    if has_jax_started():
        return "JAX has started a backend"
    for descriptor, path in _iterate_open_files():
        if _can_share_file(descriptor, path):
            continue
        if path.startswith("/"):
            return f"{path} is open"
        return f"a {path.partition(':')[0].replace('_', ' ')} is open"
    if has_temporary_files():
        return "there is a temporary file or directory, which one test could remove from under the next"
    with contextlib.suppress(ChildProcessError):
        waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return "there is a child process"
    if any(signal.getitimer(timer)[0] for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)):
        return "a timer is set"
    with FileIO("/proc/self/maps") as maps:
        if b" rw-s " in maps.read():
            return "there is shared memory"
    if _has_threads():
        return "a thread is running"
    return ""


def has_temporary_files() -> bool:
    return any(map(os.path.exists, _temporary_paths))


def has_jax_started() -> bool:
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def has_open_device() -> bool:
    return any(path.startswith("/dev/") and not path.startswith("/dev/shm/") for _, path in _iterate_open_files())


def get_file_offsets() -> dict[int, int]:
    """Return the offset of each open file, by descriptor. Call it only when there is no obstacle."""
    return {descriptor: lseek(descriptor, 0, os.SEEK_CUR) for descriptor, _ in _iterate_open_files()}


def _iterate_open_files() -> Iterator[tuple[int, str]]:
    for name in listdir("/proc/self/fd"):
        try:
            path = readlink(f"/proc/self/fd/{name}")
        except OSError:
            continue  # This is the descriptor of the directory listing.
        if not path.startswith(_STATELESS_DEVICES):
            yield int(name), path


def _can_share_file(descriptor: int, path: str) -> bool:
    """Return True if `descriptor` is for a regular file `path` that is only read, or only appended to, as a log is."""
    if not os.path.isfile(path) or path.startswith(("/proc/", "/sys/")):
        return False
    mode = fcntl(descriptor, F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    return mode in (os.O_RDONLY, os.O_WRONLY | os.O_APPEND)


def _has_threads() -> bool:
    """Return True if another thread is running, unless a fork handler stops it, as OpenBLAS's does."""
    if active_count() > 1:
        return True
    if _count_threads() == 1:
        return False
    with default_sigchld():
        pid = _native_fork()  # It runs only the fork handlers of native code.
        if pid == 0:
            _exit(0)
        if pid > 0:
            waitpid(pid, 0)
    for delay_seconds in (0, 0.001, 0.004, 0.02):  # The kernel lists a thread briefly after it is joined.
        sleep(delay_seconds)
        if _count_threads() == 1:
            return False
    return True


def _count_threads() -> int:
    """Count the threads, except jemalloc's, whose fork handler makes a child do their work itself."""
    count = 0
    for task in listdir("/proc/self/task"):
        with contextlib.suppress(OSError), FileIO(f"/proc/self/task/{task}/comm") as name_file:
            if name_file.read() != b"jemalloc_bg_thd\n":
                count += 1
    return count
