"""Detection of known faults that would disable an entire active line of a list."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from faultcage.adapters.entry_parser import GLOB
from faultcage.adapters.registry import get_entry_parser
from faultcage.model.entries import Entry, EntryState
from faultcage.model.names import iterate_enclosing_names, normalize_name
from faultcage.util.errors import SetupError
from faultcage.util.text import format_name_list


class ConflictChecker:
    """Refuses a comment that may disable an active line by accident, and reports one that does so explicitly.

    A known fault that is narrower than the active line, such as one test of a listed file, is no conflict. Nor is one
    that covers a path from the command line.
    """

    def __init__(self, entries: Iterable[Entry], cwd: Path) -> None:
        """Check known faults against the active `entries`, whose paths are relative to `cwd`."""
        self._cwd = cwd
        self._targets_by_line: defaultdict[int, set[str]] = defaultdict(set)
        for entry in entries:
            if entry.state is EntryState.ACTIVE and entry.origin:
                self._targets_by_line[entry.line_number].add(entry.target)
        self._checked_lines: set[tuple[int, int]] = set()
        self._overrides: dict[int, str] = {}

    def check_fault(self, fault: Entry, active: Entry) -> None:
        """Raise SetupError if the known `fault`, which covers a test of `active`, may disable that line by accident."""
        if (fault.line_number, active.line_number) in self._checked_lines:
            return
        self._checked_lines.add((fault.line_number, active.line_number))
        if len(self._targets_by_line[active.line_number]) == 1 and not self._is_narrower(fault, active):
            self.check_override(fault, active)

    def check_override(self, fault: Entry, active: Entry) -> None:
        """Raise SetupError unless it is explicit that the known `fault` disables the whole line of `active`."""
        if len(self._targets_by_line[active.line_number]) != 1:
            return
        if not fault.is_explicit:
            raise SetupError(
                f"{fault.source_location}: this comment is ambiguous, since it would disable the active line "
                f"{active.source_location}. Reword it if it is a heading, or comment out {active.source_location} "
                "itself for a known fault."
            )
        if not fault.fault_backends and _is_other_version(fault, active):
            raise SetupError(
                f"{fault.source_location}: {fault.target} is commented out here and active at "
                f"{active.source_location}. Delete one of the two lines, or give one a name of its own with [name=...]."
            )
        self._overrides.setdefault(active.line_number, f"{active.source_location} (by {fault.source_location})")

    def format_notes(self) -> list[str]:
        """Return the note, if any, that names the active lines which known faults override."""
        if not self._overrides:
            return []
        return [f"Known faults override these active lines: {format_name_list(list(self._overrides.values()))}."]

    def _is_narrower(self, fault: Entry, active: Entry) -> bool:
        """Return True if `fault` names only a part of what `active` names."""
        if normalize_name(fault.target) in iterate_enclosing_names(normalize_name(active.target)):
            return False
        has_wildcard = "*" in active.target or GLOB.search(get_entry_parser(active.kind).get_target_file(active.target))
        if has_wildcard and not (active.is_literal or active.command):
            return True
        return self._get_specificity(fault) > self._get_specificity(active)

    def _get_specificity(self, entry: Entry) -> tuple[int, int]:
        """Return a sort key that is greater for a test than for its class, file, directory or library."""
        if not get_entry_parser(entry.kind).has_paths:
            return int(bool(entry.target)), 0
        path, _, test_id = entry.target.partition("::")
        if test_id:
            return 1, len(list(iterate_enclosing_names(f"file::{test_id}")))
        return 0, os.path.realpath(self._cwd / os.path.expanduser(path)).count(os.sep)


def _is_other_version(fault: Entry, active: Entry) -> bool:
    """Return True if `fault` may be an old version of the line `active`, which its author commented out."""
    if fault.command and active.command and fault.command != active.command:
        return True
    if fault.state is EntryState.HAZARD or fault.origin != active.origin:
        return False
    return _get_identity(fault) == _get_identity(active)


def _get_identity(entry: Entry) -> tuple[object, ...]:
    # A # before `[backend=cuda] name` changes the option's meaning, so its known fault is a second line, `#name`.
    return entry.kind, normalize_name(entry.target), entry.options.name, entry.options.backend
