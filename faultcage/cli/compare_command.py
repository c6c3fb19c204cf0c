"""`runtests compare BEFORE AFTER`."""

from pathlib import Path

import click

from faultcage.cli.options import results_option
from faultcage.util.text import print_line


@click.command()
@click.argument("before")
@click.argument("after")
@click.option("--all", "show_all", is_flag=True, help="Show every change, however many there are.")
@click.option("--partial", is_flag=True, help="Compare only the tests that a partial or unfinished AFTER ran.")
@results_option
def command(before: str, after: str, show_all: bool, partial: bool, results: Path) -> int:
    """Show what changed from BEFORE to AFTER. Each is a run directory, its name, a CSV of results, or JUnit XML: a
    file, a directory or a quoted glob.

    Exits 1 for a regression: a new failing row, a failure that became a crash, gpu_fault or timeout, a bare xfail whose
    failure group changed, or a pass that became anything else or vanished. An xfail that now passes is a fix. A
    flaky pass and a quarantined failure are listed, and are no regression.
    """
    from faultcage.reports.analysis.compare import compare_runs, count_regressions, load_compared_run
    from faultcage.reports.console.comparison import format_comparison

    before_run = load_compared_run(before, results)
    after_run = load_compared_run(after, results)
    changes = compare_runs(before_run, after_run, only_what_ran=partial)
    print_line(format_comparison(before_run, after_run, changes, show_all))
    return int(count_regressions(changes) > 0)
