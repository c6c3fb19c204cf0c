"""Notes about a run as a whole, which every report shows beside its rows."""

from collections.abc import Iterator

from faultcage.model.entries import EntryState
from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import DeviceChange, DeviceEvent, FaultSource, FaultStatus, RerunReason, Test
from faultcage.policy.lost_attempts import find_unattributed_events
from faultcage.reports.analysis.time_breakdown import format_time_breakdown
from faultcage.results.rows import build_rows
from faultcage.results.table import lacks_closing_checks
from faultcage.state.run_state import RunState
from faultcage.state.verdicts import is_quarantined_failure
from faultcage.util.text import format_count, format_name_list, format_relative_path, quote_shell_argument

_MAX_NAMES_IN_NOTE = 100
_MAX_BISECT_COMMANDS = 3


def build_run_notes(run: RunState, program: str = "runtests") -> list[str]:
    """Return the notes about `run`, one line each. A command in a note starts with `program`."""
    return [
        *run.notes,
        *_describe_missing_closing_checks(run),
        *_describe_device_changes(run),
        *_describe_unattributed_kernel_faults(run),
        *_describe_oom_kills(run),
        *_describe_disabled_forks(run),
        *_describe_known_faults(run),
        *_describe_quarantined_failures(run),
        *_describe_order_dependent_tests(run, program),
        *_describe_uninitialized_memory(run),
        *format_time_breakdown(run),
    ]


def format_results_option(run: RunState) -> str:
    """Return the `--results` option that selects the parent of `run`, after a space. Return "" for the default."""
    results_directory = format_relative_path(run.directory.parent)
    if results_directory == "results":
        return ""
    return f" --results {quote_shell_argument(results_directory)}"


def _describe_missing_closing_checks(run: RunState) -> Iterator[str]:
    if not run.is_planned or run.is_finished or run.header.is_investigation:
        return
    if lacks_closing_checks(run, build_rows(run)):
        yield "The run has yet to make its last probes and reruns, so it has not passed."


def _describe_device_changes(run: RunState) -> Iterator[str]:
    hosts = {event.host for event in run.device_events}
    for session in run.sessions:
        hosts.update(session.node_boot_ids or ())
    for event in run.device_events:
        if event.event not in (DeviceChange.RETIRED, DeviceChange.RECOVERED) or _is_retirement_obsolete(run, event):
            continue
        device = event.device
        if len(hosts) > 1:
            device += f" of {event.host}"
        if event.detail:
            yield f"Device {device} was {event.event}: {event.detail}"
        else:
            yield f"Device {device} was {event.event}."


def _is_retirement_obsolete(run: RunState, event: DeviceEvent) -> bool:
    """Return True if `event` retired a device that `run` used again. A resumed run probes every device anew."""
    if event.event != DeviceChange.RETIRED or len(run.sessions) < 2:
        return False
    later_starts = (attempt.start for attempt in run.attempts.values() if attempt.start.time > event.time)
    return any(start.host == event.host and event.device in start.device.split(",") for start in later_starts)


def _describe_unattributed_kernel_faults(run: RunState) -> Iterator[str]:
    faults = [
        fault for fault in run.faults.values() if fault.source is FaultSource.KERNEL_LOG and not fault.is_detail_line
    ]
    if foreign_lines := [fault.result.kernel_log_lines for fault in faults if fault.status is FaultStatus.FOREIGN]:
        yield f"The kernel log has {format_count(len(foreign_lines), 'fault')} of another program: {foreign_lines[0]}"
    if not faults and (events := find_unattributed_events(run)):
        yield f"The kernel log has {format_count(len(events), 'fault')} attributed to no test: {events[0].detail}"


def _describe_oom_kills(run: RunState) -> Iterator[str]:
    attempts = (attempt for attempt in run.attempts.values() if attempt.rerun_reason is RerunReason.OOM_KILLED)
    if names := list(dict.fromkeys(run.planned_tests[attempt.start.test_index].name for attempt in attempts)):
        name_list = format_name_list(names, _MAX_NAMES_IN_NOTE)
        yield f"The OOM killer ended {name_list}. Only a rerun alone on the host counts; a lower --jobs may avoid it."


def _describe_disabled_forks(run: RunState) -> Iterator[str]:
    for file, test_index in run.fork_disabled_files.items():
        yield f"{file} starts cold from now on: {run.planned_tests[test_index].name} failed only when it was forked."


def _describe_known_faults(run: RunState) -> Iterator[str]:
    started_tests = [
        test for test in run.planned_tests if test.state is not EntryState.ACTIVE and run.get_attempts(test)
    ]
    if not started_tests:
        return
    passed_names = [test.name for test in started_tests if run.get_verdict(test).outcome is Outcome.PASS]
    name_list = format_name_list(passed_names, _MAX_NAMES_IN_NOTE) or "none"
    yield f"Known faults that now pass: {name_list} ({len(passed_names)} of {len(started_tests)} tried)."


def _describe_quarantined_failures(run: RunState) -> Iterator[str]:
    quarantined_tests = (test for test in run.planned_tests if test.options.quarantine)
    if names := [test.name for test in quarantined_tests if is_quarantined_failure(test, run.get_verdict(test))]:
        yield f"Failed in quarantine, which does not fail the run: {format_name_list(names, _MAX_NAMES_IN_NOTE)}."


def _describe_order_dependent_tests(run: RunState, program: str) -> Iterator[str]:
    names = [test.name for test in run.planned_tests if _is_order_dependent(run, test)]
    if not names:
        return
    yield f"Failed only after other tests in the same process: {format_name_list(names, _MAX_NAMES_IN_NOTE)}."
    for name in names[:_MAX_BISECT_COMMANDS]:
        command = f"{program} bisect order {quote_shell_argument(name)}{format_results_option(run)}"
        yield f"To find the tests that make it fail: {command}"


def _describe_uninitialized_memory(run: RunState) -> Iterator[str]:
    rerun_tests = (test for test in run.planned_tests if len(run.get_attempts(test)) > 1)
    if names := [test.name for test in rerun_tests if run.get_verdict(test).result.cause is Cause.UNINITIALIZED_MEMORY]:
        yield (
            "Read memory before writing it (uninitialized_memory), and fail with --poison, which fills new memory "
            f"with NaN: {format_name_list(names, _MAX_NAMES_IN_NOTE)}."
        )


def _is_order_dependent(run: RunState, test: Test) -> bool:
    """Return True if `test` passed in `run`, and failed only after other tests had run in its process."""
    attempts = run.get_attempts(test)
    if len(attempts) < 2:
        return False
    verdict = run.get_verdict(test)
    if verdict.result.cause is Cause.ORDER_DEPENDENT:
        return True
    # Journals of formats 1 and 2 have no attempts that give this cause.
    failures = [attempt for attempt in attempts if attempt.failed]
    has_passed = verdict.outcome in (Outcome.PASS, Outcome.FLAKY)
    return has_passed and bool(failures) and all(attempt.failed_after_predecessors for attempt in failures)
