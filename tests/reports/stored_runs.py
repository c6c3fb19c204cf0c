"""Run directories written through the real journal, for cases that would take long to produce with real tests."""

import itertools
import os
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module

from click.testing import CliRunner

from faultcage.model.options import parse_options
from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import (
    AttemptFinished,
    AttemptStarted,
    Plan,
    Purpose,
    Result,
    RunHeader,
    Session,
    SessionEnded,
    Test,
    Versions,
)
from faultcage.model.settings import RunSettings
from faultcage.results.journal import Journal
from faultcage.results.store import create_run_directory, mark_latest
from faultcage.results.table import save_table

#: Test names that a report must not interpret as markup, formulas, control sequences or paths.
UNSAFE_NAMES = [
    "</script><script>document.title='owned'</script>",
    "<img src=x onerror=\"document.title='owned'\"><!--",
    "=SUM(1,2)",
    "'quoted",
    "-1+1",
    "a|b`c``[link](http://example.invalid) *x* @someone",
    "line\nbreak\rand\ttab",
    "bell\x07 nul\x00 \x1b[31mred\x1b]0;title\x07 \ufffe \udcff \u202e",
    "]]> & {{ 7 * 7 }} \u00e9\U0001f642",
    "../../escape",
]
_SETTINGS_BY_PARTIAL_REASON = {"named tests": {"tests": ("a",)}, "shard 1/2": {"shard": (1, 2)}}
_day_numbers = itertools.count(1)


def parse_result(text):
    """Return the result for `text`, which is `outcome` or `outcome/cause`."""
    outcome, _, cause = text.partition("/")
    result = Result(Outcome(outcome), duration=0.01)
    if cause:
        result.cause = Cause(cause)
    return result


def store_run(
    results_directory,
    outcomes,
    *,
    backend="cuda",
    runtime="th",
    partial="",
    name="all",
    log=b"",
    events=(),
    versions=None,
    options=None,
):
    """Write a run to `results_directory`, one day after the previous run, and return its directory.

    By test name, `outcomes` has a Result or its text, and `options` the text of the entry options. The times of
    `events` are relative to the start of the run.
    """
    start_time = 1.7e9 + 86400 * next(_day_numbers)
    run_directory = create_run_directory(results_directory)
    settings = RunSettings(name, seed=1, **_SETTINGS_BY_PARTIAL_REASON.get(partial, {}))
    header = RunHeader(start_time, "/checkout", f"/checkout/testlists/{name}.txt", "", settings)
    if partial in set(Purpose):
        header.purpose = Purpose(partial)
    options = options or {}
    tests = [Test(test, "torch7", test, parse_options(options.get(test, "")), runtime=runtime) for test in outcomes]
    with closing(Journal.create(run_directory, header)) as journal:
        journal.write_records(Session(start_time, "box", "boot", backend, ["0", "1"], ["", ""], 2))
        journal.write_records(Plan(tests))
        for index, result in enumerate(outcomes.values()):
            if isinstance(result, str):
                result = parse_result(result)
            if result.outcome is Outcome.NOT_RUN:
                continue
            if log and not result.log_path:
                result.log_path = f"logs/{index}.log"
                (run_directory / result.log_path).write_bytes(log)
            time = start_time + index // 2 * 0.01
            journal.write_records(
                AttemptStarted(index + 1, index, time, "box", str(index % 2), "process", result.log_path)
            )
            journal.write_records(AttemptFinished(index + 1, time + result.duration, result))
        journal.write_records(Versions(versions or {}))
        for event in events:
            event.time += start_time
            journal.write_records(event)
        journal.write_records(SessionEnded(start_time + 1))
    save_table(journal.run)
    mark_latest(run_directory)
    return run_directory


@dataclass
class CommandResult:
    status: int
    out: str
    err: str


def run_command(name, *arguments):
    """Run the command `name` with `arguments` in this process. A SetupError propagates."""
    command = import_module(f"faultcage.cli.{name}_command").command
    arguments = list(map(os.fspath, arguments))
    result = CliRunner().invoke(command, arguments, standalone_mode=False, catch_exceptions=False)
    return CommandResult(result.return_value, result.stdout_bytes.decode(), result.stderr)
