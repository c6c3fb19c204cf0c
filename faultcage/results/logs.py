"""Reading a test's log from its run directory."""

import os
import re
from typing import BinaryIO

from faultcage.util.text import strip_ansi_escapes


def read_log_excerpt(run_directory: str, log_path: str, max_bytes: int) -> str:
    """Return the log at `log_path` without escape sequences, or `max_bytes` from its start and end if it is longer.

    `log_path` is relative to `run_directory`, whose symbolic links must already be resolved.
    """
    # A run directory may be untrusted and a report may be published, so no file outside the directory is read.
    path = os.path.realpath(os.path.join(run_directory, log_path))
    if not path.startswith(run_directory + os.sep) or not os.path.isfile(path):
        return "[the log is not in the run directory]"
    try:
        with open(path, "rb") as file:
            data = _read_head_and_tail(file, max_bytes)
    except OSError as error:
        return f"[the log cannot be read: {error.strerror}]"
    text = strip_ansi_escapes(data.decode(errors="replace"))
    return re.sub(r"\r+\n?", "\n", text.replace("\r\n", "\n"))


def _read_head_and_tail(file: BinaryIO, max_bytes: int) -> bytes:
    """Read at most `max_bytes` of `file`: one quarter from its start and the remainder from its end."""
    omitted_bytes = os.fstat(file.fileno()).st_size - max_bytes
    if omitted_bytes <= 0:
        return file.read(max_bytes)
    head = file.read(max_bytes // 4)
    file.seek(omitted_bytes, os.SEEK_CUR)
    tail = file.read(max_bytes - len(head))
    return head + f"\n[... {omitted_bytes:,} bytes are left out here ...]\n".encode() + tail
