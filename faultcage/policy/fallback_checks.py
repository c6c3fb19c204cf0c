"""Deciding whether a worker in which an operator fell back to the CPU can run further tests.

Many backends warn only once in each process, and would hide the same fallback in the worker's later tests. The test
therefore runs once more in that worker. If it warns again, the worker continues. Otherwise it is replaced.
"""

from faultcage.model.operators import get_fallback_names
from faultcage.model.records import AttemptPurpose, Result
from faultcage.policy.messages import ScheduledTest
from faultcage.policy.processes import Process

#: A test is not repeated if it takes this much longer than starting a new worker.
_MAX_EXTRA_SECONDS = 1.0


class FallbackChecker:
    def __init__(self, scheduled_tests: dict[int, ScheduledTest]) -> None:
        self._scheduled_tests = scheduled_tests
        #: The operators whose warning was not repeated in some worker.
        self._warned_once_names: set[str] = set()

    def prepare_next_attempt(self, process: Process, result: Result) -> bool:
        """Return False if the worker `process` must be replaced after `result`. Otherwise queue a check if one is due.

        The caller starts the first pending test of the worker at once.
        """
        job = process.job
        if job.as_sequence or job.is_isolated_rerun or job.purpose is AttemptPurpose.GROUP_RERUN:
            return True  # These tests must share a process, and they already have their results.
        unverified_names = get_fallback_names(result.operators) - process.repeating_fallback_names
        if process.checked_fallback_names:
            return self._conclude_check(process, unverified_names)
        if not unverified_names:
            return True
        is_slow = result.duration > (process.startup_seconds or 0) + _MAX_EXTRA_SECONDS
        if is_slow or not unverified_names.isdisjoint(self._warned_once_names):
            return False
        process.checked_fallback_names = unverified_names
        job.pending_tests.appendleft(self._scheduled_tests[process.attempts[-1].start.test_index])
        return True

    def _conclude_check(self, process: Process, reported_names: set[str]) -> bool:
        """Return True if `reported_names`, from the check that `process` has run, are the expected operators."""
        expected_names = process.checked_fallback_names
        process.checked_fallback_names = set()
        process.repeating_fallback_names |= expected_names & reported_names
        self._warned_once_names |= expected_names - reported_names
        first_attempt, repeated_attempt = process.attempts[-2:]
        return reported_names == expected_names and repeated_attempt.outcome is first_attempt.outcome
