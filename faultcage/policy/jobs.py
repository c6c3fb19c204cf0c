"""Grouping the tests that need an attempt into jobs."""

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from faultcage.model.entries import EntryState
from faultcage.model.outcomes import NONFATAL_FAILURES, Outcome
from faultcage.model.records import AttemptPurpose, RerunReason
from faultcage.policy.fork_checks import ForkChecker
from faultcage.policy.messages import ResourceRequirements, ScheduledTest
from faultcage.policy.scheduler import Job
from faultcage.state.attempts import Attempt
from faultcage.state.run_state import RunState

#: After an attempt that was discarded for one of these reasons, a test gets a process of its own.
_REASONS_FOR_OWN_PROCESS = (
    RerunReason.WORKER_DIED,
    RerunReason.UNCONFIRMED,
    RerunReason.SHARED,
    RerunReason.OOM_KILLED,
)


class _JobKey(NamedTuple):
    """What the tests of one job have in common."""

    requirements: ResourceRequirements
    affinity_key: Hashable
    runs_last: bool = False
    uses_worker: bool = False
    purpose: AttemptPurpose | None = None
    starts_cold: bool = False
    #: The id of the batch that ended before it reached the tests.
    aborted_batch_id: int | None = None


def build_jobs(run: RunState, fork_checker: ForkChecker, items: Sequence[ScheduledTest], slot_count: int) -> list[Job]:
    """Return jobs for the next attempts of `items`, in their order, for a run with `slot_count` slots."""
    groups: dict[_JobKey, list[ScheduledTest]] = {}
    for item in items:
        groups.setdefault(_build_job_key(run, fork_checker, item), []).append(item)
    jobs = []
    for key, group in groups.items():
        slot_share = max(math.ceil(slot_count * len(group) / len(items)), 1)
        for tests in _partition_group(run, key, group, slot_share):
            job = Job(
                key.requirements,
                deque(tests),
                uses_worker=key.uses_worker and len(tests) > 1,
                purpose=key.purpose,
                starts_cold=key.starts_cold,
                runs_last=key.runs_last,
            )
            jobs.append(job)
    return jobs


def build_group_reruns(run: RunState, items: Sequence[ScheduledTest], is_isolated: bool) -> Iterator[Job]:
    """Yield jobs that rerun `items`, which are candidates for a fault, in as few processes as possible.

    `is_isolated` marks the attempts as isolated reruns. A test without a final verdict gets a process of its own.
    """
    groups: dict[tuple[Hashable, ResourceRequirements], list[ScheduledTest]] = {}
    for item in items:
        requirements = get_requirements(item, run.get_attempts(item.test))
        if item.runs_in_worker and run.get_verdict(item.test).is_final:
            groups.setdefault((item.affinity_key, requirements), []).append(item)
        else:
            groups[(item.test.index,), requirements] = [item]
    for (_, requirements), tests in groups.items():
        job = Job(requirements, deque(tests), uses_worker=len(tests) > 1, is_isolated_rerun=is_isolated)
        if job.uses_worker or not is_isolated:
            job.purpose = AttemptPurpose.GROUP_RERUN
        yield job


def get_requirements(item: ScheduledTest, attempts: Sequence[Attempt]) -> ResourceRequirements:
    """Return the requirements of `item`: an exclusive host or device if others disturbed one of its `attempts`."""
    if any(attempt.rerun_reason is RerunReason.OOM_KILLED for attempt in attempts):
        return replace(item.requirements, exclusive_host=True, exclusive_device=True)
    if any(attempt.rerun_reason is RerunReason.SHARED or attempt.is_affected_by_fault for attempt in attempts):
        return replace(item.requirements, exclusive_device=True)
    return item.requirements


def _build_job_key(run: RunState, fork_checker: ForkChecker, item: ScheduledTest) -> _JobKey:
    """Return the key of the job for the next attempt of `item`."""
    attempts = run.get_attempts(item.test)
    verdict = run.get_verdict(item.test)
    unique_key = (item.test.index,)
    may_have_crashed_host = any(attempt.rerun_reason is RerunReason.REBOOT for attempt in attempts)
    if item.test.state is not EntryState.ACTIVE or may_have_crashed_host:
        requirements = replace(item.requirements, exclusive_host=True)
        return _JobKey(requirements, unique_key, runs_last=True, purpose=verdict.pending_check)

    requirements = get_requirements(item, attempts)
    key = _JobKey(requirements, item.affinity_key or unique_key, purpose=verdict.pending_check)
    if not item.runs_in_worker:
        return key
    executed = [attempt for attempt in attempts if attempt.outcome is not Outcome.NOT_RUN]
    executed = [attempt for attempt in executed if attempt.rerun_reason is not RerunReason.FALLBACK_CHECK]
    if item.is_batch:
        executed = [attempt for attempt in executed if attempt.rerun_reason is not RerunReason.INTERRUPTED]
    if not executed:
        if item.is_batch and attempts:
            key = key._replace(aborted_batch_id=attempts[-1].start.bundle_id)
        return key._replace(uses_worker=True, starts_cold=item.fork_group in run.fork_disabled_files)

    # A batch has its own order, so only a process for each test is sure to exclude a failure's predecessors.
    last_attempt = executed[-1]
    if item.is_batch or last_attempt.rerun_reason in _REASONS_FOR_OWN_PROCESS or last_attempt.is_affected_by_fault:
        return key
    if verdict.pending_check is last_attempt.start.purpose is AttemptPurpose.CONFIRMATION:
        return key  # The confirmation in a worker gave a different failure.

    starts_cold = item.fork_group in run.fork_disabled_files
    if fork_check := fork_checker.get_next_check(item):
        is_first_check = fork_check.starts_cold and len(executed) == 1
        if not (is_first_check and fork_check.failure_outcome in NONFATAL_FAILURES):
            return key
        starts_cold = True
    purpose = verdict.pending_check or AttemptPurpose.CONFIRMATION
    return key._replace(uses_worker=True, purpose=purpose, starts_cold=starts_cold)


def _partition_group(
    run: RunState, key: _JobKey, items: list[ScheduledTest], slot_share: int
) -> list[list[ScheduledTest]]:
    """Return the tests of each job for `items`, which share `key` and may use `slot_share` slots at the start."""
    if not key.uses_worker:
        return [items]
    if key.purpose:
        # In reverse order, no test follows any of the tests that preceded its failure.
        return [sorted(items, key=lambda item: _get_failure_position(run, item), reverse=True)]
    items = sorted(items, key=lambda item: item.test.index)
    if key.aborted_batch_id:
        # Halving keeps the last tests of a batch from being restarted once for every crash before them.
        return _partition_tests(items, max(slot_share, 2))
    if shard_count := items[0].shard_count:
        return _partition_tests(items, shard_count)
    if items[0].is_batch:
        return _partition_tests(items, slot_share)
    return _partition_files(items, slot_share)


def _get_failure_position(run: RunState, item: ScheduledTest) -> tuple[int, int]:
    """Return the process and the id of the first attempt of `item` that had a result."""
    attempt = next(attempt for attempt in run.get_attempts(item.test) if attempt.outcome is not Outcome.NOT_RUN)
    return attempt.process_key, attempt.start.id


def _partition_files(items: list[ScheduledTest], part_count: int) -> list[list[ScheduledTest]]:
    """Divide `items` into at most `part_count` consecutive parts, without dividing a file.

    A file is divided only while it runs, once its tests are known to take longer than starting another worker.
    """
    parts: list[list[ScheduledTest]] = []
    for part in _partition_tests(items, part_count):
        shared_count = 0
        if parts and (file_scope := parts[-1][-1].scope[:1]):
            while shared_count < len(part) and part[shared_count].scope[:1] == file_scope:
                shared_count += 1
            parts[-1] += part[:shared_count]
        if shared_count < len(part):
            parts.append(part[shared_count:])
    return parts


def _partition_tests(items: list[ScheduledTest], part_count: int) -> list[list[ScheduledTest]]:
    """Divide `items` into `part_count` consecutive parts of about equal expected duration, or one for each item."""
    known_seconds = [item.expected_seconds for item in items if item.expected_seconds is not None]
    mean_seconds = sum(known_seconds) / len(known_seconds) if known_seconds else 1.0
    end_times = list(accumulate(estimate_seconds(item, mean_seconds) + 0.001 for item in items))
    parts: list[list[ScheduledTest]] = [[]]
    for position, item in enumerate(items):
        exceeds_share = end_times[position] > end_times[-1] * len(parts) / part_count + 1e-9
        # Every part must get a test, however unequal the durations are.
        is_needed_later = len(items) - position <= part_count - len(parts)
        if parts[-1] and len(parts) < part_count and (exceeds_share or is_needed_later):
            parts.append([])
        parts[-1].append(item)
    return parts


def estimate_seconds(item: ScheduledTest, default_seconds: float) -> float:
    """Return the expected duration of `item`, or `default_seconds` if it has never run."""
    if item.expected_seconds is None:
        return default_seconds
    return item.expected_seconds
