"""Running copies of tests through the driver: many in parallel, or one after an exact sequence of other tests."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from faultcage.driver.driver import LocalDriver
from faultcage.driver.host.steps import DEVICE_VARIABLE
from faultcage.flaky.budget import Budget, BudgetExhausted
from faultcage.flaky.investigation import Investigation
from faultcage.flaky.samples import RoundPlanner, RunConditions, Sample, store_sample
from faultcage.model.entries import EntryState
from faultcage.model.launch import Launch, Step
from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.model.records import DeviceChange, FaultStatus, Plan, Record, Test
from faultcage.policy.messages import AuxiliaryTask, Conclude, Event, ResourceRequirements, ScheduledTest, Submit
from faultcage.results.store import LOGS
from faultcage.state.attempts import Attempt
from faultcage.state.verdicts import Verdict, compute_verdict
from faultcage.util.errors import SetupError
from faultcage.util.programs import SHELL
from faultcage.util.text import get_last_line

RunRequest = tuple[Test, RunConditions]
#: Receives a test, a sample of it, and the earlier sample that this one supersedes, if any.
SampleCallback = Callable[[Test, Sample, Sample | None], None]


@dataclass
class _Stream:
    """The state of one call of `Sampler.run_requests`. The indexes are those of the copies in the journal's plan."""

    requests: Iterator[RunRequest | None]
    on_sample: SampleCallback
    original_tests: dict[int, Test] = field(default_factory=dict)
    reported_samples: dict[int, Sample] = field(default_factory=dict)
    unfinished_indexes: set[int] = field(default_factory=set)
    #: An ordered set of the copies whose verdicts may have changed.
    changed_indexes: dict[int, None] = field(default_factory=dict)
    is_at_barrier: bool = False


class DeviceLost(SetupError):
    """A device has been retired. The investigation stops, since the same test would disable the others too."""


class Sampler:
    """Runs tests for an investigation. Each run is a copy of its test, named `TEST#N`, in the journal's plan."""

    def __init__(self, investigation: Investigation, driver: LocalDriver) -> None:
        self._investigation = investigation
        self._driver = driver
        self._run = driver.journal.run
        self._copy_numbers = itertools.count(len(self._run.planned_tests) + 1)
        #: Tests that have ended their worker. Each then gets its own process, so that it does not split a sequence.
        self._fatal_test_names: set[str] = set()
        driver.run_events()
        self._devices = driver.healthy_devices
        self._device_cycle = itertools.cycle(self._devices)

    def run_requests(self, requests: Iterator[RunRequest | None], on_sample: SampleCallback) -> None:
        """Run `requests`, each in a new process, taking the next whenever a slot is free. Pass results to `on_sample`.

        None in `requests` is a barrier: later requests wait until the earlier ones have finished. The kernel log or a
        probe can change a result afterwards, and `on_sample` is then called again.
        """
        stream = _Stream(requests, on_sample)

        def track_record(record: Record) -> None:
            stream.changed_indexes.update(dict.fromkeys(self._run.get_affected_test_indexes(record)))

        def generate_events() -> Iterator[Event]:
            self._report_samples(stream)
            return self._submit_requests(stream)

        self._driver.journal.listeners.append(track_record)
        try:
            self._driver.run_events(get_further_events=generate_events)
            self._driver.run_events(Conclude(), get_further_events=generate_events)
        finally:
            self._driver.journal.listeners.remove(track_record)
        self._require_healthy_devices(has_unstarted_work=bool(stream.unfinished_indexes))

    def run_rounds(self, test: Test, plan_round: RoundPlanner, budget: Budget) -> list[Sample]:
        """Run `test` as `plan_round` requests until it requests nothing, and return the samples. Spend from `budget`.

        Late kernel lines are awaited only at the end. They can change samples, so `plan_round` is then called again.
        """
        samples: list[Sample] = []

        def generate_requests(next_round: Sequence[RunConditions]) -> Iterator[RunRequest | None]:
            while next_round:
                expected_count = len(samples) + len(next_round)
                for conditions in next_round:
                    yield test, conditions
                yield None
                # Once a fault is unattributed, each round is concluded, so that the next fault has few candidates.
                if len(samples) < expected_count or any(self._run.iterate_unattributed_faults()):
                    return
                next_round = plan_round(samples)
                try:
                    budget.spend_runs(len(next_round))
                except BudgetExhausted:
                    return  # the outer loop raises it again, after the late kernel lines have arrived

        def collect_sample(_test: Test, sample: Sample, superseded: Sample | None) -> None:
            store_sample(samples, sample, superseded)

        while first_round := plan_round(samples):
            budget.spend_runs(len(first_round))
            self.run_requests(generate_requests(first_round), collect_sample)
        return samples

    def run_sequence(self, predecessors: Sequence[Test], target: Test, seed: int, use_workers: bool) -> Sample:
        """Run the `--reset` command, `predecessors` and `target` in order with `seed`. Return the sample of `target`.

        They run on the same devices, and nothing else runs meanwhile. With `use_workers`, they share a process if
        they can.
        """
        tests = [*predecessors, target]
        target_copy = None
        while target_copy is None:
            self._run_reset_command(tests)
            target_copy = self._attempt_sequence(tests, seed, use_workers)
        # Probe the devices now, or a fault of these tests would be attributed to the next sequence.
        self._driver.run_events(Conclude())
        self._require_healthy_devices()
        return self._build_sample(target_copy, self._compute_target_verdict(target_copy))

    def iterate_stored_failures(self) -> Iterator[tuple[str, Sample]]:
        """Yield the failures that the journal has from earlier sessions, each with its test's stored name."""
        for copy in self._run.planned_tests:
            verdict = self._run.get_verdict(copy)
            if verdict.start and verdict.outcome in FAILING_OUTCOMES:
                yield get_original_name(copy), self._build_sample(copy, verdict)

    def group_by_process(self, tests: Sequence[Test], use_workers: bool) -> list[list[int]]:
        """Return the indexes in `tests` for each process, in execution order. The last test stays last.

        Without `use_workers`, each test has its own process.
        """
        isolation = self._investigation.worker_isolation
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index, test in enumerate(tests):
            constraints = self._driver.adapters[test.kind].get_scheduling_constraints(test)
            needs_own_process = test.options.nobundle or test.name in self._fatal_test_names
            if use_workers and constraints.runs_in_worker(isolation) and not needs_own_process:
                groups[constraints.worker_key, test.options.gpus].append(index)
            else:
                groups[index].append(index)
        return sorted(groups.values(), key=lambda indexes: indexes[-1])

    def _report_samples(self, stream: _Stream) -> None:
        """Pass the new and the changed final results of `stream` to its callback."""
        for index in [index for index in stream.changed_indexes if index in stream.original_tests]:
            copy = self._run.planned_tests[index]
            if self._run.get_attempts(copy)[0].finish:
                stream.unfinished_indexes.discard(index)
            verdict = self._run.get_verdict(copy)
            if not verdict.is_final:
                continue
            sample = self._build_sample(copy, verdict)
            reported_sample = stream.reported_samples.get(index)
            if sample != reported_sample:
                stream.on_sample(stream.original_tests[index], sample, reported_sample)
                stream.reported_samples[index] = sample
        stream.changed_indexes.clear()

    def _submit_requests(self, stream: _Stream) -> Iterator[Submit]:
        """Yield an event for each further request of `stream` that can start now."""
        while self._can_start_run(stream):
            try:
                request = next(stream.requests)
            except StopIteration:
                return
            stream.is_at_barrier = request is None
            if request is None:
                continue
            test, conditions = request
            seed = conditions.seed
            if seed is None:
                seed = self._investigation.choose_seed()
            (copy,) = self._plan_copies([test], seed)
            stream.original_tests[copy.index] = test
            stream.unfinished_indexes.add(copy.index)
            yield Submit([self._schedule_copy(copy, conditions)])

    def _can_start_run(self, stream: _Stream) -> bool:
        if stream.is_at_barrier and stream.unfinished_indexes:
            return False
        if len(stream.unfinished_indexes) >= self._driver.job_count:
            return False
        # A pending probe may still fail the previous run or retire its device.
        return self._driver.healthy_devices == self._devices and not self._driver.is_probing

    def _schedule_copy(self, copy: Test, conditions: RunConditions) -> ScheduledTest:
        """Return `copy` with the resource requirements that `conditions` imply."""
        scheduled = self._driver.build_scheduled_test(copy)
        requirements = scheduled.requirements
        exclusive_host = requirements.exclusive_host or conditions.exclusive_host or copy.state is not EntryState.ACTIVE
        leaves_devices_idle = exclusive_host or self._driver.job_count < len(self._devices)
        allowed_devices: tuple[str, ...] = ()
        if conditions.device:
            allowed_devices = tuple(conditions.device.split(","))
        elif requirements.preferred_device_count == 1 and leaves_devices_idle:
            # The scheduler keeps a slot on its device, so the other devices would never be tested.
            allowed_devices = (next(self._device_cycle),)
        scheduled.requirements = replace(requirements, allowed_devices=allowed_devices, exclusive_host=exclusive_host)
        return scheduled

    def _attempt_sequence(self, tests: Sequence[Test], seed: int, use_workers: bool) -> Test | None:
        """Run copies of `tests` with `seed`. Return the last copy, or None if a worker ended before its last test."""
        copies = self._plan_copies(tests, seed)
        for indexes in self.group_by_process(tests, use_workers):
            self._driver.run_events(Submit([self._schedule_in_sequence(copies[i]) for i in indexes], as_sequence=True))
            self._require_healthy_devices(has_unstarted_work=not self._run.get_attempts(copies[indexes[0]]))
            executed_indexes = [index for index in indexes if self._was_executed(copies[index])]
            if indexes[-1] not in executed_indexes:
                self._fatal_test_names.add(tests[(executed_indexes or indexes)[-1]].name)
                return None
        return copies[-1]

    def _schedule_in_sequence(self, copy: Test) -> ScheduledTest:
        """Return `copy`, restricted to the first devices, which all tests of a sequence use."""
        scheduled = self._driver.build_scheduled_test(copy)
        requirements = scheduled.requirements
        device_count = max(requirements.min_device_count, requirements.preferred_device_count)
        scheduled.requirements = replace(requirements, allowed_devices=tuple(self._devices[:device_count]))
        scheduled.is_batch = self._driver.adapters[copy.kind].get_scheduling_constraints(copy).is_batch
        return scheduled

    def _was_executed(self, copy: Test) -> bool:
        attempts = self._run.get_attempts(copy)
        return bool(attempts) and attempts[0].outcome is not Outcome.NOT_RUN

    def _compute_target_verdict(self, copy: Test) -> Verdict:
        """Return the verdict of the first attempt of `copy`, the last test of a sequence, as if it had run alone.

        A failure that a run would discard or confirm counts here, since the predecessors may be what causes it.
        """
        attempt = self._run.get_attempts(copy)[0]
        assert attempt.finish
        attempt_id = attempt.start.id
        own_faults = tuple(
            replace(fault, attributed_attempt_id=attempt_id)
            for fault in attempt.faults
            if fault.status is FaultStatus.CONFIRMED and fault.candidate_ids[0] == attempt_id
        )
        final_attempt = Attempt(attempt.start, replace(attempt.finish, rerun_reason=None), own_faults)
        return compute_verdict(copy, [final_attempt], 0)

    def _run_reset_command(self, tests: Sequence[Test]) -> None:
        """Run the `--reset` command, if there is one, on the devices that `tests` use."""
        investigation = self._investigation
        command = investigation.parameters["reset"]
        if not command:
            return
        device_counts = [self._driver.build_scheduled_test(test).requirements.preferred_device_count for test in tests]
        devices = tuple(self._devices[: max(1, *device_counts)])
        device_tokens = ""
        if self._driver.executor.spec.pinned:
            device_tokens = ",".join(devices)
        log_path = investigation.run_directory / LOGS / f"reset-{len(self._run.attempts)}.log"
        launch = Launch((SHELL, "-c", command), str(investigation.cwd), ((DEVICE_VARIABLE, device_tokens),))
        step = Step(launch, b"", str(log_path), investigation.settings.timeout)
        requirements = ResourceRequirements(1, len(devices), allowed_devices=devices)
        process_exit = self._driver.run_auxiliary_task(AuxiliaryTask(step, requirements, resets_device=True))
        self._require_healthy_devices(has_unstarted_work=not process_exit)
        if process_exit and not process_exit.exited_cleanly:
            investigation.keep_run_directory()
            raise SetupError(f"--reset failed: {get_last_line(process_exit.output) or 'no output'} (see {log_path}).")

    def _plan_copies(self, tests: Sequence[Test], seed: int) -> list[Test]:
        """Add a copy of each of `tests` to the journal's plan. A copy gets `seed` unless its entry has `seed=`."""
        copies = []
        for test in tests:
            copy = replace(test, name=f"{test.name}#{next(self._copy_numbers)}")
            if test.options.seed is None:
                copy.seed = seed
            copies.append(copy)
        self._driver.journal.write_records(Plan(copies))
        return copies

    def _build_sample(self, copy: Test, verdict: Verdict) -> Sample:
        """Return the sample for `copy`, whose verdict is `verdict`."""
        start = verdict.start or self._run.get_attempts(copy)[0].start
        end_time = self._run.attempts[start.id].end_time or start.time
        later_attempts = self._run.iterate_attempts_since(start.host, start.time)
        device = ""
        if self._driver.executor.spec.pinned and copy.options.gpus != 0:
            device = start.device
        return Sample(
            failed=verdict.outcome in FAILING_OUTCOMES,
            seed=copy.seed,
            device=device,
            under_load=any(other.start is not start and other.start.time < end_time for other in later_attempts),
            outcome=verdict.outcome.value,
            message=verdict.result.message,
            log_path=str(self._investigation.run_directory / verdict.result.log_path),
            exit_code=verdict.result.exit_code,
        )

    def _require_healthy_devices(self, has_unstarted_work: bool = False) -> None:
        """Raise DeviceLost if a device has been retired, or if `has_unstarted_work` shows that too few are left."""
        if not has_unstarted_work and self._driver.healthy_devices == self._devices:
            return
        self._investigation.keep_run_directory()
        reason = "too few are left"
        for event in self._run.device_events:
            if event.event is DeviceChange.RETIRED:
                reason = f"device {event.device}: {event.detail}"
        raise DeviceLost(
            f"Stopped because a healthy device is missing ({reason}). "
            "After it has recovered, continue with --resume; --recover CMD recovers a device without stopping."
        )


def get_original_name(copy: Test) -> str:
    """Return the name of the test that `copy` is a run of."""
    return copy.name.rpartition("#")[0]
