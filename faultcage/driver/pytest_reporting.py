"""Letting pytest's plugins write their files once, for the whole run.

A *report session* is a pytest session in the user's interpreter that only receives each test's final result.
"""

import contextlib
import json
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from faultcage.adapters.interface import RunContext
from faultcage.adapters.python.records import PYTEST_DIRECTORY, read_pytest_records
from faultcage.agent.job import LOG_FILE_PREFIX, ORIGINAL_PATH_FILE, SESSION_FILES_DIRECTORY
from faultcage.driver.host.executor import HostExecutor
from faultcage.model.launch import ProcessExit, Step
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Note, Plan, Result, Test
from faultcage.policy.messages import AuxiliaryTask, ResourceRequirements
from faultcage.process.signals import Interrupted
from faultcage.process.stop_conditions import RunStopped
from faultcage.process.supervisor_client import SupervisorClient
from faultcage.results.journal import Journal
from faultcage.results.rows import ResultRow, build_rows
from faultcage.results.store import LOGS
from faultcage.results.table import save_table
from faultcage.state.run_state import RunState
from faultcage.util.secrets import mask_secrets
from faultcage.util.text import format_name_list, format_relative_path, get_last_line

#: Writing a report on a large project takes longer than the timeout of a test may allow.
_MIN_TIMEOUT_SECONDS = 600.0
_STOPPED_RUN_TIMEOUT_SECONDS = 30.0

type TaskRunner = Callable[[AuxiliaryTask], ProcessExit | None]


def write_pytest_reports(host: HostExecutor, journal: Journal, run_task: TaskRunner) -> None:
    """Run the report sessions of the run of `journal` on `host`, each through `run_task`, and record their results."""
    run = journal.run
    copies_by_path = _find_session_file_copies(run.directory)
    try:
        for number, test in enumerate(_select_representative_tests(run, bool(copies_by_path)), start=1):
            log_path = host.steps.format_log_path("pytest", number)
            process_exit = _run_report_session(host.context, run, test, log_path, run_task)
            _record_session_result(journal, process_exit or ProcessExit(error_message="no device is left"), log_path)
    finally:
        _mask_plugin_output(run.directory)
    if overwritten_paths := [path for path, copies in copies_by_path.items() if len(copies) > 1]:
        names = [format_relative_path(path, host.context.cwd) for path in sorted(overwritten_paths)]
        location = f"{PYTEST_DIRECTORY}/*/{SESSION_FILES_DIRECTORY}/"
        message = (
            f"Several pytest processes wrote {format_name_list(names, 3)}. The run keeps each version in {location}."
        )
        journal.write_records(Note(message))


def write_stopped_run_reports(host: HostExecutor, journal: Journal, error: object) -> None:
    """Call `write_pytest_reports` for the closed `host`, if `error` stands for `--max-time` or SIGTERM."""
    run = journal.run
    is_terminated = isinstance(error, Interrupted) and error.signal_number == signal.SIGTERM
    with contextlib.suppress(OSError):  # `error` is the one to report.
        if (is_terminated or isinstance(error, RunStopped)) and _select_representative_tests(run, True):
            save_table(run)  # A CI server follows SIGTERM with SIGKILL.
            write_pytest_reports(host, journal, partial(_run_task_without_device, host))
        else:
            _mask_plugin_output(run.directory)


def _run_task_without_device(host: HostExecutor, task: AuxiliaryTask) -> ProcessExit:
    """Run `task` under a supervisor of its own, since `host` has released its supervisors and its devices."""
    step = host.steps.build_task_step(task, ())._replace(timeout_seconds=_STOPPED_RUN_TIMEOUT_SECONDS)
    supervisor = SupervisorClient(())
    try:
        supervisor.send_step(step)
        is_readable, _, _ = select.select([supervisor], [], [], supervisor.deadline - time.monotonic())
        return supervisor.receive_exit(overdue=not is_readable)
    finally:
        supervisor.close()


def _select_representative_tests(run: RunState, has_session_files: bool) -> list[Test]:
    """Return one test of `run` for each report session. A conftest needs one only if the run `has_session_files`."""
    tests_by_key: dict[tuple[str, ...], Test] = {}
    for test in run.planned_tests:
        session = (test.hints or {}).get("report_session")
        if session and (session["required"] or has_session_files):
            tests_by_key.setdefault((session["directory"], session["root"], *session["options"]), test)
    return list(tests_by_key.values())


def _run_report_session(
    context: RunContext, run: RunState, test: Test, log_path: str, run_task: TaskRunner
) -> ProcessExit | None:
    """Run the report session of `test` with `run_task`, and return its exit. `log_path` receives its output."""
    from faultcage.adapters.python.launches import LaunchBuilder

    results_path = run.directory / PYTEST_DIRECTORY / "results.jsonl"
    results_path.parent.mkdir(exist_ok=True)
    try:
        with open(results_path, "w", encoding="utf-8") as results_file:
            for result in _build_results(context, run, test.options.dir):
                print(json.dumps(result), file=results_file)
        launch = LaunchBuilder(context).build_report_launch(test, str(results_path))
        step = Step(launch, b"{}", log_path, max(context.settings.timeout, _MIN_TIMEOUT_SECONDS))
        # A conftest may open a device.
        return run_task(AuxiliaryTask(step, ResourceRequirements(0, 1)))
    finally:
        results_path.unlink(missing_ok=True)


def _build_results(context: RunContext, run: RunState, working_directory: str) -> Iterator[dict[str, Any]]:
    """Yield the final result of each Python test of `run` in `working_directory`, and of each row without a test."""
    rows = build_rows(run)
    records = read_pytest_records(run.directory, {os.path.basename(row.log) for row in rows})
    for test, row in zip(run.tests, rows, strict=True):
        if test.kind == "python" and os.path.normpath(test.options.dir) == os.path.normpath(working_directory):
            file_name, _, test_id = test.target.partition("::")
            file = str(context.cwd / os.path.expanduser(file_name))
        elif not test.kind and test.name != _get_failure_row_name(run):
            file, test_id = "", test.name
        else:
            continue
        suffix = ""
        if test.options.name:
            suffix = f"[{test.options.name}]"  # Another entry may run the same test.
        yield {
            "file": file,
            "id": mask_secrets(test_id),
            "suffix": suffix,
            "status": _get_pytest_status(row),
            "message": ": ".join(filter(None, (row.outcome, row.reason))),
            "duration": row.duration_s or 0,
            "log": str(run.directory / row.log),
            "properties": run.get_verdict(test).result.properties or {},
            "record": records.get(os.path.basename(row.log)),
        }


def _get_pytest_status(row: ResultRow) -> str:
    """Return the outcome of a pytest report that stands for `row`."""
    if row.fails_run:
        return "failed"
    if row.outcome in (Outcome.PASS, Outcome.FLAKY):
        return "passed"
    return "skipped"


def _record_session_result(journal: Journal, process_exit: ProcessExit, log_path: str) -> None:
    """Write to `journal` the coverage and any failure of the report session with `process_exit` and `log_path`."""
    run = journal.run
    reply = process_exit.reply or {}
    log_name = f"{LOGS}/{os.path.basename(log_path)}"
    # What a part of the tests covers is no verdict on the run, which `--resume` can complete.
    is_complete = all(run.get_verdict(test).outcome is not Outcome.NOT_RUN for test in run.planned_tests)
    if "coverage" in reply and is_complete:
        journal.write_records(Note(f"Total coverage is {reply['coverage']}%. pytest's report is in {log_name}."))
    if not reply.get("finished"):
        reason = process_exit.error_message or reply.get("message") or get_last_line(process_exit.output)
        failure = Result(Outcome.ERROR, message=f"pytest's plugins could not write their reports: {reason}")
    elif "unmet_coverage" in reply and is_complete:
        message = (
            f"the total coverage of {reply['coverage']}% is less than --cov-fail-under={reply['unmet_coverage']:g}"
        )
        failure = Result(Outcome.FAIL, message=message)
    else:
        return
    failure.log_path = log_name
    row_name = _get_failure_row_name(run)
    if not is_complete:
        journal.write_records(Note(f"When the run stopped, {failure.message}."))
    elif all(test.name != row_name for test in run.planned_tests):
        journal.write_records(Plan([Test(row_name, "", "", runtime="python", preset_result=failure)]))


def _get_failure_row_name(run: RunState) -> str:
    """Return the name of the row for a failed report session of `run`. The rows of a merge must have distinct names."""
    if shard := run.header.settings.shard:
        return f"(pytest's reports, shard {shard[0]})"
    return "(pytest's reports)"


def _find_session_file_copies(run_directory: Path) -> dict[Path, set[int]]:
    """Return a hash of each distinct version that `run_directory` has of a session's file, by the file's own path."""
    copies_by_path = {}
    for marker in (run_directory / PYTEST_DIRECTORY).glob(f"*/{SESSION_FILES_DIRECTORY}/*/{ORIGINAL_PATH_FILE}"):
        copies = [path for path in marker.parent.iterdir() if path != marker]
        copies_by_path[Path(os.fsdecode(marker.read_bytes()))] = {hash(path.read_bytes()) for path in copies}
    return copies_by_path


def _mask_plugin_output(run_directory: Path) -> None:
    """Mask the secrets in the files that test processes have stored in `run_directory`."""
    for pattern in (f"*/{SESSION_FILES_DIRECTORY}/*/*", f"*/{LOG_FILE_PREFIX}*"):
        for path in (run_directory / PYTEST_DIRECTORY).glob(pattern):
            text = path.read_bytes().decode(errors="surrogateescape")
            if (masked_text := mask_secrets(text)) != text:
                path.write_bytes(masked_text.encode(errors="surrogateescape"))
