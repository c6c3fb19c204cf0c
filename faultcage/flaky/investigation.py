"""The state that stress and the bisections share: a run directory, and the notes from which they resume."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from faultcage.adapters.interface import DiscoveryScope, build_missing_test_result
from faultcage.driver.build import identify_build, verify_build_unchanged
from faultcage.driver.driver import LocalDriver
from faultcage.driver.recording import RunObserver, create_run_journal, record_run
from faultcage.flaky.inheritance import inherit_options
from faultcage.model.entries import Entry, EntryState
from faultcage.model.names import find_entry_name, normalize_name
from faultcage.model.records import Plan, Purpose, RunHeader, Test
from faultcage.model.settings import format_long_option
from faultcage.plan.earlier_runs import build_resume_settings
from faultcage.plan.planner import Planner
from faultcage.plan.preparation import RunSetup, prepare_resumed_run, prepare_run
from faultcage.plan.project import build_run_settings
from faultcage.plan.short_names import expand_short_names
from faultcage.plan.sources import matches_test_source, read_entries, remove_source_options
from faultcage.results.journal import Journal, read_header
from faultcage.results.store import list_run_directories
from faultcage.results.stored_secrets import SecretRedactor, restore_secrets
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.files import open_with_directory_permissions
from faultcage.util.limits import read_journal_lines
from faultcage.util.secrets import register_option_secrets

#: A file in the run directory. Its first line has the investigation's parameters, and each further line one note.
NOTES_FILE = "investigation.jsonl"
JsonObject = dict[str, Any]


class Investigation:
    """One session of `stress`, `bisect order` or `bisect commits`."""

    def __init__(self, setup: RunSetup, journal: Journal, observer: RunObserver) -> None:
        self.header = setup.header
        self.settings = setup.header.settings
        self.cwd = Path(setup.header.cwd)
        self.journal = journal
        self.run_directory = journal.run.directory
        self.show_message = observer.show_message
        self._setup = setup
        self._observer = observer
        self._redactor = SecretRedactor(setup.header.list_text)
        notes = restore_secrets(_read_notes(self.run_directory), setup.header.lists)
        #: The command's options that are not run settings, as the first session received them.
        self.parameters: JsonObject = notes[0]
        self._notes: list[JsonObject] = notes[1:]
        self.entries = read_entries(setup.header)

    @property
    def worker_isolation(self) -> str:
        """The `--isolation` value that decides which tests can share a process in a sequence that uses workers."""
        if self.settings.isolation == "auto":
            return "auto"
        return "bundle"

    def write_note(self, note_type: str, **fields: Any) -> None:
        """Store a note of `note_type` with `fields` durably."""
        note = {"note": note_type, **fields}
        self._notes.append(note)
        _append_note(self.run_directory, self._redactor.redact_secrets(note))

    def get_notes(self, note_type: str) -> list[JsonObject]:
        """Return the notes of `note_type` from this session and earlier ones, oldest first."""
        return [note for note in self._notes if note["note"] == note_type]

    def record_build(self, tests: Iterable[Test]) -> None:
        """Store the fingerprints of the code that `tests` use, so that `--resume` detects a change."""
        # The journal's plan has only the runs that have been started, so the tests are put in a separate state.
        run = RunState(self.run_directory, self.header)
        run.apply_records(Plan([replace(test) for test in tests]))
        self.journal.write_records(identify_build(run))

    def keep_run_directory(self) -> None:
        """Keep the run directory after a later error, whose message may refer to a log in it."""
        if not self.journal.run.is_planned:
            self.journal.write_records(Plan([]))

    def get_stored_name(self, test: Test) -> str:
        """Return the name under which journals store `test`, which has no secret in it."""
        return self._redactor.redact_test_name(test.name)

    def choose_seed(self) -> int:
        """Return the value of `--seed`, or else a new random seed, since a fixed one could hide a failure."""
        if self.parameters["seed"] is None:
            return secrets.randbits(31)
        return int(self.parameters["seed"])

    def create_driver(
        self, entries: list[Entry] | None = None, cwd: Path | None = None, discover_all: bool = False
    ) -> LocalDriver:
        """Return a driver that discovers the named tests. `entries` and `cwd` replace the investigation's own.

        With `discover_all` it discovers the entire list, and only the named known faults can run.
        """
        planner = Planner(entries or self.entries, self.settings, self._setup.hardware)
        if discover_all:
            planner.scope = DiscoveryScope(explicit_names=planner.scope.explicit_names)
        header = replace(self.header, cwd=str(cwd or self.cwd))
        return LocalDriver(replace(self._setup, header=header, planner=planner), self.journal, self._observer)


@contextlib.contextmanager
def open_investigation(
    command_name: str,
    explicit_options: JsonObject,
    parameters: JsonObject,
    results_directory: Path,
    observer: RunObserver,
    resume: bool,
    discover_all: bool = False,
) -> Iterator[Investigation]:
    """Yield a new investigation for `command_name` in `results_directory`, or with `resume` the latest matching one.

    `explicit_options` are the run settings that the user gave. `parameters` are the command's other options, None
    where they were not given. `discover_all` says that the list's other tests will run too.
    """
    register_option_secrets(parameters)
    explicit_options = expand_short_names(explicit_options, results_directory)
    if resume:
        journal = Journal.reopen(_find_latest_investigation(command_name, explicit_options, results_directory))
        try:
            _verify_parameters_unchanged(journal.run, parameters)
            settings = build_resume_settings(journal.run.header.settings, explicit_options)
            setup = prepare_resumed_run(journal.run, settings)
            verify_build_unchanged(journal.run)
        except BaseException:
            journal.close()
            raise
    else:
        options = inherit_options(explicit_options, results_directory, observer)
        setup = _prepare_investigation(command_name, options, discover_all)
        journal = create_run_journal(setup.header, results_directory)
    with record_run(journal, observer):
        if not resume:
            stored_parameters = SecretRedactor(setup.header.list_text).redact_secrets(parameters)
            _append_note(journal.run.directory, stored_parameters | {"seed": explicit_options.get("seed")})
        yield Investigation(setup, journal, observer)


def find_named_test(name: str, tests: list[Test]) -> Test:
    """Return the test called `name` in `tests`. Raise SetupError, with similar names, if there is none."""
    normalized_name = normalize_name(name)
    for test in tests:
        if test.name == normalized_name:
            return test
    reject_case_name(name, tests)
    result = build_missing_test_result(f"{name} is not the name of one test", name, (test.name for test in tests))
    raise SetupError(result.message)


def reject_case_name(name: str, tests: list[Test]) -> None:
    """Raise SetupError if `name` is a case of one of `tests`, whose other cases would affect the result."""
    if entry_name := find_entry_name(name, {test.name for test in tests if test.reports_cases}):
        raise SetupError(f"{name} is a case of {entry_name}, which runs only as a whole. Name {entry_name} instead.")


def require_runnable(test: Test) -> None:
    """Raise SetupError if `test` has a result without running, as a skipped test or an unnamed known fault does."""
    if test.preset_result:
        raise SetupError(f"{test.name} cannot be run: {test.preset_result.message or 'it is a known fault'}")


def is_active_and_runnable(test: Test) -> bool:
    """Return True if `test` may run without being named, which a known fault may not."""
    return test.state is EntryState.ACTIVE and not test.preset_result


def list_predecessors(tests: list[Test], target: Test) -> list[Test]:
    """Return the active, runnable tests that precede `target` in `tests`."""
    target_index = next(index for index, test in enumerate(tests) if test is target)
    return list(filter(is_active_and_runnable, tests[:target_index]))


def _prepare_investigation(command_name: str, options: JsonObject, discover_all: bool) -> RunSetup:
    """Return the set-up of a new investigation for `command_name` with `options`, for all tests if `discover_all`."""
    if "tests" not in options:
        raise SetupError(f"Name a test, as in: runtests {command_name} tests/a.py::test_add")
    settings = build_run_settings(options)
    if settings.isolation == "auto" and "isolation" not in options:
        settings = replace(settings, isolation="process")  # tests share a worker only at the user's request
    setup = prepare_run(settings, Purpose(command_name))
    if discover_all:
        # The other tests may need a th that the named one does not.
        setup = prepare_run(replace(setup.header.settings, tests=()), Purpose(command_name))
        setup.header.settings = replace(setup.header.settings, tests=options["tests"])
    return setup


def _find_latest_investigation(command_name: str, explicit_options: JsonObject, results_directory: Path) -> Path:
    """Return the newest investigation in `results_directory` that `command_name` with `explicit_options` can resume."""
    for run_directory in list_run_directories(results_directory):
        header = read_header(run_directory)
        if header.purpose == command_name and _has_same_tests(header, explicit_options) and _read_notes(run_directory):
            return run_directory.absolute()
    raise SetupError(f"--resume: {results_directory} holds no such {command_name}. Start one without --resume.")


def _has_same_tests(header: RunHeader, explicit_options: JsonObject) -> bool:
    """Return True if `explicit_options` name no other list or tests than those of the run `header`."""
    if not matches_test_source(header, explicit_options):
        return False
    return remove_source_options(explicit_options, header.settings).get("tests") in (None, header.settings.tests)


def _verify_parameters_unchanged(run: RunState, parameters: JsonObject) -> None:
    """Raise SetupError if one of `parameters` is given and differs from the value that `run` has stored."""
    stored_parameters = restore_secrets(_read_notes(run.directory)[0], run.header.lists)
    for name, value in parameters.items():
        if value not in (None, stored_parameters[name]):
            option = format_long_option({"bundled": "isolation"}.get(name, name))
            raise SetupError(f"The results so far depend on {option}, so it cannot change. Leave out --resume.")


def _append_note(run_directory: Path, note: JsonObject) -> None:
    """Append `note` to the notes file in `run_directory`, and sync it."""
    # The newline comes first, so that a line that a crash left incomplete does not corrupt the next.
    with open(run_directory / NOTES_FILE, "a", opener=open_with_directory_permissions) as file:
        file.write("\n" + json.dumps(note))
        file.flush()
        os.fdatasync(file)


def _read_notes(run_directory: Path) -> list[JsonObject]:
    """Return the complete lines of the notes file in `run_directory`, or none if it does not exist."""
    path = run_directory / NOTES_FILE
    if not path.exists():
        return []
    notes = []
    with path.open("rb") as file:
        for line in read_journal_lines(file):
            with contextlib.suppress(ValueError, RecursionError):
                notes.append(json.loads(line))
    return notes
