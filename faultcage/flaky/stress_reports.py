"""The results of `stress`, as text and as JSON data."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from faultcage.flaky.diagnosis import FlakeKind
from faultcage.flaky.investigation import Investigation, JsonObject
from faultcage.flaky.rates import compute_interval
from faultcage.flaky.report_formatting import (
    MAX_LISTED_ITEMS,
    format_failure_rate,
    format_reproduction_command,
    format_sample_message,
)
from faultcage.flaky.samples import Sample
from faultcage.flaky.stress import Measurement, Stress
from faultcage.model.entries import EntryState
from faultcage.model.outcomes import Outcome
from faultcage.model.schema import to_mapping
from faultcage.util.text import format_relative_path

#: Failures whose messages differ only in numbers are grouped.
_NUMBER = re.compile(r"0x[0-9a-f]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?", re.I)
#: A known fault counts as fixed only if its failure rate is shown to be below this.
_MAX_FIXED_RATE = 0.05


def format_stress_report(stress: Stress, confidence: float, program: str) -> Iterator[str]:
    """Yield the report of `stress`, with intervals at the level `confidence` and commands that call `program`."""
    for measurement in stress.measurements.values():
        test = measurement.test
        if not measurement.counts.runs:
            yield f"{test.name}: {_explain_missing_runs(measurement)}"
            continue
        yield f"{test.name}: {format_failure_rate(measurement.counts, confidence)}"
        yield from _format_outcomes(measurement.samples)
        yield from _format_diagnosis(stress.investigation, measurement, program)
        if test.state is not EntryState.ACTIVE:
            yield f"    may it be uncommented? {_assess_known_fault(measurement, confidence)}"
    for message in stress.list_unattributed_faults():
        yield f"A fault is attributed to no run: {message}"
    yield f"Results: {format_relative_path(stress.investigation.run_directory)}"


def build_stress_json(stress: Stress, confidence: float) -> JsonObject:
    """Return the JSON output of `stress`, with intervals at the level `confidence`."""
    measurements = stress.measurements.values()
    return {
        "tests": [_build_measurement_json(measurement, confidence) for measurement in measurements],
        "confidence": confidence,
        "runs": sum(len(measurement.samples) for measurement in measurements),
        "unexplained": len(stress.list_unattributed_faults()),
        "folder": str(stress.investigation.run_directory),
    }


def _build_measurement_json(measurement: Measurement, confidence: float) -> JsonObject:
    diagnosis = measurement.diagnosis
    groups = _group_failures(measurement.samples)
    return {
        "test": measurement.test.name,
        **to_mapping(measurement.counts),
        "interval": compute_interval(measurement.counts, confidence),
        "kind": diagnosis and diagnosis.kind,
        "seed": diagnosis and diagnosis.example_failure.seed,
        "device": diagnosis and diagnosis.example_failure.device,
        "messages": [{"message": group[0].message, "count": len(group)} for group in groups],
    }


def _explain_missing_runs(measurement: Measurement) -> str:
    """Return why `measurement` has no counted run."""
    if measurement.samples:
        return f"skipped: {measurement.samples[0].message}"
    if measurement.test.preset_result:
        return f"not run: {measurement.test.preset_result.message}"
    return "not run: no run finished"


def _format_outcomes(samples: list[Sample]) -> Iterator[str]:
    """Yield lines for the `samples` that did not pass, with failures grouped by message."""
    other_outcomes = Counter(sample.outcome for sample in samples if not sample.failed)
    del other_outcomes[Outcome.PASS]
    if other_outcomes:
        yield "    other outcomes: " + ", ".join(f"{count} {outcome}" for outcome, count in other_outcomes.items())
    groups = _group_failures(samples)
    for group in groups[:MAX_LISTED_ITEMS]:
        example = group[0]
        yield f"    {len(group)} x {example.outcome}: {format_sample_message(example)}"
        yield f"        seed {example.seed}, log: {format_relative_path(Path(example.log_path))}"
    if len(groups) > MAX_LISTED_ITEMS:
        yield f"    ... and {len(groups) - MAX_LISTED_ITEMS} more messages"


def _format_diagnosis(investigation: Investigation, measurement: Measurement, program: str) -> Iterator[str]:
    """Yield the diagnosis of `measurement`, if any, and a command of `program` if one can repeat the failure."""
    diagnosis = measurement.diagnosis
    if not diagnosis:
        return
    yield f"    kind: {diagnosis.evidence} ({measurement.diagnosis_run_count} further runs)"
    test = measurement.test
    failure = diagnosis.example_failure
    if diagnosis.kind is FlakeKind.DEVICE:
        overrides = {"devices": failure.device}
        yield f"    try: {format_reproduction_command(investigation, test, failure, program, overrides)}"
    elif diagnosis.kind in (FlakeKind.SEED, FlakeKind.ALWAYS):
        yield f"    reproduce: {format_reproduction_command(investigation, test, failure, program, {})}"


def _group_failures(samples: list[Sample]) -> list[list[Sample]]:
    """Return the failures among `samples`, grouped by outcome and message, largest group first."""
    groups: defaultdict[tuple[str, str], list[Sample]] = defaultdict(list)
    for sample in samples:
        if sample.failed:
            groups[sample.outcome, _NUMBER.sub("#", sample.message)].append(sample)
    return sorted(groups.values(), key=len, reverse=True)


def _assess_known_fault(measurement: Measurement, confidence: float) -> str:
    """Return whether `measurement` shows at the level `confidence` that its known fault is fixed."""
    if measurement.counts.failures:
        return "No: it still fails."
    if any(sample.outcome != Outcome.PASS for sample in measurement.valid_samples):
        return "No: it does not fail, but it does not pass either."
    _, upper_bound = compute_interval(measurement.counts, confidence)
    if upper_bound > _MAX_FIXED_RATE:
        return f"Too few runs to say: the upper bound must be below {_MAX_FIXED_RATE:.0%}."
    return "Yes, unless its fault was rarer than that bound."
