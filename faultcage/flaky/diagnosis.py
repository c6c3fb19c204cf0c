"""Classifying the cause of an intermittent failure. This module does no I/O: a callback makes the further runs."""

import math
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple

from faultcage.flaky.budget import BudgetExhausted
from faultcage.flaky.rates import Counts, compute_increase_probability
from faultcage.flaky.samples import RoundPlanner, RunConditions, Sample, count_failures

_ERROR_TOLERANCE = 0.005
#: A condition is the cause only if it multiplies the failure rate by at least this.
_MIN_RATE_RATIO = 5
_MIN_SEED_REPEATS = 5
_MAX_SEED_REPEATS = 30
#: A test counts as always failing after this many failures and no pass.
_ALWAYS_FAILING_RUNS = 10


class FlakeKind(StrEnum):
    SEED = "seed"
    DEVICE = "device"
    LOAD = "load"
    RACE = "race"
    ALWAYS = "always"
    STUCK = "stuck"
    UNKNOWN = "unknown"


class Diagnosis(NamedTuple):
    kind: FlakeKind
    evidence: str
    #: A run that failed in the way described.
    example_failure: Sample


class _Comparison(NamedTuple):
    with_condition: Counts
    without_condition: Counts


#: Runs the rounds that a planner requests and returns their samples, or raises BudgetExhausted.
RoundRunner = Callable[[RoundPlanner], list[Sample]]


def diagnose_failures(samples: Sequence[Sample], run_rounds: RoundRunner, job_count: int) -> Diagnosis:
    """Classify the failures in `samples`, which has at least one. `run_rounds` can make `job_count` runs at once."""
    checker = _FlakeChecker(list(samples), run_rounds, job_count)
    try:
        diagnosis = checker.check_device() or checker.check_seed() or checker.check_load()
    except BudgetExhausted:
        return Diagnosis(FlakeKind.UNKNOWN, "too rare or too slow to classify in this many runs", checker.first_failure)
    evidence = "a race that no seed repeats: one seed both passed and failed"
    return diagnosis or Diagnosis(FlakeKind.RACE, evidence, checker.first_failure)


class _FlakeChecker:
    """Each `check_` method makes the runs that it needs, and returns a diagnosis if its condition is the cause."""

    def __init__(self, samples: list[Sample], run_rounds: RoundRunner, job_count: int) -> None:
        #: Only runs without a fixed seed, so that their rates are comparable.
        self._samples = samples
        self._run_rounds = run_rounds
        self._job_count = job_count
        self.first_failure = next(sample for sample in samples if sample.failed)

    def check_device(self) -> Diagnosis | None:
        devices = sorted({sample.device for sample in self._samples})
        if len(devices) < 2:
            return None
        worst_device = max(devices, key=lambda device: len(self._list_failures_on(device)))
        all_devices = [RunConditions(device=device) for device in devices]
        comparison = self._test_condition(
            lambda sample: sample.device == worst_device, all_devices, all_devices, _ERROR_TOLERANCE / len(devices)
        )
        if not comparison:
            return None
        evidence = (
            f"tied to device {worst_device}: {comparison.with_condition} failed there, "
            f"{comparison.without_condition} elsewhere"
        )
        return Diagnosis(FlakeKind.DEVICE, evidence, self._list_failures_on(worst_device)[0])

    def check_seed(self) -> Diagnosis | None:
        if _have_all_failed(self._samples):
            self._samples += self._run_until_pass(RunConditions(), _ALWAYS_FAILING_RUNS - len(self._samples))
        repeat_count = _compute_seed_repeat_count(count_failures(self._samples))
        if not _have_all_failed(self._run_until_pass(_build_repeat_conditions(self.first_failure), repeat_count)):
            return None

        first_pass = next((sample for sample in self._samples if not sample.failed), None)
        if first_pass is None:
            evidence = "not a flake: it failed every time, whatever the seed"
            if len({sample.seed for sample in self._samples}) == 1:
                evidence = "not a flake: it failed every time, with this seed"
            return Diagnosis(FlakeKind.ALWAYS, evidence, self.first_failure)

        passing_conditions = _build_repeat_conditions(first_pass)
        repeats = self._run_rounds(lambda samples: [passing_conditions] * (_MIN_SEED_REPEATS - len(samples)))
        if _have_all_failed(repeats):
            evidence = "it passed at first and now always fails, so some state may persist between runs"
            return Diagnosis(FlakeKind.STUCK, evidence, self.first_failure)
        if count_failures(repeats).failures:
            return None
        evidence = (
            f"fixed by the seed: seed {self.first_failure.seed} failed {repeat_count} of {repeat_count} repeats, "
            f"and seed {first_pass.seed} none of {len(repeats)}"
        )
        return Diagnosis(FlakeKind.SEED, evidence, self.first_failure)

    def check_load(self) -> Diagnosis | None:
        if not any(sample.failed and sample.under_load for sample in self._samples):
            return None
        concurrent_round = [RunConditions()] * self._job_count
        exclusive_round = [RunConditions(exclusive_host=True)]
        comparison = self._test_condition(
            lambda sample: sample.under_load, concurrent_round, exclusive_round, _ERROR_TOLERANCE
        )
        if not comparison:
            return None
        evidence = (
            f"only under load: {comparison.with_condition} failed beside other tests, "
            f"{comparison.without_condition} with the machine to itself"
        )
        return Diagnosis(FlakeKind.LOAD, evidence, self.first_failure)

    def _list_failures_on(self, device: str) -> list[Sample]:
        return [sample for sample in self._samples if sample.failed and sample.device == device]

    def _run_until_pass(self, conditions: RunConditions, max_runs: int) -> list[Sample]:
        """Run the test under `conditions` until it does not fail, at most `max_runs` times, and return the samples."""

        def plan_round(samples: list[Sample]) -> list[RunConditions]:
            if len(samples) < max_runs and _have_all_failed(samples):
                return [conditions]
            return []

        return self._run_rounds(plan_round)

    def _test_condition(
        self,
        has_condition: Callable[[Sample], bool],
        round_with: list[RunConditions],
        round_without: list[RunConditions],
        tolerance: float,
    ) -> _Comparison | None:
        """Return the counts with and without the condition `has_condition` if it causes the failure, or else None.

        `round_with` and `round_without` add samples to each side, until the error probability is below `tolerance`.
        """

        def plan_round(new_samples: list[Sample]) -> list[RunConditions]:
            comparison = _compare_rates(self._samples + new_samples, has_condition)
            if not comparison:
                return []
            if compute_increase_probability(comparison.without_condition, comparison.with_condition) >= 1 - tolerance:
                return []
            if comparison.without_condition.runs <= comparison.with_condition.runs:
                return round_without
            return round_with

        self._samples += self._run_rounds(plan_round)
        return _compare_rates(self._samples, has_condition)


def _compare_rates(samples: list[Sample], has_condition: Callable[[Sample], bool]) -> _Comparison | None:
    """Split the counts of `samples` by `has_condition`. Return None if the rates differ by too small a ratio."""
    counts_with = count_failures(filter(has_condition, samples))
    counts_without = count_failures(samples).subtract_counts(counts_with)
    if counts_with.failures * counts_without.runs < _MIN_RATE_RATIO * counts_without.failures * counts_with.runs:
        return None
    return _Comparison(counts_with, counts_without)


def _compute_seed_repeat_count(counts: Counts) -> int:
    """Return how often to repeat a seed so that a random failure at the rate of `counts` would not occur every time."""
    if counts.failures == counts.runs:
        return _MIN_SEED_REPEATS
    repeat_count = math.ceil(math.log(_ERROR_TOLERANCE) / math.log(counts.failures / counts.runs))
    return min(max(repeat_count, _MIN_SEED_REPEATS), _MAX_SEED_REPEATS)


def _have_all_failed(samples: list[Sample]) -> bool:
    return all(sample.failed for sample in samples)


def _build_repeat_conditions(sample: Sample) -> RunConditions:
    """Return the conditions that repeat `sample` with no other test running."""
    return RunConditions(sample.seed, sample.device, exclusive_host=True)
