"""Parsing the list entries of test binaries: `build/gemm_test`, `build/*_test` and `build/gemm_test::Gemm.Half`."""

import glob
import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from faultcage.adapters.entry_parser import GLOB, EntryLine, EntryParser, ParseContext, format_target
from faultcage.adapters.native.binaries import contains_any_string, is_compiled
from faultcage.adapters.registry import get_entry_parser, iterate_entry_parsers
from faultcage.model.entries import Entry, EntryState, split_reason
from faultcage.model.options import DEFAULT_ENTRY_OPTIONS, EntryOptions


class NativeEntryParser(EntryParser):
    """The parser for a C++ test framework, whose binaries can list their cases and run any of them."""

    has_paths = True
    #: The framework's binaries have one of these among their strings or dynamic symbols.
    binary_markers: tuple[bytes, ...] = ()
    #: A regular expression for the name of the framework's library in a build file, in lower case.
    library_name_pattern = ""

    @abstractmethod
    def parse_arguments(self, arguments: Sequence[str]) -> tuple[str, list[str]]:
        """Return the single case that a binary's `arguments` select, or an empty name, and the value for `args=`."""

    def parse_entries(self, line: EntryLine, context: ParseContext) -> list[Entry] | None:
        if self.find_binaries(line.target or "", line.is_literal, context.cwd):
            return [self.create_target_entry(line, context)]
        return None

    def format_entry(self, entry: Entry) -> str:
        return format_target(entry)

    def matches_files(self, target: str, cwd: Path) -> bool:
        return bool(self.find_binaries(target, False, cwd))

    def is_known_fault(self, text: str, touches_hash: bool, options: EntryOptions, cwd: Path) -> bool | None:
        target = split_reason(text)[0]
        if not self.find_binaries(target, False, cwd):
            return None
        # A bare name after "# " may be a heading.
        return touches_hash or "/" in target or "::" in target

    def get_rejection_reason(self, target: str, literal: bool, options: EntryOptions, cwd: Path) -> str:
        """Reject a `target` that names a program of no known framework."""
        if self is not list_native_parsers()[0]:  # The first parser checks this for all.
            return ""
        has_lua_options = options.lib != DEFAULT_ENTRY_OPTIONS.lib or options.fallback
        if has_lua_options and "/" not in target:  # It is a test of that Lua library.
            return ""
        files = _resolve_files(target, literal, cwd)
        unknown_programs = [
            name
            for name, path in files
            if _is_program(path, allows_script="/" in name) and not find_native_parser(path)
        ]
        if not unknown_programs:
            return ""
        # A glob of Python files may also match a helper program.
        if len(unknown_programs) < len(files) and not any(find_native_parser(path) for _, path in files):
            return ""
        program = unknown_programs[0]
        framework_names = " or ".join(parser.name for parser in list_native_parsers())
        shell_line = f"{os.path.basename(program)} $ {shlex.quote(os.path.join('.', program))}"
        return f"{program} is not a {framework_names} binary. To judge it by its exit status, write: {shell_line}"

    def complete_entries(self, entries: list[Entry]) -> list[Entry]:
        """Extend each commented directory in `entries` to the binaries that the list names under it."""
        binary_paths = dict.fromkeys(
            (self.get_target_file(entry.target), entry.is_literal) for entry in entries if entry.kind == self.name
        )
        completed_entries = []
        for entry in entries:
            completed_entries.append(entry)
            if entry.state is EntryState.ACTIVE or "::" in entry.target or not get_entry_parser(entry.kind).has_paths:
                continue
            directory = Path(entry.target)
            for path, literal in binary_paths:
                if directory in Path(path).parents:
                    completed_entries.append(
                        replace(entry, kind=self.name, target=path, is_literal=literal, is_glob=True)
                    )
        return completed_entries

    def find_binaries(self, target: str, literal: bool, cwd: Path) -> list[str]:
        """Return this framework's binaries that `target` names in `cwd`, spelled as in `target`."""
        return [name for name, path in _resolve_files(target, literal, cwd) if find_native_parser(path) is self]


def list_native_parsers() -> list[NativeEntryParser]:
    return [parser for parser in iterate_entry_parsers() if isinstance(parser, NativeEntryParser)]


def find_native_parser(path: str) -> NativeEntryParser | None:
    """Return the parser of the framework that the binary `path` was built with, if any."""
    if not is_compiled(path):
        return None
    return next((parser for parser in list_native_parsers() if contains_any_string(path, parser.binary_markers)), None)


def _resolve_files(target: str, literal: bool, cwd: Path) -> list[tuple[str, str]]:
    """Return the name for results, and the absolute path, of each file that `target` names in `cwd`."""
    pattern = target.partition("::")[0]
    if pattern.endswith(".py") or target.startswith("*::"):
        return []
    path = os.path.join(cwd, os.path.expanduser(pattern))
    if os.path.exists(path):
        return [(os.path.normpath(pattern), path)]
    # Prose such as `/** two words */` must not start a search of the disk.
    if literal or not GLOB.search(pattern) or " " in pattern or re.match(r"/[/.]*\*", pattern):
        return []
    names = sorted(glob.glob(os.path.expanduser(pattern), root_dir=cwd, recursive=True))
    return [(os.path.normpath(name), os.path.join(cwd, name)) for name in names]


def _is_program(path: str, allows_script: bool) -> bool:
    """Return True if `path` is compiled or, with `allows_script`, is an executable script that is not in Python."""
    if is_compiled(path):
        return True
    if not (allows_script and os.path.isfile(path) and os.access(path, os.X_OK | os.R_OK)) or path.endswith(".py"):
        return False
    with open(path, "rb") as file:
        first_line = file.readline(200)
    return first_line.startswith(b"#!") and b"python" not in first_line
