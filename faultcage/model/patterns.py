"""User-supplied regular expressions, searched with a timeout.

`re` cannot be interrupted outside the main thread, so the search runs in a subprocess that a timer terminates.
The `regex` package supports timeouts, but interprets some patterns differently: its `x{d}` matches any text.
"""

import atexit
import contextlib
import pickle
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from faultcage.model.launch import build_module_command
from faultcage.util.errors import SetupError

#: CPU time rather than wall time, so that system load changes no verdict.
_TIMEOUT_CPU_SECONDS = 2.0
#: A pattern without a quantifier or a group cannot backtrack.
_BACKTRACKING_SYNTAX = re.compile(r"[*+?{(]")
_MAX_PROCESS_START_COUNT = 2

type Span = tuple[int, int]


class PatternTimeoutError(SetupError):
    """A search timed out, so it is unknown whether the pattern matches."""


@dataclass(frozen=True)
class Pattern:
    """A regular expression whose searches are thread-safe, and raise PatternTimeout if they take too long."""

    compiled: re.Pattern[str]
    #: The source of the pattern, as error messages name it. Empty for a built-in pattern, which needs no timeout.
    origin: str

    def search(self, text: str) -> Span | None:
        """Return the span of the first match in `text`, or None if there is none."""
        return next(iter(self.find_spans(text, 1)), None)

    def find_spans(self, text: str, max_count: int | None = None) -> list[Span]:
        """Return the spans of the first `max_count` matches in `text`, or of all matches if it is None."""
        return self._run_search(_find_spans, len(text), text, max_count)

    def find_matches(self, texts: list[str], anywhere: bool = False) -> list[int]:
        """Return the indexes of the `texts` that start with a match or, with `anywhere`, that contain one."""
        return self._run_search(_find_matching_indexes, sum(map(len, texts)), texts, anywhere)

    def _run_search[T](self, function: Callable[..., list[T]], character_count: int, *arguments: object) -> list[T]:
        """Call `function` with the compiled pattern and `arguments`, in the subprocess if it could take too long."""
        if not self.origin or not _BACKTRACKING_SYNTAX.search(self.compiled.pattern):
            return function(self.compiled, *arguments)
        matches = _search_process.run_request((function, self.compiled, *arguments))
        if matches is None:
            raise PatternTimeoutError(
                f"{self.origin} took more than {_TIMEOUT_CPU_SECONDS:g} s to search {character_count:,} characters, "
                f"so simplify {self.compiled.pattern[:200]!r}; nested repeats such as (a+)+ are the usual cause"
            )
        return matches


def _find_spans(pattern: re.Pattern[str], text: str, max_count: int | None) -> list[Span]:
    return [match.span() for match in islice(pattern.finditer(text), max_count)]


def _find_matching_indexes(pattern: re.Pattern[str], texts: list[str], anywhere: bool) -> list[int]:
    find_match = pattern.match
    if anywhere:
        find_match = pattern.search
    return [index for index, text in enumerate(texts) if find_match(text)]


class _SearchProcess:
    """The subprocess that runs searches. It is started on first use, and restarted after it exits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop_process)

    def run_request(self, request: tuple[Any, ...]) -> list[Any] | None:
        """Return the result of `request`, a function and its arguments, or None if it timed out."""
        with self._lock:
            for _ in range(_MAX_PROCESS_START_COUNT):
                with contextlib.suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
                    return self._send_request(request)
                if self._stop_process() == -signal.SIGPROF:
                    return None
        raise SetupError("The subprocess that searches for regular expressions was killed repeatedly.")

    def _send_request(self, request: tuple[Any, ...]) -> list[Any]:
        if self._process is None:
            self._process = subprocess.Popen(
                build_module_command(__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            response: list[Any] = pickle.load(self._process.stdout)
        except KeyboardInterrupt:
            # Otherwise the next request would receive this request's response.
            self._stop_process()
            raise
        return response

    def _stop_process(self) -> int | None:
        """Kill the subprocess and return its return code, or None if none was started."""
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()
        return process.wait()


_search_process = _SearchProcess()


def main() -> None:
    """Serve the requests on stdin until it is closed. SIGPROF terminates the process if one times out."""
    for signal_number in (signal.SIGPROF, signal.SIGPIPE, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            function, *arguments = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, _TIMEOUT_CPU_SECONDS)
            response = function(*arguments)
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(response, sys.stdout.buffer)
            sys.stdout.buffer.flush()
