"""`runtests import ctest|bazel|skips|log`."""

from collections import Counter
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from faultcage.cli.options import results_option
from faultcage.util.errors import SetupError
from faultcage.util.text import make_printable, print_line

if TYPE_CHECKING:
    from faultcage.importers.list_builder import ListBuilder
    from faultcage.importers.skips import SkipList

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
def command() -> None:
    """Create a list from CTest, Bazel or a skip list, or a run from a saved log."""


@command.command("ctest")
@click.argument("build_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-C", "--config", "configuration", metavar="NAME", help="The build configuration, as for ctest -C.")
def print_ctest_list(build_dir: Path, configuration: str | None) -> int:
    """Print a list of the tests in the CMake build directory BUILD_DIR.

    Its paths are relative to the current directory. Settings that cannot be imported are reported on standard error.
    """
    from faultcage.importers.ctest import import_ctest

    _print_list(import_ctest(build_dir, configuration))
    return 0


@command.command("bazel")
@click.argument("build_file", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--select",
    "true_conditions",
    metavar="LABEL",
    multiple=True,
    help="A condition of select() to treat as true; may be repeated.",
)
def print_bazel_list(build_file: Path, true_conditions: tuple[str, ...]) -> int:
    """Print a list of the test targets in BUILD_FILE. Bazel is not required.

    Its paths are relative to the current directory. Settings that cannot be imported are reported on standard error.
    """
    if not find_spec("starlark"):
        raise SetupError(
            "import bazel requires starlark-pyo3, which is installed by default only on platforms with a wheel. "
            "To build it, install Rust and run: pip install 'faultcage[bazel]'"
        )
    from faultcage.importers.bazel import import_bazel

    _print_list(import_bazel(build_file, true_conditions))
    return 0


@command.command("skips")
@click.argument("files", nargs=-1, required=True, type=_EXISTING_FILE)
@click.option("--root", metavar="DIR", default="", help="The directory that the pytest ids are relative to.")
@click.option("--binary", metavar="PATH", default="", help="The binary that the filters apply to.  [default: any]")
def print_skip_list(files: tuple[Path, ...], root: str, binary: str) -> int:
    """Print a known fault for each test that FILES skip, with its reason and link.

    A file contains pytest ids and @regexp lines, PyTorch's JSON of disabled tests, or googletest filters.
    """
    from faultcage.importers.skips import SkipList

    skip_list = SkipList(root, binary)
    for file in files:
        skip_list.add_file(file)
    _print_list(skip_list)
    return 0


@command.command("log")
@click.argument("file", type=_EXISTING_FILE)
@click.option(
    "--list",
    "list_name",
    metavar="NAME|PATH",
    help="The script or its list, which gives the known faults and the history that the run joins.",
)
@click.option("--backend", metavar="NAME", default="", help="The backend that the tests ran on, such as cuda or rocm.")
@click.option(
    "--date",
    type=click.DateTime(["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S"]),
    metavar="'YYYY-MM-DD [HH:MM]'",
    help="The local time of the run.  [default: the modification time of FILE]",
)
@results_option
def record_log(file: Path, list_name: str | None, backend: str, date: datetime | None, results: Path) -> int:
    """Record FILE, the saved output of a script of th commands, as a run. Exit with 0 even if its tests failed."""
    from faultcage.importers.script_log import import_log
    from faultcage.reports.pass_rate import format_pass_rate
    from faultcage.results.rows import build_rows

    timestamp = None
    if date:
        current_year = datetime.now().year
        if not 1970 <= date.year <= current_year:
            message = f"the year must be from 1970 to {current_year}, got {date.year}."
            raise click.BadParameter(message, param_hint="--date")
        timestamp = date.timestamp()
    run = import_log(file, results, list_name, backend.lower(), timestamp)
    rows = build_rows(run)
    outcome_counts = Counter(row.outcome for row in rows)
    counts_text = ", ".join(f"{count} {outcome}" for outcome, count in outcome_counts.most_common())
    print_line(f"Recorded a run of {datetime.fromtimestamp(run.header.created):%Y-%m-%d %H:%M}: {counts_text}")
    if not list_name:
        print_line("Without --list, the run has no known faults and shares its history only with other imported logs.")
    print_line(f"Pass rate {format_pass_rate(rows)}")
    print_line(make_printable(f"Results: {run.directory}"))
    return 0


def _print_list(builder: ListBuilder | SkipList) -> None:
    """Print the list in `builder` to standard output, and its notes to standard error."""
    click.echo(builder.format_text().encode(errors="surrogateescape"))
    for note in builder.format_notes():
        click.echo(f"runtests: {note}", err=True)
