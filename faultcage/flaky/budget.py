"""The limits on the number of runs and on the time that an investigation may use."""

import math
import time


class BudgetExhausted(Exception):
    """Raised instead of starting a run that the budget does not allow."""


class Budget:
    def __init__(self, max_runs: int | None = None, max_seconds: float | None = None) -> None:
        """Allow `max_runs` runs to start within `max_seconds` from now. None means no limit."""
        self.spent_runs = 0
        self._max_runs = math.inf
        if max_runs is not None:
            self._max_runs = max_runs
        self._deadline = math.inf
        if max_seconds is not None:
            self._deadline = time.monotonic() + max_seconds

    @property
    def remaining_runs(self) -> float:
        """The number of runs that may still start: 0 after the deadline, and possibly infinite before it."""
        if time.monotonic() >= self._deadline:
            return 0
        return self._max_runs - self.spent_runs

    def spend_runs(self, run_count: int) -> None:
        """Deduct `run_count` runs. Raise BudgetExhausted if fewer remain, or none, even if `run_count` is 0."""
        if self.remaining_runs < max(run_count, 1):
            raise BudgetExhausted
        self.spent_runs += run_count
