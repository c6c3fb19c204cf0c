"""Finding the last checkpoint in a file's loading at which its fork server could safely fork."""

from __future__ import annotations

import importlib
import sys
from time import monotonic, thread_time
from typing import Any, Callable

from .fork_safety import find_fork_obstacle
from .job import BEFORE_FILE, COMPILED

#: Inside a package, the process is inspected only after loading for this many times as long as an inspection takes.
_LOADING_TIME_PER_INSPECTION = 50
_STANDARD_MODULES = getattr(sys, "stdlib_module_names", ())


def watch_imports(callback: Callable[[str], None]) -> Callable[[], None]:
    """Call `callback` with the name of each module that has just been imported. Return the function that stops this.

    Wrapping `__import__` would add frames to every import, and libraries inspect their callers' frames.
    """
    machinery: Any = importlib._bootstrap
    original_class = machinery._ModuleLockManager
    callbacks = [callback]

    class ReportingLockManager(original_class):  # type: ignore[misc, valid-type]
        def __enter__(self) -> None:
            super().__enter__()
            self.is_new = self._name not in sys.modules

        def __exit__(self, *error: Any) -> None:
            super().__exit__(*error)
            if callbacks and self.is_new and self._name in sys.modules:
                callbacks[0](self._name)

    def stop_watching() -> None:
        callbacks.clear()  # Imports in progress still use the replacement class.
        machinery._ModuleLockManager = original_class

    machinery._ModuleLockManager = ReportingLockManager
    return stop_watching


class ForkableCheckpointTracker:
    def __init__(self) -> None:
        #: The last checkpoint at which nothing prevented a fork.
        self.checkpoint: str | None = None
        #: When that checkpoint was passed.
        self.checkpoint_time = monotonic()
        self._next_inspection_time = 0.0
        self._is_forkable = True

    def record_checkpoint(self, checkpoint: str) -> None:
        """Inspect the process at `checkpoint`, unless inspections would take too much of the loading time."""
        start_time = thread_time()
        is_due = checkpoint in (BEFORE_FILE, COMPILED) or start_time >= self._next_inspection_time
        if is_due or (self._is_forkable and _returns_to_other_package(checkpoint)):
            self._is_forkable = not find_fork_obstacle()
            if self._is_forkable:
                self.checkpoint = checkpoint
                self.checkpoint_time = monotonic()
            self._next_inspection_time = start_time + _LOADING_TIME_PER_INSPECTION * (thread_time() - start_time)


def _returns_to_other_package(module: str) -> bool:
    """Return True if the import of `module` returns to another package, which is where a device is often started."""
    package = module.partition(".")[0]
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return package not in _STANDARD_MODULES and package != str(frame.f_globals.get("__name__")).partition(".")[0]
