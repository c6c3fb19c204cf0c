"""Choosing the list edits that a run supports: known faults, `xfail` marks and `quarantine` marks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from faultcage.model.entries import EntryState, quote_name
from faultcage.model.options import merge_xfail
from faultcage.model.outcomes import FATAL_OUTCOMES, NONFATAL_FAILURES, Outcome
from faultcage.model.records import Test
from faultcage.reports.evidence import truncate_text
from faultcage.results.groups import FailureGroup
from faultcage.results.stored_secrets import restore_secrets, strip_secrets
from faultcage.state.cases import CaseTest
from faultcage.state.run_state import RunState
from faultcage.state.verdicts import can_be_expected
from faultcage.triage.history_evidence import HistoryEvidence, find_noted_platform
from faultcage.triage.known_faults import KnownFaultEditor
from faultcage.triage.list_edits import BOM, QUARANTINE_MARK, XFAIL_MARK, ListText
from faultcage.triage.option_marks import MarkEditor
from faultcage.util.errors import SetupError
from faultcage.util.text import make_printable

_MAX_REASON_LENGTH = 200
_QUARANTINABLE_OUTCOMES = NONFATAL_FAILURES | {Outcome.PASS, Outcome.FLAKY}


class Edit(Enum):
    """The types of edit. Each value is the label under which `suggest` lists the tests."""

    COMMENT_OUT = "To comment out"
    RESTORE = "To restore"
    ADD_XFAIL = "To mark xfail"
    REMOVE_XFAIL = "No longer xfail"
    ADD_QUARANTINE = "To quarantine"
    REMOVE_QUARANTINE = "No longer in quarantine"


@dataclass
class Suggestions:
    test_names_by_edit: dict[Edit, list[str]] = field(default_factory=lambda: {edit: [] for edit in Edit})
    #: The name of each test or line whose result calls for an edit that was not made, with the reason.
    rejected_edits: list[tuple[str, str]] = field(default_factory=list)


def suggest_edits(run: RunState, current: ListText, xfail_groups: Mapping[str, FailureGroup]) -> Suggestions:
    """Make the edits that `run` supports in `current`, which is its list as it is now.

    `xfail_groups` has the failure group of each test that is to be marked `xfail`, by the test's name.
    """
    suggester = _EditSuggester(run, current)
    suggester.restore_passing_faults()
    for test in run.tests:
        suggester.edit_test(test, xfail_groups.get(test.name))
    return suggester.suggestions


class _EditSuggester:
    def __init__(self, run: RunState, current: ListText) -> None:
        self._run = run
        self._stored = stored = _load_stored_list(run, current)
        self._evidence = HistoryEvidence(run)
        self._fault_editor = KnownFaultEditor(run, stored, current, self._evidence)
        self._xfail_editor = MarkEditor(XFAIL_MARK, run, stored, current, self._is_xfail_obsolete)
        self._quarantine_editor = MarkEditor(QUARANTINE_MARK, run, stored, current, self._is_quarantine_obsolete)
        self.suggestions = Suggestions()

    def restore_passing_faults(self) -> None:
        """Restore each line of known faults whose tests are shown to be fixed."""
        editor = self._fault_editor
        if not any(map(editor.is_passing_fault, self._run.tests)):
            return
        for line_number, entries in self._stored.entries_by_line.items():
            if entries[0].state is EntryState.ACTIVE:
                continue
            tests = editor.find_tests_of_line(line_number)
            passing_names = [test.name for test in tests if editor.is_passing_fault(test)]
            if not passing_names:
                continue
            objection = editor.restore_line(line_number, tests)
            if not objection:
                self.suggestions.test_names_by_edit[Edit.RESTORE] += passing_names
            elif len(tests) == 1:
                self.suggestions.rejected_edits.append((tests[0].name, objection))
            else:
                self.suggestions.rejected_edits.append((f"line {line_number}", objection))

    def edit_test(self, test: Test, xfail_group: FailureGroup | None) -> None:
        """Make the edit, if any, that the results of `test` call for. With `xfail_group`, mark it as expected."""
        if isinstance(test, CaseTest):
            self._advise_on_case(test, xfail_group)
            return
        if test.state is not EntryState.ACTIVE or test.line not in self._stored.entries_by_line:
            if xfail_group:
                self.suggestions.rejected_edits.append((test.name, "no active line of this list gives it"))
            return
        outcome = self._run.get_verdict(test).outcome
        if outcome in FATAL_OUTCOMES:
            self._record_edit(
                Edit.COMMENT_OUT, test, self._fault_editor.comment_out(_try_restore_secrets(test, self._run))
            )
        elif outcome is Outcome.XPASS:
            self._record_edit(Edit.REMOVE_XFAIL, test, self._remove_xfail(test))
        elif xfail_group:
            self._record_edit(Edit.ADD_XFAIL, test, self._add_xfail(test, xfail_group))
        elif test.options.quarantine:
            if self._is_quarantine_obsolete(test):
                objection = self._quarantine_editor.remove_mark(_try_restore_secrets(test, self._run))
                self._record_edit(Edit.REMOVE_QUARANTINE, test, objection)
        elif outcome in _QUARANTINABLE_OUTCOMES and not test.options.xfail and self._evidence.is_flaky(test):
            self._record_edit(Edit.ADD_QUARANTINE, test, self._add_quarantine(test))

    def _advise_on_case(self, case: CaseTest, xfail_group: FailureGroup | None) -> None:
        """Name the edit, if any, that `case` calls for. The lines that mark cases are written by hand."""
        if xfail_group and can_be_expected(case.verdict.result):
            advice = f"add the line [xfail={xfail_group.id}] {quote_name(case.name)}"
        elif xfail_group:
            advice = "exclude it in that command, since xfail cannot cover its failure"
        elif case.verdict.outcome is Outcome.XPASS:
            advice = "remove its xfail line"
        else:
            return
        self.suggestions.rejected_edits.append((case.name, f"it is a case of {case.entry.name}: {advice}"))

    def _record_edit(self, edit: Edit, test: Test, objection: str) -> None:
        """Record that `edit` was made for `test`, or that `objection` prevented it."""
        if objection:
            self.suggestions.rejected_edits.append((test.name, objection))
        else:
            self.suggestions.test_names_by_edit[edit].append(test.name)

    def _add_xfail(self, test: Test, group: FailureGroup) -> str:
        """Add the id of `group` to the `xfail` option of `test`, with the group's title as the reason."""
        verdict = self._run.get_verdict(test)
        if verdict.outcome not in NONFATAL_FAILURES or not can_be_expected(verdict.result) or test.preset_result:
            return "xfail covers only a test that ran, and failed with no device or host cause"
        current_options = self._xfail_editor.get_current_options(test)
        if current_options and current_options.expects_group(group.id):
            return "it is marked by now"
        xfail = merge_xfail(test.options.xfail, (group.id,))
        reason = make_printable(truncate_text(group.title, _MAX_REASON_LENGTH))
        return self._xfail_editor.add_mark(_try_restore_secrets(test, self._run), xfail, reason)

    def _remove_xfail(self, test: Test) -> str:
        if not test.options.xfail:
            return "it is marked as an expected failure in its own source, so remove the mark there"
        if objection := self._find_objection_to_pass(test):
            return objection
        return self._xfail_editor.remove_mark(_try_restore_secrets(test, self._run))

    def _find_objection_to_pass(self, test: Test) -> str:
        return next(self._evidence.iterate_objections_to_pass(test, "it"), "")

    def _is_xfail_obsolete(self, test: Test) -> bool:
        return self._run.get_verdict(test).outcome is Outcome.XPASS and not self._find_objection_to_pass(test)

    def _add_quarantine(self, test: Test) -> str:
        if objection := self._evidence.find_objection_to_quarantine(test):
            return objection
        if self._quarantine_editor.get_current_options(test):
            return "it is in quarantine by now"
        reason = self._evidence.describe_flakiness(test)
        return self._quarantine_editor.add_mark(_try_restore_secrets(test, self._run), True, reason)

    def _is_quarantine_obsolete(self, test: Test) -> bool:
        """Return True if `test` is stable, and was not quarantined for its failures on another platform."""
        noted_platform = find_noted_platform(test.reason)
        return noted_platform in (None, self._evidence.format_platform(test)) and self._evidence.is_stable(test)


def _load_stored_list(run: RunState, current: ListText) -> ListText:
    """Return the list as it was in `run`. That is `current` itself if it has not changed."""
    if strip_secrets(run.header.list_text) == strip_secrets(current.format_edited_text().removeprefix(BOM)):
        return current
    text = _try_restore_secrets(run.header, run).list_text
    return ListText(text, "the list stored in the run", Path(run.header.cwd))


def _try_restore_secrets[T](value: T, run: RunState) -> T:
    """Return `value`, a part of `run`, with its secrets, or unchanged if one is no longer available.

    A line that lacks the value of a secret is never written, so a missing secret prevents only that edit.
    """
    try:
        return restore_secrets(value, run.header.lists)
    except SetupError:
        return value
