"""Moving pending tests from a busy job to an idle slot, or to a worker that is about to run out of tests."""

import math
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice

from faultcage.model.records import AttemptPurpose
from faultcage.policy.jobs import estimate_seconds
from faultcage.policy.messages import ScheduledTest
from faultcage.policy.processes import Process
from faultcage.policy.scheduler import Job, Scheduler, Slot

#: Tests move to another worker only if they take at least this long, since their fixtures are set up there again.
_MIN_MOVED_SECONDS = 0.25


def can_be_split(job: Job) -> bool:
    """Return True if some pending tests of `job` may run in another slot."""
    if not job.pending_tests or job.as_sequence or job.requirements.locks:
        return False
    # The tests of a group rerun must share a process to repeat its fault.
    is_group_rerun = job.purpose is AttemptPurpose.GROUP_RERUN
    return not (job.uses_worker and (is_group_rerun or job.pending_tests[0].shard_count))


def fill_idle_slots(scheduler: Scheduler, processes: Collection[Process], now: float) -> Iterator[Slot]:
    """Give idle slots about half of what the jobs of `processes` have left, and yield each slot that gets a job."""
    candidates = [process for process in processes if can_be_split(process.job)]
    while candidates and any(host.available_slot_count > 0 for host in scheduler.live_hosts):
        process = max(candidates, key=lambda candidate: len(candidate.job.pending_tests))
        job = process.job
        moved_tests = []
        if scheduler.has_capacity_for(job):
            moved_tests = _select_tests_to_move(process, now, process.estimate_startup_seconds(now))
        new_job = replace(job, pending_tests=deque(moved_tests), slot=None)
        new_job.uses_worker = job.uses_worker and len(moved_tests) > 1
        if moved_tests and (slot := scheduler.assign_slot(new_job, scheduler.live_hosts)):
            _remove_tests(job, moved_tests)
            yield slot
            candidates = [candidate for candidate in processes if can_be_split(candidate.job)]
        else:
            candidates.remove(process)


def refill_worker(scheduler: Scheduler, worker: Process, processes: Collection[Process], now: float) -> None:
    """Add tests to the job of `worker`, from the next queued job or else from the busiest of `processes`."""
    if next_job := scheduler.next_job:
        if _can_take_tests(worker, next_job) and not _has_idle_slot(scheduler):
            worker.job.pending_tests += scheduler.remove_next_job().pending_tests
        return
    donors = [process for process in processes if process is not worker and _can_take_tests(worker, process.job)]
    if donor := max(donors, key=lambda process: len(process.job.pending_tests), default=None):
        moved_tests = _select_tests_to_move(donor, now, startup_seconds=0)
        _remove_tests(donor.job, moved_tests)
        worker.job.pending_tests += moved_tests


def _has_idle_slot(scheduler: Scheduler) -> bool:
    """Return True if the next queued job could start in a slot of its own."""
    return scheduler.next_job is not None and scheduler.has_capacity_for(scheduler.next_job)


def _can_take_tests(worker: Process, job: Job) -> bool:
    """Return True if `worker` can run the pending tests of `job`. A rerun's result depends on its predecessors."""
    if not (can_be_split(job) and job.uses_worker) or job.purpose or worker.job.purpose or worker.job.as_sequence:
        return False
    is_same_kind = (job.requirements, job.starts_cold) == (worker.job.requirements, worker.job.starts_cold)
    return is_same_kind and job.pending_tests[0].affinity_key == worker.slot.affinity_key


def _select_tests_to_move(process: Process, now: float, startup_seconds: float) -> list[ScheduledTest]:
    """Return about half of the pending tests of `process`, or none if they are not worth `startup_seconds`."""
    pending_tests = list(process.job.pending_tests)
    if not process.job.uses_worker:
        # They are sorted longest first, so the idle slot starts with the longest and the halves are about equal.
        return pending_tests[::2]
    mean_seconds = process.estimate_test_seconds(now)
    durations = [estimate_seconds(item, mean_seconds) for item in pending_tests]
    split_position = _find_split_position(pending_tests, durations)
    if sum(islice(durations, split_position, None)) < max(startup_seconds, _MIN_MOVED_SECONDS):
        return []
    return pending_tests[split_position:]


def _find_split_position(items: list[ScheduledTest], durations: list[float]) -> int:
    """Return a position that halves the `durations` of `items`, at the end of a file or class if one is near."""
    # The running test stays where it is, so the last pending test can be moved too.
    middle = len(items) - 1
    moved_seconds = durations[middle]
    half_seconds = sum(durations) / 2
    while middle > 0 and moved_seconds + durations[middle - 1] <= half_seconds:
        middle -= 1
        moved_seconds += durations[middle]

    def rank_position(position: int) -> tuple[float, int]:
        return _count_shared_scopes(items[position - 1], items[position]), abs(position - middle)

    nearby_positions = range(max(middle // 2, 1), (middle + len(items)) // 2 + 1)
    return min((position for position in nearby_positions if position < len(items)), key=rank_position, default=middle)


def _count_shared_scopes(first: ScheduledTest, second: ScheduledTest) -> float:
    """Return how many enclosing scopes `first` and `second` share, or infinity if they share all."""
    if first.scope == second.scope:
        return math.inf
    shared_count = 0
    for first_scope, second_scope in zip(first.scope, second.scope, strict=False):
        if first_scope != second_scope:
            break
        shared_count += 1
    return shared_count


def _remove_tests(job: Job, items: list[ScheduledTest]) -> None:
    """Remove `items` from the pending tests of `job`."""
    removed_indexes = {item.test.index for item in items}
    if removed_indexes:
        job.pending_tests = deque(item for item in job.pending_tests if item.test.index not in removed_indexes)
