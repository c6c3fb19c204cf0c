"""The file in which a test's Python processes record their failures, in order. `process/ranks.py` reads it."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

# These are bound now, since a test file may mock them.
from io import FileIO
from json import dumps

#: Names the supervisor's directory for `EVENTS_FILE`, and for a file `PID` with the name and stack of each rank.
DIRECTORY_VARIABLE = "FAULTCAGE_RANKS"
EVENTS_FILE = "events"
#: A Python process writes its stack when it receives this signal, which other processes ignore.
STACK_SIGNAL = signal.SIGURG
#: A rank raised an exception. The fields are `message` and `traceback`.
RAISED = "raised"
#: A signal that its parent did not send killed a child. The fields are `signal` and `needs_check`.
KILLED = "killed"
#: The parent used the exit code of a child that was killed.
CHECKED = "checked"

_directory = os.environ.get(DIRECTORY_VARIABLE, "")


def open_for_appending(file_name: str) -> FileIO:
    """Open `file_name` in the supervisor's directory. Raise OSError if that is impossible."""
    if not _directory:
        raise FileNotFoundError(f"{DIRECTORY_VARIABLE} is not set")
    with suppress(FileExistsError):
        os.mkdir(_directory)
    return FileIO(f"{_directory}/{file_name}", "a")


def record_event(event_type: str, pid: int, **fields: object) -> None:
    """Record that `event_type` happened to the process `pid`, with `fields`."""
    line = dumps({"type": event_type, "pid": pid, **fields}) + "\n"
    with suppress(OSError), open_for_appending(EVENTS_FILE) as events_file:
        events_file.write(line.encode())
