"""Commenting out a test that crashed, faulted or timed out, and restoring a known fault that now passes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from faultcage.adapters.entry_parser import GLOB
from faultcage.adapters.registry import get_entry_parser
from faultcage.lists.forms import is_pattern
from faultcage.model.entries import Entry, EntryState
from faultcage.model.names import iterate_enclosing_names, normalize_name
from faultcage.model.outcomes import FATAL_OUTCOMES, Cause, Outcome
from faultcage.model.records import Test
from faultcage.plan.patterns import PatternMatcher
from faultcage.reports.evidence import format_outcome_with_cause
from faultcage.state.run_state import RunState
from faultcage.triage.history_evidence import HistoryEvidence, find_noted_platform
from faultcage.triage.list_edits import LINE_CHANGED, NOT_EDITABLE, ListText, names_only_test

#: If more tests than this ran and all ended fatally, the machine is the likely cause.
_MAX_COINCIDENT_FAULTS = 3


class KnownFaultEditor:
    """Edits known faults. Each edit returns the reason why it was not made, or "" if it was."""

    def __init__(self, run: RunState, stored: ListText, current: ListText, evidence: HistoryEvidence) -> None:
        """Edit the list `current`, which was `stored` at the time of `run`."""
        self._run = run
        self._stored = stored
        self._current = current
        self._evidence = evidence

    def comment_out(self, test: Test) -> str:
        """Make `test`, which ended fatally, a known fault. It becomes a hazard if the host was lost."""
        verdict = self._run.get_verdict(test)
        cause = verdict.result.cause
        if cause is Cause.NO_DEVICE:
            return "it found no device, which is no fault of the test"
        if self._is_every_outcome_fatal:
            return "every test of the run crashed, faulted or timed out, so the machine may be at fault"
        if test.name in self._current_fault_names:
            return "it is a known fault by now"
        line_number = self._current.find_line(self._stored, test.line)
        if line_number is None:
            return LINE_CHANGED
        state = EntryState.KNOWN_FAULT
        if cause is Cause.HOST_LOST:
            state = EntryState.HAZARD
        outcome = format_outcome_with_cause(verdict.outcome, cause or "")
        if not self._write_fault(
            test, line_number, state, f"{outcome} {self._evidence.format_platform_and_date(test)}"
        ):
            return NOT_EDITABLE
        return ""

    def _write_fault(self, test: Test, line_number: int, state: EntryState, note: str) -> bool:
        """Give `test` the state `state` and the comment `note`: on line `line_number`, or else on a new line below."""
        entries = self._current.entries_by_line[line_number]
        parser = get_entry_parser(test.kind)
        # A fault without a `name` option would cover every variant of its test.
        same_target_tests = self._tests_by_target[test.target]
        has_variants = any(other.index != test.index and other.kind == test.kind for other in same_target_tests)
        needs_new_name = has_variants and not parser.has_commands and not test.options.name
        has_own_line = len(entries) == 1 and entries[0].state is EntryState.ACTIVE and names_only_test(entries[0], test)
        if has_own_line and not needs_new_name and self._current.comment_out(line_number, state, note):
            return True
        options = test.options
        if options.name or needs_new_name:
            options = replace(options, name=test.name)
        fault = replace(parser.build_entry(test), options=options, state=state)
        if parser.has_commands:
            fault.target = entries[0].target
        return self._current.add_fault(line_number, fault, note)

    def is_passing_fault(self, test: Test) -> bool:
        """Return True if `test` is a known fault that ran and passed."""
        if test.state is EntryState.ACTIVE:
            return False
        return self._run.get_verdict(test).outcome in (Outcome.PASS, Outcome.FLAKY)

    def find_tests_of_line(self, stored_line_number: int) -> list[Test]:
        """Return the tests that the known faults on `stored_line_number` cover."""
        entries = self._stored.entries_by_line[stored_line_number]
        return list({test.index: test for entry in entries for test in self._find_covered_tests(entry)}.values())

    def restore_line(self, stored_line_number: int, tests: list[Test]) -> str:
        """Restore the known faults on `stored_line_number`, which cover `tests`."""
        entries = self._stored.entries_by_line[stored_line_number]
        if objection := next(self._iterate_objections(entries, tests), ""):
            return objection
        line_number = self._current.find_line(self._stored, stored_line_number)
        # A comment that was added after the run may say why the test must stay out.
        if line_number is None or self._current.entries_by_line[line_number][0].reason != entries[0].reason:
            return LINE_CHANGED
        if not self._current.restore_fault(line_number, is_redundant=all(map(self._has_active_entry, tests))):
            return NOT_EDITABLE
        return ""

    def _has_active_entry(self, test: Test) -> bool:
        return any(entry.state is EntryState.ACTIVE for entry in self._stored.entries_by_line.get(test.line, ()))

    def _iterate_objections(self, entries: list[Entry], tests: list[Test]) -> Iterator[str]:
        """Yield each reason why the run does not show a fix of the known faults `entries`, which cover `tests`."""
        fault_backends = entries[0].fault_backends
        noted_platform = find_noted_platform(entries[0].reason)
        platform = self._evidence.format_platform(tests[0])
        if any(test.state is EntryState.HAZARD for test in tests):
            yield "it is a hazard, which one pass does not clear"
        if fault_backends and fault_backends != (self._run.backend.lower(),):
            yield f"the line is about backend={','.join(fault_backends)}, and this run is only on one backend"
        if noted_platform and noted_platform != platform:
            yield f"it faulted on {noted_platform}, and passed on {platform}"
        if not noted_platform and any(test.runtime == "embedded" and test.options.fallback for test in tests):
            yield "it passed on the embedded runtime, which says nothing of the library that the list is for"
        for entry in entries:
            covered_tests = self._find_covered_tests(entry)
            names_one_test = any(names_only_test(entry, test) for test in covered_tests)
            if not covered_tests or (self._run.partial_reason and not names_one_test):
                yield "the run does not have every test of the line"
        if len(tests) == 1:
            yield from self._iterate_test_objections(tests[0], "it")
            return
        for test in tests:
            yield from self._iterate_test_objections(test, test.name)

    def _iterate_test_objections(self, test: Test, subject: str) -> Iterator[str]:
        outcome = self._run.get_verdict(test).outcome
        if outcome not in (Outcome.PASS, Outcome.XFAIL):
            # A file may have tests that are always skipped here, but a test that the line names must have passed.
            is_named = any(names_only_test(entry, test) for entry in self._stored.entries_by_line.get(test.line, ()))
            if is_named or outcome is not Outcome.SKIP:
                yield f"{subject} ended as {outcome}"
        yield from self._evidence.iterate_objections_to_pass(test, subject)

    def _find_covered_tests(self, fault: Entry) -> list[Test]:
        """Return the inactive tests that `fault` may cover.

        Nothing is loaded, so the result can have too many tests. That can only prevent an edit.
        """
        target = normalize_name(fault.target)
        if is_pattern(fault):
            candidates = self._rows.find_matching_tests(fault)
        elif fault.options.name:
            candidates = self._faults_by_enclosing_name.get(fault.options.name, [])
        elif not fault.is_literal and GLOB.search(get_entry_parser(fault.kind).get_target_file(target)):
            pattern = target.partition("::")[0].replace("**/", "*") + "*"
            candidates = [test for test in self._run.tests if fnmatchcase(test.target.partition("::")[0], pattern)]
        elif target in ("", "."):
            candidates = [test for test in self._run.tests if test.kind == fault.kind]
        else:
            candidates = self._faults_by_enclosing_name.get(target, [])
        if len(self._stored.entries_by_line[fault.line_number]) == 1:
            candidates = [*candidates, *self._tests_by_line.get(fault.line_number, [])]
        return [test for test in candidates if test.state is not EntryState.ACTIVE]

    @cached_property
    def _is_every_outcome_fatal(self) -> bool:
        outcomes = [verdict.outcome for verdict in map(self._run.get_verdict, self._run.tests) if verdict.start]
        if self._run.partial_reason or len(outcomes) <= _MAX_COINCIDENT_FAULTS:
            return False
        return FATAL_OUTCOMES.issuperset(outcomes)

    @cached_property
    def _rows(self) -> PatternMatcher:
        return PatternMatcher(self._run.tests, Path(self._run.header.cwd))

    @cached_property
    def _faults_by_enclosing_name(self) -> dict[str, list[Test]]:
        tests_by_name = defaultdict(list)
        for test in self._run.tests:
            if test.state is EntryState.ACTIVE:
                continue
            names = set(iterate_enclosing_names(test.name))
            if not get_entry_parser(test.kind).has_commands:
                names.update(iterate_enclosing_names(test.target))
            for name in names:
                tests_by_name[name].append(test)
        return tests_by_name

    @cached_property
    def _tests_by_line(self) -> dict[int, list[Test]]:
        tests_by_line = defaultdict(list)
        for test in self._run.tests:
            tests_by_line[test.line].append(test)
        return tests_by_line

    @cached_property
    def _tests_by_target(self) -> dict[str, list[Test]]:
        tests_by_target = defaultdict(list)
        for test in self._run.planned_tests:
            tests_by_target[test.target].append(test)
        return tests_by_target

    @cached_property
    def _current_fault_names(self) -> set[str]:
        """The names that the current list has as unambiguous known faults on every backend."""
        entries = (entry for entries in self._current.entries_by_line.values() for entry in entries)
        return {
            entry.options.name or entry.target
            for entry in entries
            if not (entry.state is EntryState.ACTIVE or entry.fault_backends or entry.is_tentative)
        }
