"""`runtests merge RUN...`."""

import os
from pathlib import Path

import click

from faultcage.cli import get_program_name
from faultcage.cli.options import results_option
from faultcage.cli.refusals import RunCreatingCommand
from faultcage.util.text import print_line


@click.command(cls=RunCreatingCommand)
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--mixed-builds", is_flag=True, help="Accept shards that tested different builds, and only note it.")
@results_option
def command(runs: tuple[str, ...], mixed_builds: bool, results: Path) -> int:
    """Join the runs of shards into a new run under --results.

    Each RUN is a run directory, its name, or a results directory, which means its latest run.

    Exits as the whole run would have, and with 1 if a shard is missing, is repeated or differs from the others.
    """
    from faultcage.reports.console.summary import format_summary
    from faultcage.results.merge import merge_runs
    from faultcage.results.rows import build_rows, compute_exit_status
    from faultcage.results.store import invalidate_latest_on_refusal

    with invalidate_latest_on_refusal(results, "a merge"):
        run = merge_runs(_find_run_directories(runs, results), results, mixed_builds)
    print_line(format_summary(run, get_program_name()))
    return compute_exit_status(build_rows(run), run.requires_a_pass)


def _find_run_directories(run_names: tuple[str, ...], results_directory: Path) -> list[Path]:
    """Return the directory of each of `run_names`, without a `latest` link whose run is also named directly."""
    from faultcage.results.store import LATEST, find_run

    # `results/*` names the newest run twice: by its own name, and as `latest`.
    link_names = {name for name in run_names if os.path.basename(os.path.normpath(name)) == LATEST}
    directories = {name: find_run(name, results_directory) for name in run_names}
    directly_named = {directories[name] for name in run_names if name not in link_names}
    return [directories[name] for name in run_names if not (name in link_names and directories[name] in directly_named)]
