"""`runtests stress TEST...`."""

from pathlib import Path
from typing import Any

import click

from faultcage.cli import get_program_name
from faultcage.cli.options import add_execution_options, get_explicit_options, parse_duration_option
from faultcage.flaky import terminal
from faultcage.util.errors import SetupError

_DEFAULT_RUNS = 100


@click.command(context_settings=terminal.CONTEXT_SETTINGS)
@click.argument("tests", nargs=-1)
@click.option("--runs", type=click.IntRange(1), metavar="N", help="Run each test N times.  [default: 100]")
@click.option(
    "--time", metavar="TIME", callback=parse_duration_option, help="Start no run after TIME, such as 90, 10m or 2h."
)
@click.option("--until-failure", is_flag=True, help="Stop at the first failure.")
@click.option("--no-diagnosis", is_flag=True, help="Make no further runs to classify the failures.")
@click.option("--in-order", is_flag=True, help="Before each run, run the tests that precede the test in the list.")
@terminal.reset_option
@terminal.confidence_option
@terminal.resume_option
@terminal.json_option
@add_execution_options
def command(
    runs: int | None,
    time: float | None,
    until_failure: bool,
    no_diagnosis: bool,
    in_order: bool,
    reset: str | None,
    confidence: float,
    resume: bool,
    as_json: bool,
    results: Path,
    **options: Any,
) -> int:
    """Repeat the named TESTS of a list, each run with a fresh seed unless --seed is given.

    Reports each test's failure rate, its failure messages and the kind of flake. A known fault runs if it is named.
    Exits 1 if a run failed, if a fault is attributed to no run, or if every run skipped.
    """
    from faultcage.flaky.investigation import open_investigation
    from faultcage.flaky.stress import Stress, StressLimits
    from faultcage.flaky.stress_reports import build_stress_json, format_stress_report

    if reset and not (in_order or resume):
        raise SetupError(f"--reset {reset!r} requires --in-order.")
    limits = StressLimits(runs, time, until_failure)
    if not any(limits) and not resume:
        limits = limits._replace(max_runs=_DEFAULT_RUNS)
    parameters = {"in_order": in_order or None, "reset": reset}
    observer = terminal.TerminalObserver()
    with open_investigation(
        "stress", get_explicit_options(options), parameters, results, observer, resume, discover_all=in_order
    ) as investigation:
        if any(limits):
            investigation.write_note("limits", limits=limits)
        else:
            limits = StressLimits(*investigation.get_notes("limits")[-1]["limits"])
        stress = Stress(investigation, limits, with_diagnosis=not no_diagnosis)
        with terminal.print_report_on_exit(
            as_json,
            lambda: format_stress_report(stress, confidence, get_program_name()),
            lambda: build_stress_json(stress, confidence),
        ):
            stress.measure_tests()
    return int(not stress.succeeded)
