"""Expanding a test's short name, such as `test_add`, to the full name that it has in a stored run."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from faultcage.lists.parser import parse_list
from faultcage.model.entries import EntryState
from faultcage.model.names import find_full_names, normalize_name
from faultcage.model.records import RunHeader
from faultcage.plan.project import find_project
from faultcage.plan.sources import find_path_prefix, matches_test_lists, read_current_lists
from faultcage.results.journal import read_header, read_run
from faultcage.results.store import list_run_directories
from faultcage.results.stored_secrets import restore_name_secrets
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.text import format_name_list

_MAX_SEARCHED_RUNS = 10


def expand_short_names(explicit_options: dict[str, Any], results_directory: Path) -> dict[str, Any]:
    """Return `explicit_options` with each short name in `tests` replaced by the full name.

    The full name comes from the newest run in `results_directory` that has the test. A path, a pattern and the name
    of a list entry are never expanded. Raise SetupError if a short name is ambiguous, or is that of a hazard.
    """
    names = explicit_options.get("tests")
    if not names:
        return explicit_options
    project = find_project(explicit_options.get("project", True))
    pending_names = {name for name in names if "*" not in name and not find_path_prefix(name, project.root)}
    if not pending_names:
        return explicit_options
    list_names = explicit_options.get("list") or project.settings.get("list")
    full_names = {}
    for run_directory, header in islice(_iterate_runs(results_directory, project.root), _MAX_SEARCHED_RUNS):
        if list_names:
            if not matches_test_lists(header, list_names, project.root):
                continue
            pending_names -= _list_entry_names(header)
        if not pending_names:
            break
        run = read_run(run_directory)
        for name in sorted(pending_names):
            if full_name := _find_full_name(name, run):
                full_names[name] = full_name
        pending_names -= full_names.keys()
    return explicit_options | {"tests": tuple(full_names.get(name, name) for name in names)}


def _iterate_runs(results_directory: Path, root: Path) -> Iterator[tuple[Path, RunHeader]]:
    """Yield the readable runs in `results_directory` of the project at `root`, newest first."""
    for run_directory in list_run_directories(results_directory):
        try:
            header = read_header(run_directory)
        except SetupError:
            continue
        if not header.is_investigation and Path(header.cwd) == root:
            yield run_directory, header


def _list_entry_names(header: RunHeader) -> set[str]:
    """Return the names of the entries that the lists of `header` have now."""
    lists = read_current_lists(header)
    entries = (entry for path, text in lists.items() for entry in parse_list(text, path, Path(header.cwd)))
    return {entry.options.name or entry.target for entry in entries}


def _find_full_name(name: str, run: RunState) -> str | None:
    """Return the name in `run` that `name` equals or abbreviates, or None if there is none."""
    normalized_name = normalize_name(name)
    matches = find_full_names(normalized_name, [test.name for test in run.tests])
    if not matches:
        return None
    if matches == [normalized_name]:
        return name
    if len(matches) > 1:
        raise SetupError(f"{name} is the short name of several tests: {format_name_list(matches)}")
    [full_name] = matches
    if any(test.name == full_name and test.state is EntryState.HAZARD for test in run.planned_tests):
        raise SetupError(f"{full_name} is a hazard, and only its full name starts it.")
    return restore_name_secrets(full_name)
