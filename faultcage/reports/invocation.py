"""Finding one test in the stored runs, and reconstructing how it was started."""

from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from faultcage.adapters.attempts import apply_checkers
from faultcage.adapters.interface import RunContext
from faultcage.adapters.registry import get_entry_parser
from faultcage.devices.hardware import Hardware
from faultcage.model.launch import Launch
from faultcage.model.names import find_full_names, normalize_name
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Test
from faultcage.plan.project import make_relative_to_root
from faultcage.results.journal import read_header, read_run
from faultcage.results.store import find_run, list_run_directories
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.text import format_name_list

_MAX_EARLIER_RUNS = 10
#: Only this many names are compared with a misspelt one, which bounds the time.
_MAX_SPELLING_CANDIDATES = 5000


class NoSuchTest(SetupError):
    """None of the runs that were searched has the test."""


class Invocation(NamedTuple):
    #: The suite's own command, under the run's wrappers.
    launch: Launch
    #: The environment variables that selected its devices. None means that the variable is unset.
    device_variables: dict[str, str | None]


def find_test(name: str, run_name: str | None, results_directory: Path) -> tuple[RunState, Test]:
    """Return the one test that `name` identifies, from the run `run_name` or else the newest run that has it.

    A known fault has no log, so it is taken from the newest run in `results_directory` that started it, if any did.
    """
    newest_run, test = _find_in_newest_run(name, run_name, results_directory)
    if newest_run.get_verdict(test).outcome is Outcome.KNOWN_FAULT:
        for run in _iterate_runs(run_name, results_directory):
            for candidate in run.planned_tests:
                if candidate.name == test.name and run.get_attempts(candidate):
                    return run, candidate
    return newest_run, test


def _find_in_newest_run(name: str, run_name: str | None, results_directory: Path) -> tuple[RunState, Test]:
    """Find `name` as a full name in any run, and then as part of a name. Raise SetupError unless it is unique."""
    runs = []
    for run in _iterate_runs(run_name, results_directory):
        spellings = (name, normalize_name(name), make_relative_to_root(name, Path(run.header.cwd)))
        for test in run.tests:
            if test.name in spellings:
                return run, test
        runs.append(run)
    for run in runs:
        matches = [test for test in run.tests if normalize_name(name) in test.name]
        # A short name selects that test, and not those whose names continue.
        full_names = find_full_names(normalize_name(name), (test.name for test in matches))
        matches = [test for test in matches if test.name in full_names] or matches
        if len(matches) > 1:
            name_list = format_name_list([test.name for test in matches])
            raise SetupError(f"{name} is in the names of several tests: {name_list}")
        if matches:
            return run, matches[0]

    message = f"No recent run in {results_directory} has a test {name}"
    if run_name:
        message = f"The run {run_name} has no test {name}"
    if similar_names := get_close_matches(name, [test.name for test in runs[0].tests[:_MAX_SPELLING_CANDIDATES]]):
        raise NoSuchTest(f"{message}; did you mean {', '.join(similar_names)}?")
    raise NoSuchTest(f"{message}.")


def _iterate_runs(run_name: str | None, results_directory: Path) -> Iterator[RunState]:
    """Yield the run `run_name` or, if it is None, the recent runs in `results_directory`, newest first."""
    first_directory = find_run(run_name, results_directory)
    yield read_run(first_directory)
    if run_name:
        return
    earlier_directories = (
        directory
        for directory in list_run_directories(results_directory)
        if directory.resolve() != first_directory and not read_header(directory).is_investigation
    )
    yield from map(read_run, islice(earlier_directories, _MAX_EARLIER_RUNS))


def build_invocation(run: RunState, test: Test) -> Invocation:
    """Return how to start `test` of `run` without this tool. Raise SetupError for a row that has no command."""
    if not (test.kind and test.target):
        raise SetupError(f"{test.name} stands for no single test, so it has no command.")
    stream_variables = Hardware(run.backend).build_stream_environment(test.options.streams)
    variables = _get_inherited_variables(run, test) | stream_variables
    options = replace(test.options, env=(*variables.items(), *test.options.env))
    context = RunContext(run.header.settings, Path(run.header.cwd), run.backend)
    adapter = get_entry_parser(test.kind).create_adapter(context)
    launch = adapter.build_standalone_launch(replace(test, options=options))
    return Invocation(apply_checkers(adapter.context, launch, "compute-sanitizer"), _build_device_variables(run, test))


def _get_inherited_variables(run: RunState, test: Test) -> dict[str, str]:
    """Return the recorded variables of the session that ran `test`, which need not be the last one of `run`."""
    sessions = run.sessions
    if start := run.get_verdict(test).start:
        earlier_sessions = [session for session in sessions if session.time <= start.time]
        same_host_sessions = [
            session for session in earlier_sessions if start.host in (session.node_boot_ids or [session.host])
        ]
        sessions = same_host_sessions or sessions
    if not sessions:
        return {}
    return sessions[-1].variables or {}


def _build_device_variables(run: RunState, test: Test) -> dict[str, str | None]:
    start = run.get_verdict(test).start
    hardware = Hardware(run.backend, pin_variable=run.header.settings.pin or "")
    if not start or not run.sessions[-1].devices:
        return hardware.build_device_environment([])
    if start.device in ("cpu", "unpinned"):
        return hardware.build_environment_for_ids([])
    return hardware.build_environment_for_ids(start.device.split(","))
