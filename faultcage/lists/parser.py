"""Parsing the text of a list into entries."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from faultcage.adapters.entry_parser import GLOB, EntryLine, EntryParser, ParseContext
from faultcage.adapters.registry import get_entry_parser, iterate_entry_parsers
from faultcage.devices.vendors.registry import check_backend_spelling
from faultcage.lists import forms
from faultcage.model.entries import JSON_STRING, Entry, EntryState, split_reason, unquote_name
from faultcage.model.names import find_entry_name
from faultcage.model.options import DEFAULT_ENTRY_OPTIONS, EntryOptions, parse_options
from faultcage.util.errors import SetupError
from faultcage.util.limits import check_entry_count

#: Linux passes no single argument longer than 128 KiB to a program.
MAX_LINE = 100_000
_MAX_ERROR_COUNT = 20
_MAX_SHELL_OPTIONS_LENGTH = 1000

_OPTIONS = re.compile(rf"""\[((?:[^\]'"\\]|\\.|'[^']*'|{JSON_STRING})*+)\]\s*""")
_COMMENT_PREFIX = re.compile(r"#[#\s]*")
_QUOTED_TARGET = re.compile(rf"({JSON_STRING})\s*(?:#+(.*))?")
_TARGET_AND_PROSE = re.compile(r"([^\s,;(]*[\w/*\]])(?:[,;:]?\s|,).*")
#: The lines of a shell script that give no entry.
_SCRIPT_DIRECTIVE = re.compile(
    r"#!.*|(?:set(?:\s+[-+]\w+(?:\s+\w+)?)++\s*;?\s*)++(?:#.*)?|echo\s+(?!\$\s)(?:\$(?!\()|[^$`|&;])*"
)
_SCRIPT_END = re.compile(r"exit(?:\s+[\w$?]+)?|wait")
_HINTS_BY_COMMAND = {
    "export": "set a variable with a line such as [env.NAME=value]",
    "cd": "choose a directory with a line such as [dir=PATH]",
    **dict.fromkeys(("source", ".", "ulimit", "module"), "run it in your shell first, and tests will inherit it"),
}
_DEFAULT_HINT = "a line is one test's name, a th command, an existing path, or NAME $ command"


def parse_list(text: str, source: str, cwd: Path, lines_before: int = 0) -> list[Entry]:
    """Return the entries in `text`, the list named `source`, with paths relative to `cwd`.

    `lines_before` is added to each entry's line number. Raise SetupError that names the invalid lines.
    """
    parser = _LineParser(cwd)
    origin = (source, lines_before)
    entries = []
    error_messages = []
    for line_number, line in _split_lines(text):
        try:
            for entry in parser.parse_line(line):
                entry.line_number, entry.origin = lines_before + line_number, origin
                forms.validate_entry(entry, cwd)
                entries.append(entry)
            check_entry_count(source, len(entries))
        except ValueError as error:
            error_messages.append(f"{source}:{line_number}: {error}")
            if len(error_messages) == _MAX_ERROR_COUNT:
                break
    if error_messages:
        raise SetupError("\n".join(error_messages))
    return entries


def build_path_entries(path: str, cwd: Path) -> list[Entry]:
    """Return the entries for `path`: a file, directory or glob from the command line, relative to `cwd`."""
    if path.endswith(".lua"):
        raise SetupError(f"{path} is a Lua file, which needs a list. {forms.LUA_ADVICE}.")
    is_literal = os.path.exists(cwd / path)
    line = EntryLine(path, os.path.join(".", path), is_literal=is_literal)
    try:
        kinds = _find_kinds(line, ParseContext(DEFAULT_ENTRY_OPTIONS, cwd), is_active=True)
    except ValueError as error:
        raise SetupError(f"{error} (a line for a file that you give to --list)") from None
    if os.path.isfile(cwd / path) and kinds[0].get_language(path) == "python" and Path(path).suffix not in ("", ".py"):
        raise SetupError(f"{path} is neither a Python file nor a test binary.")
    return [Entry(kind.name, path, is_literal=is_literal, is_glob=not is_literal, origin=None) for kind in kinds]


def reclassify_entries(entries: list[Entry], cwd: Path) -> list[Entry]:
    """Return `entries` with their kinds detected again in `cwd`, where a path may be a binary built only there."""
    updated_entries: list[Entry] = []
    # A glob has an entry for each of its kinds.
    for _, group in groupby(entries, lambda entry: (entry.line_number, entry.target)):
        first, *others = group
        line = EntryLine(first.target, first.target, is_literal=first.is_literal)
        kinds = _find_kinds(line, ParseContext(first.options, cwd), is_active=False)
        if get_entry_parser(first.kind).has_paths and kinds[0].has_paths:
            updated_entries += (replace(first, kind=kind.name) for kind in kinds)
        else:
            updated_entries += (first, *others)
    return updated_entries


def _find_kinds(line: EntryLine, context: ParseContext, is_active: bool) -> list[EntryParser]:
    return [get_entry_parser(entry.kind) for entry in _parse_target_line(line, context, is_active)]


def _parse_target_line(line: EntryLine, context: ParseContext, is_active: bool) -> list[Entry]:
    """Return the entries of the first kind that accepts `line` and, for a glob, of each later kind that it matches.

    Raise ValueError if `is_active` and `line.target` cannot be run.
    """
    target = line.target or ""
    if is_active:
        for kind in iterate_entry_parsers():
            if error_message := kind.get_rejection_reason(target, line.is_literal, context.options, context.cwd):
                raise ValueError(error_message)
    remaining_kinds = iterate_entry_parsers()
    entries = next(filter(None, (kind.parse_entries(line, context) for kind in remaining_kinds)))
    is_glob = not line.is_literal and GLOB.search(get_entry_parser(entries[0].kind).get_target_file(target))
    if not is_glob:
        return entries
    matching_kinds = [kind for kind in remaining_kinds if kind.matches_files(target, context.cwd)]
    return entries + [kind.create_target_entry(line, context) for kind in matching_kinds]


def _split_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line of `text` with its number. Join continuation lines, and omit a script's final `exit`."""
    # Lists that were joined with cat keep a byte-order mark in the middle.
    lines = [line.removeprefix("\ufeff").strip() for line in re.split(r"\r\n?|\n", text)]
    while lines and (not lines[-1] or _SCRIPT_END.fullmatch(lines[-1])):
        lines.pop()
    numbered_lines = enumerate(lines, 1)
    for line_number, line in numbered_lines:
        while (
            line.endswith("\\")
            and len(line) <= MAX_LINE
            and any(kind.is_continued_line(line) for kind in iterate_entry_parsers())
        ):
            _, next_line = next(numbered_lines, (0, ""))
            line = line[:-1] + next_line
        yield line_number, line


class _LineParser:
    """Parses the lines of one list in order, and keeps the state that earlier lines set."""

    def __init__(self, cwd: Path) -> None:
        self._cwd = cwd
        self._defaults = DEFAULT_ENTRY_OPTIONS
        #: The prose directly above the current line, which becomes the reason of its entries.
        self._prose_lines: list[str] = []
        #: The script's `set` lines so far, which hold for its commands as they would in the script.
        self._shell_options = ""
        #: The names of the commands so far that have `junit=` or `tap`.
        self._reporting_names: set[str] = set()

    def parse_line(self, line: str) -> list[Entry]:
        """Return the entries on `line`. Raise ValueError if it is invalid."""
        if len(line) > MAX_LINE:
            raise ValueError(f"the line is longer than {MAX_LINE:,} characters")
        if "\0" in line:
            raise ValueError("the line holds a NUL byte; save the list as UTF-8 text")
        if not line or _SCRIPT_DIRECTIVE.fullmatch(line):
            entries = []
            if line.startswith("set") and len(self._shell_options) < _MAX_SHELL_OPTIONS_LENGTH:
                self._shell_options += line.partition("#")[0].strip().removesuffix(";") + "; "
        elif line.startswith("#"):
            entries = self._parse_comment(line)
            if not entries:
                self._add_prose(line)
                return []
        else:
            entries = self._parse_uncommented_line(line)
        for entry in entries:
            entry.reason = " ".join([*self._prose_lines, entry.reason]).strip()
            if entry.command and entry.options.reports_cases:
                self._reporting_names.add(entry.options.name or entry.target)
        self._prose_lines = []
        return entries

    def _add_prose(self, comment: str) -> None:
        text = comment.lstrip("# \t")
        # Separator lines and commented defaults explain nothing.
        if re.search(r"\w", text) and not _OPTIONS.fullmatch(text):
            self._prose_lines.append(text)

    def _parse_uncommented_line(self, line: str) -> list[Entry]:
        """Return the entries on `line`, which does not start with #; none if it sets the defaults."""
        options_text, text = _split_options(line)
        forms.reject_foreign_filter(text)
        if options_text is None:
            if line.startswith("["):
                raise ValueError("the options have no closing ], or a quote in them is not closed")
            return self._create_entries(line, self._defaults)
        if text.startswith("#"):
            faults = self._parse_comment(text, options_text)
            if any(fault.is_tentative for fault in faults):
                raise ValueError("this may be a defaults line or a known fault; put the # first, or reword the comment")
            if faults:
                return faults
        elif text:
            return self._create_entries(text, _parse_entry_options(options_text, self._defaults))
        self._defaults = _parse_entry_options(options_text)
        if self._defaults.name:
            raise ValueError("name= belongs to one entry, not to a defaults line")
        return []

    def _parse_comment(self, comment: str, leading_options_text: str = "") -> list[Entry]:
        """Return the known faults in `comment`; none if it is prose. `leading_options_text` stood before its #."""
        prefix = _COMMENT_PREFIX.match(comment)
        assert prefix
        touches_hash = prefix[0].endswith("#")
        is_hazard = prefix[0].count("#") > 1
        options_text, text = _split_options(comment[prefix.end() :])
        options_text = f"{leading_options_text} {options_text or ''}".strip()
        forms.reject_foreign_filter(text)

        has_trailing_prose = not self._is_known_fault(text, touches_hash)
        if has_trailing_prose:
            # `##topk hangs the machine` must not be taken for prose, and let topk run.
            match = touches_hash and _TARGET_AND_PROSE.fullmatch(text)
            if not (match and self._is_known_fault(match[1], touches_hash=False)):
                return []
            text = f"{match[1]} # {text}"
        try:
            options = _parse_entry_options(options_text, self._defaults)
        except ValueError:
            # "# [WIP] reductions" is prose, but a misspelt option must not let a hazard or a test's id run.
            if "=" in options_text or "::" in text or prefix[0].endswith("##"):
                raise
            return []

        is_explicit = touches_hash or bool(options_text)
        may_be_prose = not is_explicit and not _find_line_owner(text) and forms.has_words_after_id(text)
        if may_be_prose and is_hazard:
            raise ValueError("this may be a hazard or prose; remove the space after ## for a hazard, or use one #")
        if may_be_prose and forms.UNITTEST.match(text):
            return []
        entries = self._create_entries(text, options, is_active=False)
        for entry in entries:
            entry.state = EntryState.HAZARD if is_hazard else EntryState.KNOWN_FAULT
            entry.has_trailing_text, entry.is_explicit = has_trailing_prose, is_explicit
            get_entry_parser(entry.kind).mark_known_fault(entry, text, deliberate=is_explicit)
            entry.is_tentative = entry.is_tentative or may_be_prose
            # A restriction on the line itself says where the test faults; one from the defaults, where it runs.
            if fault_backends := _parse_entry_options(options_text).backend:
                entry.fault_backends = fault_backends
                entry.options = replace(entry.options, backend=self._defaults.backend)
        return entries

    def _is_known_fault(self, text: str, touches_hash: bool) -> bool:
        """Return True if the comment `text` names tests. `touches_hash` says that no space follows its #."""
        if _QUOTED_TARGET.fullmatch(text) or forms.is_kind_independent_id(text):
            return True
        if touches_hash and find_entry_name(text, self._reporting_names):
            return True
        kinds: Iterable[EntryParser] = iterate_entry_parsers()
        if owner := _find_line_owner(text):
            kinds = [owner]
        for kind in kinds:
            is_fault = kind.is_known_fault(text, touches_hash, self._defaults, self._cwd)
            if is_fault is not None:
                return is_fault
        return False

    def _create_entries(self, text: str, options: EntryOptions, is_active: bool = True) -> list[Entry]:
        """Return the entries with `options` for `text`, a line without its # and its options."""
        if unittest_id := forms.UNITTEST.match(text):
            return [Entry("", unittest_id[0], options, reason=text[unittest_id.end() :].strip(" \t#,;:"))]
        if owner := _find_line_owner(text):
            entries = owner.parse_entries(EntryLine(text), ParseContext(options, self._cwd)) or []
            for entry in entries:
                if entry.command:
                    entry.command = self._shell_options + entry.command
            return entries
        if quoted := _QUOTED_TARGET.fullmatch(text):
            target, reason = unquote_name(quoted[1]), (quoted[2] or "").strip()
        else:
            target, reason = split_reason(text)
            self._validate_unquoted_target(target)
        line = EntryLine(text, target, reason, is_literal=bool(quoted))
        return _parse_target_line(line, ParseContext(options, self._cwd), is_active)

    def _validate_unquoted_target(self, target: str) -> None:
        """Raise ValueError if `target` is not one name or path."""
        path = target.partition("::")[0]
        if target.startswith('"'):
            raise ValueError("a quote is not closed, or something other than a comment follows it")
        if target.startswith("["):
            raise ValueError("put all of an entry's options between one pair of brackets")
        if target.startswith("$") or (" $ " in target and not path.endswith(".py")):
            raise ValueError('a command needs a name of one word, or in "quotes", before the $')
        for character in target:
            if not (character.isprintable() or character.isspace()):
                raise ValueError(f"the name holds the invisible character U+{ord(character):04X}")
        if re.match(r"[A-Za-z_]\w*=", target) and not path.endswith(".py"):
            raise ValueError(f"cannot understand {target!r}; {_HINTS_BY_COMMAND['export']}")
        word_count = len(path.split())
        if word_count == 0 or (word_count > 1 and not os.path.exists(self._cwd / path)):
            hint = _HINTS_BY_COMMAND.get(target.split()[0], _DEFAULT_HINT)
            raise ValueError(f"cannot understand {target!r}; {hint}")


def _find_line_owner(text: str) -> EntryParser | None:
    """Return the kind whose own line syntax `text` has, such as `NAME $ command`, if there is one."""
    return next((kind for kind in iterate_entry_parsers() if kind.owns_line(text)), None)


def _split_options(text: str) -> tuple[str | None, str]:
    """Return the text between the brackets that start `text`, or None if it has none, and the remaining text."""
    match = _OPTIONS.match(text)
    if not match:
        return None, text
    return match[1], text[match.end() :]


@lru_cache(maxsize=1024)
def _parse_entry_options(text: str, base: EntryOptions = DEFAULT_ENTRY_OPTIONS) -> EntryOptions:
    """Return `base` updated with the options in `text`. Raise ValueError if one is invalid."""
    options = parse_options(text, base)
    # A misspelled backend would let a known fault run.
    for item in options.backend:
        check_backend_spelling(item.removeprefix("!"))
    return options
