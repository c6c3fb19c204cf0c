"""`runtests debug TEST [--with CMD]`."""

from pathlib import Path
from typing import Any

import click

from faultcage.cli.options import add_setting_options, get_explicit_options, results_option
from faultcage.model.settings import Trait, list_options_with_trait
from faultcage.util.secrets import mask_secrets


@click.command()
@click.argument("name", metavar="TEST")
@click.option("--with", "debugger", metavar="CMD", help="A prefix for its process, such as 'gdb --args' or cuda-gdb.")
@add_setting_options(list_options_with_trait(Trait.DEBUG), results_option)
def command(name: str, debugger: str | None, results: Path, **options: Any) -> int:
    """Run one TEST in the foreground, on this terminal and with no timeout, so that breakpoint() works.

    It has its device to itself, and the seed, options and device of the newest run that has it. Nothing is stored.
    Exits 0 if it succeeded, and 1 if not.
    """
    from faultcage.debug import debug_test
    from faultcage.driver.recording import RunObserver

    class StderrObserver(RunObserver):
        def show_message(self, text: str) -> None:
            click.echo(mask_secrets(text), err=True)

    return debug_test(get_explicit_options(options | {"tests": (name,)}), debugger, results, StderrObserver())
