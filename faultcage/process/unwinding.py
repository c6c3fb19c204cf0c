"""The native stack of a thread that this process has stopped with ptrace, by way of elfutils' libdw."""

import contextlib
import ctypes
import os
import time
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_uint64, c_void_p
from functools import cache
from typing import Any

_MAX_FRAME_COUNT = 48
_MAX_SYMBOL_LENGTH = 300
#: Finding symbols in a library of some gigabytes is slow, and the next test is waiting.
_SYMBOL_TIMEOUT_SECONDS = 5.0
_FrameCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)
#: libdw's own search for separate debug files may download them, so it is replaced by one that finds none.
_NO_DEBUG_FILE = ctypes.CFUNCTYPE(c_int)(lambda: -1)
#: The result type and argument types of each `dwfl_` function.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "begin": (c_void_p, c_void_p),
    "end": (None, c_void_p),
    "linux_proc_report": (c_int, c_void_p, c_int),
    "report_end": (c_int, c_void_p, c_void_p, c_void_p),
    "linux_proc_attach": (c_int, c_void_p, c_int, c_bool),
    "getthread_frames": (c_int, c_void_p, c_int, _FrameCallback, c_void_p),
    "frame_pc": (c_bool, c_void_p, POINTER(c_uint64), POINTER(c_bool)),
    "addrmodule": (c_void_p, c_void_p, c_uint64),
    "module_info": (c_char_p, *[c_void_p] * 8),
    "module_addrname": (c_char_p, c_void_p, c_uint64),
    "module_getsrc": (c_void_p, c_void_p, c_uint64),
    "lineinfo": (c_char_p, *[c_void_p] * 6),
}


@cache
def load_libdw() -> ctypes.CDLL | None:
    """Return libdw with its prototypes declared, or None if it is not installed."""
    try:
        libdw = ctypes.CDLL("libdw.so.1")
        for name, (result_type, *argument_types) in _PROTOTYPES.items():
            function = getattr(libdw, f"dwfl_{name}")
            function.restype = result_type
            function.argtypes = argument_types
    except OSError, AttributeError:
        return None
    return libdw


def unwind_threads(thread_ids: list[int]) -> dict[tuple[str, ...], list[int]]:
    """Return each distinct stack of `thread_ids`, innermost frame first, with the threads that have it.

    The threads must belong to one process.
    """
    libdw = load_libdw()
    if not (thread_ids and libdw):
        return {}
    callbacks = (c_void_p * 4)(
        ctypes.cast(libdw.dwfl_linux_proc_find_elf, c_void_p), ctypes.cast(_NO_DEBUG_FILE, c_void_p)
    )
    session = libdw.dwfl_begin(callbacks)
    deadline = time.monotonic() + _SYMBOL_TIMEOUT_SECONDS

    @cache
    def format_frame(address: int) -> str:
        if time.monotonic() >= deadline:
            return hex(address)
        return _symbolize_address(libdw, session, address)

    threads_by_stack: dict[tuple[str, ...], list[int]] = {}
    try:
        libdw.dwfl_linux_proc_report(session, thread_ids[0])
        libdw.dwfl_report_end(session, None, None)
        libdw.dwfl_linux_proc_attach(session, thread_ids[0], True)
        for thread_id in thread_ids:
            if addresses := _read_frame_addresses(libdw, session, thread_id):
                threads_by_stack.setdefault(tuple(map(format_frame, addresses)), []).append(thread_id)
    finally:
        libdw.dwfl_end(session)
    return threads_by_stack


def _read_frame_addresses(libdw: ctypes.CDLL, session: int, thread_id: int) -> list[int]:
    addresses: list[int] = []

    def visit_frame(frame: int, _: int) -> bool:
        """Record the address of `frame`, and return True to stop unwinding."""
        address = c_uint64()
        is_exact = c_bool()
        if not libdw.dwfl_frame_pc(frame, byref(address), byref(is_exact)):
            return True
        if is_exact.value:
            addresses.append(address.value)
        else:  # A return address lies just after its call.
            addresses.append(address.value - 1)
        return len(addresses) >= _MAX_FRAME_COUNT

    libdw.dwfl_getthread_frames(session, thread_id, _FrameCallback(visit_frame), None)
    return addresses


def _symbolize_address(libdw: ctypes.CDLL, session: int, address: int) -> str:
    """Return the function at `address`, with its source line or else its offset in its module."""
    module = libdw.dwfl_addrmodule(session, address)
    if not module:
        return hex(address)
    function_name = _demangle_symbol(libdw.dwfl_module_addrname(module, address) or b"??")
    if line_record := libdw.dwfl_module_getsrc(module, address):
        line_number = c_int()
        if source_path := libdw.dwfl_lineinfo(line_record, None, byref(line_number), None, None, None):
            return f"{function_name} at {os.fsdecode(source_path)}:{line_number.value}"
    start_address = c_uint64()
    module_path = libdw.dwfl_module_info(module, None, byref(start_address), *[None] * 5)
    return f"{function_name} in {os.path.basename(os.fsdecode(module_path))}+{address - start_address.value:#x}"


def _demangle_symbol(symbol: bytes) -> str:
    with contextlib.suppress(OSError):
        demangle = ctypes.CDLL("libstdc++.so.6").__cxa_demangle
        demangle.restype = c_void_p
        if symbol.startswith(b"_Z") and (name_pointer := demangle(symbol.partition(b"@")[0], None, None, None)):
            symbol = ctypes.string_at(name_pointer)
            ctypes.CDLL(None).free(c_void_p(name_pointer))
    return os.fsdecode(symbol)[:_MAX_SYMBOL_LENGTH]
