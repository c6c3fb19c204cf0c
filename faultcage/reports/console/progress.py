"""Progress output: a live bar on a terminal, and otherwise one line for each test."""

import os
import sys
from typing import TYPE_CHECKING

from faultcage.driver.recording import RunObserver
from faultcage.model.outcomes import FAILING_OUTCOMES
from faultcage.model.records import AttemptFinished, AttemptStarted, DeviceEvent, Record, Test
from faultcage.reports.console.summary import format_opening_line
from faultcage.state.run_state import RunState
from faultcage.util.text import make_printable, print_line

if TYPE_CHECKING:
    from rich.progress import Progress


class TerminalProgress(RunObserver):
    """Prints the progress of one run as its records are written."""

    def __init__(self) -> None:
        self._run: RunState | None = None
        self._bar: Progress | None = None
        #: The outcome of each test that has a final verdict, by the test's index.
        self._final_outcomes: dict[int, str] = {}
        #: The name of the test that each process is running, by the id of the process's first attempt.
        self._running_names: dict[int, str] = {}
        self._failing_indexes: set[int] = set()

    def show_message(self, text: str) -> None:
        print(make_printable(text), file=sys.stderr, flush=True)

    def on_run_started(self, run: RunState) -> None:
        self._run = run
        self._final_outcomes = {}
        self._failing_indexes = set()
        for test in run.planned_tests:
            verdict = run.get_verdict(test)
            if verdict.is_final:
                self._set_final_outcome(test, verdict.outcome)
        print_line(format_opening_line(run))
        if _is_interactive_terminal():
            self._bar = _start_progress_bar(len(run.planned_tests), len(self._final_outcomes))

    def on_record(self, record: Record) -> None:
        run = self._run
        if not run:
            return
        if isinstance(record, AttemptStarted):
            self._running_names[record.bundle_id or record.id] = run.planned_tests[record.test_index].name
        elif isinstance(record, AttemptFinished):
            self._running_names.pop(run.attempts[record.id].process_key, None)
        elif isinstance(record, DeviceEvent):
            self._print_device_event(run, record)
        for test_index in run.get_affected_test_indexes(record):
            self._update_verdict(run, run.planned_tests[test_index])
        if self._bar:
            status = make_printable(f"{len(self._failing_indexes)} failing | {', '.join(self._running_names.values())}")
            self._bar.update(self._bar.task_ids[0], completed=len(self._final_outcomes), description=status)

    def on_run_stopping(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _print_device_event(self, run: RunState, event: DeviceEvent) -> None:
        device = event.device
        if run.sessions[-1].node_boot_ids:
            device += f" of {event.host}"
        self._print_line(f"device {device} {event.event}: {event.detail}".removesuffix(": "))

    def _update_verdict(self, run: RunState, test: Test) -> None:
        """Count the current verdict of `test`, and print it if it is new. Beside a bar, only failures are printed."""
        verdict = run.get_verdict(test)
        if not verdict.is_final:
            self._final_outcomes.pop(test.index, None)
            self._failing_indexes.discard(test.index)
            return
        if verdict.outcome == self._final_outcomes.get(test.index):
            return
        self._set_final_outcome(test, verdict.outcome)
        if verdict.outcome in FAILING_OUTCOMES or not self._bar:
            test_count = str(len(run.planned_tests))
            position = f"{len(self._final_outcomes):>{len(test_count)}}/{test_count}"
            self._print_line(f"[{position}] {verdict.outcome:<10} {test.name} ({verdict.result.duration:.2f} s)")

    def _set_final_outcome(self, test: Test, outcome: str) -> None:
        self._final_outcomes[test.index] = outcome
        if outcome in FAILING_OUTCOMES:
            self._failing_indexes.add(test.index)
        else:
            self._failing_indexes.discard(test.index)

    def _print_line(self, text: str) -> None:
        if self._bar:
            self._bar.console.out(make_printable(text), highlight=False)
        else:
            print_line(make_printable(text))


def _is_interactive_terminal() -> bool:
    if os.environ.get("CI") or os.environ.get("TERM") == "dumb":
        return False
    return bool(sys.stdout and sys.stdout.isatty())


def _start_progress_bar(test_count: int, completed_count: int) -> Progress:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
    from rich.table import Column

    status_column = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    bar = Progress(BarColumn(24), MofNCompleteColumn(), TimeElapsedColumn(), status_column, transient=True, expand=True)
    bar.add_task("", total=test_count, completed=completed_count)
    bar.start()
    return bar
