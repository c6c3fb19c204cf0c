"""The lifecycle of a run directory, from its creation to its CSV, and the observer of its records."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from faultcage.model.records import Record, RunHeader
from faultcage.results.journal import JOURNAL, Journal
from faultcage.results.store import LATEST, create_run_directory, mark_refused, mark_unplanned
from faultcage.results.table import save_table
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError


class RunObserver:
    """Receives the progress of a run. This base class ignores it."""

    def show_message(self, text: str) -> None:
        """Show `text`, which explains why the run is waiting."""

    def on_run_started(self, run: RunState) -> None:
        """Handle the start of `run`, whose tests are planned and have not started."""

    def on_record(self, record: Record) -> None:
        """Handle `record`, which has just been written to the journal."""

    def on_run_stopping(self) -> None:
        """Handle the end of execution, whether or not every test has run."""

    def on_run_finished(self, run: RunState) -> None:
        """Handle the end of `run`, after the attempt to write its CSV."""


@contextmanager
def record_run(journal: Journal, observer: RunObserver) -> Iterator[Journal]:
    """Send the records of `journal` to `observer`, then finalize the run and close `journal` however the block ends.

    The directory of a new run that is refused before it has a plan is deleted.
    """
    run = journal.run
    journal.listeners.append(observer.on_record)
    with closing(journal), _translate_os_errors(run):
        try:
            yield journal
        except SetupError, OSError:
            if not (run.is_planned or run.faults) and len(run.sessions) < 2:
                shutil.rmtree(run.directory, ignore_errors=True)
            raise
        finally:
            finalize_run(run, observer)


def finalize_run(run: RunState, observer: RunObserver) -> None:
    """Write the CSV of `run` if it has a plan, and notify `observer` even if the write fails."""
    observer.on_run_stopping()
    if not run.is_planned:
        return
    try:
        save_table(run)
    finally:
        observer.on_run_finished(run)


@contextmanager
def _translate_os_errors(run: RunState) -> Iterator[None]:
    """Raise an OSError of the block as a SetupError that says whether `run` can be resumed."""
    try:
        yield
    except OSError as error:
        message = f"The run has stopped: {error.strerror} ({error.filename or run.directory})."
        if run.is_planned:
            message += " Once that is fixed, --resume continues the run."
        raise SetupError(message) from error


@contextmanager
def supersede_latest_run(results_directory: Path) -> Iterator[None]:
    """Invalidate `latest` in `results_directory` until the run that the block starts or resumes claims it."""
    mark_unplanned(results_directory, "has not got as far as knowing its tests.")
    try:
        yield
    except (SetupError, OSError) as error:
        if not (results_directory / LATEST / JOURNAL).exists():
            mark_refused(results_directory, str(error))
        raise


def create_run_journal(header: RunHeader, results_directory: Path, creation_time: float | None = None) -> Journal:
    """Create a run directory in `results_directory`, named after `creation_time`, and a journal with `header`."""
    run_directory = None
    try:
        run_directory = create_run_directory(results_directory.absolute(), creation_time)
        return Journal.create(run_directory, header)
    except OSError as error:
        if run_directory:
            shutil.rmtree(run_directory, ignore_errors=True)
        raise SetupError(
            f"Cannot store a run in {results_directory}: {error.strerror}. Choose another directory with --results."
        ) from None
