"""The opening line and the closing summary of a run, for a terminal."""

from collections import Counter
from collections.abc import Iterator

from faultcage.devices.vendors.registry import supports_compute_sanitizer
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Test
from faultcage.plan.rerun_command import build_rerun_arguments
from faultcage.reports.analysis.operators import build_operator_entries
from faultcage.reports.analysis.traits import GroupTraits
from faultcage.reports.console.operators import describe_fallback_passes, format_operator_counts
from faultcage.reports.evidence import format_outcome_with_cause, truncate_text
from faultcage.reports.pass_rate import describe_rate_without_suite_skips, format_pass_rate
from faultcage.reports.run_notes import build_run_notes, format_results_option
from faultcage.results.groups import FailureGroup
from faultcage.results.rows import ResultRow, build_rows, compute_exit_status
from faultcage.results.store import LATEST
from faultcage.results.table import CSV, ResultTable, build_result_table
from faultcage.state.run_state import RunState
from faultcage.util.text import (
    format_count,
    format_name_list,
    format_relative_path,
    format_shell_command,
    make_printable,
    quote_shell_argument,
)

#: Up to this many failures are each shown in full. With more, the summary is cut to fit on one screen.
_MAX_FAILURES_IN_FULL = 6
_MAX_GROUPS_WITH_EXAMPLE = 5
_MAX_GROUPS_LISTED = 10
_MAX_SUMMARY_VALUE_COUNT = 5
_MAX_TRIAGE_VALUE_COUNT = 30
_MAX_LINE_LENGTH = 160
_MAX_REASON_LINES = 4


def format_runtime_and_device(run: RunState) -> str:
    """Describe the runtime and the devices of `run`."""
    if run.junit_sources:
        return f"JUnit XML from {format_name_list(run.junit_sources, 3)}"
    runtime = run.runtime or "none"
    th_program = run.header.settings.th
    if th_program and "th" in run.runtime.split("+"):
        runtime += f" ({th_program})"
    return f"runtime {runtime}, device {_format_devices(run)}"


def _format_devices(run: RunState) -> str:
    description = run.device
    if not run.sessions:
        return description
    session = run.sessions[-1]
    if session.devices:
        description = f"{run.backend} {description}"
        if models := sorted(set(filter(None, session.models))):
            description += f" ({', '.join(models)})"
    if session.node_boot_ids:
        description += f" on {format_count(len(session.node_boot_ids), 'node')}"
    return description


def format_opening_line(run: RunState, verb: str = "Running") -> str:
    """Return the first line of output for `run`. It starts with `verb`, unless the run is being resumed."""
    settings = run.header.settings
    if len(run.sessions) > 1:
        verb = "Resuming"
    return make_printable(
        f"{verb} {format_count(len(run.tests), 'test')} of {settings.source_description}: "
        f"{format_runtime_and_device(run)}, "
        f"{format_count(run.sessions[-1].job_count, 'job')}, seed {settings.seed}"
    )


def format_dry_run(run: RunState) -> str:
    """List each test of `run` with `run` or its preset outcome, and the reason."""
    lines = [format_opening_line(run, "Would run")]
    for test, row in zip(run.tests, build_rows(run), strict=True):
        if test.preset_result:
            action, reason = row.outcome, row.reason
        else:
            action, reason = "run", test.reason
        line = f"{action:<12}{test.name}"
        if reason:
            line += f"  # {truncate_text(reason, 2 * _MAX_LINE_LENGTH)}"
        lines.append(make_printable(line))
    return "\n".join([*lines, *map(make_printable, run.notes)])


def format_rerun_command(run: RunState, test: Test, program: str = "runtests") -> str:
    """Return the `program` command that runs only `test` again, from the working directory of `run`."""
    arguments = build_rerun_arguments(run.header, test)
    if run.get_verdict(test).was_poisoned and not run.header.settings.poison:
        arguments.insert(0, "--poison")
    return " ".join([program, *map(quote_shell_argument, arguments)])


def format_summary(run: RunState, program: str = "runtests", table: ResultTable | None = None) -> str:
    """Return the closing summary of `run`, whose commands start with `program`. `table` is built if it is None."""
    table = table or build_result_table(run)
    rows = table.rows
    lines = [*_format_failures(run, table, program), "", *_format_outcome_counts(rows), ""]
    lines += describe_fallback_passes(rows)
    if operators := build_operator_entries(run):
        command = f"{program} operators{_format_run_argument(run)}"
        lines.append(make_printable(f"{format_operator_counts(operators)}. To list them: {command}"))
    lines += map(make_printable, build_run_notes(run, program))
    lines += _explain_incomplete_run(run, rows, program)
    lines += _suggest_sanitizer(run, rows, program)

    pass_rate = format_pass_rate(rows) + describe_rate_without_suite_skips(run, rows)
    pass_rate_line = f"Pass rate {pass_rate}: {format_runtime_and_device(run)}"
    if run.partial_reason:
        pass_rate_line += f", partial run ({run.partial_reason})"
    lines.append(make_printable(pass_rate_line))
    if not run.junit_sources:
        lines.append(make_printable(f"Results: {format_relative_path(run.directory / CSV)}"))
    return "\n".join(lines)


def _format_outcome_counts(rows: list[ResultRow]) -> list[str]:
    # Importing tabulate would add a tenth to the duration of a short run.
    counts = Counter(row.outcome for row in rows)
    cells = [("outcome", "tests"), ("-" * 11, "-" * 7)]
    cells += [(outcome.value, str(counts[outcome])) for outcome in Outcome if counts[outcome]]
    return [f"{outcome:<11}  {count:>7}" for outcome, count in cells]


def _explain_incomplete_run(run: RunState, rows: list[ResultRow], program: str) -> Iterator[str]:
    """Yield a line if some `rows` of `run` did not run, if there are none, or if none passed and none failed."""
    if not_run_count := sum(row.outcome == Outcome.NOT_RUN for row in rows):
        line = f"{format_count(not_run_count, 'test')} did not run."
        # The tests of a shard that a merge lacks have a final verdict, so --resume would not start them.
        if not all(run.get_verdict(test).is_final for test in run.tests):
            line += f" To go on: {program} --resume{format_results_option(run)}"
        yield line
    elif not rows and run.all_test_names:
        yield "There are more shards than tests, and this one has none."
    elif not any(row.fails_run for row in rows) and run.requires_a_pass and compute_exit_status(rows, True):
        yield "Nothing passed, so the run fails."


def _suggest_sanitizer(run: RunState, rows: list[ResultRow], program: str) -> Iterator[str]:
    if run.header.settings.sanitize or not any(row.outcome == Outcome.GPU_FAULT for row in rows):
        return
    if supports_compute_sanitizer(run.backend) and _is_latest_run(run):
        yield f"To find the kernel and line of each fault: {program} --failed --sanitize{format_results_option(run)}"


def _format_failures(run: RunState, table: ResultTable, program: str) -> Iterator[str]:
    """Yield every failure in `table` if there are few, and otherwise its largest groups."""
    rows, groups = table
    if not groups:
        return
    if sum(len(group.tests) for group in groups) <= _MAX_FAILURES_IN_FULL:
        yield from format_triage(run, table, program, every_test=True)
        return
    traits = GroupTraits(run, rows)
    yield ""
    yield format_failure_count(groups)
    for position, group in enumerate(groups[:_MAX_GROUPS_LISTED]):
        yield _format_group_heading(group)
        if position < _MAX_GROUPS_WITH_EXAMPLE:
            value_lines = group.describe_values(_MAX_SUMMARY_VALUE_COUNT)
            yield from _indent_line(truncate_text("; ".join(value_lines), _MAX_LINE_LENGTH))
            yield from _indent_line(traits.describe_group(group))
            yield from _format_example(run, rows[group.example], group)
    command = f"{program} triage{_format_run_argument(run)}"
    advice = f"For every cause, with its tests and a command to reproduce it: {command}"
    if len(groups) > _MAX_GROUPS_LISTED:
        advice = f"And {format_count(len(groups) - _MAX_GROUPS_LISTED, 'more cause')}. {advice}"
    yield advice


def _format_example(run: RunState, row: ResultRow, group: FailureGroup) -> Iterator[str]:
    example = f"e.g. {row.test}"
    if row.reason != group.title:
        example += truncate_text(f": {row.reason}", _MAX_LINE_LENGTH // 2)
    yield from _indent_line(example)
    if row.log:
        yield from _indent_line(f"log: {format_relative_path(run.directory / row.log)}")


def format_triage(run: RunState, table: ResultTable, program: str, every_test: bool = False) -> Iterator[str]:
    """Yield every group of `table` with its shortest example or, with `every_test`, with all its tests."""
    rows, groups = table
    traits = GroupTraits(run, rows)
    yield ""
    yield format_failure_count(groups)
    for group in groups:
        yield ""
        yield _format_group_heading(group)
        for line in group.describe_values(_MAX_TRIAGE_VALUE_COUNT):
            yield from _indent_line(line)
        yield from _indent_line(traits.describe_group(group))
        if every_test:
            for index in group.tests:
                yield from _format_failure(run, run.tests[index], rows[index], group, program)
            continue
        yield from _format_failure(run, run.tests[group.example], rows[group.example], group, program)
        if other_names := [rows[index].test for index in group.tests if index != group.example]:
            yield from _indent_line(f"also: {format_name_list(other_names, 3)}")


def _format_failure(run: RunState, test: Test, row: ResultRow, group: FailureGroup, program: str) -> Iterator[str]:
    """Yield the outcome, reason, log path and rerun command of `test`, which has `row` and belongs to `group`."""
    yield from _indent_line(f"{format_outcome_with_cause(row.outcome, row.cause)}: {row.test}")
    details = []
    if row.reason != group.title:
        details += _truncate_reason(row.reason)
    if row.log:
        details.append(f"log: {format_relative_path(run.directory / row.log)}")
    if test.target:
        details.append(f"reproduce: {format_rerun_command(run, test, program)}")
    for detail in details:
        yield f"        {make_printable(detail)}"


def _truncate_reason(reason: str) -> list[str]:
    """Return the first lines of `reason`. The log and the CSV have all of it."""
    lines = [truncate_text(line, _MAX_LINE_LENGTH) for line in reason.splitlines() if line.strip()]
    if len(lines) <= _MAX_REASON_LINES:
        return lines
    return [*lines[: _MAX_REASON_LINES - 1], "..."]


def format_failure_count(groups: list[FailureGroup]) -> str:
    """Count the failures in `groups`, as in "5 failures from 2 causes"."""
    failure_count = sum(len(group.tests) for group in groups)
    return f"{format_count(failure_count, 'failure')} from {format_count(len(groups), 'cause')}"


def _format_group_heading(group: FailureGroup) -> str:
    title = truncate_text(group.title, _MAX_LINE_LENGTH)
    return make_printable(f"{format_count(len(group.tests), 'test')}: {title}  [{group.id}]")


def _indent_line(text: str) -> Iterator[str]:
    """Yield `text` as an indented line, unless it is empty."""
    if text:
        yield f"    {make_printable(text)}"


def _is_latest_run(run: RunState) -> bool:
    return (run.directory.parent / LATEST).resolve() == run.directory.resolve()


def _format_run_argument(run: RunState) -> str:
    """Return the arguments that select `run` in a report command, after a space."""
    if run.junit_sources:
        return f" {format_shell_command(run.junit_sources)}"
    if _is_latest_run(run):
        return format_results_option(run)
    return f" {quote_shell_argument(format_relative_path(run.directory))}"
