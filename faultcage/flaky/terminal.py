"""The options and the output handling that the `stress` and `bisect` commands share."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from faultcage.driver.recording import RunObserver
from faultcage.process.signals import ignore_interruptions
from faultcage.util.text import make_printable, print_line

CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 120}


def _parse_confidence(_context: click.Context, _option: click.Parameter, text: str) -> float:
    """Return the probability that `text` gives as a percentage or a fraction."""
    try:
        confidence = float(text.removesuffix("%"))
    except ValueError:
        confidence = math.nan
    if confidence > 1 or text.endswith("%"):
        confidence /= 100
    if not 0.6 <= confidence <= 0.9999:
        raise click.BadParameter(f"expected 60% to 99.99%, as in 99 or 0.99, but got {text!r}.")
    return confidence


confidence_option = click.option(
    "--confidence",
    default="95%",
    metavar="PERCENT",
    callback=_parse_confidence,
    help="The confidence level of the result.  [default: 95%]",
)
resume_option = click.option("--resume", is_flag=True, help="Continue the latest investigation of this kind.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of the report.")
reset_option = click.option("--reset", metavar="CMD", help="Run CMD before each sequence to clear state left by tests.")


class TerminalObserver(RunObserver):
    """Prints progress messages to standard error."""

    def show_message(self, text: str) -> None:
        print(make_printable(text), file=sys.stderr, flush=True)


@contextmanager
def print_report_on_exit(
    as_json: bool, format_report: Callable[[], Iterable[str]], build_json: Callable[[], dict[str, Any]]
) -> Iterator[None]:
    """Print `format_report()`, or `build_json()` if `as_json`, after the block, even on Ctrl-C or DeviceLost."""
    from faultcage.flaky.sampling import DeviceLost

    def print_report() -> None:
        ignore_interruptions()
        if as_json:
            print_line(json.dumps(build_json()))
        else:
            print_line("\n".join(map(make_printable, format_report())))

    try:
        yield
    except KeyboardInterrupt, DeviceLost:
        print_report()
        raise
    print_report()
