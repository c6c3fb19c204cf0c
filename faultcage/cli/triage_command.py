"""`runtests triage [RUN]`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from faultcage.cli import get_program_name
from faultcage.cli.options import results_option
from faultcage.util.errors import SetupError
from faultcage.util.text import format_count, print_line

if TYPE_CHECKING:
    from faultcage.results.table import ResultTable
    from faultcage.state.run_state import RunState


@click.command()
@click.argument("run_names", nargs=-1, metavar="[RUN | XML...]")
@click.option("--group", "group_ids", multiple=True, metavar="ID", help="Only this group, with every one of its tests.")
@click.option("--json", "as_json", is_flag=True, help="Print each group's id, title and tests as JSON.")
@results_option
def command(run_names: tuple[str, ...], group_ids: tuple[str, ...], as_json: bool, results: Path) -> int:
    """Group the failures of a RUN, by default the latest, by root cause, largest first.

    XML is another runner's JUnit report, or a directory of them.

    Exits 0 whatever the tests did, and 1 if the run's journal is damaged.
    """
    from faultcage.reports.analysis.junit_runs import load_run
    from faultcage.results.table import ResultTable, build_result_table

    run = load_run(run_names, results)
    if not run.is_planned:
        raise SetupError(f"The run {run.directory.name} does not know its tests, so it has no failures to group.")
    rows, groups = build_result_table(run)
    if unknown_ids := sorted(set(group_ids) - {group.id for group in groups}):
        raise SetupError(
            f"The run {run.directory.name} has no group {unknown_ids[0]!r}. Without --group, all are shown."
        )
    if group_ids:
        groups = [group for group in groups if group.id in group_ids]
    table = ResultTable(rows, groups)
    if as_json:
        print_line(_format_json(run, table))
    else:
        print_line(_format_text(run, table, every_test=bool(group_ids)))
    if run.damaged_line_numbers:
        click.echo(f"runtests: {run.describe_damage()}.", err=True)
        return 1
    return 0


def _format_text(run: RunState, table: ResultTable, every_test: bool) -> str:
    """Describe the failure groups in `table` of `run`: each with one example or, with `every_test`, in full."""
    from faultcage.model.outcomes import Outcome
    from faultcage.reports.console.summary import format_triage

    lines = ["No test failed."]
    if table.groups:
        _separator, *lines = format_triage(run, table, get_program_name(), every_test)
    if not_run_count := sum(row.outcome == Outcome.NOT_RUN for row in table.rows):
        lines += ["", f"{format_count(not_run_count, 'test')} did not run."]
    return "\n".join(lines)


def _format_json(run: RunState, table: ResultTable) -> str:
    """Return the failure groups in `table` of `run` as JSON."""
    from faultcage.reports.analysis.traits import GroupTraits

    traits = GroupTraits(run, table.rows)
    groups = [
        {
            "id": group.id,
            "title": group.title,
            "tests": [table.rows[index].test for index in group.tests],
            "example": table.rows[group.example].test,
            "in_common": traits.describe_group(group),
            "values": group.values,
        }
        for group in table.groups
    ]
    return json.dumps({"groups": groups}, indent=2)
