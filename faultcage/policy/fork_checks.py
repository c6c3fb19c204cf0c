"""Determining whether forking, and not the test, is the cause of a failure."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from faultcage.model.outcomes import FATAL_OUTCOMES, Outcome
from faultcage.model.records import AttemptPurpose, FaultStatus, ForkDisabled, Record, RerunReason, Test
from faultcage.policy.messages import ScheduledTest
from faultcage.state.attempts import Attempt
from faultcage.state.run_state import RunState
from faultcage.state.verdicts import get_effective_result

#: Whether each check starts cold. Forking is the cause only if every cold check succeeds and every forked one fails.
#: A test that fails at random does that at most once in 256 times, and one that fails every other time never does.
_COLD_SEQUENCE = (True, False, False, True, True, False, False, True)


class ForkCheck(NamedTuple):
    """A further attempt at a test that has failed in a forked process."""

    starts_cold: bool
    #: The outcome of the failure that is being checked.
    failure_outcome: Outcome
    #: A forked check that hangs is not awaited much longer than the cold one took.
    timeout_seconds: float | None = None


class ForkChecker:
    """Reruns the first failure of each kind in each file without a fork. If it fails again, the fork is cleared."""

    def __init__(self, run: RunState, scheduled_tests: Mapping[int, ScheduledTest]) -> None:
        self._run = run
        self._scheduled_tests = scheduled_tests
        #: The index of the test that is checked for each file and kind of failure.
        self._checked_tests: dict[Hashable, int] = {}

    def get_next_check(self, item: ScheduledTest) -> ForkCheck | None:
        """Return the check that `item` needs next, if any."""
        series = self._get_series(item)
        if not series:
            return None
        failure, *checks = series
        remaining = _get_remaining_checks(checks)
        if not remaining:
            return None
        if checks and not remaining[0]:
            return ForkCheck(False, failure.outcome, timeout_seconds=10 + 10 * checks[0].duration)
        return ForkCheck(remaining[0], failure.outcome)

    def build_records(self, item: ScheduledTest) -> Iterator[Record]:
        """Yield the records that follow from the attempts of `item`.

        Once forking is shown to be the cause, it is disabled for the file, the last cold check counts as the test's
        result, and the file's failures in forked processes are discarded.
        """
        series = self._get_series(item)
        if series and not _get_remaining_checks(series[1:]):
            yield ForkDisabled(item.fork_group, item.test.index)
            last_cold_finish = next(check.finish for check in reversed(series) if check.finish and _is_cold(check))
            yield replace(last_cold_finish, rerun_reason=None)
            affected_items = [other for other in self._scheduled_tests.values() if other.fork_group == item.fork_group]
            yield from self._discard_forked_failures(affected_items, series[0].outcome is Outcome.CRASH)
        elif item.fork_group in self._run.fork_disabled_files:
            # The test was still running in a fork when forking was disabled for its file.
            checked_test = self._run.planned_tests[self._run.fork_disabled_files[item.fork_group]]
            forks_cause_crashes = any(
                attempt.rerun_reason is RerunReason.FORKED and attempt.outcome is Outcome.CRASH
                for attempt in self._run.get_attempts(checked_test)
            )
            yield from self._discard_forked_failures([item], forks_cause_crashes)

    def _discard_forked_failures(self, items: Sequence[ScheduledTest], include_crashes: bool) -> Iterator[Record]:
        """Yield records that discard the failures of `items` in forks. Without `include_crashes`, a crash stays."""
        for item in items:
            for attempt in self._run.get_attempts(item.test):
                if not (attempt.finish and _has_failed_in_fork(attempt)):
                    continue
                if attempt.outcome is Outcome.CRASH and not include_crashes:
                    continue
                if attempt.rerun_reason is RerunReason.WORKER_DIED:
                    worker_faults = [fault for fault in attempt.faults if fault.is_worker_failure]
                    yield from (replace(fault, status=FaultStatus.DISMISSED) for fault in worker_faults)
                if attempt.rerun_reason in (None, RerunReason.WORKER_DIED):
                    yield replace(attempt.finish, rerun_reason=RerunReason.FORKED)

    def _get_series(self, item: ScheduledTest) -> list[Attempt]:
        """Return the failure of `item` and its checks so far. Return [] if it needs none, or one cleared the fork."""
        if not item.fork_group or item.test.options.xfail:
            return []
        attempts = self._run.get_attempts(item.test)
        failure = next((attempt for attempt in attempts if _needs_check(item.test, attempt)), None)
        if not (failure and failure.result):
            return []
        if item.fork_group in self._run.fork_disabled_files and failure.outcome is not Outcome.CRASH:
            return []
        exception_type = failure.result.message.partition(":")[0][:80]
        failure_kind = (item.fork_group, failure.outcome, exception_type)
        if self._checked_tests.setdefault(failure_kind, item.test.index) != item.test.index:
            return []

        series = [failure]
        for attempt in attempts:
            if attempt.start.id <= failure.start.id or not _is_valid_check(attempt):
                continue
            repeats_failure = attempt.outcome is failure.outcome
            if repeats_failure and _has_failed_in_fork(attempt) and not attempt.rerun_reason:
                continue  # A rerun that was made for another reason is no check, and does not clear the fork.
            if _is_cold(attempt):
                clears_fork = attempt.failed
            else:
                clears_fork = not repeats_failure
            if clears_fork:
                return []
            series.append(attempt)
        return series


def _is_cold(attempt: Attempt) -> bool:
    """Return True if `attempt` was started without a fork server."""
    return attempt.start.fork_disabled or attempt.start.isolation == "cold"


def _get_remaining_checks(checks: Sequence[Attempt]) -> list[bool]:
    """Return the part of `_COLD_SEQUENCE` that `checks` have not covered.

    It goes by count and not by position, since a fault that is found or dismissed later changes which checks are valid.
    """
    remaining = list(_COLD_SEQUENCE)
    for is_cold in map(_is_cold, checks):
        if is_cold in remaining:
            remaining.remove(is_cold)
    return remaining


def _has_failed_in_fork(attempt: Attempt) -> bool:
    """Return True if `attempt` failed in a forked process. A device fault is never attributed to forking."""
    was_forked = attempt.finish is not None and attempt.finish.forked
    return was_forked and attempt.failed and attempt.outcome is not Outcome.GPU_FAULT


def _needs_check(test: Test, attempt: Attempt) -> bool:
    """Return True if `attempt` is a failure of `test` that forking may have caused."""
    if not _has_failed_in_fork(attempt) or attempt.start.poisoned:
        return False
    if attempt.rerun_reason is RerunReason.WORKER_DIED:
        return not attempt.is_affected_by_fault
    result = get_effective_result(test, attempt)
    if result is None or result.outcome is Outcome.GPU_FAULT or result.is_state_independent:
        return False
    # Such a result counts only because another test of its failure group has been checked.
    is_confirmed_by_group = attempt.has_predecessors and result.outcome in FATAL_OUTCOMES
    return not is_confirmed_by_group


def _is_valid_check(attempt: Attempt) -> bool:
    """Return True if `attempt` shows something about forking, because nothing else can have changed its result."""
    if attempt.rerun_reason in (RerunReason.SHARED, RerunReason.WORKER_DIED) or attempt.is_affected_by_fault:
        return False
    if attempt.rerun_reason in (RerunReason.FALLBACK_CHECK, RerunReason.OOM_KILLED):
        return False
    start = attempt.start
    has_other_purpose = start.is_isolated_rerun or start.poisoned or start.purpose is AttemptPurpose.GROUP_RERUN
    return not has_other_purpose and attempt.outcome is not Outcome.NOT_RUN
