"""The interface through which lists, plans and reports use a test framework. A run uses `FrameworkAdapter`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from faultcage.adapters.interface import DiscoveryScope, FrameworkAdapter, RunContext
from faultcage.devices.hardware import Hardware
from faultcage.model.entries import Entry, quote_name
from faultcage.model.launch import ProcessExit
from faultcage.model.options import EntryOptions
from faultcage.model.records import Result, Test
from faultcage.model.settings import RunSettings

GLOB = re.compile(r"[*?\[]")
#: The path targets that can be written without quotes.
PLAIN_PATH_PATTERN = r"[\w./*][^\s#]*"


class EntryLine(NamedTuple):
    """One line of a list, without its leading # and its options."""

    text: str
    #: The name or path that the line starts with, unquoted. None if a parser's `owns_line` accepts `text`.
    target: str | None = None
    #: The comment after `target`.
    reason: str = ""
    #: `target` was quoted, so it is not a glob or a pattern.
    is_literal: bool = False


class ParseContext(NamedTuple):
    #: The line's options, merged with the defaults in effect at that line.
    options: EntryOptions
    #: The directory that the list's paths are relative to.
    cwd: Path


class EntryParser(ABC):
    """Parses and formats the list entries of one test framework.

    A parser has no state, and its module must be cheap to import, because every command imports it.
    """

    #: The value of `Entry.kind` and `Test.kind`, which journals store.
    name = ""
    #: A test's `runtime` if discovery reports none. If empty, `name` is used.
    runtime = ""
    #: The settings that select the program which runs the tests.
    runtime_options: tuple[str, ...] = ()
    #: Targets are paths or globs, optionally followed by `::` and a test id.
    has_paths = False
    #: Each entry is a name and a command, and so is exactly one test.
    has_commands = False

    # Required methods

    @abstractmethod
    def parse_entries(self, line: EntryLine, context: ParseContext) -> list[Entry] | None:
        """Return the entries for `line`, or None if it is not this framework's. Raise ValueError if it is invalid."""

    @abstractmethod
    def format_entry(self, entry: Entry) -> str:
        """Return `entry` as a list line, without its options and its reason."""

    @abstractmethod
    def create_adapter(self, context: RunContext) -> FrameworkAdapter:
        """Return the adapter that discovers and runs this framework's tests in the run `context`."""

    # Optional: line syntax

    def owns_line(self, text: str) -> bool:
        """Return True if `text` has this framework's own syntax, and so must not be split into target and reason."""
        return False

    def is_continued_line(self, line: str) -> bool:
        """Return True if `line`, which ends in a backslash, continues on the next line."""
        return False

    def matches_files(self, target: str, cwd: Path) -> bool:
        """Return True if the glob `target`, which an earlier parser accepted, also matches this framework's files."""
        return False

    def get_rejection_reason(self, target: str, literal: bool, options: EntryOptions, cwd: Path) -> str:
        """Return why no active entry of any framework may have `target`, or an empty string."""
        return ""

    def complete_entries(self, entries: list[Entry]) -> list[Entry]:
        """Return all `entries` of a list, with the values that this framework's entries inherit from other lines."""
        return entries

    # Optional: known faults

    def is_known_fault(self, text: str, touches_hash: bool, options: EntryOptions, cwd: Path) -> bool | None:
        """Return whether the comment `text` is an entry and not prose, or None to let later parsers decide.

        `touches_hash` is True if no space follows the #.
        """
        return self.owns_line(text) or None

    def mark_known_fault(self, entry: Entry, text: str, deliberate: bool) -> None:
        """Set `tentative` and `bare` on `entry`, which was parsed from the comment `text`.

        `deliberate` is True if no space follows the #, or the line has options.
        """
        return

    # Optional: names

    def build_entry(self, test: Test) -> Entry:
        """Return the entry that selects only `test`, under the same name."""
        options = replace(test.options, name="")
        if test.name != test.target:
            options = replace(options, name=test.name)
        has_wildcard = bool(GLOB.search(self.get_target_file(test.target))) or "*" in test.target
        return Entry(self.name, test.target, options, is_literal=has_wildcard)

    def get_entry_name(self, entry: Entry) -> str:
        """Return the name that `entry` has before discovery."""
        return entry.target

    def get_target_file(self, target: str) -> str:
        """Return the path or glob in `target`, or an empty string if it has none."""
        if not self.has_paths:
            return ""
        return target.partition("::")[0]

    # Optional: runtime selection

    def get_language(self, target: str) -> str:
        """Return `python` or `lua` if `target` finds libraries on that language's path, which bisection redirects."""
        return ""

    def choose_runtime(
        self,
        settings: RunSettings,
        hardware: Hardware,
        entries: Sequence[Entry],
        scope: DiscoveryScope,
        is_shipped_list: bool,
    ) -> tuple[RunSettings, Hardware]:
        """Return `settings` with the program that runs `entries`, and the part of `hardware` that it can use.

        `is_shipped_list` is True if the list is part of this package. Raise SetupError if there is no such program.
        """
        return settings, hardware

    # Optional: exit-code interpretation

    def interpret_command_exit(self, program: str, process_exit: ProcessExit) -> Result | None:
        """Return the result that a shell test's exit code hides, if the test ran a program of this framework.

        `program` is the command's last program, if known. A `fail` means that the exit code is a failure count, and so
        does not indicate a skip or a signal.
        """
        return None

    # Helpers for subclasses

    def create_target_entry(self, line: EntryLine, context: ParseContext) -> Entry:
        """Return this framework's entry for `line.target`."""
        return Entry(self.name, line.target or "", context.options, reason=line.reason, is_literal=line.is_literal)


def format_target(entry: Entry, plain_pattern: str = PLAIN_PATH_PATTERN) -> str:
    """Return the target of `entry`, quoted if it is literal or does not match `plain_pattern`."""
    if not entry.is_literal and re.fullmatch(plain_pattern, entry.target) and entry.target.isprintable():
        return entry.target
    return quote_name(entry.target)
