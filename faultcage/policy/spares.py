"""Estimating how many workers a host should load in advance."""

import math

from faultcage.model.outcomes import FATAL_OUTCOMES, NONFATAL_FAILURES
from faultcage.model.records import Result

#: With more tests than this, collecting them all costs more than a process that collects only one failure's test.
_MAX_TESTS_FOR_SINGLE_FAILURE_SPARE = 10_000


class SpareEstimator:
    """Predicts the demand for new workers from the results so far. The host applies its own memory and core limits."""

    def __init__(self) -> None:
        self._test_count = 0
        self._test_seconds = 0.0
        self._fatal_count = 0
        #: The failures that will be rerun in a new worker.
        self._unconfirmed_count = 0
        self._unconfirmed_seconds = 0.0
        self._startup_seconds = 1.0

    def needs_confirmation_spare(self, planned_test_count: int) -> bool:
        """Return True if a run of `planned_test_count` tests should load a worker to confirm its failures so far."""
        if planned_test_count > _MAX_TESTS_FOR_SINGLE_FAILURE_SPARE:
            return self._unconfirmed_count > 1
        return self._unconfirmed_count > 0

    def record_result(self, result: Result) -> None:
        """Count the `result` of a first attempt in a worker."""
        self._test_count += 1
        self._test_seconds += result.duration
        if result.outcome in FATAL_OUTCOMES:
            self._fatal_count += 1
        elif result.outcome in NONFATAL_FAILURES and not result.is_state_independent:
            self._unconfirmed_count += 1
            self._unconfirmed_seconds += result.duration

    def record_startup(self, seconds: float) -> None:
        """Note that a worker took `seconds` to start. A spare starts at once, so the longest time is kept."""
        self._startup_seconds = max(self._startup_seconds, seconds)

    def estimate_spare_count(self, worker_count: int, pending_test_count: int) -> int:
        """Return the number of spares for `worker_count` workers, each with about `pending_test_count` tests left."""
        spare_count = 0
        if self._fatal_count:
            # This many workers die while one replacement loads, but no more than the remaining tests will kill.
            deaths_per_startup = self._fatal_count / max(self._test_seconds, 1e-3) * self._startup_seconds
            remaining_deaths = self._fatal_count / self._test_count * pending_test_count
            spare_count += math.ceil(worker_count * min(deaths_per_startup, remaining_deaths))
        if self._unconfirmed_count:
            spare_count += math.ceil(self._unconfirmed_seconds / self._startup_seconds)
        return min(spare_count, worker_count)
