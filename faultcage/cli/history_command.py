"""`runtests history`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from faultcage.cli.options import results_option
from faultcage.util.text import make_printable, print_line

if TYPE_CHECKING:
    from faultcage.reports.analysis.digests import Digest


@click.command()
@click.argument("tests", nargs=-1)
@click.option("--list", metavar="NAME", help="The trend of this list.")
@click.option("--runtime", metavar="NAME", help="The trend on this runtime, such as th or embedded.")
@click.option("--backend", metavar="NAME", help="The trend on this backend.")
@click.option("--last", type=click.IntRange(1), default=30, metavar="N", help="Recent runs to evaluate.  [default: 30]")
@click.option("--all", "show_all", is_flag=True, help="Show every run and every test.")
@results_option
def command(tests: tuple[str, ...], last: int, show_all: bool, results: Path, **filters: str | None) -> int:
    """Show the pass rate over time, the recent outcomes of the tests or the named TESTS, and the flakiest.

    The trend is that of the newest complete run: its list, on its runtime and backend.

    If TESTS has JUnit files, or directories of them, each is one run of another runner, and they are the trend.
    """
    from faultcage.reports.analysis.digests import build_digest, read_digests
    from faultcage.reports.analysis.junit_runs import is_junit_source, load_junit_run
    from faultcage.reports.console.history import choose_trend, format_history

    digests, error_messages = read_digests(results)
    if junit_names := [name for name in tests if is_junit_source(name) and not _has_tests_under(name, digests)]:
        tests = tuple(name for name in tests if name not in junit_names)
        digests = [build_digest(load_junit_run([name])) for name in junit_names]
        digests.sort(key=lambda digest: digest.created)
        error_messages = []
    for error_message in error_messages:
        click.echo(make_printable(f"A run is left out: {error_message}"), err=True)
    list_name = filters["list"]
    if list_name and not any(digest.list_name == list_name for digest in digests):
        filters["list"] = Path(list_name).stem
    print_line(format_history(digests, choose_trend(digests, results, **filters), tests, last, show_all))
    return 0


def _has_tests_under(path: str, digests: list[Digest]) -> bool:
    """Return True if `path` is a directory of tests in one of `digests`. It may also hold XML files."""
    if not Path(path).is_dir():
        return False
    prefix = f"{Path(path)}/"
    return any(name.startswith(prefix) for digest in reversed(digests) for name, _ in digest.iterate_outcomes())
