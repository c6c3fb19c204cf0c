"""The pseudo-terminal that tests print to, and the capped log of what they print."""

import contextlib
import fcntl
import os
import signal
import termios

import pexpect
from pexpect.fdpexpect import fdspawn

from faultcage.process.distinct_lines import DistinctLines
from faultcage.util.files import open_with_directory_permissions
from faultcage.util.masking import Masker

#: A log keeps this much of the start of the output, and as much of the end.
KEPT_BYTES = 2**20
_OUTPUT_FLAGS, _LOCAL_FLAGS = 1, 3


class Terminal:
    """C libraries buffer what they print to a pipe, and lose it in a crash. To a terminal they print line by line.

    Processes are started by `posix_spawn` or a fork server, not `pexpect.spawn`, which would fork Python for each.
    This is the controlling terminal of the supervisor's session, with `foreground_group_id` in the foreground.
    """

    def __init__(self, foreground_group_id: int) -> None:
        self._foreground_group_id = foreground_group_id
        # The supervisor configures the terminal from a background process group.
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        self.fd, self._slave_fd = os.openpty()
        self.name = os.ttyname(self._slave_fd)
        termios.tcsetwinsize(self.fd, (50, 200))
        self._modes = termios.tcgetattr(self._slave_fd)
        self._modes[_OUTPUT_FLAGS] &= ~termios.OPOST
        self._modes[_LOCAL_FLAGS] &= ~termios.ECHO
        self._reader: fdspawn[bytes] = fdspawn(self.fd, use_poll=True)

    def reset(self) -> None:
        """Undo what the last test did to it, and type end-of-file for one that prompts on /dev/tty."""
        with contextlib.suppress(OSError):
            fcntl.ioctl(self._slave_fd, termios.TIOCSCTTY, 0)
            os.tcsetpgrp(self._slave_fd, self._foreground_group_id)
        termios.tcsetattr(self._slave_fd, termios.TCSAFLUSH, self._modes)
        os.write(self.fd, b"\x04" * 4)

    def read(self) -> bytes:
        try:
            data: bytes = self._reader.read_nonblocking(65536, timeout=0)
        except pexpect.TIMEOUT:
            return b""
        return data

    def read_pending(self) -> bytes:
        """Return all that has been printed and not yet read. One `read` returns at most 4 KiB of it."""
        data = b""
        # Another process may go on printing, so the amount is bounded.
        while len(data) < KEPT_BYTES and (chunk := self.read()):
            data += chunk
        return data


class Capture:
    """Output, with its middle dropped if there is too much. The head goes to the log as it arrives.

    Secrets are masked in the log only. Verdicts are drawn from what was really printed.
    With `keeps_distinct_lines`, they also see the distinct lines of the dropped middle.
    """

    def __init__(self, keeps_distinct_lines: bool = True) -> None:
        self._dropped_lines = DistinctLines() if keeps_distinct_lines else None
        self._head = bytearray()
        self._tail = bytearray()
        self._dropped_byte_count = 0
        self._log_fd: int | None = None
        #: The end of the head, withheld from the log until it is known not to start a secret.
        self._withheld_bytes = b""

    @property
    def is_truncated(self) -> bool:
        return self._dropped_byte_count > 0

    @property
    def has_overflowed(self) -> bool:
        """The middle had more distinct lines than are kept."""
        return bool(self._dropped_lines and self._dropped_lines.is_full)

    def open_log(self, path: str, masker: Masker) -> None:
        """Append the output so far, and all that follows, to the file at `path`, masked by `masker`."""
        self._log_fd = open_with_directory_permissions(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._masker = masker
        self._write_to_log(bytes(self._head), has_more=True)

    def write(self, data: bytes) -> None:
        head_capacity = KEPT_BYTES - len(self._head)
        if head_capacity:
            self._head += data[:head_capacity]
            self._write_to_log(data[:head_capacity], has_more=True)
        self._tail += data[head_capacity:]
        excess_byte_count = len(self._tail) - KEPT_BYTES
        if excess_byte_count <= 0:
            return
        if self._dropped_lines:
            # The line that the head ends in is searched whole, as is the one that the tail starts in.
            line_start = b""
            if not self.is_truncated:
                line_start = bytes(self._head[self._head.rfind(b"\n") + 1 :])
            self._dropped_lines.write(line_start + self._tail[:excess_byte_count])
        del self._tail[:excess_byte_count]
        self._dropped_byte_count += excess_byte_count

    def close(self) -> bytes:
        """Complete the log, and return all the output that was kept."""
        tail = bytes(self._tail)
        if self._log_fd is not None:
            self._write_tail_to_log(tail)
            os.close(self._log_fd)
            self._log_fd = None
        middle = _format_gap(self._dropped_byte_count)
        if self._dropped_lines and self.is_truncated:
            self._dropped_lines.write(tail.partition(b"\n")[0] + b"\n")
            middle += self._dropped_lines.text
        return bytes(self._head + middle + tail)

    def _write_tail_to_log(self, tail: bytes) -> None:
        tail_offset = 0
        omitted_byte_count = 0
        if self.is_truncated:
            # What may be part of a secret, on either side of the gap, is omitted with the middle.
            tail_offset = self._masker.count_partial_secret_bytes(tail)
            omitted_byte_count = self._dropped_byte_count + len(self._withheld_bytes) + tail_offset
            self._withheld_bytes = b""
        self._write_to_log(_format_gap(omitted_byte_count) + tail[tail_offset:], has_more=False)

    def _write_to_log(self, data: bytes, has_more: bool) -> None:
        if self._log_fd is None or not (data or self._withheld_bytes):
            return
        data, self._withheld_bytes = self._masker.mask_chunk(self._withheld_bytes + data, has_more)
        while data:
            data = data[os.write(self._log_fd, data) :]


def _format_gap(byte_count: int) -> bytes:
    if not byte_count:
        return b""
    return b"\n[... %d bytes left out ...]\n" % byte_count
