"""Following up the failure of a worker: confirming the test that it died in, and searching the other tests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from faultcage.model.outcomes import FATAL_OUTCOMES, Cause, Outcome
from faultcage.model.records import AttemptFinished, AttemptPurpose, Fault, RerunReason
from faultcage.policy.fork_checks import ForkChecker
from faultcage.policy.messages import ScheduledTest
from faultcage.state.attempts import Attempt
from faultcage.state.run_state import RunState
from faultcage.state.verdicts import get_effective_result


class CrashConfirmer:
    """Reruns one test alone for each failure group in which workers died. If it fails alike, the others count too."""

    def __init__(self, run: RunState, scheduled_tests: Mapping[int, ScheduledTest], fork_checker: ForkChecker) -> None:
        self._run = run
        self._scheduled_tests = scheduled_tests
        self._fork_checker = fork_checker

    def triage_tests(
        self, items: Sequence[ScheduledTest]
    ) -> tuple[list[ScheduledTest], list[ScheduledTest], list[AttemptFinished]]:
        """Divide `items`, which need attempts, by whether a rerun of another test can replace their own.

        Return the tests to run now, those that wait for another test of their failure group, and records that
        validate the attempts whose group is confirmed.
        """
        runnable_items = []
        fatal_attempts: dict[str, list[tuple[ScheduledTest, AttemptFinished]]] = {}
        for item in items:
            if finish := self._find_unconfirmed_finish(item):
                fatal_attempts.setdefault(finish.result.group_id, []).append((item, finish))
            else:
                runnable_items.append(item)
        if not fatal_attempts:
            return runnable_items, [], []

        waiting_items = []
        records = []
        confirmed_groups, rerun_groups = self._classify_groups()
        for group_id, members in fatal_attempts.items():
            member_items = [item for item, _ in members]
            if group_id in confirmed_groups:
                records += [replace(finish, rerun_reason=None) for _, finish in members]
            elif group_id in rerun_groups:
                runnable_items += member_items
            else:
                runnable_items.append(member_items[0])
                waiting_items += member_items[1:]
        return runnable_items, waiting_items, records

    def _find_unconfirmed_finish(self, item: ScheduledTest) -> AttemptFinished | None:
        """Return the finish record of the attempt of `item` in which a worker died, if its group can confirm it."""
        attempts = self._run.get_attempts(item.test)
        # A batch restarts quickly, and does not show as exactly which test it died in.
        if len(attempts) != 1 or item.is_batch:
            return None
        attempt = attempts[0]
        if attempt.finish is None or attempt.rerun_reason is not RerunReason.WORKER_DIED:
            return None
        result = attempt.finish.result
        is_fatal = result.outcome in FATAL_OUTCOMES or result.cause is Cause.NO_DEVICE
        if is_fatal and result.group_id and not (attempt.is_affected_by_fault or attempt.start.poisoned):
            return attempt.finish
        return None

    def _classify_groups(self) -> tuple[set[str], set[str]]:
        """Return the ids of the failure groups that a test shows when alone, and of those that were rerun at all."""
        confirmed_groups = set()
        rerun_groups = set()
        for attempt in self._run.fatal_attempts.values():
            assert attempt.result
            test = self._run.planned_tests[attempt.start.test_index]
            if attempt.has_predecessors:
                if self._run.get_attempts(test)[-1] is not attempt:
                    rerun_groups.add(attempt.result.group_id)
            elif result := get_effective_result(test, attempt):
                item = self._scheduled_tests.get(test.index)
                if item and not self._fork_checker.get_next_check(item):
                    confirmed_groups.add(result.group_id)
        return confirmed_groups, rerun_groups


class WorkerFaultSearch:
    """Attributes a worker's failure that no test repeats alone, by rerunning halves of the worker's tests.

    A half that fails again creates a new fault with fewer candidates, which is halved in turn.
    """

    def __init__(self, run: RunState) -> None:
        self._run = run

    def iterate_groups(self, can_run: Callable[[int], bool]) -> Iterator[list[int]]:
        """Yield the test indexes of each group to rerun next. `can_run` says whether a test can be started."""
        selected_indexes: set[int] = set()
        for fault in self._run.iterate_unattributed_faults():
            if not fault.is_worker_failure or self._run.is_accounted_for(fault):
                continue
            attempts = [self._run.attempts[attempt_id] for attempt_id in sorted(fault.candidate_ids)]
            indexes = [attempt.start.test_index for attempt in attempts if not self._was_rerun(attempt, fault)]
            indexes = [index for index in indexes if index not in selected_indexes and can_run(index)]
            selected_indexes.update(indexes)
            middle = len(indexes) // 2
            yield from filter(None, (indexes[:middle], indexes[middle:]))

    def _was_rerun(self, candidate: Attempt, fault: Fault) -> bool:
        """Return True if the test of `candidate` has run alone or in a smaller group since `fault`."""
        for attempt in self._run.get_attempts(self._run.planned_tests[candidate.start.test_index]):
            if attempt.start.id <= candidate.start.id or attempt.start.time < fault.time:
                continue
            was_executed = (
                attempt.outcome is not Outcome.NOT_RUN and attempt.rerun_reason is not RerunReason.INTERRUPTED
            )
            if was_executed and (attempt.start.purpose is AttemptPurpose.GROUP_RERUN or not attempt.start.bundle_id):
                return True
        return False
