"""Time a runner on a workload, and compare its outcomes with the expected ones."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runners import Faultcage, Outcomes, Runner
from timing import time_command


class BenchmarkError(Exception):
    """A workload cannot be measured."""


@dataclass(frozen=True)
class Workload:
    """Tests that every one of `runners` runs in `cwd` with `environment`."""

    name: str
    cwd: Path
    environment: dict[str, str]
    runners: Sequence[Runner] = ()
    expected_outcomes: Outcomes = field(default_factory=dict)
    #: The name of another workload. The report divides each runner's time by its time on that one.
    baseline_name: str | None = None


@dataclass(frozen=True)
class Measurement:
    runner_name: str
    job_count: int | None
    seconds: float
    peak_memory_mb: float
    exit_status: int
    timed_out: bool
    outcomes: Outcomes
    #: It has the command's output, in output.log, and the runner's own result files.
    output_directory: Path


def measure_runner(
    runner: Runner, workload: Workload, job_count: int | None, timeout_seconds: float, work_directory: Path
) -> Measurement:
    """Run `workload` once with `runner` and `job_count` jobs, in a new output directory under `work_directory`."""
    output_directory = Path(tempfile.mkdtemp(prefix=f"{runner.name}-", dir=work_directory))
    argv = runner.prepare_command(output_directory, job_count or 1)
    result = time_command(argv, workload.cwd, output_directory / "output.log", timeout_seconds, workload.environment)
    return Measurement(
        runner_name=runner.name,
        job_count=job_count,
        seconds=result.seconds,
        peak_memory_mb=result.peak_memory_mb,
        exit_status=result.exit_status,
        timed_out=result.timed_out,
        outcomes=runner.read_outcomes(output_directory, result.output),
        output_directory=output_directory,
    )


def measure_reference(
    runner: Runner, workload: Workload, job_count: int | None, timeout_seconds: float, work_directory: Path
) -> Measurement:
    """Call `measure_runner` for the suite's own runner. Raise BenchmarkError unless the run can be a reference."""
    reference = measure_runner(runner, workload, job_count, timeout_seconds, work_directory)
    if reference.timed_out:
        reason = f"exceeded --timeout={timeout_seconds:g}"
    elif reference.exit_status < 0:
        reason = f"was killed by signal {-reference.exit_status}"
    elif "pass" not in reference.outcomes.values():
        reason = "passed no test"
    else:
        return reference
    log_tail = (reference.output_directory / "output.log").read_text(errors="replace")[-2000:]
    raise BenchmarkError(f"The reference run of {workload.name!r} with {runner.name} {reason}:\n{log_tail}")


def get_sort_key(measurement: Measurement) -> tuple[bool, float]:
    """Return a key that orders finished runs by time, and after them timed-out runs by most tests finished."""
    if measurement.timed_out:
        return True, -len(measurement.outcomes)
    return False, measurement.seconds


def find_wrong_outcomes(measurement: Measurement, expected_outcomes: Outcomes) -> dict[str, tuple[str, str]]:
    """Return the expected and actual outcome of each test for which `measurement` differs from `expected_outcomes`.

    A test without an outcome is wrong, unless the benchmark's timeout stopped the runner.
    """
    wrong_outcomes = {}
    for test_id in sorted(expected_outcomes.keys() | measurement.outcomes.keys()):
        expected = expected_outcomes.get(test_id, "absent")
        actual = measurement.outcomes.get(test_id, "absent")
        if measurement.runner_name != Faultcage.name and expected in ("crash", "gpu_fault"):
            expected = "fail"
        if measurement.timed_out and actual == "absent":
            continue
        if actual != expected:
            wrong_outcomes[test_id] = (expected, actual)
    return wrong_outcomes
