"""`runtests suggest [RUN]`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from faultcage.cli.options import results_option
from faultcage.util.errors import SetupError
from faultcage.util.secrets import mask_secrets
from faultcage.util.text import format_name_list, make_printable, print_line

if TYPE_CHECKING:
    from faultcage.results.groups import FailureGroup
    from faultcage.state.run_state import RunState


@click.command()
@click.argument("run_name", required=False, metavar="[RUN]")
@click.option("--apply", is_flag=True, help="Make the edits.")
@click.option("--list", "list_name", metavar="NAME|PATH", help="Where the list is now.  [default: where it was run]")
@click.option(
    "--xfail",
    "group_ids",
    multiple=True,
    metavar="GROUP",
    help="Also mark this group's tests xfail; triage gives its id.",
)
@results_option
def command(run_name: str | None, apply: bool, list_name: str | None, group_ids: tuple[str, ...], results: Path) -> int:
    """Print, as a diff, the list edits that a RUN supports; by default the latest run.

    A test that faulted, crashed or timed out is commented out, with its cause. A known fault that passed under
    --known-faults is restored, and an xfail that passed loses its mark, if there is enough evidence. A test that
    the history shows to be flaky is quarantined, until it has passed 20 runs in a row.
    """
    from faultcage.lists.files import find_list
    from faultcage.plan.project import find_project
    from faultcage.plan.sources import narrow_to_list
    from faultcage.results.journal import read_run
    from faultcage.results.store import find_run
    from faultcage.triage.list_edits import ListText, save_list_text
    from faultcage.triage.suggestions import suggest_edits

    run = read_run(find_run(run_name, results))
    if run.header.is_investigation:
        raise SetupError(f"{run.directory} is a {run.partial_reason} run, under conditions that are not the list's.")
    xfail_groups_by_test = _find_groups_by_test(run, group_ids)
    narrow_to_list(run, list_name)
    list_path = Path(run.header.list_path)
    base_directory = Path(run.header.cwd)
    if list_name:
        list_path = find_list(list_name, Path.cwd())
        base_directory = find_project().root
    if not list_path.is_file():
        raise SetupError(f"The run's list was {list_path}, which is not there now. Say where it is with --list.")
    display_path = os.path.relpath(list_path)
    list_text = ListText(_read_list_with_bom(list_path), display_path, base_directory)
    suggestions = suggest_edits(run, list_text, xfail_groups_by_test)

    diff = "".join(list_text.format_diff(display_path))
    _print_diff(diff)
    lines = [f"Left as it is: {subject}: {reason}." for subject, reason in suggestions.rejected_edits]
    for edit, names in suggestions.test_names_by_edit.items():
        if names:
            lines.append(f"{edit.value} ({len(names)}): {format_name_list(names)}")
    if not diff:
        lines.append(f"The run {run.directory.name} supports no edit to {display_path}.")
    elif not apply:
        lines.append("Nothing was changed. To make these edits, add --apply.")
    elif _is_installed_list(list_path):
        raise SetupError(f"{list_path} is part of the installed package. Copy it, and name the copy with --list.")
    else:
        save_list_text(list_path, list_text.format_edited_text())
        lines.append(f"{display_path} has been edited.")
    click.echo(mask_secrets("\n".join(map(make_printable, lines))), err=True)
    return 0


def _find_groups_by_test(run: RunState, group_ids: tuple[str, ...]) -> dict[str, FailureGroup]:
    """Return the failure group of each test of `run` that is in one of `group_ids`, by test name."""
    from faultcage.results.groups import group_failures

    if not group_ids:
        return {}
    groups_by_id = {group.id: group for group in group_failures(run)}
    groups_by_test = {}
    for group_id in group_ids:
        if group_id not in groups_by_id:
            raise SetupError(f"The run {run.directory.name} has no group {group_id!r}. To see its groups, use triage.")
        for test_index in groups_by_id[group_id].tests:
            groups_by_test[run.tests[test_index].name] = groups_by_id[group_id]
    return groups_by_test


def _read_list_with_bom(path: Path) -> str:
    """Return the text of the list at `path`, including any byte order mark."""
    from faultcage.lists.files import read_list
    from faultcage.triage.list_edits import BOM

    with path.open("rb") as file:
        has_bom = file.read(3) == BOM.encode()
    if has_bom:
        return BOM + read_list(path)
    return read_list(path)


def _print_diff(diff: str) -> None:
    """Print `diff`: with control characters escaped on a terminal, and otherwise in a form that `patch` accepts."""
    from faultcage.triage.list_edits import BOM

    if sys.stdout.isatty():
        for line in diff.replace(BOM, "").split("\n")[:-1]:
            print_line(make_printable(line.removesuffix("\r")))
    else:
        sys.stdout.buffer.write(mask_secrets(diff).encode(errors="backslashreplace"))
        sys.stdout.flush()


def _is_installed_list(path: Path) -> bool:
    """Return True if `path` is a shipped list inside the installed package, rather than in a checkout."""
    from faultcage.lists.files import SHIPPED

    package_directory = SHIPPED.parent
    is_in_package = package_directory.name == "faultcage" and (package_directory / "cli").is_dir()
    return is_in_package and path.is_relative_to(SHIPPED)
