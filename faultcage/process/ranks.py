"""What a supervisor learns from the Python processes below a test. `agent/ranks.py` is the other end."""

import contextlib
import json
import os
import re
import signal
from collections.abc import Callable, Sequence
from typing import Any

from faultcage.agent.process_events import CHECKED, DIRECTORY_VARIABLE, EVENTS_FILE, KILLED, RAISED, STACK_SIGNAL
from faultcage.model.launch import ProcessExit, RankFailure, format_rank_heading
from faultcage.process import tree
from faultcage.process.scratch import remove_path

#: The errors that a rank gets because a peer has failed.
_LOST_PEER_MESSAGE = re.compile(
    r"(?:closed|reset) by (?:remote )?peer|remote process exited|ncclRemoteError|connection was likely closed"
    r"|^(?:BrokenPipe|Connection\w+|EOF|threading\.BrokenBarrier)Error\b|Broken pipe",
    re.IGNORECASE,
)
_STACK_TIMEOUT_SECONDS = 1.0
#: A stack is written line by line, so the rest of it gets this long once it has begun.
_STACK_POLL_SECONDS = 0.05


class RankObserver:
    """Reads `directory`, which is created only when a process has something to report."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._events_path = f"{directory}/{EVENTS_FILE}"
        os.environ[DIRECTORY_VARIABLE] = directory

    def add_events(self, process_exit: ProcessExit) -> ProcessExit:
        """Return `process_exit` with the crashes and the first rank's failure recorded since the last call."""
        events = self._take_events()
        if not events:
            return process_exit
        unchecked_signals = {}
        for event in events:
            if event["type"] == KILLED and event["needs_check"]:
                unchecked_signals[event["pid"]] = signal.Signals(event["signal"]).name
            elif event["type"] == CHECKED:
                unchecked_signals.pop(event["pid"], None)
        failures = [failure for event in events if (failure := self._build_failure(event))]
        return process_exit._replace(
            descendant_crashes=(*process_exit.descendant_crashes, *unchecked_signals.values()),
            rank_failure=min(failures, key=_is_lost_peer, default=None),
        )

    def collect_stacks(self, pids: Sequence[int], sleep: Callable[[float], object]) -> bytes:
        """Return the stack of each rank among `pids`. Any other Python process prints its own, during `sleep`."""
        names_by_pid = {pid: name for pid in pids if (name := self._read_rank_file(pid)[0])}
        tree.send_signal(pids, STACK_SIGNAL)
        for _ in range(round(_STACK_TIMEOUT_SECONDS / _STACK_POLL_SECONDS)):
            have_all_begun = all(self._read_rank_file(pid)[1] for pid in names_by_pid)
            sleep(_STACK_POLL_SECONDS)
            if have_all_begun:
                break
        text = ""
        for pid, name in names_by_pid.items():
            stack = self._read_rank_file(pid)[1] or "It did not respond.\n"
            text += f"\nStack of {name} (pid {pid}) at the time limit:\n{stack}"
        return text.encode()

    def clear_directory(self) -> None:
        """Remove what the processes of an earlier test have left."""
        if os.path.lexists(self._directory):
            remove_path(self._directory)

    def _take_events(self) -> list[dict[str, Any]]:
        if not os.access(self._events_path, os.F_OK):
            return []
        events = []
        with contextlib.suppress(OSError), open(self._events_path, "rb") as events_file:
            os.unlink(self._events_path)
            for line in events_file:
                with contextlib.suppress(ValueError):  # The writer was killed, or the disk is full.
                    events.append(json.loads(line))
        return events

    def _build_failure(self, event: dict[str, Any]) -> RankFailure | None:
        """Return the failure that `event` records, or None if it is not a rank's."""
        name, _ = self._read_rank_file(event["pid"])
        if name and event["type"] == RAISED:
            return RankFailure(name, message=event["message"], traceback=event["traceback"])
        if name and event["type"] == KILLED:
            return RankFailure(name, signal=signal.Signals(event["signal"]).name)
        return None

    def _read_rank_file(self, pid: int) -> tuple[str, str]:
        """Return the name and the stack of the rank `pid`. Both are empty if it is no rank."""
        with contextlib.suppress(OSError), open(f"{self._directory}/{pid}", "rb") as rank_file:
            name, _, stack = rank_file.read().decode(errors="replace").partition("\n")
            return name, stack
        return "", ""


def format_rank_traceback(process_exit: ProcessExit) -> bytes:
    """Return the end of the log for `process_exit`: the first rank's traceback, unless the test succeeded."""
    failure = process_exit.rank_failure
    if not (failure and failure.traceback):
        return b""
    has_failed = not process_exit.exited_cleanly or (process_exit.reply or {}).get("outcome") in ("fail", "error")
    if not has_failed:
        return b""
    return f"\n{format_rank_heading(failure.name)}{failure.traceback}".encode(errors="backslashreplace")


def _is_lost_peer(failure: RankFailure) -> bool:
    """Return True if `failure` may be only a consequence. A rank can close its connections before it reports."""
    return bool(_LOST_PEER_MESSAGE.search(failure.message))
