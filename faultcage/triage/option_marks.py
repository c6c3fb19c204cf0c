"""Adding an `xfail` or `quarantine` mark to a test, and removing marks that no test needs."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from faultcage.adapters.registry import get_entry_parser
from faultcage.lists.forms import is_pattern
from faultcage.model.entries import EntryState
from faultcage.model.options import EntryOptions
from faultcage.model.records import Test
from faultcage.plan.patterns import PatternMatcher
from faultcage.state.run_state import RunState
from faultcage.triage.list_edits import LINE_CHANGED, NOT_EDITABLE, ListText, Mark, names_only_test


class MarkEditor:
    """Edits one type of mark. Each edit returns the reason why it was not made, or "" if it was."""

    def __init__(
        self, mark: Mark, run: RunState, stored: ListText, current: ListText, is_obsolete: Callable[[Test], bool]
    ) -> None:
        """Edit `mark` in the list `current`, which was `stored` at the time of `run`.

        `is_obsolete` tells whether a test no longer needs the mark.
        """
        self._mark = mark
        self._run = run
        self._stored = stored
        self._current = current
        self._is_obsolete = is_obsolete
        #: The result of removing the mark from each stored line, since several tests can share a line.
        self._removal_results: dict[int, str] = {}

    def get_current_options(self, test: Test) -> EntryOptions | None:
        """Return the options of an entry of the current list that names `test` and has the mark, if there is one."""
        return self._current_options_by_name.get(test.name)

    def add_mark(self, test: Test, value: object, reason: str) -> str:
        """Set the mark of `test` to `value`, below a comment that gives `reason`."""
        if self._has_own_line(test):
            return self._set_on_line(test.line, value, self._mark.note_prefix + reason)
        if self.get_current_options(test):
            return LINE_CHANGED
        return self._set_on_new_line(test, value, self._mark.added_line_note_prefix + reason)

    def remove_mark(self, test: Test) -> str:
        """Remove the mark from the lines that give it to `test`. If other tests need those, override it for `test`."""
        if self._run.partial_reason and not self._has_own_line(test):
            return "the run does not have every test of the line"
        line_numbers = self._marking_line_numbers[test.index]
        if not line_numbers or line_numbers & self._needed_line_numbers:
            return self._set_on_new_line(test, False, "")
        for line_number in line_numbers - self._removal_results.keys():
            self._removal_results[line_number] = self._set_on_line(line_number, False, "")
        return max(self._removal_results[line_number] for line_number in line_numbers)

    def _has_own_line(self, test: Test) -> bool:
        entries = self._stored.entries_by_line[test.line]
        return len(entries) == 1 and names_only_test(entries[0], test)

    def _set_on_line(self, stored_line_number: int, value: object, note: str) -> str:
        line_number = self._current.find_line(self._stored, stored_line_number)
        if line_number is None:
            return LINE_CHANGED
        if not self._current.set_mark(line_number, self._mark, value, note):
            return NOT_EDITABLE
        return ""

    def _set_on_new_line(self, test: Test, value: object, note: str) -> str:
        """Add `note` and a line that gives `test` the mark `value`. An exact name outranks a file or pattern."""
        line_number = self._current.find_line(self._stored, test.line)
        if line_number is None:
            return LINE_CHANGED
        if any(names_only_test(entry, test) for entry in self._current.entries_by_line[line_number]):
            return NOT_EDITABLE
        new_entry = get_entry_parser(test.kind).build_entry(test)
        new_entry.options = self._mark.replace_value(new_entry.options, value)
        if not self._current.add_entry(line_number, new_entry, self._mark, note):
            return NOT_EDITABLE
        return ""

    @cached_property
    def _marking_line_numbers(self) -> dict[int, set[int]]:
        """By test index, the stored lines that give the test the mark."""
        entries_by_line = self._stored.entries_by_line
        has_mark = self._mark.get_value
        marked_tests = [test for test in self._run.tests if has_mark(test.options) and test.line in entries_by_line]
        line_numbers = defaultdict(set)
        for test in marked_tests:
            if has_mark(entries_by_line[test.line][0].options):
                line_numbers[test.index].add(test.line)
        rows = PatternMatcher(
            [test for test in marked_tests if not self._has_own_line(test)], Path(self._run.header.cwd)
        )
        for line_number, (entry, *_) in entries_by_line.items():
            if entry.state is EntryState.ACTIVE and has_mark(entry.options) and is_pattern(entry):
                for test in rows.find_matching_tests(entry):
                    line_numbers[test.index].add(line_number)
        return line_numbers

    @cached_property
    def _needed_line_numbers(self) -> set[int]:
        """The stored lines whose mark some test still needs."""
        needed_line_numbers = set()
        for test_index, line_numbers in self._marking_line_numbers.items():
            if not self._is_obsolete(self._run.tests[test_index]):
                needed_line_numbers |= line_numbers
        return needed_line_numbers

    @cached_property
    def _current_options_by_name(self) -> dict[str, EntryOptions]:
        entries = (entry for entries in self._current.entries_by_line.values() for entry in entries)
        marked_entries = (entry for entry in entries if self._mark.get_value(entry.options))
        return {entry.options.name or entry.target: entry.options for entry in marked_entries}
