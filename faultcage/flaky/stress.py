"""`stress`: repeating tests to measure their failure rates, and diagnosing the failures."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from faultcage.flaky.budget import Budget
from faultcage.flaky.diagnosis import Diagnosis, diagnose_failures
from faultcage.flaky.host_losses import find_host_losses
from faultcage.flaky.investigation import (
    Investigation,
    find_named_test,
    list_predecessors,
    reject_case_name,
    require_runnable,
)
from faultcage.flaky.rates import Counts
from faultcage.flaky.samples import RunConditions, Sample, count_failures, store_sample
from faultcage.flaky.sampling import RunRequest, Sampler, get_original_name
from faultcage.model.entries import EntryState
from faultcage.model.outcomes import FAILING_OUTCOMES, FATAL_OUTCOMES, Outcome
from faultcage.model.records import Test
from faultcage.util.errors import SetupError
from faultcage.util.text import format_name_list

#: A diagnosis has at least this budget, however short the measurement was.
_MIN_DIAGNOSIS_RUNS = 300
_MIN_DIAGNOSIS_SECONDS = 60.0
_PROGRESS_INTERVAL_SECONDS = 5.0
#: A test that has only skipped gets no more runs than this.
_MAX_SKIPPED_RUNS = 3


class StressLimits(NamedTuple):
    """When to stop. `investigation.jsonl` stores it as an array, so the order of the fields is fixed."""

    #: For each test, including earlier sessions.
    max_runs: int | None
    max_seconds: float | None
    until_failure: bool


@dataclass
class Measurement:
    """The results of one test."""

    test: Test
    samples: list[Sample] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    #: The runs of the diagnosis, which are not in `samples`.
    diagnosis_run_count: int = 0

    @property
    def valid_samples(self) -> list[Sample]:
        """The samples without skips, which are no evidence about the failure rate."""
        return [sample for sample in self.samples if sample.outcome != Outcome.SKIP]

    @property
    def counts(self) -> Counts:
        return count_failures(self.valid_samples)

    @property
    def always_skips(self) -> bool:
        if len(self.samples) < _MAX_SKIPPED_RUNS:
            return False
        return all(sample.outcome == Outcome.SKIP for sample in self.samples)


class Stress:
    """`measurements` has the results so far, even if `measure_tests` raises an exception."""

    def __init__(self, investigation: Investigation, limits: StressLimits, with_diagnosis: bool) -> None:
        self.investigation = investigation
        self.measurements: dict[str, Measurement] = {}
        self._limits = limits
        self._with_diagnosis = with_diagnosis
        self._has_failure = False
        self._last_progress_time = 0.0

    @property
    def succeeded(self) -> bool:
        """Whether some run was counted, and there was no failure and no fault."""
        for measurement in self.measurements.values():
            preset_result = measurement.test.preset_result
            if measurement.counts.failures or (preset_result and preset_result.outcome in FAILING_OUTCOMES):
                return False
        has_runs = any(measurement.counts.runs for measurement in self.measurements.values())
        return has_runs and not self.list_unattributed_faults()

    def list_unattributed_faults(self) -> list[str]:
        """Return a message for each fault that is attributed to no run of the measured tests."""
        run = self.investigation.journal.run
        measured_names = self._index_by_stored_name().keys()
        messages = [result.message for _, result in run.iterate_fault_rows()]
        fatal_outcomes = {}
        for copy in run.planned_tests:
            name = get_original_name(copy)
            if name not in measured_names and (outcome := run.get_verdict(copy).outcome) in FATAL_OUTCOMES:
                fatal_outcomes[name] = outcome
        messages += [f"the earlier test {name} ended as {outcome}" for name, outcome in fatal_outcomes.items()]
        for loss in find_host_losses(run):
            is_attributed = len(loss.test_names) == 1 and loss.test_names[0] in measured_names
            if loss.sample.under_load and not is_attributed:
                messages.append(f"the machine went down while {format_name_list(loss.test_names)} ran")
        return messages

    def measure_tests(self) -> None:
        """Run the named tests until a limit is reached, and diagnose their failures."""
        investigation = self.investigation
        in_order = bool(investigation.parameters["in_order"])
        with investigation.create_driver(discover_all=in_order) as driver:
            discovered_tests = driver.discover_plan().tests
            for name in investigation.settings.tests:
                reject_case_name(name, discovered_tests)
            target_tests = discovered_tests
            predecessors = {}
            if in_order:
                target_tests = [find_named_test(name, discovered_tests) for name in investigation.settings.tests]
                predecessors = {test.name: list_predecessors(discovered_tests, test) for test in target_tests}
            self._load_measurements(target_tests)
            investigation.record_build([*target_tests, *max(predecessors.values(), key=len, default=[])])
            sampler = Sampler(investigation, driver)
            self._last_progress_time = start_time = time.monotonic()
            self._recover_failures(sampler)
            if in_order:
                self._run_sequences(sampler, predecessors)
                return
            sampler.run_requests(self._generate_requests(), self._record_sample)
            if self._with_diagnosis:
                self._diagnose_tests(sampler, driver.job_count, measured_seconds=time.monotonic() - start_time)

    def _run_sequences(self, sampler: Sampler, predecessors: dict[str, list[Test]]) -> None:
        """Make each run after its test's `predecessors`, which are keyed by test name."""
        use_workers = self.investigation.settings.isolation in ("auto", "bundle")
        for test, _ in self._generate_requests():
            seed = self.investigation.choose_seed()
            self._record_sample(test, sampler.run_sequence(predecessors[test.name], test, seed, use_workers))

    def _diagnose_tests(self, sampler: Sampler, job_count: int, measured_seconds: float) -> None:
        """Diagnose each test that has failed, with `job_count` slots and a budget based on `measured_seconds`."""
        for measurement in self.measurements.values():
            test = measurement.test
            # A diagnosis makes further runs, and a hazard must run only as often as the user asked.
            if not measurement.counts.failures or test.state is EntryState.HAZARD:
                continue
            self.investigation.show_message(f"{test.name}: {measurement.counts} failed. Diagnosing the failures.")
            max_runs = max(_MIN_DIAGNOSIS_RUNS, 2 * len(measurement.samples))
            budget = Budget(max_runs, max(_MIN_DIAGNOSIS_SECONDS, measured_seconds))
            run_rounds = partial(sampler.run_rounds, test, budget=budget)
            measurement.diagnosis = diagnose_failures(measurement.valid_samples, run_rounds, job_count)
            measurement.diagnosis_run_count = budget.spent_runs

    def _index_by_stored_name(self) -> dict[str, Measurement]:
        measurements = self.measurements.values()
        return {self.investigation.get_stored_name(measurement.test): measurement for measurement in measurements}

    def _load_measurements(self, tests: list[Test]) -> None:
        """Create a measurement for each of `tests`, with the samples of earlier sessions."""
        # Naming a directory or a file does not name the known faults in it.
        tests = [test for test in tests if not test.preset_result or test.state is EntryState.ACTIVE] or tests
        if all(test.preset_result for test in tests):
            require_runnable(tests[0])
        self.measurements = {test.name: Measurement(test) for test in tests}
        for note in self.investigation.get_notes("sample"):
            if note["test"] not in self.measurements:
                raise SetupError(f"{note['test']} is no longer among the tests. Start again without --resume.")
            superseded = None
            if note.get("corrects"):
                superseded = Sample(*note["corrects"])
            store_sample(self.measurements[note["test"]].samples, Sample(*note["sample"]), superseded)

    def _recover_failures(self, sampler: Sampler) -> None:
        """Record the failures that only the journal has: host losses, and faults attributed while the driver stopped.

        A test that has a failure in the notes gains only host losses, since its other runs may belong to a diagnosis.
        """
        measurements = self._index_by_stored_name()
        passing_names = {name for name, measurement in measurements.items() if not measurement.counts.failures}
        for name, sample in sampler.iterate_stored_failures():
            if name in passing_names:
                measurement = measurements[name]
                superseded = next((other for other in measurement.samples if other.log_path == sample.log_path), None)
                self._record_sample(measurement.test, sample, superseded)
        for loss in find_host_losses(self.investigation.journal.run):
            if len(loss.test_names) > 1 or loss.test_names[0] not in measurements:
                continue
            measurement = measurements[loss.test_names[0]]
            if not any(sample.failed and sample.log_path == loss.sample.log_path for sample in measurement.samples):
                self._record_sample(measurement.test, loss.sample)

    def _generate_requests(self) -> Iterator[RunRequest]:
        """Yield the tests round-robin, so that all have similar run counts when a time limit or a failure ends them."""
        max_runs, max_seconds, until_failure = self._limits
        time_budget = Budget(max_seconds=max_seconds)
        self._has_failure = any(measurement.counts.failures for measurement in self.measurements.values())
        started_counts = {
            name: len(measurement.samples)
            for name, measurement in self.measurements.items()
            if not measurement.test.preset_result
        }
        while started_counts:
            for name, started_count in list(started_counts.items()):
                if not time_budget.remaining_runs or (until_failure and self._has_failure):
                    return
                measurement = self.measurements[name]
                if measurement.always_skips or (max_runs is not None and started_count >= max_runs):
                    del started_counts[name]
                else:
                    started_counts[name] += 1
                    yield measurement.test, RunConditions()

    def _record_sample(self, test: Test, sample: Sample, superseded: Sample | None = None) -> None:
        """Store `sample` of `test`, instead of `superseded` if that is given, and show the progress periodically."""
        store_sample(self.measurements[test.name].samples, sample, superseded)
        self.investigation.write_note("sample", test=test.name, sample=sample, corrects=superseded)
        self._has_failure |= sample.failed
        if time.monotonic() - self._last_progress_time > _PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = time.monotonic()
            all_samples = [sample for measurement in self.measurements.values() for sample in measurement.samples]
            self.investigation.show_message(f"{count_failures(all_samples)} runs have failed so far.")
