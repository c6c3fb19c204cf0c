"""The fork server: a harness whose only command is to fork."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import signal

# These are bound now, since a test file may mock them.
from os import _exit, fork, getpgrp, getpid, getsid, lseek, setpgid, setsid, wait4, waitid, waitpid
from typing import Callable, Iterator, NamedTuple

from .channel import CHANNEL_VARIABLE, FORKS, Channel, flush_output

_PR_SET_CHILD_SUBREAPER = 36
#: More than any platform's `struct sigaction` needs. All zeros is the default action.
_SIGACTION_SIZE = 512
_libc = ctypes.CDLL(None)


def adopt_orphans(adopt: bool = True) -> None:
    """Become the parent of every descendant that loses its own, so that none escapes by `setsid` or a double fork."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (adopt, 0, 0, 0)))


class ChildStatus(NamedTuple):
    wait_status: int
    #: The peak resident size of the child, or of the largest descendant that it has reaped.
    peak_memory_kb: int


def reap_children() -> tuple[dict[int, ChildStatus], bool]:
    """Return the status of each child that has ended, by pid, and whether any child is left."""
    statuses = {}
    try:
        while (ended := wait4(-1, os.WNOHANG))[0]:
            pid, wait_status, usage = ended
            statuses[pid] = ChildStatus(wait_status, usage.ru_maxrss)
    except ChildProcessError:
        return statuses, False
    return statuses, True


@contextlib.contextmanager
def default_sigchld() -> Iterator[None]:
    """Restore SIGCHLD's default action, since a child's status is lost if loaded code ignores or handles it."""
    previous_action = ctypes.create_string_buffer(_SIGACTION_SIZE)
    _libc.sigaction(signal.SIGCHLD, bytes(_SIGACTION_SIZE), previous_action)
    try:
        yield
    finally:
        _libc.sigaction(signal.SIGCHLD, previous_action, None)


def _leave_process_group() -> Callable[[], None]:
    """Keep this process out of the tests' process group, which a test may signal.

    Return the function that gives a forked child the group, or the new session, that a cold start would have had.
    """
    if getsid(0) == getpid():
        return setsid
    group_id = getpgrp()
    if group_id == getpid():
        return lambda: setpgid(0, 0)
    setpgid(0, 0)
    return lambda: setpgid(0, group_id)


def serve_forks(address: str = "", offsets: dict[int, int] | None = None) -> list[str]:
    """Fork a child for each request, one at a time. Return only in a child, with the command line it stands for.

    Children share the position in each open file, so each starts by going back to the one in `offsets`.
    """
    # Whatever is still buffered would be printed again by every child.
    flush_output()
    _libc.fflush(None)
    # A child's collector would otherwise visit, and so copy, every page of the parent.
    gc.freeze()
    restore_process_group = _leave_process_group()
    channel = Channel(address)
    with default_sigchld():
        for request in channel.iterate_commands(FORKS):
            # If a descendant fork server dies, its test must pass to the supervisor, which is waiting for its status.
            adopt_orphans(request["test"])
            pid = fork()
            if pid == 0:
                channel.close()
                os.environ[CHANNEL_VARIABLE] = request["channel"]
                restore_process_group()
                for descriptor, offset in (offsets or {}).items():
                    lseek(descriptor, offset, os.SEEK_SET)
                return list(request["argv"])
            channel.send({"pid": pid})
            # WNOWAIT leaves the child unreaped, so that its status survives if this server is being killed.
            while (ended := waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)) and ended.si_pid != pid:
                channel.send({"orphan_pid": ended.si_pid, "status": waitpid(ended.si_pid, 0)[1]})
            _, wait_status, usage = wait4(pid, 0)
            orphan_statuses, has_children = reap_children()
            for orphan_pid, orphan_status in orphan_statuses.items():
                channel.send({"orphan_pid": orphan_pid, "status": orphan_status.wait_status})
            channel.send({"status": wait_status, "leftovers": has_children, "peak_memory_kb": usage.ru_maxrss})
    _exit(0)
