"""Building the text of a list from imported entries."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from faultcage.adapters.python.entries import PARSER as PYTHON
from faultcage.adapters.registry import get_entry_parser
from faultcage.adapters.shell import build_command_entry
from faultcage.importers.files import format_list_path
from faultcage.lists.writer import format_list, format_prose
from faultcage.model.entries import Entry, EntryState
from faultcage.model.options import EntryOptions
from faultcage.util.errors import SetupError
from faultcage.util.text import format_name_list, format_shell_command, make_printable


class _FileOwner(NamedTuple):
    """The test whose ids get no prefix, among the build system's tests that share one file."""

    test_name: str
    #: An active test outranks a disabled one, and then a test named after the file outranks the others.
    is_active: bool
    is_named_after_file: bool


@dataclass
class ListBuilder:
    """Collects entries, and notes on what the import could not preserve."""

    #: The first line of the list.
    title: str
    #: Each entry, with the name of the build system's test that it comes from.
    _entries: list[tuple[str, Entry]] = field(default_factory=list)
    #: For each note's message, the names that it applies to, as an ordered set.
    _notes: defaultdict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))

    def add_entry(self, test_name: str, entry: Entry) -> None:
        """Add `entry`, which comes from the build system's test `test_name`."""
        self._entries.append((test_name, entry))

    def add_note(self, message: str, *names: str) -> None:
        """Record `message`, which says what the list does not preserve, and the `names` that it applies to."""
        self._notes[message].update(dict.fromkeys(names))

    def format_notes(self) -> list[str]:
        """Return one printable line for each note."""
        lines = []
        for message, names in self._notes.items():
            line = message
            if names:
                line += f": {format_name_list(list(names))}"
            lines.append(make_printable(line))
        return lines

    def format_text(self) -> str:
        """Return the text of the list: the title and the notes as comments, then the entries."""
        header_lines = [format_prose(make_printable(line)) for line in (self.title, *self.format_notes())]
        try:
            body = "\n".join(format_list(self._disambiguate_entries()))
        except ValueError as error:
            raise SetupError(str(error)) from None
        return "\n".join([*header_lines, "", body.lstrip("\n")])

    def _disambiguate_entries(self) -> Iterator[Entry]:
        """Yield the entries. If tests share a file, the ids of all but one get the test's name as a prefix."""
        owners = self._select_file_owners()
        for test_name, entry in self._entries:
            owner = owners.get(_get_entry_file(entry))
            if owner is None or owner.test_name == test_name:
                yield entry
            elif owner.is_active and entry.state is not EntryState.ACTIVE:
                # A commented file is never imported, which would disable the active test too.
                message = f"it shares {entry.target}; enable it in the build file and import again"
                placeholder = create_error_entry(test_name, message)
                yield replace(placeholder, state=entry.state, reason=entry.reason)
            else:
                yield replace(entry, options=replace(entry.options, name=make_printable(test_name)))

    def _select_file_owners(self) -> dict[str, _FileOwner]:
        """Return the owner of each file that an entry names."""
        candidates_by_file: defaultdict[str, list[_FileOwner]] = defaultdict(list)
        for test_name, entry in self._entries:
            if file := _get_entry_file(entry):
                candidate = _FileOwner(test_name, entry.state is EntryState.ACTIVE, test_name == Path(file).stem)
                candidates_by_file[file].append(candidate)
        return {
            file: max(candidates, key=lambda owner: (owner.is_active, owner.is_named_after_file))
            for file, candidates in candidates_by_file.items()
        }


def _get_entry_file(entry: Entry) -> str:
    return get_entry_parser(entry.kind).get_target_file(entry.target)


def create_python_entry(path: Path, options: EntryOptions, name_parts: Iterable[str] = ()) -> Entry:
    """Create the entry for the Python file `path`. `name_parts` is empty, a class, or a class and a method."""
    file = format_list_path(path)
    has_glob_characters = bool(re.search(r"[*?\[]", file))
    return Entry(PYTHON.name, "::".join([file, *name_parts]), options, is_literal=has_glob_characters)


def create_error_entry(test_name: str, message: str) -> Entry:
    """Create an entry that prints `message` and ends as an error, so that `test_name` is not silently missing."""
    return build_command_entry(test_name, f"{format_shell_command(['echo', message])}; exit 127")


def format_option_values(names: Iterable[str]) -> tuple[str, ...]:
    """Convert `names` to the value of `lock=` or `labels=`, in which a comma is the separator."""
    return tuple(dict.fromkeys(make_printable(name).replace(",", "_") for name in names if name))
