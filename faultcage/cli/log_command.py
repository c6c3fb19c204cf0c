"""`runtests log TEST`."""

from pathlib import Path

import click

from faultcage.cli.options import results_option
from faultcage.util.text import print_line

run_option = click.option(
    "--run", "run_name", metavar="RUN", help="A run's directory or name.  [default: the newest that has the test]"
)


@click.command()
@click.argument("name", metavar="TEST")
@run_option
@results_option
def command(name: str, run_name: str | None, results: Path) -> int:
    """Print a test's log, under its outcome, command, directory, pinning and seed.

    TEST is a test's name, or a part of it that no other test has.
    """
    from faultcage.reports.console.log_view import format_log_with_header
    from faultcage.reports.invocation import find_test

    print_line(format_log_with_header(*find_test(name, run_name, results)))
    return 0
