"""`runtests operators [RUN]`."""

import json
from pathlib import Path

import click

from faultcage.cli.options import results_option
from faultcage.util.errors import SetupError
from faultcage.util.text import format_count, print_line


@click.command()
@click.argument("run_names", nargs=-1, metavar="[RUN | XML...]")
@click.option("--json", "as_json", is_flag=True, help="Print each operator's name, status, dtypes and tests as JSON.")
@results_option
def command(run_names: tuple[str, ...], as_json: bool, results: Path) -> int:
    """List the operators that are missing, lack a dtype or fall back to the CPU in a RUN, by default the latest.

    Those with the most tests come first. Exits 0 whatever the tests did, and 1 if the run's journal is damaged.
    """
    from faultcage.model.outcomes import Outcome
    from faultcage.reports.analysis.junit_runs import load_run
    from faultcage.reports.analysis.operators import build_operator_entries
    from faultcage.reports.console.operators import format_operators

    run = load_run(run_names, results)
    if not run.is_planned:
        raise SetupError(f"The run {run.directory.name} does not know its tests, so it shows no operators.")
    entries = build_operator_entries(run)
    if as_json:
        print_line(json.dumps({"operators": [entry.to_mapping() for entry in entries]}, indent=2))
    else:
        print_line(format_operators(entries))
    if not_run_count := sum(run.get_verdict(test).outcome is Outcome.NOT_RUN for test in run.planned_tests):
        click.echo(f"runtests: {format_count(not_run_count, 'test')} did not run.", err=True)
    if run.damaged_line_numbers:
        click.echo(f"runtests: {run.describe_damage()}.", err=True)
        return 1
    return 0
