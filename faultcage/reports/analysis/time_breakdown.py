"""Where the time of a slow run went, and which option would save the most."""

from collections import Counter
from typing import NamedTuple

from faultcage.adapters.registry import get_entry_parser
from faultcage.model.records import AttemptFinished, AttemptStarted
from faultcage.state.run_state import RunState

_MIN_RUN_SECONDS = 20
#: On a GPU, a shorter test spends much of its time creating its context, which cannot be measured separately.
_SHORT_TEST_SECONDS = 1.0

type _FinishedAttempts = list[tuple[AttemptStarted, AttemptFinished]]


class _PhaseSeconds(NamedTuple):
    """The time that all jobs together spent in each phase."""

    loading: float
    tests: float
    shutdown: float
    probes: float


def format_time_breakdown(run: RunState) -> list[str]:
    """Return one line with each phase's share of the jobs' busy time in `run`, or no line if the run was quick."""
    attempts = [(attempt.start, attempt.finish) for attempt in run.attempts.values() if attempt.finish]
    if not attempts:
        return []
    elapsed_seconds = max(finish.time for _, finish in attempts) - run.sessions[-1].time
    if elapsed_seconds < _MIN_RUN_SECONDS:
        return []
    seconds = _measure_phases(run, attempts)
    total_seconds = sum(seconds) or 1
    shares = ", ".join(f"{phase} {value / total_seconds:.0%}" for phase, value in seconds._asdict().items())
    advice = _suggest_cheaper_settings(run, attempts, seconds) or _suggest_parallelism(run, attempts, elapsed_seconds)
    return [f"Time breakdown: {shares}. {advice}".rstrip()]


def _measure_phases(run: RunState, attempts: _FinishedAttempts) -> _PhaseSeconds:
    # The tests of a batch all start and end together, so the set counts their interval once.
    intervals = {(start.host, start.bundle_id or start.id, start.time, finish.time) for start, finish in attempts}
    busy_seconds = sum(end_time - start_time for _, _, start_time, end_time in intervals)
    shutdown_seconds = sum(finish.shutdown_seconds for _, finish in attempts)
    test_seconds = 0.0
    for start, finish in attempts:
        test_seconds += finish.result.duration
        # The duration includes the shutdown only for the first test of a process.
        if start.bundle_id in (None, start.id):
            test_seconds -= finish.shutdown_seconds
    loading_seconds = max(busy_seconds - test_seconds - shutdown_seconds, 0)
    return _PhaseSeconds(loading_seconds, test_seconds, shutdown_seconds, run.probe_seconds)


def _count_started_tests(attempts: _FinishedAttempts) -> int:
    return len({start.test_index for start, _ in attempts})


def _is_gpu_run(run: RunState) -> bool:
    return run.backend not in ("", "cpu")


def _suggest_cheaper_settings(run: RunState, attempts: _FinishedAttempts, seconds: _PhaseSeconds) -> str:
    """Return advice about a setting of `run` that costs much of the `seconds` of its `attempts`, or ""."""
    settings = run.header.settings
    process_overhead_seconds = seconds.loading + seconds.shutdown
    if settings.health and seconds.probes > max(process_overhead_seconds, seconds.tests):
        return "A quicker --health would help most."
    # With a job for each test, nothing could be shared between tests.
    if _count_started_tests(attempts) <= run.sessions[-1].job_count:
        return ""
    if settings.wrap or settings.sanitize:
        return "Fewer tests under the checker would help most, as with --failed or -k."
    if settings.isolation == "cold" and seconds.loading > seconds.tests:
        return "Leaving out --isolation cold would help most."
    if settings.isolation == "process" and _can_reuse_workers(run):
        if process_overhead_seconds > seconds.tests:
            return "--isolation auto, which reuses processes, would help most."
        if _is_gpu_run(run) and seconds.tests / len(attempts) < _SHORT_TEST_SECONDS:
            return "Each test's time includes creating its context, so --isolation auto would help most."
    return ""


def _can_reuse_workers(run: RunState) -> bool:
    """Return True if `--isolation auto` would run the most common kind of test in `run` in reusable workers."""
    kind_counts = Counter(test.kind for test in run.planned_tests if test.kind)
    if not kind_counts:
        return False
    [(kind, _)] = kind_counts.most_common(1)
    return kind != "torch7" and not get_entry_parser(kind).has_commands


def _suggest_parallelism(run: RunState, attempts: _FinishedAttempts, elapsed_seconds: float) -> str:
    """Return advice on running `attempts`, which took `elapsed_seconds`, in parallel. Return "" if none applies."""
    session = run.sessions[-1]
    test_count = _count_started_tests(attempts)
    if test_count == 1:
        return ""
    longest_start, longest_finish = max(attempts, key=lambda attempt: attempt[1].result.duration)
    longest_seconds = longest_finish.result.duration
    # No number of jobs makes a run shorter than its longest test.
    if longest_seconds > elapsed_seconds / 2:
        return f"The longest test, {run.planned_tests[longest_start.test_index].name}, took {longest_seconds:.0f} s."
    if test_count <= session.job_count:
        return ""
    if _is_gpu_run(run) and session.job_count <= len(session.devices):
        return "--per-device N would help most, if these tests can share a device."
    if session.job_count == 1:
        return "-j N would help most, if these tests can run side by side."
    return "More machines would help most, with --shard or --cluster."
