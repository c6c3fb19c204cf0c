"""`runtests PATH...` and `runtests --list NAME`."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from faultcage.cli import SUBCOMMANDS, bazel_environment, get_program_name
from faultcage.cli.options import add_all_options, get_explicit_options
from faultcage.cli.refusals import RunCreatingCommand
from faultcage.model.outcomes import FAILING_OUTCOMES
from faultcage.plan.project import find_project
from faultcage.process.signals import ignore_interruptions
from faultcage.util.errors import SetupError
from faultcage.util.text import print_line

_SUBCOMMAND_LIST = "\n".join(f"  {name:<12}{description}" for name, description in SUBCOMMANDS.items())
_EPILOG = f"""\b
Examples:
  runtests tests/ build/gemm_test               a directory and a googletest binary
  runtests tests/ -k 'conv and bfloat16'        some of their tests
  runtests tests/ -x -- --runslow               stop at a failure; give pytest an option
  runtests 'tests/ops.py::*half*'               a name may contain *
  echo '#*bfloat16*  # why' >> skips.txt        skip a family: # marks known faults
  runtests --list skips.txt tests/              run all but those

\b
To keep options for everyone, put them in faultcage.toml, by their long names:
  list = "skips.txt"
  timeout = "10m"

\b
Other commands, each with a --help of its own:
{_SUBCOMMAND_LIST}"""


class _RunCommand(RunCreatingCommand):
    """Passes the arguments after `--` to the command's function as `trailing_arguments`."""

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        separator_index = len(arguments)
        if "--" in arguments:
            separator_index = arguments.index("--")
        remaining_arguments = super().parse_args(context, arguments[:separator_index])
        context.params["trailing_arguments"] = arguments[separator_index + 1 :]
        return remaining_arguments


@click.command(
    cls=_RunCommand,
    epilog=_EPILOG,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.argument("tests", nargs=-1, metavar="[PATH|TEST]... [-- ARGS...]")
@add_all_options
@click.option("-x", "exit_first", is_flag=True, help="The same as --maxfail 1.")
@click.option("--test", "more_tests", multiple=True, metavar="TEST", help="Name a test, even one that starts with -.")
@click.option("--resume", is_flag=True, help="Finish the latest run.")
@click.option("--failed", is_flag=True, help="Run what failed in the latest run, with its seed and options.")
@click.option("--dry-run", is_flag=True, help="Show what would run, and run no test. Exits 1 if something cannot run.")
@click.version_option(package_name="faultcage", prog_name="faultcage")
def command(results: Path, resume: bool, failed: bool, dry_run: bool, **options: Any) -> int:
    """Run Python files, directories and test binaries, and contain their crashes, hangs and device faults.

    With --list, run that list, or the named TESTS of it. With neither, run the project's list.

    Exits 0 if nothing failed, 1 if a test failed or did not run, and 2 for a usage or set-up error.
    """
    if len(sys.argv) == 1 and not find_project().settings.get("list"):
        raise click.exceptions.NoArgsIsHelpError(click.get_current_context())

    from faultcage import api
    from faultcage.reports.console import summary
    from faultcage.reports.console.progress import TerminalProgress
    from faultcage.results.rows import build_rows
    from faultcage.results.store import invalidate_latest_on_refusal
    from faultcage.results.table import compute_run_status
    from faultcage.state.run_state import RunState

    class CommandObserver(TerminalProgress):
        def on_run_stopping(self) -> None:
            ignore_interruptions()
            super().on_run_stopping()

        def on_run_finished(self, run: RunState) -> None:
            bazel_environment.write_xml_report(run)
            print_line(summary.format_summary(run, get_program_name()))

    _expand_shorthands(options)
    if dry_run:
        explicit_options = get_explicit_options(bazel_environment.apply_to_options(options))
        if resume:
            raise SetupError("--dry-run cannot be combined with --resume. To see what is left, use: runtests report")
        run = api.execute_dry_run(explicit_options, results, CommandObserver(), failed)
        print_line(summary.format_dry_run(run))
        return int(any(test.preset_result and test.preset_result.outcome in FAILING_OUTCOMES for test in run.tests))
    with invalidate_latest_on_refusal(results):
        explicit_options = get_explicit_options(bazel_environment.apply_to_options(options))
    run = api.execute_run(explicit_options, results, CommandObserver(), resume, failed)
    rows = build_rows(run)
    # Bazel starts every shard of a target, even if --test_filter leaves tests for only one of them.
    is_bazel_shard = "shard" in explicit_options and not options["shard"]
    if is_bazel_shard and run.all_test_names and not rows:
        return 0
    return compute_run_status(run, rows)


def _expand_shorthands(options: dict[str, Any]) -> None:
    """Replace `-x`, `--test` and `-- ARGS` in the parsed `options` with the settings that they stand for."""
    if options.pop("exit_first") and options["maxfail"] is None:
        options["maxfail"] = 1
    options["tests"] += options.pop("more_tests")
    if trailing_arguments := options.pop("trailing_arguments"):
        options["args"] = f"{options['args'] or ''} {shlex.join(trailing_arguments)}"
