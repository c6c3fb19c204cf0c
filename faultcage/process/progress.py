"""Following a batch from one test to the next, so that each has a timeout of its own."""

import contextlib
import re
import socket
import time
from functools import partial

from faultcage.process.children import Children
from faultcage.process.terminal import Capture

#: Longer than any progress marker, which may arrive in two pieces.
_OVERLAP_BYTES = 64


class BatchProgress:
    """Searches for `marker_pattern` in the file at `report_path` or, once it is open, in the event socket's data."""

    def __init__(self, children: Children, marker_pattern: bytes, report_path: str) -> None:
        self._children = children
        self._marker_pattern = re.compile(marker_pattern)
        self._report_path = report_path
        #: The listening socket, and then its connections.
        self._sockets: list[socket.socket] = []
        self._events = Capture(keeps_distinct_lines=False)
        self._unmatched_tail = b""
        self._report_offset = 0
        self._last_marker_time = time.monotonic()

    def open_event_socket(self) -> str:
        """Listen on the loopback interface, and return the address as HOST:PORT."""
        server = socket.create_server(("127.0.0.1", 0))
        self._sockets.append(server)
        self._children.add_handler(server.fileno(), self._accept_connection)
        return "{}:{}".format(*server.getsockname())

    def measure_idle_seconds(self) -> float:
        """Return the time since the last marker."""
        if not self._sockets:
            with contextlib.suppress(FileNotFoundError), open(self._report_path, "rb") as report_file:
                report_file.seek(self._report_offset)
                self._search_for_marker(report_file.read())
                self._report_offset = report_file.tell()
        return time.monotonic() - self._last_marker_time

    def close(self) -> bytes:
        """Close the sockets, and return the events that the batch sent."""
        for open_socket in self._sockets:
            self._children.remove_handler(open_socket.fileno())
            open_socket.close()
        return self._events.close()

    def _accept_connection(self) -> None:
        connection = self._sockets[0].accept()[0]
        # Only the first is the batch's own. A death test starts the program again, with the same arguments.
        is_from_batch = len(self._sockets) == 1
        self._children.add_handler(connection.fileno(), partial(self._receive_events, connection, is_from_batch))
        self._sockets.append(connection)

    def _receive_events(self, connection: socket.socket, is_from_batch: bool) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = connection.recv(2**20)
        if not data:
            self._children.remove_handler(connection.fileno())
            if not is_from_batch:
                self._sockets.remove(connection)
                connection.close()
        elif is_from_batch:
            self._events.write(data)
            self._search_for_marker(data)

    def _search_for_marker(self, data: bytes) -> None:
        *matched_parts, unmatched_part = self._marker_pattern.split(self._unmatched_tail + data)
        self._unmatched_tail = unmatched_part[-_OVERLAP_BYTES:]
        if matched_parts:
            self._last_marker_time = time.monotonic()
