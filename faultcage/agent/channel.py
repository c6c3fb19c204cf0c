"""A harness's end of the channel to its supervisor, which nothing that a test prints can reach.

FAULTCAGE_CHANNEL holds two paths: a pipe to read commands from, and one to write JSON lines to. A harness loads, then
writes READY (or any other object, to say why it cannot go on, and exits). It answers each command line with exactly one
object, and exits in the ordinary way at an empty line or the end of the pipe. At any time it may write
`{"output_in": PATH}`, to name a file that its output is diverted to. If it ends and leaves that file, the log gets it.

It may also write `{"interim_failure": {"outcome": ..., "message": ...}}`, which the next reply cancels. If the process
hangs or dies instead, the reason includes that message. With `exit_code`, it explains that exit status, which is then
no crash.

A process that was started as a fork server writes FORKS, or DECLINES to be passed over. If it does anything else, it is
taken for the test's own process, so that a crash while loading counts and a finished import is not repeated.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress

# These are bound now, since a test file may mock them.
from io import BufferedReader, FileIO
from json import dumps, loads
from os import write
from typing import Any, Iterator

CHANNEL_VARIABLE = "FAULTCAGE_CHANNEL"
READY, FORKS, DECLINES = {"ready": True}, {"forks": True}, {"forks": False}
#: A worker that must load another file for a test sends this, and READY when the test begins. It is not a reply.
LOADING = {"loading": True}
#: A fork server that cannot fork sends this to become the test's process instead. It gets `{"argv": ...}` in reply.
CONTINUES = {"forks": False, "continues": True}
#: A listing with this key says that the harness accepts further commands. After any other listing it exits. The value
#: is False if it accepts them only for the files that it has loaded.
STAYS_KEY = "stays"


class Channel:
    def __init__(self, address: str = "") -> None:
        commands, replies = (address or os.environ[CHANNEL_VARIABLE]).split()
        self._commands, self._replies = BufferedReader(FileIO(commands)), FileIO(replies, "w")

    def send(self, message: dict[str, Any]) -> None:
        data = dumps(message).encode() + b"\n"
        while data:
            data = data[write(self._replies.fileno(), data) :]

    def iterate_commands(self, greeting: dict[str, Any] = READY) -> Iterator[dict[str, Any]]:
        """Send the greeting, and yield each command."""
        self.send(greeting)
        for line in self._commands:
            if not line.strip():
                return
            yield loads(line)

    def close(self) -> None:
        self._commands.close()
        self._replies.close()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # a test may have closed or replaced it
            stream.flush()
