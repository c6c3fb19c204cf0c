"""The rows of the cases that an entry with `junit=` or `tap` reports, and that entry's own verdict.

The entry is the unit that is scheduled, retried, resumed and sharded. Its cases are known only from its attempts, so
they are derived from those, and each is judged by the rules for any other test.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from faultcage.model.names import NameIndex
from faultcage.model.options import EntryOptions, merge_xfail
from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.model.records import AttemptFinished, CaseMark, CaseResult, Result, Test
from faultcage.state.attempts import Attempt
from faultcage.state.verdicts import (
    Verdict,
    can_be_expected,
    compute_verdict,
    get_effective_result,
    is_quarantined_failure,
)
from faultcage.util.text import format_count, format_name_list


@dataclass(slots=True)
class CaseTest(Test):
    """The row of one case. It has the command, the options and the seed of its entry."""

    entry: Test = field(kw_only=True)
    verdict: Verdict = field(kw_only=True)


class CaseTable(NamedTuple):
    entry_verdict: Verdict
    cases: list[CaseTest]


def build_case_table(entry: Test, attempts: Sequence[Attempt], retries: int) -> CaseTable:
    """Return the verdict and the cases of `entry` from its `attempts`. A failure is retried `retries` times."""
    unmarked_options = replace(entry.options, xfail=False)
    command_verdict = compute_verdict(replace(entry, options=unmarked_options), attempts, retries)
    results = []
    attempts_by_name: defaultdict[str, list[Attempt]] = defaultdict(list)
    for attempt in attempts:
        if result := get_effective_result(entry, attempt):
            results.append(result)
            for case in result.cases or ():
                attempts_by_name[case.name].append(_build_case_attempt(attempt, result, case))
    if not attempts_by_name:
        return CaseTable(command_verdict, [])

    name_index = NameIndex(list(attempts_by_name))
    marks_by_name = _match_marks(entry.case_marks or (), name_index)
    cases = []
    for name, case_attempts in attempts_by_name.items():
        case_test = CaseTest(
            f"{entry.name}::{name}",
            entry.kind,
            entry.target,
            unmarked_options,
            entry.seed,
            entry.runtime,
            entry=entry,
            verdict=command_verdict,
        )
        # The entry's own `xfail` expects some case to fail, so it does not apply to those that pass.
        if entry.options.xfail and any(attempt.failed for attempt in case_attempts):
            case_test.options = entry.options
        for mark in marks_by_name.get(name, ()):
            case_test.options = _add_mark(case_test.options, mark.options)
            case_test.reason = mark.reason or case_test.reason
        case_test.verdict = compute_verdict(case_test, case_attempts, retries)
        cases.append(case_test)

    entry_verdict = command_verdict
    if all(map(_is_explained_by_cases, results)):
        entry_verdict = _summarize_cases(entry, command_verdict, cases)
        if absent_names := [name for name in entry.selected_cases or () if not name_index.find_matching(name)]:
            message = f"it reported no case {format_name_list(absent_names)}"
            error = replace(command_verdict.result, outcome=Outcome.ERROR, message=message, unreached=True, group_id="")
            entry_verdict = Verdict(Outcome.ERROR, error, command_verdict.start)
    return CaseTable(entry_verdict, cases)


def _build_case_attempt(attempt: Attempt, entry_result: Result, case: CaseResult) -> Attempt:
    """Return `attempt`, which gave its entry `entry_result`, with the result of `case` alone."""
    result = case.build_result()
    result.log_path = entry_result.log_path
    return Attempt(attempt.start, AttemptFinished(attempt.start.id, attempt.start.time, result))


def _match_marks(marks: Sequence[CaseMark], name_index: NameIndex) -> dict[str, list[CaseMark]]:
    """Return the `marks` that apply to each name of `name_index`."""
    marks_by_name = defaultdict(list)
    for mark in marks:
        names = [mark.name]
        if not mark.is_literal:
            names = [name_index.names[index] for index in name_index.find_matching(mark.name)]
        for name in names:
            marks_by_name[name].append(mark)
    return marks_by_name


def _add_mark(options: EntryOptions, mark_options: EntryOptions) -> EntryOptions:
    xfail = merge_xfail(options.xfail, mark_options.xfail)
    return replace(options, xfail=xfail, quarantine=options.quarantine or mark_options.quarantine)


def _is_explained_by_cases(result: Result) -> bool:
    """Return True if the command ended normally with a complete report, so that `result` adds nothing to its cases."""
    return bool(result.cases) and (result.outcome not in FAILING_OUTCOMES or can_be_expected(result))


def _summarize_cases(entry: Test, command_verdict: Verdict, cases: list[CaseTest]) -> Verdict:
    """Return the verdict of `entry` from its `cases`. `command_verdict` ignores the marks and the retries of cases."""
    failing_cases = [case for case in cases if _fails_entry(case)]
    flaky_cases = [case for case in cases if case.verdict.outcome is Outcome.FLAKY]
    expected_cases = [case for case in cases if case.verdict.outcome is Outcome.XFAIL and case.options.xfail]
    outcome = Outcome.PASS
    shown_cases = []
    if failing_cases:
        outcome, shown_cases = Outcome.FAIL, failing_cases
    elif entry.options.xfail and expected_cases:
        outcome, shown_cases = Outcome.XFAIL, expected_cases
    elif command_verdict.outcome is Outcome.SKIP:
        outcome = Outcome.SKIP
    elif entry.options.xfail:
        outcome = Outcome.XPASS
    elif flaky_cases:
        outcome, shown_cases = Outcome.FLAKY, flaky_cases
    elif not any(case.verdict.outcome is Outcome.PASS for case in cases):
        outcome = Outcome.SKIP

    result = replace(command_verdict.result, group_id="")
    if outcome is not command_verdict.outcome:
        result.cause = None
    if shown_cases:
        names = format_name_list([case.name.removeprefix(f"{entry.name}::") for case in shown_cases], 3)
        result.message = f"{len(shown_cases)} of {format_count(len(cases), 'case')} failed: {names}"
        result.group_id = shown_cases[0].verdict.result.group_id
    elif outcome is not Outcome.SKIP:
        result.message = ""
    verdict = replace(command_verdict, outcome=outcome, result=result, repeats_cases=bool(shown_cases))
    if all(case.verdict.is_final for case in cases):
        verdict.is_final = True
        verdict.pending_check = None
    return verdict


def _fails_entry(case: CaseTest) -> bool:
    """Return True if `case` makes its entry fail. An entry in quarantine fails, and its own option covers that."""
    if case.verdict.outcome not in FAILING_OUTCOMES:
        return False
    return case.entry.options.quarantine or not is_quarantined_failure(case, case.verdict)
