"""The rows of a run's result table, and the exit status that follows from them."""

import json
from typing import Annotated, NamedTuple

from faultcage.model.outcomes import FAILING_OUTCOMES, Cause, Outcome
from faultcage.model.records import AttemptStarted, RerunReason, Test
from faultcage.model.schema import Key
from faultcage.state.run_state import RunState
from faultcage.state.verdicts import is_quarantined_failure

#: Attempts that were discarded for these reasons are left out of the `attempts` column.
_UNCOUNTED_REASONS = (
    RerunReason.INTERRUPTED,
    RerunReason.PROVISIONAL,
    RerunReason.FORK_CHECK,
    RerunReason.FALLBACK_CHECK,
)


class ResultRow(NamedTuple):
    """A row of `results.csv`."""

    #: The test's name. `(fault N)` is a fault that is attributed to no test.
    test: Annotated[str, Key("test")]
    #: One of the outcomes, such as `pass` or `crash`.
    outcome: Annotated[str, Key("outcome")]
    #: One of the causes, such as `memory_fault`, or empty.
    cause: Annotated[str, Key("cause")]
    #: The test's message, followed by the list's comment on it.
    reason: Annotated[str, Key("reason")]
    #: The number of attempts, including retries and reruns.
    attempts: Annotated[int, Key("attempts")]
    #: The duration, in seconds. For a test in a process of its own, it includes the shutdown of that process.
    duration_s: Annotated[float | None, Key("duration_s")]
    #: The exit status of the test's process, if the process ended with the test.
    exit_code: Annotated[int | None, Key("exit_code")]
    #: The name of the signal that killed the process.
    signal: Annotated[str, Key("signal")]
    #: The number of assertions, if the framework counts them.
    asserts: Annotated[int | None, Key("asserts")]
    #: The random seed.
    seed: Annotated[int, Key("seed")]
    #: What ran the test, such as `python`, `th` or `embedded`.
    runtime: Annotated[str, Key("runtime")]
    #: How the test was isolated: one of the values of `--isolation`.
    isolation: Annotated[str, Key("isolation")]
    #: The test's devices, or `cpu`, or `unpinned` if none was detected or named.
    device: Annotated[str, Key("device")]
    #: The name of the host or the cluster node.
    host: Annotated[str, Key("host")]
    #: The path of the log, relative to the run directory.
    log: Annotated[str, Key("log")]
    #: The backend, such as `cuda` or `cpu`.
    backend: Annotated[str, Key("backend")]
    #: The id of the failure group, for a failing or `flaky` row and for one that the entry option `xfail` covers.
    group: Annotated[str, Key("group")] = ""
    #: The name of the kernel that faulted, if the output or the sanitizer gives it.
    kernel: Annotated[str, Key("kernel")] = ""
    #: The peak of device memory, in MiB, if it was measured.
    device_memory_mb: Annotated[int | None, Key("device_memory_mb")] = None
    #: The peak resident size of its largest process, in MiB.
    host_memory_mb: Annotated[int | None, Key("host_memory_mb")] = None
    #: A JSON object of the values from pytest's `record_property` or googletest's `RecordProperty`, or empty.
    #: A native batch that crashes loses those of its cases.
    properties: Annotated[str, Key("properties")] = ""

    @property
    def fails_run(self) -> bool:
        return self.outcome in FAILING_OUTCOMES and self.cause != Cause.QUARANTINED


def build_rows(run: RunState) -> list[ResultRow]:
    """Return a row for each test of `run`."""
    # The row of a test that never ran names the run's own isolation, devices and host.
    host = run.sessions[-1].host if run.sessions else ""
    default_start = AttemptStarted(-1, -1, 0, host, run.device, run.header.settings.isolation, "")
    return [_build_row(run, test, default_start) for test in run.tests]


def _build_row(run: RunState, test: Test, default_start: AttemptStarted) -> ResultRow:
    """Return the row of `test` in `run`. A test that was never started gets `default_start`."""
    verdict = run.get_verdict(test)
    result = verdict.result
    start = verdict.start or default_start
    message = result.message
    if verdict.outcome is Outcome.XPASS:
        message = "passed, though expected to fail"
    cause = ""
    if result.cause:
        cause = result.cause.value
    elif is_quarantined_failure(test, verdict):
        cause = Cause.QUARANTINED.value
    attempt_count = sum(
        attempt.start is start or (attempt.finish is not None and attempt.rerun_reason not in _UNCOUNTED_REASONS)
        for attempt in run.get_attempts(test)
    )
    properties = ""
    if result.properties:
        properties = json.dumps(result.properties, ensure_ascii=False)
    return ResultRow(
        test.name,
        verdict.outcome.value,
        cause,
        "; ".join(filter(None, (message, test.reason))),
        attempt_count,
        round(result.duration, 4) if verdict.start or run.junit_sources else None,
        result.exit_code,
        result.signal,
        result.assertion_count,
        test.seed,
        test.runtime,
        start.isolation,
        start.device,
        start.host,
        result.log_path,
        run.backend,
        kernel=result.kernel_name,
        device_memory_mb=result.device_memory_mb,
        host_memory_mb=result.host_memory_mb,
        properties=properties,
    )


def compute_exit_status(rows: list[ResultRow], requires_a_pass: bool) -> int:
    """Return the exit status for `rows`. With `requires_a_pass`, a run in which no test passed fails."""
    outcomes = {row.outcome for row in rows}
    if not outcomes:
        return 2
    if any(row.fails_run for row in rows):
        return 1
    return int(requires_a_pass and not outcomes & {Outcome.PASS, Outcome.FLAKY})
