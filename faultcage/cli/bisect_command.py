"""`runtests bisect order TEST` and `runtests bisect commits TEST`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import click

from faultcage.cli import get_program_name
from faultcage.cli.options import add_execution_options, get_explicit_options, parse_duration_option
from faultcage.flaky import terminal
from faultcage.model.schema import Key, get_schema
from faultcage.util.errors import SetupError


class _BisectOptions(NamedTuple):
    """The options of both bisections that are not run settings."""

    confidence: Annotated[float, Key("confidence")]
    max_runs: Annotated[int, Key("max_runs")]
    max_seconds: Annotated[float | None, Key("max_time")]
    resume: Annotated[bool, Key("resume")]
    as_json: Annotated[bool, Key("as_json")]
    results_directory: Annotated[Path, Key("results")]


def _split_options(test: str | None, options: dict[str, Any]) -> tuple[_BisectOptions, dict[str, Any]]:
    """Return the bisection's own `options`, and the run settings that the user gave, including `test`."""
    bisect_options = _BisectOptions(*(options.pop(name) for name in get_schema(_BisectOptions)))
    if test is not None:
        options["tests"] = (test,)
    return bisect_options, get_explicit_options(options)


def _run_bisection(
    subcommand: str,
    options: _BisectOptions,
    explicit_options: dict[str, Any],
    parameters: dict[str, Any],
    bisection_class: Callable[..., Any],
    format_report: Callable[[Any], Iterable[str]],
    build_json: Callable[[Any], dict[str, Any]],
) -> int:
    """Run a `bisection_class` for `subcommand`, print its report, and return the exit status.

    `explicit_options` and `parameters` are passed to `open_investigation`.
    """
    from faultcage.flaky.budget import Budget
    from faultcage.flaky.investigation import open_investigation

    with open_investigation(
        f"bisect {subcommand}",
        explicit_options,
        parameters,
        options.results_directory,
        terminal.TerminalObserver(),
        options.resume,
        discover_all=subcommand == "order",
    ) as investigation:
        bisection = bisection_class(investigation, Budget(options.max_runs, options.max_seconds), options.confidence)
        with terminal.print_report_on_exit(
            options.as_json, lambda: format_report(bisection), lambda: build_json(bisection)
        ):
            bisection.find_causes()
    return int(not bisection.result.cause_indexes)


def _add_bisect_options(function: Any) -> Any:
    """Decorate the command `function` with the argument and the options of both bisections."""
    for decorator in (
        add_execution_options,
        terminal.json_option,
        terminal.resume_option,
        click.option(
            "--max-time", metavar="TIME", callback=parse_duration_option, help="Stop after TIME, such as 90, 10m or 2h."
        ),
        click.option(
            "--max-runs", type=click.IntRange(1), default=2000, metavar="N", help="Stop after N runs.  [default: 2000]"
        ),
        terminal.confidence_option,
        click.argument("test", required=False),
    ):
        function = decorator(function)
    return function


@click.group(context_settings=terminal.CONTEXT_SETTINGS)
def command() -> None:
    """Find the earlier tests, or the commit, that cause a failure, even an intermittent one.

    Exits 0 if a cause is established, 1 if none is, and 2 for a usage or set-up error.
    """


@command.command("order")
@terminal.reset_option
@_add_bisect_options
def bisect_order(test: str | None, reset: str | None, **options: Any) -> int:
    """Find the fewest earlier tests of the list that make TEST fail.

    Without --list, it uses the list and the interpreters of the latest run. Without TEST too, it uses the first test
    that this run marked flaky with the cause order_dependent.
    """
    from faultcage.flaky.bisection_reports import build_order_json, format_order_report
    from faultcage.flaky.order import OrderBisection
    from faultcage.flaky.order_sequences import read_latest_run_options

    bisect_options, explicit_options = _split_options(test, options)
    parameters: dict[str, Any] = {"reset": reset, "bundled": None}
    if "isolation" in explicit_options:
        parameters["bundled"] = explicit_options["isolation"] in ("auto", "bundle")
    if not bisect_options.resume:
        if "list" not in explicit_options:
            latest_options = read_latest_run_options(bisect_options.results_directory, select_target=not test)
            explicit_options = latest_options | explicit_options
        explicit_options["jobs"] = 1  # the tests of a sequence run one after another
    return _run_bisection(
        "order",
        bisect_options,
        explicit_options,
        parameters,
        OrderBisection,
        lambda bisection: format_order_report(bisection, get_program_name()),
        lambda bisection: build_order_json(bisection, get_program_name()),
    )


@command.command("commits")
@click.option("--good", metavar="REV", help="A commit from before the failure rate rose.")
@click.option("--bad", metavar="REV", help="A commit from after it rose.  [default: HEAD]")
@click.option("--build", metavar="CMD", help='Run CMD in the worktree of each commit; it may install under "$PREFIX".')
@_add_bisect_options
def bisect_commits(test: str | None, good: str | None, bad: str | None, build: str | None, **options: Any) -> int:
    """Find the commit that raised the failure rate of TEST. Your checkout, index and branch are not changed."""
    from faultcage.flaky.bisection_reports import build_commits_json, format_commits_report
    from faultcage.flaky.commits import CommitBisection
    from faultcage.flaky.worktree import resolve_revision

    bisect_options, explicit_options = _split_options(test, options)
    if not bisect_options.resume:
        if not good:
            raise SetupError("--good is required: name a commit from before the failure rate rose, as in --good v1.0.")
        bad = bad or "HEAD"
    parameters = {
        "good": good and resolve_revision(Path.cwd(), "--good", good),
        "bad": bad and resolve_revision(Path.cwd(), "--bad", bad),
        "build": build,
    }
    return _run_bisection(
        "commits",
        bisect_options,
        explicit_options,
        parameters,
        CommitBisection,
        lambda bisection: format_commits_report(bisection, get_program_name()),
        build_commits_json,
    )
