"""The process group that a supervisor's tests start in.

A test must not lead its group, or `setsid` fails. It must not share the supervisor's, or `kill 0` reaches that.
The leader is therefore a zombie process, which keeps the group in existence and which no signal can affect.
"""

import contextlib
import ctypes
import os

_CLONE_VM, _CLONE_VFORK = 0x100, 0x4000
#: The `__WALL` option of `waitpid`.
_WAIT_ALL = 0x40000000
_STACK_SIZE = 65536


def create_process_group() -> int:
    """Create a process group in this session, and return its id.

    Return 0, which makes `posix_spawn` give each process a new group, if the system refuses (as emulators do).
    """
    libc = ctypes.CDLL(None)
    stack = ctypes.create_string_buffer(_STACK_SIZE)
    stack_top = ctypes.c_void_p(ctypes.addressof(stack) + _STACK_SIZE)
    # The flags name no exit signal, so `waitpid` ignores this child unless it is given `_WAIT_ALL`.
    leader_pid: int = libc.clone(libc.setpgrp, stack_top, _CLONE_VM | _CLONE_VFORK, None)
    return max(leader_pid, 0)


def release_process_group(group_id: int) -> None:
    """Reap the leader of `group_id`, since a container's first process may never do so."""
    if group_id:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(group_id, _WAIT_ALL)
