"""`--maxfail`: withholding the tests that have not started, once enough others have failed.

An unconfirmed failure counts too. With the other tests withheld, its confirmation, probes and reruns come next. If they
clear it, the count falls below the limit and the withheld tests are released.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.policy.messages import ScheduledTest
from faultcage.policy.scheduler import Job
from faultcage.state.run_state import RunState
from faultcage.state.verdicts import is_quarantined_failure


class FailureLimit:
    """Counts the failures of one session, so that a resumed run gets past those of earlier sessions."""

    def __init__(self, run: RunState, max_failures: int = 0, items: Iterable[ScheduledTest] = ()) -> None:
        """Allow `max_failures` among `items` and the faults that `run` gains from now on. 0 is no limit."""
        self._run = run
        self._max_failures = max_failures
        self._last_earlier_fault_id = max(run.faults, default=0)
        #: The position in the submitted order of each test that this session has to run.
        self._positions: dict[int, int] = {}
        if max_failures:
            unfinished_tests = (item.test for item in items if not run.get_verdict(item.test).is_final)
            self._positions = {test.index: position for position, test in enumerate(unfinished_tests)}
        self._failing_indexes: set[int] = set()
        self._withheld_indexes: set[int] = set()
        #: The limit has been reached since the last release.
        self._is_withholding = False
        #: Counting the rows of faults examines all their candidates, so it is repeated only for a new fault or stage.
        self._fault_row_count = 0
        self._counted_fault_count: int | None = None

    @property
    def has_withheld_tests(self) -> bool:
        return bool(self._withheld_indexes)

    def update_verdicts(self, test_indexes: Iterable[int]) -> None:
        """Recount the tests `test_indexes`, whose verdicts may have changed."""
        for test_index in test_indexes:
            if test_index in self._positions and self._may_be_failure(test_index):
                self._failing_indexes.add(test_index)
            else:
                self._failing_indexes.discard(test_index)

    def start_withholding(self) -> bool:
        """Return True if the limit has just been reached. The caller must then pass every job to `trim_job`."""
        if self._is_withholding or not self._is_reached():
            return False
        self._is_withholding = True
        return True

    def withhold_tests(self, items: Iterable[ScheduledTest]) -> list[ScheduledTest]:
        """Return those of `items` that may run now, and withhold the others."""
        if not self._is_withholding:
            return list(items)
        allowed_items = []
        for item in items:
            if any(attempt.outcome is not Outcome.NOT_RUN for attempt in self._run.get_attempts(item.test)):
                allowed_items.append(item)
            else:
                self._withheld_indexes.add(item.test.index)
        return allowed_items

    def trim_job(self, job: Job) -> None:
        """Withhold the pending tests of `job` that have never run, unless it checks a failure or a fault."""
        if not (job.purpose or job.is_isolated_rerun):
            job.pending_tests = deque(self.withhold_tests(job.pending_tests))

    def split_batches(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Yield `jobs`, with each batch of first attempts divided into batches of 1, 2, 4... tests if there is a limit.

        A batch reports its results only when it ends, so one long batch would run far past the limit.
        """
        for job in jobs:
            items = list(job.pending_tests)
            is_divisible = job.uses_worker and items[0].is_batch and not (job.purpose or items[0].shard_count)
            if not (self._max_failures and is_divisible):
                yield job
                continue
            start = 0
            while batch := items[start : 2 * start + 1]:
                yield replace(job, pending_tests=deque(batch), uses_worker=len(batch) > 1)
                start += len(batch)

    def release_tests(self) -> list[int]:
        """Return the indexes of the withheld tests, in their submitted order, if the limit is no longer reached."""
        self._counted_fault_count = None
        if not self._is_withholding or self._is_reached():
            return []
        released_indexes = sorted(self._withheld_indexes, key=lambda index: self._positions.get(index, 0))
        self._withheld_indexes.clear()
        self._is_withholding = False
        return released_indexes

    def _is_reached(self) -> bool:
        if not self._max_failures:
            return False
        if self._counted_fault_count != len(self._run.faults):
            self._counted_fault_count = len(self._run.faults)
            fault_ids = (fault.id for fault, _ in self._run.iterate_fault_rows())
            self._fault_row_count = sum(fault_id > self._last_earlier_fault_id for fault_id in fault_ids)
        return len(self._failing_indexes) + self._fault_row_count >= self._max_failures

    def _may_be_failure(self, test_index: int) -> bool:
        """Return True if test `test_index` has failed, whether or not that is confirmed."""
        test = self._run.planned_tests[test_index]
        verdict = self._run.get_verdict(test)
        if verdict.outcome is Outcome.NOT_RUN:
            return verdict.pending_check is not None  # A worker died in it.
        return verdict.outcome in FAILING_OUTCOMES and not is_quarantined_failure(test, verdict)
