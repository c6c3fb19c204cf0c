"""Interpreting the end of a step: what it shows about each attempt, and whether it is evidence of a fault."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from faultcage.model.outcomes import (
    FATAL_OUTCOMES,
    GPU_FAULT_CAUSES,
    NONFATAL_FAILURES,
    WORKER_ENDING_CAUSES,
    Cause,
    Outcome,
)
from faultcage.model.records import AttemptFinished, AttemptPurpose, Fault, RerunReason, Result
from faultcage.policy.fault_attribution import DiscoveryProcess, FaultAttributor
from faultcage.policy.fork_checks import ForkCheck
from faultcage.policy.messages import StepFinished
from faultcage.policy.scheduler import Job, Slot
from faultcage.state.attempts import Attempt

#: A worker's first test also creates its context, so up to this much of that test's duration counts as start-up.
_CONTEXT_CREATION_SECONDS = 2.0
#: A worker is replaced after this time, which bounds the work that an interruption makes a resumed run repeat.
_MIN_WORKER_LIFETIME_SECONDS = 600.0
#: Its lifetime is also at least this many times its start-up and its longest test, which may have set up a fixture.
_WORKER_LIFETIME_MULTIPLE = 50


@dataclass(slots=True, eq=False)
class Process:
    """The process that a busy slot is running."""

    slot: Slot
    job: Job
    start_time: float
    attempts: list[Attempt] = field(default_factory=list)
    #: The attempts that are running: one, a whole batch, or none while a worker is being stopped.
    current_attempts: list[Attempt] = field(default_factory=list)
    #: Set if the current attempt is made only to check the fork.
    fork_check: ForkCheck | None = None
    discovery: DiscoveryProcess | None = None
    #: The time that a worker took to load and to create its context. None until its first test has finished.
    startup_seconds: float | None = None
    longest_test_seconds: float = 0.0
    #: The number of `attempts` that precede the latest failed tear-down that the worker has survived.
    reported_attempt_count: int = 0
    #: The groups of the failures that did not repeat in this worker. Their tests may leak the state that caused them.
    unrepeated_group_ids: set[str] = field(default_factory=set)
    #: The tests that the worker's `Reservation` names and that have not started yet.
    reserved_test_indexes: set[int] = field(default_factory=set)
    #: The operators whose CPU fallback this worker is known to report every time.
    repeating_fallback_names: set[str] = field(default_factory=set)
    #: Set if the current attempt is made only to check that the fallbacks of these operators are reported again.
    checked_fallback_names: set[str] = field(default_factory=set)

    @property
    def is_batch(self) -> bool:
        return len(self.current_attempts) > 1

    def record_result(self, result: Result, now: float) -> None:
        """Record the duration of `result`, which arrived at `now`, and after the first test the start-up time."""
        self.longest_test_seconds = max(self.longest_test_seconds, result.duration)
        if self.startup_seconds is None:
            self.startup_seconds = now - self.start_time - max(result.duration - _CONTEXT_CREATION_SECONDS, 0)

    def estimate_startup_seconds(self, now: float) -> float:
        """Return the start-up time of the worker, or at `now` a lower bound if its first test is still running."""
        if self.startup_seconds is None:
            return min(now - self.start_time, _CONTEXT_CREATION_SECONDS)
        return self.startup_seconds

    def has_exceeded_lifetime(self, now: float) -> bool:
        """Return True if the worker is to be replaced at `now`. A rerun or a shard must stay in one process."""
        if self.job.purpose or any(item.shard_count for item in islice(self.job.pending_tests, 1)):
            return False
        replacement_seconds = self.estimate_startup_seconds(now) + self.longest_test_seconds
        lifetime_seconds = max(_MIN_WORKER_LIFETIME_SECONDS, _WORKER_LIFETIME_MULTIPLE * replacement_seconds)
        return now - self.start_time > lifetime_seconds

    def estimate_test_seconds(self, now: float) -> float:
        """Return the mean duration of the worker's tests up to `now`, including the one that is running."""
        return (now - self.start_time - (self.startup_seconds or 0)) / max(len(self.attempts) - 1, 1)

    def build_finishes(self, event: StepFinished, now: float) -> Iterator[AttemptFinished]:
        """Yield the finish record of each current attempt, from `event`, or the update for a worker's shutdown."""
        process_exit = event.process_exit
        is_worker = self.job.uses_worker and not self.is_batch
        has_ended_cleanly = not (
            process_exit.is_running or event.failed_after_test or event.process_result.outcome in FATAL_OUTCOMES
        )
        if is_worker and has_ended_cleanly and not self.current_attempts:
            last_finish = self.attempts[-1].finish
            assert last_finish
            yield replace(last_finish, lacks_clean_shutdown=False)
        follows_device_fault = False
        for attempt, result in zip(self.current_attempts, event.results, strict=True):
            rerun_reason = self._get_rerun_reason(attempt, result, event)
            # A batch goes on after a sticky device error, which its later tests then report or ignore.
            if follows_device_fault:
                rerun_reason = RerunReason.INTERRUPTED
            follows_device_fault |= result is not None and result.outcome is Outcome.GPU_FAULT
            yield AttemptFinished(
                attempt.start.id,
                now,
                result or Result(Outcome.NOT_RUN, log_path=attempt.start.log_path),
                rerun_reason,
                pid=process_exit.pid,
                device_was_shared=self.slot.device_was_shared,
                forked=process_exit.forked,
                shutdown_seconds=round(process_exit.shutdown_seconds, 3),
                lacks_clean_shutdown=is_worker and not has_ended_cleanly,
            )

    def build_fault(self, event: StepFinished, attributor: FaultAttributor, now: float) -> Fault | None:
        """Return the fault to record, if `event` reports a failure that is not proof against a single test."""
        result = event.process_result
        if self.discovery:
            if result.cause in GPU_FAULT_CAUSES or result.cause is Cause.HOST_CRASH:
                return attributor.build_discovery_fault(self.discovery, result, now)
            return None
        if not self.attempts or self.had_resource_contention(event) or self.was_oom_killed_beside_others(event):
            return None

        spreads = result.cause is Cause.DEVICE_HANG or any(device.spec.faults_spread for device in self.slot.devices)
        may_be_shared_error = spreads and self.slot.device_was_shared and result.outcome is Outcome.GPU_FAULT
        if may_be_shared_error and len(self.current_attempts) == 1:
            return attributor.build_shared_error_fault(self.current_attempts[0], result, now)

        if self.is_batch and result.outcome is Outcome.ERROR and result.unreached:
            # A set-up or tear-down failed outside of the batch's tests, and may not do so when they run apart.
            candidates = [attempt for attempt in self.attempts if attempt.outcome in (Outcome.NOT_RUN, Outcome.ERROR)]
        elif self._has_several_candidates() and event.failed_after_test and event.process_exit.is_running:
            # Naming all earlier tests for each failed tear-down would make the journal quadratic.
            candidates = self.attempts[self.reported_attempt_count :]
            self.reported_attempt_count = len(self.attempts)
        elif self._has_several_candidates() and (result.outcome in FATAL_OUTCOMES or event.failed_after_test):
            candidates = [attempt for attempt in self.attempts if attempt.rerun_reason is not RerunReason.INTERRUPTED]
        else:
            return None
        if not candidates:
            return None
        return attributor.build_worker_fault(candidates, result, now)

    def had_resource_contention(self, event: StepFinished) -> bool:
        """Return True if `event` reports a lack of memory, time or a context that an exclusive device might avoid."""
        if self.slot.device_was_shared:
            return event.resource_exhausted or event.process_result.outcome is Outcome.TIMEOUT
        # The context holder uses memory on a device whose memory is known.
        has_context_holder = any(device.spec.memory_mb for device in self.slot.devices)
        ran_out_of_memory = event.resource_exhausted and event.process_result.cause is Cause.DEVICE_OOM
        return ran_out_of_memory and has_context_holder and not self.job.requirements.exclusive_device

    def was_oom_killed_beside_others(self, event: StepFinished) -> bool:
        """Return True if `event` reports an OOM kill that other jobs or spares may have caused."""
        return event.was_oom_killed and not (self.job.requirements.exclusive_host or self.job.as_sequence)

    def _has_several_candidates(self) -> bool:
        """Return True if a failure of the process is not simply the result of its only attempt."""
        return len(self.attempts) > 1 or not self.current_attempts

    def _may_be_leaked_state(self, attempt: Attempt, result: Result) -> bool:
        """Return True if `attempt` checks an earlier failure, and the checks before it may have caused its `result`."""
        if result.outcome not in NONFATAL_FAILURES:
            return False
        return attempt.start.purpose is AttemptPurpose.POISON_CHECK or result.group_id in self.unrepeated_group_ids

    def _get_rerun_reason(self, attempt: Attempt, result: Result | None, event: StepFinished) -> RerunReason | None:
        """Return why `attempt`, which gave `result` in `event`, shows nothing about its test. None if it counts."""
        if result is None:
            # The batch never reached the test. Unless another test is the reason, only a smaller batch can do better.
            if any(other and other.outcome in FATAL_OUTCOMES for other in event.results):
                return RerunReason.INTERRUPTED
            return RerunReason.UNCONFIRMED
        if self.checked_fallback_names and result.outcome not in FATAL_OUTCOMES:
            return RerunReason.FALLBACK_CHECK
        if result.cause is Cause.HOST_OOM and self.was_oom_killed_beside_others(event):
            return RerunReason.OOM_KILLED
        may_be_contention = not self.is_batch or result.outcome in (Outcome.TIMEOUT, Outcome.SKIP)
        if may_be_contention and self.had_resource_contention(event):
            return RerunReason.SHARED

        is_fatal = result.outcome in FATAL_OUTCOMES
        if attempt.start.purpose is AttemptPurpose.GROUP_RERUN:
            repeats_fault_alone = not attempt.has_predecessors and (is_fatal or event.failed_after_test)
            return None if repeats_fault_alone else RerunReason.GROUP_RERUN
        if attempt.has_predecessors and (is_fatal or result.cause or event.failed_after_test):
            # A batch does not synchronize the device, so an earlier test may have caused a device or memory error.
            may_be_earlier_fault = self.is_batch and result.cause in WORKER_ENDING_CAUSES - {Cause.HOST_CRASH}
            if may_be_earlier_fault or (event.failed_after_test and not self.is_batch):
                return RerunReason.UNCONFIRMED
            if is_fatal or result.cause in WORKER_ENDING_CAUSES:
                return RerunReason.WORKER_DIED
        if attempt.has_predecessors and (event.requires_own_process or self._may_be_leaked_state(attempt, result)):
            return RerunReason.UNCONFIRMED
        if self.fork_check and not (is_fatal and result.outcome is not self.fork_check.failure_outcome):
            return RerunReason.FORK_CHECK
        return None
