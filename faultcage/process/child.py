"""One process that a supervisor has started, and the supervisor's end of its channel."""

import contextlib
import fcntl
import json
import os
import signal
from collections import deque
from typing import Any

from faultcage.agent.child_crashes import CRASH_SIGNALS
from faultcage.model.launch import Argv, Launch

PIPE_CAPACITY = 65536


class Child:
    """A test's process or a fork server. It has a channel if `launch` is a harness."""

    def __init__(self, argv: Argv, launch: Launch) -> None:
        self.identity = (argv, launch.cwd, launch.env)
        self.pid = 0
        #: Set once it has exited.
        self.wait_status: int | None = None
        self.peak_memory_kb = 0
        self.may_have_descendants = True
        #: What it has sent and the supervisor has not yet consumed.
        self.messages: deque[dict[str, Any]] = deque()
        #: For a fork server, or a harness that has listed tests: what it printed while loading.
        self.startup_output = b""
        #: For a fork server: what it put in TEST_TMPDIR while loading, and the child that it waits for.
        self.temporary_files: frozenset[str] = frozenset()
        self.forked_child: Child | None = None
        self.is_wrapped = False
        self.is_forked = False
        #: Its READY message has been consumed.
        self.is_ready = False
        self.has_load_timed_out = False
        #: Its orphans pass to the supervisor, so its own parent cannot say whether there are any.
        self.was_started_as_fork_server = False
        #: The files that it said its output was redirected to.
        self.output_paths: list[str] = []
        #: As `ProcessExit.interim_failure`.
        self.interim_failure: dict[str, Any] | None = None
        #: The signal that killed each crashed orphan below it, by pid.
        self._orphan_crashes: dict[int, int] = {}
        #: What its harness has reported: the signals of crashed children, and the pids that need no second report.
        self._reported_crashes: list[int] = []
        self._accounted_pids: set[int] = set()
        self._partial_line = bytearray()
        self.has_channel = launch.uses_harness
        if self.has_channel:
            self._command_read_fd, self._command_write_fd = os.pipe()
            self.reply_read_fd, self._reply_write_fd = os.pipe()

    @property
    def has_exited(self) -> bool:
        return self.wait_status is not None

    @property
    def channel_address(self) -> str:
        """Paths rather than inherited descriptors, which Lua cannot use and a wrapper script may close."""
        return " ".join(f"/proc/{os.getpid()}/fd/{fd}" for fd in (self._command_read_fd, self._reply_write_fd))

    def has_message_or_exited(self) -> bool:
        return bool(self.messages) or self.has_exited

    def is_wrapper(self) -> bool:
        """Return True if some other process than this one opened the channel. Call it once the harness is ready."""
        pipe_name = os.readlink(f"/proc/self/fd/{self._reply_write_fd}")
        fd_directory = f"/proc/{self.pid}/fd"
        try:
            return not any(os.readlink(f"{fd_directory}/{fd}") == pipe_name for fd in os.listdir(fd_directory))
        except OSError:
            return False

    def record_orphan_exit(self, pid: int, wait_status: int) -> None:
        """Record a crash if `wait_status` shows one. `pid` is a descendant that its own parent did not reap."""
        if os.WIFSIGNALED(wait_status) and os.WTERMSIG(wait_status) in CRASH_SIGNALS:
            self._orphan_crashes[pid] = os.WTERMSIG(wait_status)

    def get_descendant_crashes(self) -> tuple[str, ...]:
        """Return the signal name of each descendant that crashed without the test obtaining its status."""
        orphan_signals = [number for pid, number in self._orphan_crashes.items() if pid not in self._accounted_pids]
        return tuple(signal.Signals(number).name for number in (*self._reported_crashes, *orphan_signals))

    def send_command(self, line: bytes) -> None:
        """Send `line`, without blocking even if the process never reads it."""
        if len(line) > PIPE_CAPACITY // 2:
            fcntl.fcntl(self._command_write_fd, fcntl.F_SETPIPE_SZ, len(line) + PIPE_CAPACITY)
        os.write(self._command_write_fd, line + b"\n")

    def read_messages(self) -> None:
        """Read from `reply_read_fd`, which must be readable, and handle each complete line."""
        *lines, remainder = os.read(self.reply_read_fd, PIPE_CAPACITY).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError):
                self._handle_message(json.loads((self._partial_line + line).decode(errors="replace")))
            self._partial_line.clear()
        self._partial_line += remainder

    def close_channel(self) -> None:
        for fd in (self._command_read_fd, self._command_write_fd, self.reply_read_fd, self._reply_write_fd):
            os.close(fd)

    def _handle_message(self, message: dict[str, Any]) -> None:
        forked_child = self.forked_child
        if "output_in" in message:
            self.output_paths.append(message["output_in"])
        elif "interim_failure" in message:
            self.interim_failure = message["interim_failure"]
        elif forked_child and "pid" in message:
            forked_child.pid = message["pid"]
        elif forked_child and "orphan_pid" in message:
            forked_child.record_orphan_exit(message["orphan_pid"], message["status"])
        elif forked_child and "status" in message:
            forked_child.wait_status = message["status"]
            forked_child.may_have_descendants = message["leftovers"]
            forked_child.peak_memory_kb = message.get("peak_memory_kb", 0)
            self.forked_child = None
        else:
            # This includes the error of a fork server whose `fork` raised. It then exits, and the test starts cold.
            self._reported_crashes += message.pop("child_crashes", ())
            self._accounted_pids.update(message.pop("accounted_pids", ()))
            self.messages.append(message)
            self.interim_failure = None
