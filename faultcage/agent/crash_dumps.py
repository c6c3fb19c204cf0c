"""Sending faulthandler's output to the supervisor, which records the native stack of the crash meanwhile.

`faultcage/process/crash_pipe.py` is the other end.
"""

from __future__ import annotations

import os
from contextlib import suppress

# These are bound now, since a test file may mock them.
from faulthandler import enable, is_enabled
from fcntl import F_SETFL, fcntl
from os import fstat
from os import open as open_descriptor
from os.path import samestat

CRASH_PIPE_VARIABLE = "FAULTCAGE_CRASH_PIPE"


class CrashDumpRedirector:
    """Points faulthandler at the supervisor's crash pipe."""

    def __init__(self) -> None:
        # It is removed so that the test's own children do not inherit it.
        self._path = os.environ.pop(CRASH_PIPE_VARIABLE, "")
        self._descriptor = -1
        self._pipe_status: os.stat_result | None = None

    def redirect_dumps(self) -> None:
        """Call this before each test, since pytest and absl point faulthandler at stderr when they start.

        The pipe is opened here and not earlier, since a process with an open pipe is never used as a fork server.
        """
        if not self._path or not is_enabled():
            return
        with suppress(OSError):
            if not self._is_pipe_open():
                self._open_pipe()
            enable(self._descriptor)

    def _is_pipe_open(self) -> bool:
        """Return False if the pipe has not been opened, or if a test has closed its descriptor."""
        with suppress(OSError):
            return self._pipe_status is not None and samestat(fstat(self._descriptor), self._pipe_status)
        return False

    def _open_pipe(self) -> None:
        self._descriptor = open_descriptor(self._path, os.O_WRONLY)
        self._pipe_status = fstat(self._descriptor)
        # In packet mode, each write fills a page of the pipe, so the next write blocks until the supervisor reads.
        with suppress(OSError):
            fcntl(self._descriptor, F_SETFL, os.O_DIRECT)
