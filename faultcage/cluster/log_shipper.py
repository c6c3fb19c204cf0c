"""The sending side of a node's connection to the coordinator, which also streams the node's logs."""

import contextlib
import os
import threading
from collections.abc import Iterable
from multiprocessing.connection import Connection
from pathlib import Path

from faultcage.cluster.messages import LogChunk


class LogShipper:
    """Sends messages and log data from any thread. A log is deleted once the coordinator has all of it."""

    def __init__(self, connection: Connection, log_directory: Path) -> None:
        self._connection = connection
        self._log_directory = log_directory
        self._sent_byte_counts: dict[str, int] = {}
        self._lock = threading.RLock()
        log_directory.mkdir()

    def send_message(self, message: object) -> None:
        """Send `message` to the coordinator. If that has disconnected, the receiving thread stops the node."""
        with self._lock, contextlib.suppress(OSError):
            self._connection.send(message)

    def send_new_log_data(self) -> None:
        """Send the data that has been appended to any log since the last call."""
        with self._lock:
            for file_name in os.listdir(self._log_directory):
                self._send_unsent_data(file_name)

    def send_finished_logs(self, log_paths: Iterable[str]) -> None:
        """Send the rest of the logs at `log_paths`, which no process writes any more, and delete them."""
        with self._lock:
            for log_path in log_paths:
                file_name = os.path.basename(log_path)
                self._send_unsent_data(file_name)
                if file_name in self._sent_byte_counts:
                    (self._log_directory / file_name).unlink(missing_ok=True)
                    del self._sent_byte_counts[file_name]

    def _send_unsent_data(self, file_name: str) -> None:
        """Send the unsent end of the log `file_name`, if it exists. A new log is sent even if it is empty."""
        path = self._log_directory / file_name
        if not path.is_file():
            return
        offset = self._sent_byte_counts.get(file_name, 0)
        if file_name in self._sent_byte_counts and path.stat().st_size <= offset:
            return
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read()
        self.send_message(LogChunk(file_name, offset, data))
        self._sent_byte_counts[file_name] = offset + len(data)
