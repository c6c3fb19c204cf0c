"""Starting, resuming and loading a run. The command and the Python API share this module."""

# Keeps `inspect.signature` working on the public functions, although pandas is imported only for type checking.
from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from faultcage.driver.build import verify_build_unchanged
from faultcage.driver.driver import LocalDriver
from faultcage.driver.recording import RunObserver, create_run_journal, record_run, supersede_latest_run
from faultcage.model.records import Note, RunHeader
from faultcage.model.settings import RunSettings, format_option_values
from faultcage.plan.earlier_runs import build_failed_tests_settings, build_resume_settings, find_run_to_resume
from faultcage.plan.preparation import prepare_resumed_run, prepare_run
from faultcage.plan.project import build_run_settings, find_project, get_project_options, normalize_explicit_options
from faultcage.plan.short_names import expand_short_names
from faultcage.process.stop_conditions import RunStopped, enforce_stop_conditions
from faultcage.results.journal import Journal, read_run
from faultcage.results.store import find_run, invalidate_latest_on_refusal
from faultcage.results.table import build_result_table, compute_run_status, to_frame
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.text import format_relative_path, make_printable

if TYPE_CHECKING:
    import pandas

    from faultcage.cluster.coordinator import ClusterDriver

PathLike = str | os.PathLike[str]
type DriverFactory = Callable[[Journal, RunObserver], LocalDriver | ClusterDriver]


def run(
    list: PathLike | Iterable[PathLike] = "",
    *,
    results: PathLike | None = None,
    resume: bool = False,
    failed: bool = False,
    **options: Any,
) -> pandas.DataFrame:
    """Run `list`, or the paths in the option `tests`, and return the result table.

    `options` are the command's long options, with underscores for hyphens.
    """
    results_directory = _find_results_directory(results, options.get("project"))
    options["list"] = list or None
    with invalidate_latest_on_refusal(results_directory):
        explicit_options = normalize_explicit_options(
            {name: value for name, value in options.items() if value is not None}
        )
    # Importing pandas takes as long as a short run, and this process is idle while tests run.
    threading.Thread(target=import_module, args=("pandas",)).start()
    return _build_frame(execute_run(explicit_options, results_directory, RunObserver(), resume=resume, failed=failed))


def _find_results_directory(results: PathLike | None, use_project: object) -> Path:
    """Return `results`, or else the project's results directory. Only False for `use_project` ignores the project."""
    if results is not None:
        return Path(results)
    return find_project(use_project is not False).results


def load(run: PathLike | None = None, *, results: PathLike | None = None) -> pandas.DataFrame:
    """Return the result table of the stored `run`, by default the newest in `results`, finished or not."""
    return _build_frame(read_run(find_run(run, _find_results_directory(results, True))))


def load_operators(run: PathLike | None = None, *, results: PathLike | None = None) -> pandas.DataFrame:
    """Return the operators that are missing, lack a dtype or fall back to the CPU in `run`, most tests first."""
    from faultcage.reports.analysis.operators import build_operator_frame

    return build_operator_frame(read_run(find_run(run, _find_results_directory(results, True))))


def _build_frame(run: RunState) -> pandas.DataFrame:
    """Return the result table of `run`, with its directory, exit status and notes in `attrs`."""
    rows = build_result_table(run).rows
    frame = to_frame(rows)
    frame.attrs.update(folder=run.directory, status=compute_run_status(run, rows), notes=run.notes)
    return frame


def execute_run(
    explicit_options: dict[str, Any],
    results_directory: Path,
    observer: RunObserver,
    resume: bool = False,
    failed: bool = False,
) -> RunState:
    """Start or resume a run in `results_directory`, and return its final state. `explicit_options` have no defaults."""
    start_time = time.monotonic()
    with ExitStack() as stack:
        with invalidate_latest_on_refusal(results_directory):
            if resume and failed:
                raise SetupError("--resume finishes a run and --failed starts another: give one of them.")
            if resume:
                explicit_options = expand_short_names(explicit_options, results_directory)
            if resume and (run_directory := find_run_to_resume(results_directory, explicit_options)):
                journal, settings, create_driver = _reopen_run(
                    stack, run_directory, explicit_options, results_directory
                )
            else:
                if resume:
                    observer.show_message(
                        f"{results_directory} holds no unfinished run of this list, so a new one starts."
                    )
                journal, settings, create_driver = _create_run(
                    stack, explicit_options, results_directory, failed, observer
                )
        with _enforce_max_time(settings, start_time), record_run(journal, observer):
            _run_session(journal, observer, create_driver)
    return journal.run


def _enforce_max_time(settings: RunSettings, start_time: float) -> AbstractContextManager[None]:
    """Return the stop conditions for `settings`. `start_time` is a value of `time.monotonic`."""
    if settings.max_seconds is None:
        return enforce_stop_conditions()
    description = format_option_values({"max_time": settings.max_seconds})
    return enforce_stop_conditions(start_time + settings.max_seconds, description)


def _run_session(journal: Journal, observer: RunObserver, create_driver: DriverFactory) -> None:
    """Run the tests of `journal` until all have finished or a stop condition is met."""
    try:
        with create_driver(journal, observer) as driver:
            driver.run_list()
    except RunStopped as cause:
        if not journal.run.is_planned:
            raise SetupError(f"The run was stopped by {cause} before its tests were discovered.") from None
        journal.write_records(Note(f"The run was stopped early by {cause}."))


def _reopen_run(
    stack: ExitStack, run_directory: Path, explicit_options: dict[str, Any], results_directory: Path
) -> tuple[Journal, RunSettings, DriverFactory]:
    """Open the run in `run_directory` for resuming. `stack` receives the resources that the run holds."""
    journal = Journal.reopen(run_directory)
    try:
        stack.enter_context(supersede_latest_run(results_directory))
        settings = build_resume_settings(journal.run.header.settings, explicit_options)
        _, create_driver = _prepare_driver(stack, settings, journal.run)
        # On a cluster, each node verifies its own copy of the code.
        if settings.cluster is None:
            verify_build_unchanged(journal.run)
    except BaseException:
        journal.close()
        raise
    return journal, settings, create_driver


def _create_run(
    stack: ExitStack, explicit_options: dict[str, Any], results_directory: Path, failed: bool, observer: RunObserver
) -> tuple[Journal, RunSettings, DriverFactory]:
    """Create a run in `results_directory`. `stack` receives the resources that the run holds."""
    settings = None
    if failed:
        # If no test failed, this raises while the previous run is still the latest.
        settings = _build_settings(explicit_options, results_directory, failed, observer)
    stack.enter_context(supersede_latest_run(results_directory))
    settings = settings or _build_settings(explicit_options, results_directory, failed, observer)
    header, create_driver = _prepare_driver(stack, settings)
    return create_run_journal(header, results_directory), settings, create_driver


def execute_dry_run(
    explicit_options: dict[str, Any], results_directory: Path, observer: RunObserver, failed: bool = False
) -> RunState:
    """Discover the tests of a run without starting any. The directory of the returned run has been deleted."""
    with ExitStack() as stack, tempfile.TemporaryDirectory() as temporary_directory:
        settings = _build_settings(explicit_options, results_directory, failed, observer)
        header, create_driver = _prepare_driver(stack, settings)
        journal = create_run_journal(header, Path(temporary_directory))
        with closing(journal), create_driver(journal, observer) as driver:
            journal.run.apply_records(driver.discover_plan())
    return journal.run


def _prepare_driver(
    stack: ExitStack, settings: RunSettings, resumed_run: RunState | None = None
) -> tuple[RunHeader, DriverFactory]:
    """Validate `settings` on the hosts that will run the tests, and return the run's header and driver factory."""
    if settings.cluster is not None:
        from faultcage.cluster.coordinator import connect_to_cluster

        return stack.enter_context(connect_to_cluster(settings, resumed_run))
    setup = prepare_resumed_run(resumed_run, settings) if resumed_run else prepare_run(settings)
    return setup.header, partial(LocalDriver, setup)


def _build_settings(
    explicit_options: dict[str, Any], results_directory: Path, failed: bool, observer: RunObserver
) -> RunSettings:
    """Return the settings of a new run, and show `observer` those that come from the project file."""
    if failed:
        settings = build_failed_tests_settings(results_directory, explicit_options)
    else:
        settings = build_run_settings(expand_short_names(explicit_options, results_directory))
    # A project file can specify commands, so its options are never applied silently.
    if settings.project_file and (project_options := get_project_options(settings)):
        project_path = format_relative_path(Path(settings.project_file))
        observer.show_message(make_printable(f"From {project_path}: {format_option_values(project_options)}"))
    return settings
