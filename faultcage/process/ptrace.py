"""The `ptrace` requests that a supervisor makes."""

import ctypes
import os
import signal

TRACE_FORK, TRACE_VFORK, TRACE_CLONE, TRACE_EXEC = 0x2, 0x4, 0x8, 0x10
EVENT_FORK, EVENT_VFORK, EVENT_EXEC = 1, 2, 4
_EVENT_STOP = 128
_CONTINUE, _DETACH = 7, 17
_SET_OPTIONS, _GET_EVENT_MESSAGE, _GET_SIGNAL_INFO = 0x4200, 0x4201, 0x4202
_SEIZE, _INTERRUPT, _LISTEN = 0x4206, 0x4207, 0x4208
_ptrace = ctypes.CDLL(None).ptrace
_ptrace.argtypes = [ctypes.c_long] * 4


class _SignalInfo(ctypes.Structure):
    """`siginfo_t`, whose union is aligned as a pointer and begins with the sender's pid."""

    _fields_ = (
        ("number", ctypes.c_int),
        ("error", ctypes.c_int),
        ("code", ctypes.c_int),
        ("alignment", ctypes.c_void_p * 0),
        ("sender_pid", ctypes.c_int),
        ("padding", ctypes.c_char * 128),
    )


def seize_thread(thread_id: int, options: int = 0) -> None:
    """Start to trace `thread_id` with the `TRACE_*` flags in `options`. Do nothing where ptrace is forbidden."""
    _ptrace(_SEIZE, thread_id, 0, options)


def set_options(thread_id: int, options: int) -> None:
    _ptrace(_SET_OPTIONS, thread_id, 0, options)


def interrupt_thread(thread_id: int) -> bool:
    """Ask `thread_id` to stop. Return False if it is not traced."""
    return bool(_ptrace(_INTERRUPT, thread_id, 0, 0) == 0)


def detach_thread(thread_id: int) -> None:
    _ptrace(_DETACH, thread_id, 0, 0)


def get_event(wait_status: int) -> int:
    """Return the `EVENT_*` number in the `wait_status` of a stopped thread, or 0 if it is receiving a signal."""
    return wait_status >> 16


def resume_thread(thread_id: int, wait_status: int) -> None:
    """Let `thread_id`, which stopped with `wait_status`, do what it would have done without a tracer."""
    signal_number = os.WSTOPSIG(wait_status)
    event = get_event(wait_status)
    if not event:
        _ptrace(_CONTINUE, thread_id, 0, signal_number)
    elif event == _EVENT_STOP and signal_number != signal.SIGTRAP:
        # Job control stopped the process, so it must stay stopped until SIGCONT.
        _ptrace(_LISTEN, thread_id, 0, 0)
    else:
        _ptrace(_CONTINUE, thread_id, 0, 0)


def get_forked_pid(thread_id: int) -> int:
    """Return the pid of the new child of `thread_id`, which is stopped at a fork event."""
    child_pid = ctypes.c_ulong()
    _ptrace(_GET_EVENT_MESSAGE, thread_id, 0, ctypes.addressof(child_pid))
    return child_pid.value


def get_sender_pid(thread_id: int) -> int | None:
    """Return the pid that sent the signal at which `thread_id` is stopped, or None if the kernel raised it."""
    signal_info = _SignalInfo()
    _ptrace(_GET_SIGNAL_INFO, thread_id, 0, ctypes.addressof(signal_info))
    if signal_info.code > 0:
        return None
    return int(signal_info.sender_pid)
