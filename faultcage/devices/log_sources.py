"""The vendor-independent implementations of `EventSource`. They open their files read-only and never block."""

import os
import re
import stat
import zlib
from contextlib import suppress
from pathlib import Path

#: The kernel rejects a read whose buffer is smaller than the next record.
_READ_BUFFER_SIZE = 1 << 16
_KMSG_DEVICE_NUMBER = os.makedev(1, 11)
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
_TAIL_SIZE = 256


def is_kmsg(path: Path) -> bool:
    """Return True if `path` is the character device of the kernel's ring buffer."""
    try:
        file_status = path.stat()
    except OSError:
        return False
    return stat.S_ISCHR(file_status.st_mode) and file_status.st_rdev == _KMSG_DEVICE_NUMBER


def _parse_position(position: str, log_id: str) -> list[int]:
    """Return the integers that follow `log_id` in `position`, or an empty list if it belongs to another log."""
    match = re.fullmatch(re.escape(log_id) + r"((?: \d+)+)", position)
    if not match:
        return []
    return [int(field) for field in match[1].split()]


class KmsgSource:
    """Reads the kernel's ring buffer at `path`, from `start_position` or else from its end."""

    def __init__(self, path: Path, start_position: str = "") -> None:
        if not is_kmsg(path):
            # Some containers mount /dev/null or a terminal here, which would look like a log without faults.
            raise OSError(0, "it is missing, or is not the kernel's log")
        self.description = str(path)
        self.error_message = ""
        self._log_id = f"kmsg {_BOOT_ID_PATH.read_text().strip()}"
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        #: The sequence number of the first record that has not been returned.
        self._next_sequence_number = 0
        if position_fields := _parse_position(start_position, self._log_id):
            self._next_sequence_number = position_fields[0]
        else:
            # Read to the end, because seeking there would not yield the sequence number.
            self.read_lines()
            self.error_message = ""

    @property
    def position(self) -> str:
        return f"{self._log_id} {self._next_sequence_number}"

    def read_lines(self) -> list[str]:
        lines: list[str] = []
        while record := self._read_record():
            # A record is "priority,sequence,microseconds,flags;message", followed by lines of properties.
            first_line = record.partition(b"\n")[0].decode(errors="replace")
            header, _, message = first_line.partition(";")
            sequence_number = int(header.split(",")[1])
            if sequence_number > self._next_sequence_number:
                self.error_message = "some kernel log records were overwritten before they were read"
            if sequence_number >= self._next_sequence_number:
                self._next_sequence_number = sequence_number + 1
                lines += message.replace("\\x09", "\t").split("\\x0a")
        return lines

    def _read_record(self) -> bytes:
        """Return the next record, or empty bytes if none is available."""
        while True:
            try:
                return os.read(self._descriptor, _READ_BUFFER_SIZE)
            except BlockingIOError:
                return b""
            except BrokenPipeError:
                # Records were overwritten. The sequence number of the next record shows the gap.
                continue

    def close(self) -> None:
        os.close(self._descriptor)


class FileSource:
    """Follows the file or named pipe at `path` by name, as `tail -F` does, from `start_position` or its end."""

    def __init__(self, path: Path, start_position: str = "") -> None:
        self.description = str(path)
        self.error_message = ""
        self._path = path.absolute()
        self._log_id = f"file {self._path}"
        self._descriptor: int | None = None
        self._is_regular_file = False
        #: The last bytes that were read. If they are no longer at their offset, the file was truncated or rewritten.
        self._tail = b""
        self._partial_line = b""
        self._reopen_if_replaced()
        if self._descriptor is not None and self._is_regular_file:
            self._seek_to_position(self._descriptor, start_position)

    def _seek_to_position(self, descriptor: int, position: str) -> None:
        """Move `descriptor` to `position`, or to the end of the file if `position` belongs to another log."""
        file_status = os.fstat(descriptor)
        position_fields = _parse_position(position, self._log_id)
        if len(position_fields) == 4:
            inode, offset, partial_line_size, tail_checksum = position_fields
            tail = _read_tail(descriptor, offset)
            if inode != file_status.st_ino or tail_checksum != zlib.crc32(tail):
                # The file was replaced or rewritten, so all of its lines are new.
                return
            self._partial_line = os.pread(descriptor, partial_line_size, offset - partial_line_size)
        else:
            offset = file_status.st_size
            tail = _read_tail(descriptor, offset)
        self._tail = tail
        os.lseek(descriptor, offset, os.SEEK_SET)

    @property
    def position(self) -> str:
        if self._descriptor is None:
            return f"{self._log_id} 0 0 0 0"
        if not self._is_regular_file:
            return ""
        inode = os.fstat(self._descriptor).st_ino
        offset = os.lseek(self._descriptor, 0, os.SEEK_CUR)
        return f"{self._log_id} {inode} {offset} {len(self._partial_line)} {zlib.crc32(self._tail)}"

    def read_lines(self) -> list[str]:
        data = self._partial_line + self._read_available_bytes()
        if self._reopen_if_replaced():
            data += b"\n" + self._read_available_bytes()
        complete_lines, _, partial_line = data.rpartition(b"\n")
        self._partial_line = partial_line[-_READ_BUFFER_SIZE:]
        if not complete_lines:
            return []
        return re.split("[\r\n]+", complete_lines.decode(errors="replace"))

    def _reopen_if_replaced(self) -> bool:
        """Open the file that the path now refers to, unless it is already open. Return True if a file was opened."""
        try:
            file_status = os.stat(self._path)
            if self._descriptor is not None and os.path.samestat(file_status, os.fstat(self._descriptor)):
                return False
            if stat.S_ISDIR(file_status.st_mode):
                raise OSError(0, "it is a directory")
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            # During log rotation the path is briefly missing, and no line is lost.
            is_being_rotated = self._descriptor is not None and isinstance(error, FileNotFoundError)
            if not is_being_rotated:
                self.error_message = f"cannot read {self._path}: {error.strerror}"
            return False
        self.close()
        self._descriptor = descriptor
        self._is_regular_file = stat.S_ISREG(file_status.st_mode)
        self._tail = b""
        self.error_message = ""
        return True

    def _read_available_bytes(self) -> bytes:
        """Return the unread bytes. If the file was truncated or rewritten, return a newline and all of its bytes."""
        if self._descriptor is None:
            return b""
        chunks = []
        if self._is_regular_file:
            offset = os.lseek(self._descriptor, 0, os.SEEK_CUR)
            if os.pread(self._descriptor, len(self._tail), offset - len(self._tail)) != self._tail:
                os.lseek(self._descriptor, 0, os.SEEK_SET)
                self._tail = b""
                chunks.append(b"\n")
        with suppress(BlockingIOError):
            while chunk := os.read(self._descriptor, _READ_BUFFER_SIZE):
                chunks.append(chunk)
                self._tail = (self._tail + chunk)[-_TAIL_SIZE:]
        return b"".join(chunks)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _read_tail(descriptor: int, end_offset: int) -> bytes:
    """Return up to `_TAIL_SIZE` bytes that precede `end_offset` in the file `descriptor`."""
    size = min(end_offset, _TAIL_SIZE)
    return os.pread(descriptor, size, end_offset - size)
