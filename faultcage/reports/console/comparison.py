"""The output of `compare`."""

from collections.abc import Iterator

from faultcage.model.outcomes import Outcome
from faultcage.reports.analysis.compare import (
    REGRESSIONS,
    WORKING_OUTCOMES,
    Change,
    Changes,
    ComparedRun,
    count_regressions,
    match_rows,
)
from faultcage.reports.analysis.saved_table import Line
from faultcage.reports.evidence import format_outcome_with_cause, truncate_text
from faultcage.reports.pass_rate import format_rate
from faultcage.results.groups import GROUPED_OUTCOMES
from faultcage.util.text import format_count, format_name_list, make_printable

_MAX_TESTS_PER_CHANGE = 100
_MAX_GROUPS = 10
_MAX_REASON_LENGTH = 120


def format_comparison(before: ComparedRun, after: ComparedRun, changes: Changes, show_all: bool) -> str:
    """Describe the `changes` from `before` to `after`. Long lists are truncated unless `show_all` is set."""
    lines = [
        *_format_changed_tests(after, changes, show_all),
        *_format_changed_groups(before, after, changes, show_all),
        _format_run_line("Before:", before),
        _format_run_line("After:", after),
        *_format_caveats(before, after, changes),
    ]
    if regression_count := count_regressions(changes):
        lines.append(f"{format_count(regression_count, 'regression')}.")
    else:
        lines.append("No regression.")
    return "\n".join(map(make_printable, lines))


def _format_section(heading: str, items: list[str], max_count: int, show_all: bool) -> Iterator[str]:
    """Yield `heading` and its `items`: at most `max_count` of them, unless `show_all` is set."""
    if show_all:
        max_count = len(items)
    yield heading
    for item in items[:max_count]:
        yield f"  {item}"
    if len(items) > max_count:
        yield f"  ... and {len(items) - max_count} more, which --all shows"
    yield ""


def _format_changed_tests(after: ComparedRun, changes: Changes, show_all: bool) -> Iterator[str]:
    for change, pairs in changes.items():
        # A caveat counts the tests that a partial run left out.
        is_left_out = after.partial_reason and change in (Change.VANISHED_PASS, Change.VANISHED)
        if not pairs or is_left_out:
            continue
        heading = f"{change.value} ({len(pairs)})"
        if change in REGRESSIONS:
            heading += ", a regression"
        items = [_describe_change(change, old, new) for old, new in pairs]
        yield from _format_section(f"{heading}:", items, _MAX_TESTS_PER_CHANGE, show_all)


def _describe_change(change: Change, old: Line | None, new: Line | None) -> str:
    if change is Change.SLOWER and old and new:
        return f"{new.test}: {old.duration_s:.2f} s -> {new.duration_s:.2f} s"
    row = new or old
    assert row
    description = f"{row.test}: {_describe_outcome(change, old)} -> {_describe_outcome(change, new)}"
    if new and (new.outcome != Outcome.PASS or new.cause) and (reason := _shorten_to_one_line(new.reason)):
        description += f": {reason}"
    return description


def _describe_outcome(change: Change, row: Line | None) -> str:
    if row is None:
        return "absent"
    description = format_outcome_with_cause(row.outcome, row.cause)
    if change is Change.CHANGED_XFAIL:
        description += f" [{row.group.strip()}]"
    return description


def _shorten_to_one_line(text: str) -> str:
    return truncate_text(" ".join(text.split()), _MAX_REASON_LENGTH)


def _format_changed_groups(before: ComparedRun, after: ComparedRun, changes: Changes, show_all: bool) -> Iterator[str]:
    """Yield the failure groups that only `after` has, and those that only `before` has."""
    old_groups, new_groups = before.failures_by_group, after.failures_by_group
    if old_groups is None or new_groups is None:
        return
    # A group has not gone if its tests were only left out, skipped or marked, or if they passed by chance.
    retested_names = {
        old.test
        for old, new in match_rows(before.rows, after.rows)
        if old and new and (new.outcome in WORKING_OUTCOMES or new.outcome in GROUPED_OUTCOMES)
    }
    retested_names -= {old.test for old, _ in changes[Change.FLAKE_PASSED] if old}
    added_groups = {group_id: rows for group_id, rows in new_groups.items() if group_id not in old_groups}
    removed_groups = {
        group_id: rows
        for group_id, rows in old_groups.items()
        if group_id not in new_groups and all(row.test in retested_names for row in rows)
    }
    sections = (("New failure groups", after, added_groups), ("Vanished failure groups", before, removed_groups))
    for heading, run, groups in sections:
        if groups:
            items = [_describe_group(run, group_id, rows) for group_id, rows in groups.items()]
            yield from _format_section(f"{heading} ({len(groups)}):", items, _MAX_GROUPS, show_all)


def _describe_group(run: ComparedRun, group_id: str, rows: list[Line]) -> str:
    # A CSV has no titles, so the shortest reason replaces the title.
    title = run.group_titles.get(group_id) or min((row.reason or row.outcome for row in rows), key=len)
    return f"{format_count(len(rows), 'test')}: {_shorten_to_one_line(title)}  [{group_id}]"


def _format_run_line(label: str, run: ComparedRun) -> str:
    pass_count = sum(row.outcome == Outcome.PASS for row in run.rows.values())
    pass_rate = format_rate(pass_count, len(run.rows)) + run.rate_without_suite_skips
    line = f"{label:<8}{pass_rate} in {run.name}: {run.platform}"
    if run.partial_reason:
        line += f", partial run ({run.partial_reason})"
    return line


def _format_caveats(before: ComparedRun, after: ComparedRun, changes: Changes) -> Iterator[str]:
    """Yield what limits the meaning of the `changes` from `before` to `after`."""
    for run in (before, after):
        passes = (row for row in run.rows.values() if row.outcome == Outcome.PASS)
        if untimed_names := [row.test for row in passes if row.duration_s is None]:
            name_list = format_name_list(untimed_names, 3)
            yield f"{run.name} has no readable duration_s, so no slow-down can show, for: {name_list}"
    if before.platform != after.platform:
        yield "The two differ in runtime or backend, so a change may say nothing about the code."
    version_changes = [
        f"{name} {version} -> {after.versions[name]}"
        for name, version in before.versions.items()
        if after.versions.get(name, version) != version
    ]
    if version_changes:
        yield f"Versions that changed: {', '.join(version_changes)}"
    if after.partial_reason and (left_out_count := len(changes[Change.VANISHED_PASS])):
        yield (
            f"The later run is partial ({after.partial_reason}) and left out {format_count(left_out_count, 'test')} "
            "that passed before. To judge only what it ran, add --partial."
        )
    if not_run_count := sum(row.outcome == Outcome.NOT_RUN for row in after.rows.values()):
        yield f"{after.name} is unfinished: {not_run_count} of its tests did not run."
