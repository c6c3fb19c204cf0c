"""Finding the stored run that `--resume` or `--failed` refers to, and building settings from it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from faultcage.model.outcomes import FAILING_OUTCOMES
from faultcage.model.records import RunHeader
from faultcage.model.schema import get_field, replace_fields
from faultcage.model.settings import RunSettings, Trait, format_long_option, list_options_with_trait
from faultcage.plan.project import build_rerun_settings, find_project
from faultcage.plan.sources import matches_test_source, read_current_lists, remove_source_options, specifies_test_source
from faultcage.results.journal import read_header, read_run
from faultcage.results.store import list_run_directories
from faultcage.results.stored_secrets import restore_secrets, strip_secrets
from faultcage.state.run_state import RunState
from faultcage.util.errors import NoWorkError, SetupError
from faultcage.util.programs import find_program

_HAZARD_LINE = re.compile(r"\ufeff?(?:\[.*\]\s*)?##")
_SELECTION_OPTIONS = {"tests", "keyword", "marks", "args"}
_CHANGEABLE_OPTIONS = frozenset(list_options_with_trait(Trait.CHANGEABLE))


def _iterate_matching_runs(results_directory: Path, explicit_options: dict[str, Any]) -> Iterator[RunState]:
    """Yield the runs that have the test source and shard in `explicit_options`, newest first.

    Raise SetupError if there is none and `explicit_options` specify no test source.
    """
    has_match = False
    for run_directory in list_run_directories(results_directory):
        header = read_header(run_directory)
        is_same_shard = explicit_options.get("shard") in (None, header.settings.shard)
        if matches_test_source(header, explicit_options) and is_same_shard and not header.is_investigation:
            has_match = True
            yield read_run(run_directory.absolute())
    if not (has_match or specifies_test_source(explicit_options)):
        raise SetupError(f"{results_directory} holds no run yet.")


def find_run_to_resume(results_directory: Path, explicit_options: dict[str, Any]) -> Path | None:
    """Return the directory of the newest matching run, if it is unfinished.

    Return None if it is finished and `explicit_options` specify the tests of a new run. The search continues past a
    finished run of selected tests, and past a run that ended before it had a plan.
    """
    selected_run = None
    newest_directory = None
    for run in _iterate_matching_runs(results_directory, explicit_options):
        newest_directory = newest_directory or run.directory
        if not (run.is_planned or run.faults):
            selected_run = selected_run or run
            continue
        if not run.is_finished:
            selected_run = run
            break
        had_selection = replace(run.header.settings, shard=None).selection_description
        has_selection = remove_source_options(explicit_options, run.header.settings).keys() & _SELECTION_OPTIONS
        if has_selection or not had_selection:
            break
    if selected_run:
        _reject_new_hazards(selected_run.header)
        return selected_run.directory
    if not specifies_test_source(explicit_options):
        raise NoWorkError(
            f"The newest run, {newest_directory}, has finished. There is nothing to resume; `report` shows it."
        )
    return None


def _reject_new_hazards(header: RunHeader) -> None:
    """Raise SetupError if a list has a hazard that its copy in `header` lacks. Users often add one after a crash."""
    stored_lines = set(map(str.strip, strip_secrets(header.list_text).splitlines()))
    for path, text in read_current_lists(header).items():
        for line_number, line in enumerate(map(str.strip, strip_secrets(text).splitlines()), 1):
            if _HAZARD_LINE.match(line) and line not in stored_lines:
                raise SetupError(
                    f"{path}:{line_number}: this hazard is newer than the run, which would resume with its stored "
                    "list. Use --failed, which reads the list again and runs what failed or did not run."
                )


def build_resume_settings(stored_settings: RunSettings, explicit_options: dict[str, Any]) -> RunSettings:
    """Return `stored_settings` with the changeable `explicit_options`. Raise SetupError if any other one differs."""
    fixed_names = remove_source_options(explicit_options, stored_settings).keys() - _CHANGEABLE_OPTIONS - {"project"}
    if stored_settings.wrap or stored_settings.sanitize:
        fixed_names.discard("isolation")  # `RunSettings` has replaced the original value with `cold`.
    for name in fixed_names:
        _require_unchanged(name, explicit_options[name], get_field(stored_settings, name))
    changed_options = {name: value for name, value in explicit_options.items() if name in _CHANGEABLE_OPTIONS}
    return replace_fields(stored_settings, changed_options)


def _require_unchanged(name: str, value: Any, stored_value: Any) -> None:
    """Raise SetupError unless `value` of the option `name` is equivalent to `stored_value`."""
    if value == stored_value:
        return
    if value and name in list_options_with_trait(Trait.PROGRAM) and (find_program(value) or value) == stored_value:
        return
    description = format_long_option(name)
    if name == "tests":
        description = "the named tests"
    raise SetupError(f"A resumed run keeps its stored options, so {description} cannot change. Start a new run.")


def build_failed_tests_settings(results_directory: Path, explicit_options: dict[str, Any]) -> RunSettings:
    """Return the settings of `--failed`: those of the newest matching run, restricted to its failures."""
    matching_runs = _iterate_matching_runs(results_directory, explicit_options)
    run = next((candidate for candidate in matching_runs if candidate.is_planned), None)
    if run is None:
        raise SetupError(f"--failed: {results_directory} holds no run of this list.")
    failed_names = _list_failed_test_names(run)
    if not failed_names:
        raise NoWorkError(f"--failed: no test failed in {run.directory}, so there is nothing to run.")
    stored_settings = run.header.settings
    root = find_project(explicit_options.get("project", stored_settings.project)).root
    if not specifies_test_source(explicit_options) and Path(run.header.cwd) != root:
        raise SetupError(f"--failed: that run's paths are relative to {run.header.cwd}. Run the command there.")

    overrides: dict[str, Any] = {"tests": ()}
    if "list" in explicit_options:
        overrides["list"] = explicit_options["list"]
    elif stored_settings.explicit_option_names is None:
        overrides["list"] = tuple(run.header.lists)
    overrides |= remove_source_options(explicit_options, stored_settings)
    overrides |= {"shard": None, "failed_tests": failed_names}
    return build_rerun_settings(restore_secrets(stored_settings, run.header.lists), overrides)


def _list_failed_test_names(run: RunState) -> tuple[str, ...]:
    """Return the names of the failing tests of `run`, and of the candidates for each fault that has its own row."""
    tests = [test for test in run.planned_tests if run.get_verdict(test).outcome in FAILING_OUTCOMES]
    # A row such as `(pytest's reports)` names nothing that a list could select.
    tests = [test for test in tests if test.kind or not test.name.startswith("(")]
    for fault, _ in run.iterate_fault_rows():
        for attempt_id in fault.candidate_ids:
            tests.append(run.planned_tests[run.attempts[attempt_id].start.test_index])
    return tuple(dict.fromkeys(test.name for test in tests))
