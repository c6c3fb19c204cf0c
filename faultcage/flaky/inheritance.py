"""The options that an investigation inherits from the run in which its test was seen to fail."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from faultcage.driver.recording import RunObserver
from faultcage.model.names import iterate_enclosing_names, normalize_name
from faultcage.model.records import RunHeader
from faultcage.model.settings import (
    OPTIONS,
    RunSettings,
    Trait,
    format_option_values,
    get_default,
    get_option_values,
    list_options_with_trait,
)
from faultcage.plan.project import find_project
from faultcage.plan.sources import matches_test_source
from faultcage.results.journal import read_header, read_run
from faultcage.results.store import list_run_directories
from faultcage.results.stored_secrets import restore_name_secrets, restore_secrets
from faultcage.util.errors import SetupError

#: The number of journals that are read in search of the test. It bounds the cost for a test that has never run.
_MAX_SEARCHED_RUNS = 10


def inherit_options(explicit_options: dict[str, Any], results_directory: Path, observer: RunObserver) -> dict[str, Any]:
    """Return `explicit_options` plus the options of the newest run in `results_directory` with the test."""
    source_run = _find_source_run(explicit_options, results_directory)
    if source_run is None:
        return explicit_options
    run_directory, header, was_poisoned = source_run
    inherited = restore_secrets(_select_options(header.settings, explicit_options), header.lists)
    if was_poisoned and "poison" not in explicit_options:
        inherited["poison"] = True
    if inherited:
        observer.show_message(f"From run {run_directory.name}: {format_option_values(inherited)}")
    return inherited | explicit_options


def _find_source_run(explicit_options: dict[str, Any], results_directory: Path) -> tuple[Path, RunHeader, bool] | None:
    """Return the newest run that has a test in `explicit_options`, or else the newest run of the list in them.

    The last item says whether that test's result there needed poisoned memory.
    """
    test_names = {normalize_name(restore_name_secrets(name)) for name in explicit_options.get("tests", ())}
    candidates = list(islice(_iterate_runs(explicit_options, results_directory), _MAX_SEARCHED_RUNS))
    for run_directory, header in candidates:
        run = read_run(run_directory)
        for test in run.planned_tests:
            name = restore_name_secrets(test.name)
            if not test_names.isdisjoint([name, *iterate_enclosing_names(name)]):
                return run_directory, header, run.get_verdict(test).was_poisoned
    if candidates and "list" in explicit_options:
        return *candidates[0], False
    return None


def _iterate_runs(explicit_options: dict[str, Any], results_directory: Path) -> Iterator[tuple[Path, RunHeader]]:
    """Yield the runs of this project, newest first. If `explicit_options` name a list, yield only its runs."""
    root = find_project(explicit_options.get("project", True)).root
    list_options = {name: explicit_options[name] for name in explicit_options.keys() & {"list", "project"}}
    for run_directory in list_run_directories(results_directory):
        try:
            header = read_header(run_directory)
        except SetupError:
            continue  # an unreadable run has no options to inherit
        without_paths = replace(header, settings=replace(header.settings, paths=()))
        if (
            not header.is_investigation
            and Path(header.cwd) == root
            and matches_test_source(without_paths, list_options)
        ):
            yield run_directory, header


def _select_options(settings: RunSettings, explicit_options: dict[str, Any]) -> dict[str, Any]:
    """Return the inheritable options that the command line gave in `settings` and `explicit_options` do not replace.

    The project file is read again, so its options need no inheriting.
    """
    stored_values = get_option_values(settings)
    names = settings.explicit_option_names
    if names is None:
        names = tuple(name for name, value in stored_values.items() if value != get_default(name))
    excluded = set(explicit_options)
    device_options = list_options_with_trait(Trait.DEVICE_SELECTION)
    device_values = [values.get(name) for values in (stored_values, explicit_options) for name in device_options]
    if "cpu" in device_values and not excluded.isdisjoint(device_options):
        excluded.update(device_options)
    if settings.isolation in ("auto", "bundle"):
        excluded.add("isolation")  # an investigation decides itself which tests share a process
    return {
        name: stored_values[name]
        for name in names
        if name not in excluded and not OPTIONS[name].traits & (Trait.RUN_ONLY | Trait.NOT_INHERITED)
    }
