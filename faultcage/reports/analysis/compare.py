"""Classifying the changes between two runs, for the `compare` gate."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from pathlib import Path

from faultcage.model.operators import parse_fallback_reason
from faultcage.model.outcomes import FAILING_OUTCOMES, FATAL_OUTCOMES, NONFATAL_FAILURES, Cause, Outcome
from faultcage.reports.analysis.flakiness import RunHistory, is_known_flake
from faultcage.reports.analysis.junit_runs import is_junit_source, load_junit_run
from faultcage.reports.analysis.saved_table import Line, read_table
from faultcage.reports.pass_rate import describe_rate_without_suite_skips
from faultcage.reports.versions import get_versions
from faultcage.results.groups import GROUPED_OUTCOMES
from faultcage.results.journal import JOURNAL, read_run
from faultcage.results.store import find_run
from faultcage.results.table import build_result_table, lacks_closing_checks
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError

#: A pass is listed as slower if its duration grew both by this factor and by this many seconds.
_SLOWDOWN_FACTOR = 2.0
_SLOWDOWN_SECONDS = 0.5
#: The test itself passed. An `xpass` fails a run only because its mark is out of date.
WORKING_OUTCOMES = frozenset({Outcome.PASS, Outcome.FLAKY, Outcome.XPASS})
_BROKEN_OUTCOMES = FAILING_OUTCOMES - {Outcome.XPASS, Outcome.NOT_RUN}
_FAULT_ROW_NAME = re.compile(r"\(fault \d+\)")


class Change(Enum):
    """The types of change, in the order of the report. Each value is a heading."""

    BAD_MERGE = "Lost to a bad merge"
    NEW_FAILURE = "New failures"
    WORSE = "Failed before, and now crash, fault or time out"
    CHANGED_XFAIL = "Expected to fail, and now fail in another way"
    NO_LONGER_PASSES = "No longer pass"
    VANISHED_PASS = "Passed before, and have vanished"
    NEW_CPU_FALLBACK = "New CPU fallbacks"
    FLAKY = "Flaky: passed on a retry, or without the tests that ran before them"
    QUARANTINED = "Failed in quarantine"
    FIXED = "Fixed"
    FLAKE_PASSED = "Passed this time, but known to be flaky"
    CHANGED_CAUSE = "Still fail, with a changed outcome or cause"
    SLOWER = "Slower"
    VANISHED = "Vanished, and did not pass before"
    OTHER = "Other changes"
    NEW = "New tests"


REGRESSIONS = (
    Change.BAD_MERGE,
    Change.NEW_FAILURE,
    Change.WORSE,
    Change.CHANGED_XFAIL,
    Change.NO_LONGER_PASSES,
    Change.VANISHED_PASS,
    Change.NEW_CPU_FALLBACK,
)

#: The rows of one test in the earlier and the later run. None means that the run does not have the test.
type RowPair = tuple[Line | None, Line | None]
type Changes = dict[Change, list[RowPair]]


@dataclass
class ComparedRun:
    """One of the two runs. A CSV gives only `name` and `rows`."""

    name: str
    #: By test name.
    rows: dict[str, Line]
    #: Why the run covers only part of its list; empty if it covers all of it, and None if that is unknown.
    partial_reason: str | None = None
    #: The card model and the driver and framework versions.
    versions: dict[str, str] = field(default_factory=dict)
    #: The titles of its failure groups, by id.
    group_titles: dict[str, str] = field(default_factory=dict)
    #: Every test has a result, but the run stopped before its last probes and reruns.
    lacks_closing_checks: bool = False
    #: The names of the tests whose `xfail` option names failure groups.
    tests_with_xfail_groups: frozenset[str] = frozenset()
    #: The names of the tests that have the `quarantine` option.
    quarantined_tests: frozenset[str] = frozenset()
    #: The inherited filters that it ran under. They can empty a row without changing its name.
    inherited_filters: str = ""
    #: The clause that gives its pass rate without the suite's own skips.
    rate_without_suite_skips: str = ""
    history: RunHistory | None = None

    @cached_property
    def failures_by_group(self) -> dict[str, list[Line]] | None:
        """Its failures by group id, largest group first; None for a CSV that has no group ids."""
        failures = defaultdict(list)
        for row in self.rows.values():
            if row.outcome in GROUPED_OUTCOMES:
                failures[row.group.strip()].append(row)
        if "" in failures:
            return None
        return dict(sorted(failures.items(), key=lambda item: -len(item[1])))

    @property
    def platform(self) -> str:
        """A description of its runtimes and backends."""
        runtimes = sorted({row.runtime.strip().lower() for row in self.rows.values()} - {""})
        backends = sorted({row.backend.strip().lower() for row in self.rows.values()} - {""})
        return f"runtime {'+'.join(runtimes) or 'unknown'}, backend {'+'.join(backends) or 'unknown'}"


def load_compared_run(name: str, results_directory: Path) -> ComparedRun:
    """Load `name`, which is a CSV file, JUnit XML, a journal, a run directory, or a run in `results_directory`."""
    if is_junit_source(name):
        return replace(_convert_run(name, load_junit_run([name])), partial_reason=None, history=None)
    path = Path(name)
    if path.name == JOURNAL:
        run_directory = find_run(path.parent, results_directory)
    elif path.exists() and not path.is_dir():
        return ComparedRun(name, _index_rows_by_name(name, read_table(path)))
    else:
        run_directory = find_run(name, results_directory)
    run = read_run(run_directory)
    if run.damaged_line_numbers:
        raise SetupError(f"{run.directory} cannot be compared: {run.describe_damage()}.")
    if not run.is_planned:
        raise SetupError(f"{run.directory} stopped before it knew its tests, so there is nothing to compare.")
    if run.directory.name not in name:
        name = f"{name} ({run.directory.name})"
    return _convert_run(name, run)


def _convert_run(name: str, run: RunState) -> ComparedRun:
    result_rows, groups = build_result_table(run)
    rows = [
        Line(row.test, row.outcome, row.cause, row.reason, row.duration_s, row.runtime, row.backend, row.group)
        for row in result_rows
    ]
    return ComparedRun(
        name,
        _index_rows_by_name(name, rows),
        partial_reason=run.partial_reason,
        versions=get_versions(run),
        group_titles={group.id: group.title for group in groups},
        lacks_closing_checks=lacks_closing_checks(run, result_rows),
        tests_with_xfail_groups=frozenset(test.name for test in run.tests if isinstance(test.options.xfail, tuple)),
        quarantined_tests=frozenset(test.name for test in run.tests if test.options.quarantine),
        inherited_filters=run.narrowed_by,
        rate_without_suite_skips=describe_rate_without_suite_skips(run, result_rows),
        history=RunHistory(run),
    )


def _index_rows_by_name(run_name: str, rows: list[Line]) -> dict[str, Line]:
    """Return `rows` by test name. Raise SetupError, which names `run_name`, if a test has two outcomes."""
    rows_by_name: dict[str, Line] = {}
    for row in rows:
        first_row = rows_by_name.setdefault(row.test, row)
        if first_row.outcome != row.outcome:
            raise SetupError(f"{run_name} has {row.test} twice, as {first_row.outcome} and as {row.outcome}.")
    return rows_by_name


def compare_runs(before: ComparedRun, after: ComparedRun, only_what_ran: bool = False) -> Changes:
    """Return the changes from `before` to `after`. With `only_what_ran`, ignore the tests that `after` left out."""
    _check_comparable(before, after, only_what_ran)
    changes: Changes = {change: [] for change in Change}
    for old, new in match_rows(before.rows, after.rows):
        if only_what_ran and _was_left_out(after, new):
            continue
        change = _classify_change(old, new)
        if old and new:
            if _has_changed_xfail(old, new) and new.test not in after.tests_with_xfail_groups:
                change = Change.CHANGED_XFAIL
            elif change is Change.FIXED and _is_known_flake(old, new, after):
                change = Change.FLAKE_PASSED
        if change:
            changes[change].append((old, new))
    return changes


def count_regressions(changes: Changes) -> int:
    """Count the `changes` that fail the gate."""
    return sum(len(changes[change]) for change in REGRESSIONS)


def _check_comparable(before: ComparedRun, after: ComparedRun, only_what_ran: bool) -> None:
    """Raise SetupError if comparing `before` with `after` could pass the gate wrongly."""
    for row in before.rows.values():
        if row.cause == Cause.BAD_MERGE:
            raise SetupError(f"{before.name} cannot be the baseline, since it is a {row.reason}.")
    if only_what_ran:
        outcomes = {row.outcome for row in after.rows.values()} - {Outcome.KNOWN_FAULT}
        if outcomes <= {Outcome.NOT_RUN} or outcomes == {Outcome.NOT_RUN, Outcome.SKIP}:
            raise SetupError(f"{after.name} ran no test, so there is nothing to judge.")
    elif after.lacks_closing_checks:
        raise SetupError(f"{after.name} has yet to make its last probes and reruns. Resume it, or give --partial.")
    elif after.inherited_filters:
        raise SetupError(
            f"{after.name} is a partial run, since it inherited {after.inherited_filters}. "
            "Run it without that, or give --partial."
        )


def _was_left_out(run: ComparedRun, row: Line | None) -> bool:
    """Return True if `run` did not select or reach the test of `row`. One absent from a full run has vanished."""
    if row is None:
        return run.partial_reason != ""
    return row.outcome == Outcome.NOT_RUN and row.cause != Cause.BAD_MERGE


def _has_changed_xfail(old: Line, new: Line) -> bool:
    """Return True if `old` and `new` are both `xfail`, in different failure groups. An empty group is unknown."""
    old_group, new_group = old.group.strip(), new.group.strip()
    return old.outcome == new.outcome == Outcome.XFAIL and "" not in (old_group, new_group) and old_group != new_group


def _is_quarantined_failure(row: Line) -> bool:
    return row.cause == Cause.QUARANTINED and row.outcome in NONFATAL_FAILURES


def _is_known_flake(old: Line, new: Line, after: ComparedRun) -> bool:
    """Return True if the test of the rows `old` and `new` is flaky, so that its pass in `after` shows no fix."""
    if old.outcome == Outcome.FLAKY or _is_quarantined_failure(old) or new.test in after.quarantined_tests:
        return True
    return after.history is not None and is_known_flake(after.history.get_earlier_marks(new.test))


def _classify_change(old: Line | None, new: Line | None) -> Change | None:
    """Return the type of change from the row `old` to the row `new`, or None if there is nothing to list."""
    old_outcome = old and old.outcome
    if new is None:
        if old_outcome in WORKING_OUTCOMES:
            return Change.VANISHED_PASS
        return Change.VANISHED
    if new.cause == Cause.BAD_MERGE:
        return Change.BAD_MERGE
    if new.outcome == Outcome.FLAKY:
        return Change.FLAKY
    if _is_quarantined_failure(new):
        return Change.QUARANTINED
    if new.outcome in FAILING_OUTCOMES:
        return _classify_failure(old, new)
    if _has_new_cpu_fallback(old, new):
        return Change.NEW_CPU_FALLBACK
    if old is None:
        return Change.NEW
    if old.outcome == new.outcome == Outcome.PASS:
        if old.cause == Cause.CPU_FALLBACK and not new.cause:
            return Change.FIXED
        return _classify_duration(old.duration_s, new.duration_s)
    if old.outcome in WORKING_OUTCOMES and new.outcome not in WORKING_OUTCOMES:
        return Change.NO_LONGER_PASSES
    if (old.outcome, old.cause) == (new.outcome, new.cause):
        return None
    if new.outcome == Outcome.PASS and old.outcome not in (Outcome.NOT_RUN, Outcome.SKIP, Outcome.XPASS):
        return Change.FIXED
    return Change.OTHER


def _has_new_cpu_fallback(old: Line | None, new: Line) -> bool:
    """Return True if the row `new` has a CPU fallback that `old` lacks. A test that did not pass has lost nothing."""
    if new.cause != Cause.CPU_FALLBACK:
        return False
    if old is None:
        return True
    if old.cause != Cause.CPU_FALLBACK:
        return old.outcome in (Outcome.PASS, Outcome.XPASS)
    # A saved table may lack the reasons.
    old_names = parse_fallback_reason(old.reason)
    return bool(old_names and parse_fallback_reason(new.reason) - old_names)


def _classify_failure(old: Line | None, new: Line) -> Change | None:
    """Return the type of change from the row `old` to the row `new`, which fails its run."""
    if old is None:
        return Change.NEW_FAILURE
    was_broken = old.outcome in _BROKEN_OUTCOMES
    if new.outcome == Outcome.XPASS and (was_broken or old.outcome in (Outcome.XFAIL, Outcome.KNOWN_FAULT)):
        return Change.FIXED
    # A quarantined failure in the baseline was accepted as chance, so it excuses no failure outside quarantine.
    if _is_quarantined_failure(old) or not (was_broken or old.outcome == new.outcome):
        return Change.NEW_FAILURE
    if new.outcome in FATAL_OUTCOMES and old.outcome not in FATAL_OUTCOMES:
        return Change.WORSE
    if (old.outcome, old.cause) == (new.outcome, new.cause):
        return None
    return Change.CHANGED_CAUSE


def _classify_duration(old_seconds: float | None, new_seconds: float | None) -> Change | None:
    if old_seconds is None or new_seconds is None:
        return None
    if new_seconds >= max(old_seconds * _SLOWDOWN_FACTOR, old_seconds + _SLOWDOWN_SECONDS):
        return Change.SLOWER
    return None


def match_rows(old_rows: dict[str, Line], new_rows: dict[str, Line]) -> Iterator[RowPair]:
    """Pair each of `old_rows` with the row of the same test or fault in `new_rows`. Both are keyed by name."""
    old_faults, old_tests = _separate_fault_rows(old_rows)
    new_faults, new_tests = _separate_fault_rows(new_rows)
    yield from _match_fault_rows(old_faults, new_faults)
    yield from _match_test_rows(old_tests, new_tests)


def _separate_fault_rows(rows: dict[str, Line]) -> tuple[list[Line], dict[str, Line]]:
    """Split `rows` into those of unattributed faults and those of tests."""
    fault_rows = []
    test_rows = {}
    for name, row in rows.items():
        if name.startswith("(") and _FAULT_ROW_NAME.fullmatch(name):
            fault_rows.append(row)
        else:
            test_rows[name] = row
    return fault_rows, test_rows


def _match_test_rows(old_rows: dict[str, Line], new_rows: dict[str, Line]) -> Iterator[RowPair]:
    unmatched_old_names: defaultdict[object, list[str]] = defaultdict(list)
    for name in old_rows:
        if name not in new_rows:
            unmatched_old_names[_normalize_spreadsheet_cell(name)].append(name)
    matched_names = set(new_rows)
    for name, new in new_rows.items():
        old = old_rows.get(name)
        if old is None and unmatched_old_names:
            equivalent_names = unmatched_old_names.get(_normalize_spreadsheet_cell(name), [])
            if len(equivalent_names) == 1:
                old_name = equivalent_names.pop()
                matched_names.add(old_name)
                old = old_rows[old_name]
        yield old, new
    for name, old in old_rows.items():
        if name not in matched_names:
            yield old, None


def _match_fault_rows(old_rows: list[Line], new_rows: list[Line]) -> Iterator[RowPair]:
    """Pair `old_rows` and `new_rows` by cause and candidate tests. A fault's number differs from run to run."""
    old_rows_by_key = defaultdict(list)
    for row in old_rows:
        old_rows_by_key[_build_fault_key(row)].append(row)
    for row in new_rows:
        if equal_rows := old_rows_by_key[_build_fault_key(row)]:
            yield equal_rows.pop(), row
        else:
            yield None, row
    for unmatched_rows in old_rows_by_key.values():
        for row in unmatched_rows:
            yield row, None


def _build_fault_key(row: Line) -> object:
    """Return a key that is equal for `row` and the same fault in another run. Without candidates it is unique."""
    _, separator, candidate_names = row.reason.rpartition("; suspects: ")
    if not separator:
        return object()
    return row.outcome, row.cause, frozenset(candidate_names.split(", "))


def _normalize_spreadsheet_cell(name: str) -> object:
    """Return a key that is equal for `name` and a spreadsheet's version of it, such as `7` for `007`."""
    encodable_name = name.encode(errors="backslashreplace").decode()
    text = " ".join(unicodedata.normalize("NFC", encodable_name).split())
    if text.lower() in ("true", "false"):
        return text.lower()
    try:
        return float(text)
    except ValueError:
        return text
