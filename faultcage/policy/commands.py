"""Building the command that starts a process's next attempt, with the records that must precede it."""

import re
from collections.abc import Callable, Sequence
from itertools import islice

from faultcage.model.outcomes import Cause
from faultcage.model.records import AttemptPurpose, AttemptStarted, Record, Reservation, Test
from faultcage.policy.batches import get_batch_size
from faultcage.policy.fork_checks import ForkChecker
from faultcage.policy.messages import RunTests, ScheduledTest
from faultcage.policy.processes import Process
from faultcage.policy.scheduler import Scheduler
from faultcage.policy.spares import SpareEstimator
from faultcage.state.run_state import RunState

#: One sync of the journal covers at most this many further tests of a worker, and about this much time. After a host
#: crash each of them is a candidate, and runs alone.
_MAX_RESERVED_TESTS = 16
_MAX_RESERVED_SECONDS = 0.1
_UNSAFE_FILE_NAME_CHARACTERS = re.compile(r"[^A-Za-z0-9_.-]+")


class CommandBuilder:
    """Builds `RunTests` commands. It writes their start records through `write_records`."""

    def __init__(
        self, run: RunState, scheduler: Scheduler, fork_checker: ForkChecker, write_records: Callable[..., None]
    ) -> None:
        self._run = run
        self._scheduler = scheduler
        self._fork_checker = fork_checker
        self._write_records = write_records
        self.spare_estimator = SpareEstimator()

    def start_next_attempt(self, process: Process, now: float) -> RunTests:
        """Take the next test of the job of `process`, or its next batch, and return the command that runs it."""
        slot, job = process.slot, process.job
        item = job.pending_tests[0]
        test_count = get_batch_size(job) if job.uses_worker and item.is_batch else 1
        tests = [job.pending_tests.popleft().test for _ in range(test_count)]
        starts = self._build_starts(process, tests, now)
        command = RunTests(slot.host.spec.name, slot.number, slot.device_names, starts, tests)
        self._apply_rerun_mode(process, item, command)
        self._write_records(*starts)
        process.current_attempts = [self._run.attempts[start.id] for start in starts]
        process.attempts += process.current_attempts

        if job.uses_worker and not item.is_batch:
            command.requires_sync = not self._use_reservation(process, item, now)
            if job.pending_tests:
                command.is_last = False
                command.next_test = job.pending_tests[0].test
        command.requires_sole_context = job.requirements.exclusive_host or job.is_isolated_rerun
        command.requires_exclusive_device = job.requirements.exclusive_device or not job.requirements.can_share_device
        if job.requirements.exclusive_device:
            results = (attempt.result for attempt in self._run.get_attempts(item.test))
            command.needs_all_memory = any(result and result.cause is Cause.DEVICE_OOM for result in results)
        if not command.requires_sole_context:
            self._add_prefetch_hints(process, item, command)
        return command

    def build_reservation(self, process: Process, now: float) -> Record:
        """Return the record that names the reserved tests of `process`, and replaces its earlier one."""
        slot = process.slot
        test_indexes = sorted(process.reserved_test_indexes)
        return Reservation(now, slot.host.spec.name, slot.number, _format_devices(process), test_indexes)

    def _build_starts(self, process: Process, tests: Sequence[Test], now: float) -> list[AttemptStarted]:
        """Return the start records for `tests` in `process`.

        A worker's `bundle_id` is the id of its first attempt. A batch has an id of its own, so that each of its tests
        counts as having predecessors.
        """
        first_id = self._run.last_attempt_id + 1
        bundle_id = None
        isolation = "process"
        if process.job.uses_worker:
            bundle_id = process.attempts[0].start.bundle_id if process.attempts else first_id
            isolation = "auto" if self._run.header.settings.isolation == "auto" else "bundle"
        if len(tests) > 1:
            first_id += 1
        return [
            AttemptStarted(
                attempt_id,
                test.index,
                now,
                process.slot.host.spec.name,
                _format_devices(process),
                isolation,
                f"logs/{attempt_id}-{_UNSAFE_FILE_NAME_CHARACTERS.sub('_', test.name)[-80:]}.log",
                bundle_id,
                is_isolated_rerun=process.job.is_isolated_rerun,
                purpose=process.job.purpose,
            )
            for attempt_id, test in enumerate(tests, first_id)
        ]

    def _apply_rerun_mode(self, process: Process, item: ScheduledTest, command: RunTests) -> None:
        """Set in `command` whether the attempt at `item` is forked and poisoned, and in `process` its fork check."""
        job, settings = process.job, self._run.header.settings
        is_attribution = job.is_isolated_rerun or job.purpose is AttemptPurpose.GROUP_RERUN
        fork_check = None
        if not (is_attribution or job.as_sequence) and (job.starts_cold or not job.uses_worker):
            fork_check = self._fork_checker.get_next_check(item)

        purpose = job.purpose
        starts_cold = job.starts_cold or settings.isolation == "cold"
        process.fork_check = None
        if fork_check:
            command.timeout_seconds = fork_check.timeout_seconds
            # The first cold check doubles as the confirmation, if the failure needs one.
            needs_confirmation = self._run.get_verdict(item.test).pending_check is AttemptPurpose.CONFIRMATION
            if not (needs_confirmation and fork_check.starts_cold):
                process.fork_check = fork_check
                purpose = None
        if not job.uses_worker:
            is_fork_disabled = starts_cold or item.fork_group in self._run.fork_disabled_files
            starts_cold = fork_check.starts_cold if fork_check else is_fork_disabled

        is_poisoned_run = settings.poison and not fork_check and purpose is not AttemptPurpose.CONFIRMATION
        for start in command.starts:
            start.purpose = purpose
            start.poisoned = is_poisoned_run or purpose is AttemptPurpose.POISON_CHECK
            start.fork_disabled = starts_cold
            if starts_cold and not job.uses_worker:
                start.isolation = "cold"

    def _use_reservation(self, process: Process, item: ScheduledTest, now: float) -> bool:
        """Return True if a synced `Reservation` names `item`. Otherwise reserve the next tests of a fast worker."""
        if item.test.index in process.reserved_test_indexes:
            process.reserved_test_indexes.remove(item.test.index)
            return True
        had_reserved_tests = bool(process.reserved_test_indexes)
        reserved_count = 0
        if len(process.attempts) > _MAX_RESERVED_TESTS:
            test_seconds = max(process.estimate_test_seconds(now), 1e-6)
            reserved_count = min(_MAX_RESERVED_TESTS, int(_MAX_RESERVED_SECONDS / test_seconds))
        reserved_items = islice(process.job.pending_tests, reserved_count)
        process.reserved_test_indexes = {reserved_item.test.index for reserved_item in reserved_items}
        if had_reserved_tests or process.reserved_test_indexes:
            self._write_records(self.build_reservation(process, now))
        return False

    def _add_prefetch_hints(self, process: Process, item: ScheduledTest, command: RunTests) -> None:
        """Tell the host in `command` which processes it can load while `process` runs `item`."""
        job = process.job
        command.queued_count = self._scheduler.queued_count
        if not job.uses_worker:
            command.queued_count += len(job.pending_tests)
        elif not job.purpose:
            worker_count = len(process.slot.host.slots) - len(process.slot.host.free_slots)
            command.spare_count = self.spare_estimator.estimate_spare_count(worker_count, len(job.pending_tests))
            command.needs_cold_spare = self.spare_estimator.needs_confirmation_spare(len(self._run.planned_tests))
        next_job = self._scheduler.next_job
        if next_job and next_job.pending_tests:
            next_item = next_job.pending_tests[0]
            if next_item.affinity_key not in (None, item.affinity_key):
                command.prefetch_test = next_item.test


def _format_devices(process: Process) -> str:
    """Return the devices of `process` as a start record gives them."""
    return ",".join(process.slot.device_names) or "cpu"
