"""Standard output and error that never make the driver wait, even if their reader has stopped."""

import contextlib
import io
import os
import select
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

#: More than this waits in a temporary file.
_MAX_MEMORY_BYTES = 2**20
#: After a stop signal, the reader has this many seconds to take what is left.
_FLUSH_TIMEOUT_SECONDS = 1.0
#: Lines that follow a write within this time are sent together, since waking a thread costs more than a fast test.
_BATCH_SECONDS = 0.02


class _Spool:
    """Buffers what has been printed. A thread of its own writes that to `descriptor`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._buffer = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        self._stored_byte_count = 0
        self._sent_byte_count = 0
        self._condition = threading.Condition()
        self._is_closing = threading.Event()
        threading.Thread(target=self._send_forever, daemon=True).start()

    def append_data(self, data: bytes) -> None:
        # A full disk may cost some lines, but must not cost the run its results.
        with self._condition, contextlib.suppress(OSError):
            self._buffer.seek(self._stored_byte_count)
            self._stored_byte_count += self._buffer.write(data)
            self._condition.notify_all()

    def wait_until_empty(self, timeout: float) -> bool:
        self._is_closing.set()
        with self._condition:
            return self._condition.wait_for(lambda: not self._stored_byte_count, timeout)

    def _send_forever(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._stored_byte_count)
                data = b""
                with contextlib.suppress(OSError):
                    self._buffer.seek(self._sent_byte_count)
                    data = self._buffer.read(min(self._stored_byte_count - self._sent_byte_count, 65536))
            byte_count = self._send_chunk(data)
            with self._condition:
                self._sent_byte_count += byte_count
                is_empty = self._sent_byte_count == self._stored_byte_count or not data
                if is_empty:
                    self._stored_byte_count = 0
                    self._sent_byte_count = 0
                    self._condition.notify_all()
            if is_empty:
                self._is_closing.wait(_BATCH_SECONDS)

    def _send_chunk(self, data: bytes) -> int:
        """Write part of `data`, and return how many bytes are done with."""
        try:
            return os.write(self._descriptor, data)
        except BlockingIOError:  # another program that shares the descriptor has made it non-blocking
            select.select([], [self._descriptor], [])
            return 0
        except OSError:  # the reader has gone, as after `| head`
            return len(data)


class _SpoolStream(io.RawIOBase):
    name = "<spooled>"

    def __init__(self, descriptor: int, spool: _Spool) -> None:
        self._descriptor, self._spool = descriptor, spool

    def write(self, data: Any) -> int:
        self._spool.append_data(bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)


def _open_text_stream(descriptor: int, spool: _Spool, original_stream: object) -> io.TextIOWrapper[_SpoolStream]:
    """Return a stream for `descriptor` that writes to `spool`, in the encoding of `original_stream`."""
    encoding = getattr(original_stream, "encoding", None)
    return io.TextIOWrapper(_SpoolStream(descriptor, spool), encoding, "backslashreplace", write_through=True)


@contextlib.contextmanager
def spool_output(stopping: Callable[[], bool]) -> Iterator[None]:
    """Spool both standard streams. On exit, wait for their reader, but only briefly once `stopping` returns True."""
    stdout_spool = _Spool(1)
    # Two streams with one reader share a spool, which keeps their lines in order.
    stderr_spool = stdout_spool
    if not os.path.sameopenfile(1, 2):
        stderr_spool = _Spool(2)
    spools = (stdout_spool, stderr_spool)
    sys.stdout = _open_text_stream(1, stdout_spool, sys.stdout)
    sys.stderr = _open_text_stream(2, stderr_spool, sys.stderr)
    try:
        yield
    finally:
        for spool in spools:
            while not (stopping() or spool.wait_until_empty(0.05)):
                pass
        deadline = time.monotonic() + _FLUSH_TIMEOUT_SECONDS
        for spool in spools:
            spool.wait_until_empty(deadline - time.monotonic())
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
