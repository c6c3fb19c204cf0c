"""Editing single lines of a list while preserving every other byte. Each new line is verified by parsing it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from faultcage.adapters.registry import get_entry_parser
from faultcage.lists.forms import get_pattern_file, is_pattern
from faultcage.lists.parser import parse_list
from faultcage.lists.writer import format_entry
from faultcage.model.entries import Entry, EntryState
from faultcage.model.names import normalize_name
from faultcage.model.options import DEFAULT_ENTRY_OPTIONS, EntryOptions, format_options
from faultcage.model.records import Test
from faultcage.model.schema import get_field, replace_fields
from faultcage.triage.unified_diff import LineReplacement, format_unified_diff
from faultcage.util.errors import SetupError
from faultcage.util.files import replace_file

BOM = "\ufeff"
#: The prefix of the comment that gives a fault's cause. Only this comment is removed when the test is restored.
FAULT_NOTE_PREFIX = "# Seen to fault: "
#: Reasons for not making an edit.
LINE_CHANGED = "its line has changed since the run"
NOT_EDITABLE = "its line cannot be edited safely; change it by hand"

_COMMENT_PREFIXES = {EntryState.KNOWN_FAULT: "#", EntryState.HAZARD: "##"}
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_INDENT = re.compile(rf"{BOM}?\s*")
_BACKEND_OPTION = re.compile(r"\[\s*backend=[^\s\]]+\s*\]\s*|(?<=\[)\s*backend=\S+\s+|\s+backend=[^\s\]]+")
_MAX_COMMENT_SIGNS_TRIED = 8


class Mark(NamedTuple):
    """An entry option that `suggest` adds and removes, with a comment above its line."""

    option_name: str
    note_prefix: str
    #: This replaces `note_prefix` above a line that was added only for the mark, and is therefore removed with it.
    added_line_note_prefix: str

    def get_value(self, options: EntryOptions) -> Any:
        return get_field(options, self.option_name)

    def replace_value(self, options: EntryOptions, value: object) -> EntryOptions:
        return replace_fields(options, {self.option_name: value})

    def add_to_line(self, line: str, value: object) -> str:
        """Return `line` with this option, set to `value`, as its first option."""
        token = format_options(self.replace_value(DEFAULT_ENTRY_OPTIONS, value)) or f"{self.option_name}=no"
        if line.startswith("["):
            return f"[{token} {line[1:]}"
        return f"[{token}] {line}"

    def remove_from_line(self, line: str) -> str:
        """Return `line` without the first occurrence of this option."""
        token = rf"{self.option_name}(?:=[\w,]+)?"
        return re.sub(rf"^\[\s*{token}\s*\]\s*|(?<=^\[)\s*{token}\s+|\s+{token}(?=[\s\]])", "", line, count=1)


XFAIL_MARK = Mark("xfail", "# Expected to fail: ", "# Listed again as expected to fail: ")
QUARANTINE_MARK = Mark("quarantine", "# Seen to be flaky: ", "# Listed again as flaky: ")


def names_only_test(entry: Entry, test: Test) -> bool:
    """Return True if `entry` names `test` itself, and not a file, class, pattern or suite that contains it."""
    return get_entry_parser(entry.kind).has_commands or normalize_name(entry.target) == test.target


class ListText:
    """The lines of a list, numbered from 1, and the edits made to them. An edit returns False if it is unsafe."""

    def __init__(self, text: str, source: str, cwd: Path) -> None:
        """Parse `text`, whose paths are relative to `cwd`. An error message calls the list `source`."""
        self._bom = ""
        if text.startswith(BOM):
            self._bom = BOM
        self._lines = ["", *_LINE.findall(text.removeprefix(BOM))]
        self._source = source
        self._cwd = cwd
        self.entries_by_line: dict[int, list[Entry]] = {}
        for entry in parse_list(text, source, cwd):
            self.entries_by_line.setdefault(entry.line_number, []).append(entry)
        self._line_numbers_by_text = defaultdict(list)
        for line_number in self.entries_by_line:
            self._line_numbers_by_text[self.get_line(line_number)].append(line_number)
        #: By line number, the lines that replace it, without line endings.
        self._edits: dict[int, list[str]] = {}
        self._lines_with_changed_mark: set[int] = set()

    def get_line(self, line_number: int) -> str:
        """Return the original line `line_number`, without its line ending."""
        return self._lines[line_number].rstrip("\r\n")

    def find_line(self, earlier_version: ListText, line_number: int) -> int | None:
        """Return where line `line_number` of `earlier_version` is now, or None if its text or meaning changed."""
        meaning = _get_meaning(earlier_version.entries_by_line[line_number])
        same_text_numbers = self._line_numbers_by_text.get(earlier_version.get_line(line_number), ())
        matches = [number for number in same_text_numbers if _get_meaning(self.entries_by_line[number]) == meaning]
        if line_number in matches:
            return line_number
        return next(iter(matches), None)

    def comment_out(self, line_number: int, state: EntryState, cause: str) -> bool:
        """Give the entries of line `line_number` the state `state`, below a comment that gives `cause`."""
        indent, body = self._split_indent(line_number)
        prefix = _COMMENT_PREFIXES[state]
        entries = self.entries_by_line[line_number]
        if not self._parses_to(line_number, prefix + body, [replace(entry, state=state) for entry in entries]):
            return False
        self._replace_line(line_number, [indent + FAULT_NOTE_PREFIX + cause, indent + prefix + body])
        # An active duplicate would conflict with the known fault.
        for duplicate_number in self._line_numbers_by_meaning[_get_meaning(entries)]:
            if duplicate_number not in self._edits:
                indent, body = self._split_indent(duplicate_number)
                self._replace_line(duplicate_number, [indent + prefix + body])
        return True

    def add_fault(self, line_number: int, fault: Entry, cause: str) -> bool:
        """Add the known fault `fault` below line `line_number`, with a comment that gives `cause`."""
        default_backend = self._default_entries[line_number].options.backend
        fault = replace(fault, options=replace(fault.options, backend=default_backend))
        return self.add_entry(line_number, fault, XFAIL_MARK, FAULT_NOTE_PREFIX + cause)

    def add_entry(self, line_number: int, entry: Entry, mark: Mark, note: str) -> bool:
        """Add `note` and `entry` below line `line_number`, where the same defaults apply.

        An active entry states its value of `mark` even if that is off, so that the line does not look redundant.
        """
        own_command = entry.command.removeprefix(self._get_set_lines(line_number))
        try:
            line = format_entry(replace(entry, command=own_command), self._default_entries[line_number].options)
        except ValueError:
            return False
        if entry.state is EntryState.ACTIVE and not mark.get_value(entry.options):
            line = mark.add_to_line(line, False)
        if "@secret:" in line:
            return False
        new_lines = self._find_spelling(line_number, line, [entry], mark, note)
        if not new_lines:
            return False
        indent, _ = self._split_indent(line_number)
        replacement = self._edits.setdefault(line_number, [self.get_line(line_number)])
        replacement.extend(indent.removeprefix(BOM) + new_line for new_line in new_lines)
        return True

    def set_mark(self, line_number: int, mark: Mark, value: object, note: str) -> bool:
        """Set `mark` to `value` on line `line_number`. The comment `note` replaces an earlier one for that mark."""
        # A second edit would start from the original line, and undo the first.
        if line_number in self._lines_with_changed_mark:
            return False
        indent, body = self._split_indent(line_number)
        _, previous_line = self._split_indent(line_number - 1)
        was_added_for_mark = previous_line.startswith(mark.added_line_note_prefix)
        has_note = was_added_for_mark or previous_line.startswith(mark.note_prefix)
        expected_entries = [
            replace(entry, options=mark.replace_value(entry.options, value))
            for entry in self.entries_by_line[line_number]
        ]
        entry = expected_entries[0]
        names_no_test = is_pattern(entry) and not (get_pattern_file(entry) or entry.is_glob)
        if not entry.options.has_mark and (names_no_test or was_added_for_mark):
            self._remove_line(line_number, has_note)
        else:
            if note and was_added_for_mark:
                note = mark.added_line_note_prefix + note.removeprefix(mark.note_prefix)
            new_lines = self._find_spelling(line_number, body, expected_entries, mark, note)
            if not new_lines:
                return False
            self._replace_line(line_number, [indent + line for line in new_lines])
            if has_note:
                self._edits[line_number - 1] = []
        self._lines_with_changed_mark.add(line_number)
        return True

    def restore_fault(self, line_number: int, is_redundant: bool) -> bool:
        """Activate the known fault on line `line_number`. With `is_redundant`, remove the line instead."""
        _, previous_line = self._split_indent(line_number - 1)
        has_note = previous_line.startswith(FAULT_NOTE_PREFIX)
        if is_redundant:
            self._remove_line(line_number, has_note)
            return True
        indent, body = self._split_indent(line_number)
        entries = self.entries_by_line[line_number]
        expected_entries = [replace(entry, state=EntryState.ACTIVE, fault_backends=()) for entry in entries]
        for line in _iterate_uncommented_spellings(body, remove_backend=bool(entries[0].fault_backends)):
            if self._parses_to(line_number, line, expected_entries):
                self._replace_line(line_number, [indent + line])
                if has_note:
                    self._edits[line_number - 1] = []
                return True
        return False

    def format_edited_text(self) -> str:
        """Return the list with all edits applied."""
        return "".join(line for _, new_lines in self._build_replacements() for line in new_lines)

    def format_diff(self, file_name: str) -> list[str]:
        """Return the edits as the lines of a unified diff of `file_name`."""
        return format_unified_diff(file_name, self._build_replacements())

    def _replace_line(self, line_number: int, new_lines: list[str]) -> None:
        """Replace line `line_number` with `new_lines`. Keep the lines that were added below it."""
        added_lines = self._edits.get(line_number, [])[1:]
        self._edits[line_number] = new_lines + added_lines

    def _remove_line(self, line_number: int, has_note: bool) -> None:
        """Remove line `line_number` and, with `has_note`, the generated comment above it."""
        previous_number = line_number - 1
        if has_note:
            self._edits[previous_number] = []
            previous_number -= 1
        is_comment = self.get_line(previous_number).lstrip().startswith("#")
        if is_comment and previous_number not in self.entries_by_line:
            # The blank line stops the user's own comment from becoming the reason of the next entry.
            self._replace_line(line_number, [""])
        else:
            self._replace_line(line_number, [])

    def _build_replacements(self) -> list[LineReplacement]:
        """Return each line as it is in the file, with the lines that it becomes."""
        old_lines = self._lines[1:]
        replacements = [[line] for line in old_lines]
        for line_number, new_lines in self._edits.items():
            ending = self._get_line_ending(line_number) or self._get_line_ending(line_number - 1) or "\n"
            replacements[line_number - 1] = [line + ending for line in new_lines]
        if nonempty_replacements := [new_lines for new_lines in replacements if new_lines]:
            first_lines, last_lines = nonempty_replacements[0], nonempty_replacements[-1]
            first_lines[0] = self._bom + first_lines[0]
            if not self._get_line_ending(len(old_lines)):
                last_lines[-1] = last_lines[-1].rstrip("\r\n") or last_lines[-1]
        if old_lines:
            old_lines[0] = self._bom + old_lines[0]
        return list(zip(old_lines, replacements, strict=True))

    def _get_line_ending(self, line_number: int) -> str:
        return self._lines[line_number][len(self.get_line(line_number)) :]

    def _split_indent(self, line_number: int) -> tuple[str, str]:
        """Return the leading whitespace of line `line_number`, and the rest."""
        line = self.get_line(line_number)
        body = _INDENT.sub("", line, count=1)
        return line.removesuffix(body), body

    @cached_property
    def _line_numbers_by_meaning(self) -> dict[tuple[object, ...], list[int]]:
        line_numbers = defaultdict(list)
        for line_number, entries in self.entries_by_line.items():
            line_numbers[_get_meaning(entries)].append(line_number)
        return line_numbers

    @cached_property
    def _default_entries(self) -> dict[int, Entry]:
        """For each line that has entries, a placeholder that shows the defaults and `set` lines in effect there."""
        lines = [self.get_line(line_number) for line_number in range(1, len(self._lines))]
        for line_number in self.entries_by_line:
            lines[line_number - 1] = "placeholder $ :"
        return {entry.line_number: entry for entry in parse_list("\n".join(lines), self._source, self._cwd)}

    def _get_set_lines(self, line_number: int) -> str:
        """Return the shell `set` lines in effect at line `line_number`."""
        return self._default_entries[line_number].command.removesuffix(":")

    def _find_spelling(
        self, line_number: int, line: str, expected_entries: list[Entry], mark: Mark, note: str
    ) -> list[str]:
        """Return `note` and a variant of `line`, with or without `mark`, that give `expected_entries` at `line_number`.

        Return no lines if no variant does.
        """
        unmarked_line = mark.remove_from_line(line)
        marked_line = mark.add_to_line(unmarked_line, mark.get_value(expected_entries[0].options))
        for variant in (line, unmarked_line, marked_line):
            lines = list(filter(None, (note, variant)))
            if self._parses_to(line_number, "\n".join(lines), expected_entries):
                return lines
        return []

    def _parses_to(self, line_number: int, text: str, expected_entries: list[Entry]) -> bool:
        """Return True if `text`, in place of line `line_number`, unambiguously gives `expected_entries`."""
        defaults = format_options(self._default_entries[line_number].options)
        try:
            entries = parse_list(f"[{defaults}]\n{self._get_set_lines(line_number)}\n{text}", self._source, self._cwd)
        except SetupError:
            return False
        is_ambiguous = any(entry.is_tentative for entry in entries)
        return _get_meaning(entries) == _get_meaning(expected_entries) and not is_ambiguous


def _get_meaning(entries: Iterable[Entry]) -> tuple[object, ...]:
    """Return the parts of `entries` that affect a run, without their location or comments."""
    return tuple(
        (entry.kind, entry.target, entry.command, entry.options, entry.state, entry.fault_backends) for entry in entries
    )


def _iterate_uncommented_spellings(body: str, remove_backend: bool) -> Iterator[str]:
    """Yield `body` without each of its first few `#`, since any of them may be the one that comments it out.

    With `remove_backend`, also remove `backend=`, which on an active entry would exclude every other backend.
    """
    for match in list(re.finditer(r"#\s*", body))[:_MAX_COMMENT_SIGNS_TRIED]:
        line = body[: match.start()] + body[match.end() :]
        if remove_backend:
            line = _BACKEND_OPTION.sub("", line, count=1)
        yield line


def save_list_text(path: Path, text: str) -> None:
    """Atomically replace the content of `path` with `text`. Keep the file's mode, and follow a symbolic link."""
    path = path.resolve()
    if not os.access(path, os.W_OK):
        raise SetupError(f"{path} is read-only, so nothing was changed.")
    replace_file(path, text.encode())
