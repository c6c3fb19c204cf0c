"""Calls into a GPU driver, which can block indefinitely when the GPU is unresponsive."""

import threading
from collections.abc import Callable


class BackgroundCall[T]:
    """Runs `function` on a daemon thread, so that a blocked call does not prevent the process from exiting."""

    def __init__(self, function: Callable[[], T]) -> None:
        #: Empty until the call ends, and then its return value or exception.
        self._results: list[T | Exception] = []
        self._thread = threading.Thread(target=self._run_function, args=[function], daemon=True)
        self._thread.start()

    def _run_function(self, function: Callable[[], T]) -> None:
        try:
            self._results.append(function())
        except Exception as error:
            self._results.append(error)

    @property
    def is_running(self) -> bool:
        return not self._results

    def wait_for_result(self, timeout_seconds: float) -> T | Exception:
        """Return the function's value or exception, or a TimeoutError if it is running after `timeout_seconds`."""
        self._thread.join(timeout_seconds)
        if self.is_running:
            return TimeoutError(f"timed out after {timeout_seconds:g} s")
        return self._results[0]
