"""Rerunning the tests whose worker had no clean shutdown, since a tear-down or an exit handler may fail for them.

An interruption ends a worker in that way. So does a timeout or a crash that the test's rerun then excuses.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from faultcage.model.outcomes import Outcome
from faultcage.model.records import AttemptPurpose, RerunReason
from faultcage.policy.jobs import build_group_reruns
from faultcage.policy.messages import ScheduledTest
from faultcage.policy.scheduler import Job
from faultcage.state.attempts import Attempt
from faultcage.state.run_state import RunState


def build_shutdown_checks(
    run: RunState, scheduled_tests: Mapping[int, ScheduledTest], can_run: Callable[[int], bool]
) -> Iterator[Job]:
    """Yield jobs for those `scheduled_tests` that no clean shutdown has followed, unless `run` fails anyway.

    `can_run` says whether the test with a given index can be started.
    """
    attempts_by_worker: dict[int, list[Attempt]] = {}
    for attempt in _find_unchecked_attempts(run):
        attempts_by_worker.setdefault(attempt.process_key, []).append(attempt)
    if not attempts_by_worker or run.header.is_investigation or run.has_failing_test():
        return
    for attempts in attempts_by_worker.values():
        indexes = sorted(attempt.start.test_index for attempt in attempts)
        items = [scheduled_tests[index] for index in indexes if can_run(index)]
        if attempts[0].start.purpose is not AttemptPurpose.GROUP_RERUN:
            yield from _build_jobs(run, items)
            continue
        # The check itself was cut short. Halves fit a shorter time limit, and alone they meet no contention.
        middle = len(items) // 2
        for job in (*_build_jobs(run, items[:middle]), *_build_jobs(run, items[middle:])):
            job.requirements = replace(job.requirements, exclusive_host=True, exclusive_device=True)
            yield job


def _build_jobs(run: RunState, items: list[ScheduledTest]) -> Iterator[Job]:
    """Yield the group reruns of `items`. Those with a file for which `run` has disabled forking start cold."""
    for job in build_group_reruns(run, items, is_isolated=False):
        job.starts_cold = any(item.fork_group in run.fork_disabled_files for item in job.pending_tests)
        yield job


def _find_unchecked_attempts(run: RunState) -> list[Attempt]:
    """Return the latest attempt of each test of `run` that has had results only in workers with no clean shutdown."""
    attempts = [attempt for attempt in run.attempts.values() if _has_result(attempt)]
    last_finishes = {attempt.process_key: attempt.finish for attempt in attempts}
    unchecked_workers = {key for key, finish in last_finishes.items() if finish and finish.lacks_clean_shutdown}
    checked_indexes = {attempt.start.test_index for attempt in attempts if attempt.process_key not in unchecked_workers}
    latest_attempts = {attempt.start.test_index: attempt for attempt in attempts}
    return [attempt for test_index, attempt in latest_attempts.items() if test_index not in checked_indexes]


def _has_result(attempt: Attempt) -> bool:
    return attempt.outcome is not Outcome.NOT_RUN and attempt.rerun_reason is not RerunReason.INTERRUPTED
