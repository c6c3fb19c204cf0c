"""`runtests doctor`."""

from itertools import chain
from pathlib import Path
from typing import Any

import click

from faultcage.cli.options import add_all_options, get_explicit_options
from faultcage.util.text import make_printable, print_line


@click.command()
@add_all_options
def command(results: Path, **options: Any) -> int:
    """Show the options that a run would have and where each comes from, then its runtime, devices and kernel log.

    Exits 1 if there is a problem.
    """
    from faultcage.doctor import check_machine, explain_options
    from faultcage.driver.recording import RunObserver
    from faultcage.plan.project import build_run_settings

    class StdoutObserver(RunObserver):
        def show_message(self, text: str) -> None:
            print_line(text)

    settings = build_run_settings(get_explicit_options(options))
    exit_status = 0
    for check in chain([explain_options(settings, results)], check_machine(settings, StdoutObserver())):
        prefix = f"{check.status:<9}{check.topic:<11}"
        line_separator = "\n" + " " * 20
        print_line(prefix + line_separator.join(map(make_printable, check.message.splitlines())))
        if check.status == "problem":
            exit_status = 1
    return exit_status
