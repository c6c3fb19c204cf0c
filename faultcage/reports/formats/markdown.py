"""A summary in Markdown, for a CI job's page or a pull request comment."""

import re
from collections import Counter
from collections.abc import Iterator

from faultcage.model.outcomes import Outcome
from faultcage.reports.analysis.operators import build_operator_entries
from faultcage.reports.analysis.traits import GroupTraits
from faultcage.reports.console.operators import describe_fallback_passes, format_operator_counts
from faultcage.reports.console.summary import format_failure_count, format_runtime_and_device
from faultcage.reports.evidence import OUTCOMES_BY_SEVERITY, format_outcome_with_cause, get_list_name, truncate_text
from faultcage.reports.pass_rate import describe_rate_without_suite_skips, format_pass_rate
from faultcage.reports.run_notes import build_run_notes
from faultcage.results.rows import ResultRow
from faultcage.results.table import ResultTable, has_failed
from faultcage.state.run_state import RunState
from faultcage.util.text import format_count, make_printable

# Together these keep the text well below the 1 MiB that GitHub accepts for a step summary.
_MAX_VALUE_COUNT = 10
_MAX_GROUPS = 30
_MAX_TESTS_PER_GROUP = 10
_MAX_NOTES = 30
_MAX_OPERATORS = 50
_MAX_TEXT_LENGTH = 240


def render_markdown(run: RunState, table: ResultTable) -> str:
    """Return the Markdown summary of `run`, whose results are `table`."""
    rows = table.rows
    lines = [*_format_heading(run, rows), *_format_outcome_table(rows)]
    lines += [*_format_operators(run), *_format_groups(run, table)]
    if not_run_rows := [row for row in rows if row.outcome == Outcome.NOT_RUN]:
        lines += [f"### {format_count(len(not_run_rows), 'test')} did not run", "", *_format_test_list(not_run_rows)]
    if notes := build_run_notes(run):
        items = [_format_code_span(note, 4 * _MAX_TEXT_LENGTH) for note in notes[:_MAX_NOTES]]
        lines += ["### Notes", "", *_format_bullet_list(items, len(notes))]
    return "\n".join(lines)


def _format_heading(run: RunState, rows: list[ResultRow]) -> list[str]:
    status = "passed"
    if has_failed(run, rows):
        status = "failed"
    pass_rate = f"**{format_pass_rate(rows)}**{describe_rate_without_suite_skips(run, rows)}"
    description = f"Pass rate {pass_rate} on {_format_code_span(format_runtime_and_device(run))}."
    description = " ".join([description, *describe_fallback_passes(rows)])
    if run.partial_reason:
        description += f" This is a partial run: {_format_code_span(run.partial_reason)}."
    return [f"## {_format_code_span(get_list_name(run.header))} {status}", "", description, ""]


def _format_outcome_table(rows: list[ResultRow]) -> Iterator[str]:
    counts = Counter(row.outcome for row in rows)
    outcomes = [outcome for outcome in reversed(OUTCOMES_BY_SEVERITY) if counts[outcome]]
    if not outcomes:
        return
    headings = [f"`{outcome}`" for outcome in outcomes]
    alignments = ["---:" for _ in outcomes]
    totals = [str(counts[outcome]) for outcome in outcomes]
    for cells in (headings, alignments, totals):
        yield f"| {' | '.join(cells)} |"
    yield ""


def _format_operators(run: RunState) -> list[str]:
    """Return the section on the operators that `run` lacks, if there are any."""
    entries = build_operator_entries(run)
    if not entries:
        return []
    items = []
    for entry in entries[:_MAX_OPERATORS]:
        test_count = format_count(len(entry.test_names), "test")
        items.append(f"{test_count}: {_format_code_span(entry.name)}, {_format_code_span(entry.describe_status())}")
    return [f"**{format_operator_counts(entries)}**", "", *_format_bullet_list(items, len(entries))]


def _format_groups(run: RunState, table: ResultTable) -> list[str]:
    rows, groups = table
    if not groups:
        return []
    traits = GroupTraits(run, rows)
    lines = [f"**{format_failure_count(groups)}**", ""]
    for group in groups[:_MAX_GROUPS]:
        description = f"Group `{group.id}`"
        if common_traits := traits.describe_group(group):
            description += f": {_format_code_span(common_traits)}"
        lines += [f"### {format_count(len(group.tests), 'test')}: {_format_code_span(group.title)}", ""]
        lines += [description, ""]
        for value_line in group.describe_values(_MAX_VALUE_COUNT):
            lines += [_format_code_span(value_line), ""]
        example_first_indexes = sorted(group.tests, key=lambda index: index != group.example)
        lines += _format_test_list([rows[index] for index in example_first_indexes])
    if omitted_groups := groups[_MAX_GROUPS:]:
        lines += [f"And {format_failure_count(omitted_groups)}, which `runtests triage` shows.", ""]
    return lines


def _format_test_list(rows: list[ResultRow]) -> list[str]:
    items = []
    for row in rows[:_MAX_TESTS_PER_GROUP]:
        item = f"`{format_outcome_with_cause(row.outcome, row.cause)}` {_format_code_span(row.test)}"
        if row.reason.strip():
            item += f": {_format_code_span(row.reason)}"
        items.append(item)
    return _format_bullet_list(items, len(rows))


def _format_bullet_list(items: list[str], total_count: int) -> list[str]:
    """Format `items`, which are the first of `total_count`, as a list that ends in a blank line."""
    lines = [f"- {item}" for item in items]
    if total_count > len(items):
        lines.append(f"- and {total_count - len(items)} more")
    return [*lines, ""]


def _format_code_span(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    """Put up to `max_length` characters of `text` in a code span, where links, mentions and HTML are not parsed."""
    text = truncate_text(make_printable(text), max_length)
    longest_backtick_run = max(map(len, re.findall("`+", text)), default=0)
    if text and not longest_backtick_run:
        return f"`{text}`"
    delimiter = "`".ljust(longest_backtick_run + 1, "`")
    return f"{delimiter} {text} {delimiter}"
