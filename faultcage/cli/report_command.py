"""`runtests report [RUN]`."""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from faultcage.cli import get_program_name
from faultcage.cli.options import results_option
from faultcage.util.errors import SetupError
from faultcage.util.files import find_xml_files
from faultcage.util.text import make_printable, print_line

if TYPE_CHECKING:
    from faultcage.results.table import ResultTable
    from faultcage.state.run_state import RunState

_STDOUT = "-"
_OUTPUT_FILE = click.Path(dir_okay=False, allow_dash=True, readable=False)


@click.command()
@click.argument("runs", nargs=-1, metavar="[RUN [OTHER]...]")
@click.option("--html", type=_OUTPUT_FILE, metavar="FILE", help="A self-contained HTML page.")
@click.option("--junit", type=_OUTPUT_FILE, metavar="FILE", help="JUnit XML.")
@click.option("--markdown", type=_OUTPUT_FILE, metavar="FILE", help="A summary for a CI job's page.")
@click.option("--csv", type=_OUTPUT_FILE, metavar="FILE", help="The table of results.")
@results_option
def command(runs: tuple[str, ...], results: Path, **outputs: str | None) -> int:
    """Write reports of a RUN, by default the latest, finished or not. With no FILE, print its summary.

    A FILE of - is standard output. The page's matrix compares RUN with the OTHER runs, or else with the newest complete
    run of its list on each other backend. Another runner's JUnit files, or directories of them, are read as one RUN.

    Exits 0 whatever the tests did, and 1 for a merge with a missing, repeated or mismatched shard.
    """
    from faultcage.reports.analysis.junit_runs import load_runs
    from faultcage.results.table import build_result_table

    file_names_by_format = {report_format: name for report_format, name in outputs.items() if name is not None}
    output_paths = _validate_output_files(list(file_names_by_format.values()))
    run, *other_runs = load_runs(runs, results)
    if other_runs and "html" not in file_names_by_format:
        raise SetupError("Only --html shows several runs. To join shards, use: runtests merge")
    source_paths = (Path(path).resolve() for name in run.junit_sources for path in find_xml_files("", name))
    if replaced_paths := set(output_paths).intersection(source_paths):
        raise SetupError(f"A report must not replace {min(replaced_paths)}, which it is read from.")
    if any(Path(path).resolve() in output_paths for path in run.header.lists):
        raise SetupError(f"A report must not replace the run's list, {run.header.list_path}.")
    table = build_result_table(run)
    for report_format, file_name in file_names_by_format.items():
        _write_report(_render_report(report_format, run, table, other_runs), file_name)
    if not file_names_by_format:
        _print_summary(run, table)
    if error_message := _find_integrity_error(run, table):
        click.echo(f"runtests: {error_message}.", err=True)
        return 1
    return 0


def _validate_output_files(file_names: list[str]) -> list[Path]:
    """Return the resolved paths of `file_names`. Raise SetupError for a duplicate or a journal."""
    from faultcage.results.journal import JOURNAL

    paths = [Path(name).resolve() for name in file_names if name != _STDOUT]
    if len(set(paths)) < len(paths) or file_names.count(_STDOUT) > 1:
        raise SetupError("Two reports cannot go to one file.")
    if any(path.name == JOURNAL for path in paths):
        raise SetupError(f"A report must not replace a {JOURNAL}, which is the only record of its run.")
    return paths


def _render_report(report_format: str, run: RunState, table: ResultTable, other_runs: list[RunState]) -> bytes:
    """Render `table` of `run` in `report_format`. Only the HTML page uses `other_runs`."""
    if report_format == "csv":
        from faultcage.results.table import CSV, write_csv

        with tempfile.TemporaryDirectory() as temporary_directory:
            csv_path = Path(temporary_directory, CSV)
            write_csv(table.rows, csv_path)
            return csv_path.read_bytes()
    if report_format == "html":
        from faultcage.reports.analysis.matrices import find_other_backend_runs
        from faultcage.reports.formats.page import render_page

        if not (other_runs or run.junit_sources):
            other_runs = find_other_backend_runs(run)
        return render_page(run, table, other_runs).encode()
    if report_format == "junit":
        from faultcage.reports.formats.junit import render_junit

        return render_junit(run, table).encode()
    from faultcage.reports.formats.markdown import render_markdown

    return render_markdown(run, table).encode()


def _write_report(content: bytes, file_name: str) -> None:
    """Write `content` to `file_name`, or to standard output if that is `-`."""
    if file_name == _STDOUT:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
    else:
        Path(file_name).parent.mkdir(parents=True, exist_ok=True)
        Path(file_name).write_bytes(content)


def _print_summary(run: RunState, table: ResultTable) -> None:
    """Print the summary of `run`. It refers to the run's CSV, so write that if the driver did not."""
    from faultcage.reports.console.summary import format_summary
    from faultcage.results.table import CSV, save_table

    if not run.is_planned:
        print_line(f"The run {run.directory.name} does not know its tests yet.")
        return
    if not run.junit_sources and (run.end_time is None or not (run.directory / CSV).exists()):
        with contextlib.suppress(OSError):  # The directory may belong to another user.
            save_table(run)
    print_line(format_summary(run, get_program_name(), table))


def _find_integrity_error(run: RunState, table: ResultTable) -> str:
    """Return a message if the journal of `run` is damaged or `table` is of an invalid merge, or an empty string."""
    from faultcage.model.outcomes import Cause

    if run.damaged_line_numbers:
        return run.describe_damage()
    for row in table.rows:
        if row.cause == Cause.BAD_MERGE:
            return f"this run is a {make_printable(row.reason)}"
    return ""
