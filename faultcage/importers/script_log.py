"""Importing the saved output of a script of `th` commands as a run."""

import hashlib
import re
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from faultcage.adapters.torch7 import TORCH7
from faultcage.devices.signatures import Signatures
from faultcage.driver.recording import create_run_journal
from faultcage.importers.files import read_text_file
from faultcage.importers.tester_output import LoggedAttempt, parse_attempts
from faultcage.importers.tester_processes import normalize_log
from faultcage.lists.files import find_list, read_list
from faultcage.lists.parser import parse_list
from faultcage.model.entries import Entry, EntryState
from faultcage.model.outcomes import Outcome
from faultcage.model.records import (
    AttemptFinished,
    AttemptStarted,
    Note,
    Plan,
    Result,
    RunHeader,
    Session,
    SessionEnded,
    Test,
    format_device_label,
)
from faultcage.model.settings import RunSettings
from faultcage.results.journal import Journal, read_header, read_run
from faultcage.results.store import LOGS, list_run_directories, mark_latest
from faultcage.results.stored_secrets import SecretRedactor
from faultcage.results.table import save_table
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.files import replace_file, restrict_read_access
from faultcage.util.limits import LOG_LIMITS
from faultcage.util.secrets import mask_secrets

#: The list name of runs that are imported without a list, so that they share one history.
_DEFAULT_LIST_NAME = "imported-logs"
#: A test that ran several times gets the first of these outcomes that it had.
_OUTCOMES_BY_SEVERITY = (
    *(Outcome.GPU_FAULT, Outcome.CRASH, Outcome.ERROR, Outcome.FAIL),
    *(Outcome.NO_ASSERTS, Outcome.PASS, Outcome.SKIP, Outcome.NOT_RUN),
)
_LIMITATIONS_NOTE = (
    "A log has no exit statuses or durations. A crash after the summary line is detected only if the shell's "
    "standard error was saved too."
)

type _AttemptsByTest = dict[str, list[LoggedAttempt]]


def import_log(
    log_path: Path, results_directory: Path, list_name: str | None, backend: str, timestamp: float | None
) -> RunState:
    """Record the log `log_path` as a run on `backend` in `results_directory`, and return the run.

    `list_name` gives the known faults and the expected tests. `timestamp` defaults to the log's modification time.
    """
    log_text = normalize_log(read_text_file(log_path, LOG_LIMITS, newline=""))
    attempts_by_test = _group_attempts(log_path, log_text)
    if timestamp is None:
        timestamp = log_path.stat().st_mtime
    header = _create_header(list_name, timestamp)
    tests = _plan_tests(parse_list(header.list_text, str(list_name), Path.cwd()), attempts_by_test)
    if list_name and all(test.preset_result or not test.line for test in tests):
        raise SetupError(f"{log_path} has none of the tests of --list {list_name}.")
    # Stored runs are searched for this exact text, so its wording must not change.
    digest = hashlib.sha256(log_text.encode()).hexdigest()[:16]
    digest_note = f"Imported from a log, whose text has the digest {digest}."
    existing_headers = _read_existing_headers(results_directory)
    if duplicate_directory := _find_duplicate_run(existing_headers, header, digest_note, backend):
        raise SetupError(f"{log_path} has been imported already, as {duplicate_directory}.")

    with closing(create_run_journal(header, results_directory, timestamp)) as journal:
        run = journal.run
        restrict_read_access(run.directory, log_path)
        replace_file(run.directory / LOGS / "whole.log", mask_secrets(log_text).encode())
        journal.write_records(
            Session(timestamp, "", "", backend), Note(digest_note), Note(_LIMITATIONS_NOTE), Plan(tests)
        )
        _write_attempts(journal, tests, attempts_by_test, backend)
        journal.write_records(SessionEnded(timestamp))
        journal.sync_to_disk()
    save_table(run)
    if all(existing_header.created <= timestamp for existing_header in existing_headers.values()):
        mark_latest(run.directory)
    return run


def _create_header(list_name: str | None, timestamp: float) -> RunHeader:
    """Create the journal header for a run of the list `list_name` at `timestamp`."""
    cwd = Path.cwd()
    list_path = cwd / _DEFAULT_LIST_NAME
    list_text = ""
    if list_name:
        list_path = find_list(list_name, cwd)
        list_text = read_list(list_path)
    settings = RunSettings((list_name or _DEFAULT_LIST_NAME,), isolation="cold")
    return RunHeader(timestamp, str(cwd), str(list_path), list_text, settings)


def _read_existing_headers(results_directory: Path) -> dict[Path, RunHeader]:
    """Return the header of each readable run in `results_directory`, by run directory."""
    headers = {}
    for run_directory in list_run_directories(results_directory):
        with suppress(SetupError, OSError):
            headers[run_directory] = read_header(run_directory)
    return headers


def _find_duplicate_run(
    existing_headers: dict[Path, RunHeader], header: RunHeader, digest_note: str, backend: str
) -> Path | None:
    """Return the run directory in `existing_headers` that has the same `header`, `digest_note` and `backend`."""
    redacted_header = SecretRedactor(header.list_text).redact_record(header)
    for run_directory, existing_header in existing_headers.items():
        if existing_header == redacted_header:
            run = read_run(run_directory)
            if digest_note in run.notes and run.backend == backend:
                return run_directory
    return None


def _write_attempts(journal: Journal, tests: list[Test], attempts_by_test: _AttemptsByTest, backend: str) -> None:
    """Write a log file and one attempt on `backend` to `journal` for each of the `tests` in `attempts_by_test`."""
    timestamp = journal.run.header.created
    logged_tests = [test for test in tests if not test.preset_result]
    for attempt_id, test in enumerate(logged_tests, 1):
        attempts = attempts_by_test[test.target]
        file_stem = re.sub(r"[^A-Za-z0-9_-]+", "_", test.name)[:80]
        log_name = f"{LOGS}/{attempt_id}-{file_stem}.log"
        output = "\n".join(attempt.output for attempt in attempts)
        replace_file(journal.run.directory / log_name, mask_secrets(output).encode())
        journal.write_records(
            AttemptStarted(attempt_id, test.index, timestamp, "", format_device_label(backend, []), "cold", log_name)
        )
        journal.write_records(
            AttemptFinished(attempt_id, timestamp, replace(_combine_results(attempts), log_path=log_name))
        )


def _group_attempts(log_path: Path, log_text: str) -> _AttemptsByTest:
    """Return each test's attempts in `log_text`, the content of `log_path`, with the deciding attempt first."""
    attempts_by_test = defaultdict(list)
    for attempt in parse_attempts(log_text, Signatures.load_files()):
        attempts_by_test[attempt.test_name].append(attempt)
    if not attempts_by_test:
        raise SetupError(f"{log_path} has no results of Torch7 tests, such as the line: 1/1 add ..... [PASS]")
    if "[PASS]" in log_text and not re.search(r"Completed \d+ assert|Running \d+ test", log_text):
        raise SetupError(
            f"{log_path} has no 'Running' or 'Completed' line, so its [PASS] lines cannot be verified. "
            "Import the complete log, not a filtered one."
        )
    return {name: sorted(attempts, key=_get_attempt_priority) for name, attempts in attempts_by_test.items()}


def _get_attempt_priority(attempt: LoggedAttempt) -> tuple[int, bool]:
    """Return the sort key of `attempt`: the most severe first, and then those that ran alone in a process.

    Only an attempt that ran alone has its own assertion count, so `no_asserts` in a shared process is inconclusive.
    """
    outcome = attempt.result.outcome
    shared_process = attempt.result.assertion_count is None
    if outcome is Outcome.NO_ASSERTS and shared_process:
        outcome = Outcome.SKIP
    return _OUTCOMES_BY_SEVERITY.index(outcome), shared_process


def _combine_results(attempts: list[LoggedAttempt]) -> Result:
    """Return the most severe result of `attempts`, which are sorted by priority, with the number that passed."""
    result = attempts[0].result
    pass_count = sum(attempt.result.outcome is Outcome.PASS for attempt in attempts)
    if pass_count and result.outcome not in (Outcome.PASS, Outcome.NO_ASSERTS):
        message = f"{result.message} (it passed {pass_count} of its {len(attempts)} runs)"
        return replace(result, message=message.strip())
    return result


def _plan_tests(entries: list[Entry], attempts_by_test: _AttemptsByTest) -> list[Test]:
    """Return the tests of the list's `entries` in order, followed by the other tests in `attempts_by_test`."""
    tests_by_name: dict[str, Test] = {}
    for entry in entries:
        name = entry.target
        if entry.kind != TORCH7 or not name or (entry.is_tentative and name not in attempts_by_test):
            continue
        # As in a run, a known fault takes precedence over an active entry.
        if name not in tests_by_name or entry.state is not EntryState.ACTIVE:
            tests_by_name[name] = Test(
                name, entry.kind, name, state=entry.state, reason=entry.reason, line=entry.line_number
            )
    for name in attempts_by_test:
        tests_by_name.setdefault(name, Test(name, TORCH7, name))
    for name, test in tests_by_name.items():
        test.runtime = "th"
        if name in attempts_by_test:
            test.seed = attempts_by_test[name][0].seed or 0
        elif test.state is EntryState.ACTIVE:
            test.preset_result = Result(Outcome.NOT_RUN, message="it does not appear in the log")
        else:
            test.preset_result = Result(Outcome.KNOWN_FAULT)
    return list(tests_by_name.values())
