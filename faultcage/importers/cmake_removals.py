"""Finding the tests that a CMake script removes from its lists, and the comments that say why.

CTest never sees these tests. The script is parsed and not run: every branch counts, and a variable has every value
that is ever assigned to it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from faultcage.importers.cmake_parser import CMakeCommand, parse_commands
from faultcage.importers.cmake_regex import translate_regex
from faultcage.importers.files import read_text_file
from faultcage.model.patterns import Pattern

_SOURCE_SUFFIXES = (".py", ".cu", ".hip", ".xpu", ".cc", ".cpp", ".cxx", ".c", ".sh", ".lua")
_TEST_NAME = re.compile(r"(?:^|[_-])(?i:(?:unit)?test)|Tests?$")
_HELPER_COMMENT = re.compile(r"not (?:a |an? \w+ )?tests?\b|\b(?:is|are) (?:\w+ ){0,2}helpers?\b|^helpers?\b", re.I)
_FAULT_COMMENT = re.compile(r"IXME|TODO|://|#\d|flak|hang|crash|fail|fault|broken|disabl|time[sd]? ?out", re.I)
#: A class with a base class other than TestCase or object may inherit tests.
_DERIVED_CLASS = re.compile(r"^\s*class \w+\((?!(?:unittest\.)?TestCase\)|object\)|\))", re.M)


@dataclass
class RemovedTest:
    name: str
    #: Its source file, if there is one in the script's directory.
    source_file: Path | None
    reason: str


class _Branch(NamedTuple):
    """An open branch of an `if` command."""

    #: For example `if(WITH_GPU)` or `the else of if(WITH_GPU)`.
    description: str
    #: The arguments of the `if`. Empty in an `else` or `elseif` branch.
    condition: list[str]


def find_removed_tests(script: Path) -> Iterator[RemovedTest]:
    """Yield the tests that `script` removes from a list. The caller checks whether a test is added back elsewhere."""
    scanner = _RemovalScanner(script)
    for command in parse_commands(read_text_file(script)):
        scanner.update_state(command)
        yield from scanner.find_removals(command)


class _RemovalScanner:
    """Tracks the variables and open branches of one script."""

    def __init__(self, script: Path) -> None:
        self._script = script
        self._directory = script.parent
        #: The values of each variable, as an ordered set.
        self._values: defaultdict[str, dict[str, None]] = defaultdict(dict)
        #: The file name patterns of each variable that file(GLOB) sets.
        self._globs: defaultdict[str, list[str]] = defaultdict(list)
        self._branches: list[_Branch] = []

    def update_state(self, command: CMakeCommand) -> None:
        """Apply `command` if it sets a variable, or opens or closes a branch."""
        match command.name, command.arguments:
            case "if", condition:
                self._branches.append(_Branch(f"if({' '.join(condition)})", condition))
            case (("else" | "elseif"), _) if self._branches:
                if_description = self._branches[-1].description.rpartition(" of ")[2]
                self._branches[-1] = _Branch(f"the {command.name} of {if_description}", [])
            case "endif", _ if self._branches:
                self._branches.pop()
            case "file", ["GLOB" | "GLOB_RECURSE", variable, *arguments]:
                self._globs[variable] += [os.path.basename(argument) for argument in arguments if "*" in argument]
            case "foreach", [variable, "IN", "LISTS", *list_names]:
                self._values[variable] = self._expand_arguments([f"${{{name}}}" for name in list_names])
            case "foreach", [variable, *arguments]:
                self._values[variable] = self._expand_arguments(arguments)
            case ("set", [variable, *arguments]) | ("list", ["APPEND", variable, *arguments]):
                self._values[variable] |= self._expand_arguments(arguments)

    def find_removals(self, command: CMakeCommand) -> Iterator[RemovedTest]:
        """Yield the tests that `command` removes from a list."""
        for item, item_comment in self._list_removed_items(command):
            comment = item_comment or command.comment
            name = Path(item).name
            if item.endswith(_SOURCE_SUFFIXES):
                name = Path(item).stem
            source_file = self._find_source_file(item)
            if self._is_test(name, source_file, comment, variable=command.arguments[1]):
                yield RemovedTest(name, source_file, comment or self._describe_removal(command))

    def _list_removed_items(self, command: CMakeCommand) -> Iterator[tuple[str, str]]:
        """Yield each item that `command` removes, with the item's own comment."""
        match command.name, command.arguments:
            case "list", ["FILTER", _, "EXCLUDE", "REGEX", pattern]:
                for item in self._match_source_files(pattern):
                    yield item, ""
            case "list", ["REMOVE_ITEM", _, *arguments]:
                for index, argument in enumerate(arguments, 2):
                    for item in self._expand_removed_argument(argument):
                        yield item, command.argument_comments.get(index, "")

    def _expand_removed_argument(self, argument: str) -> list[str]:
        """Return the items that `argument` stands for. Under `if(ARGUMENT MATCHES PATTERN)`, the pattern decides."""
        for branch in reversed(self._branches):
            match branch.condition:
                case [subject, "MATCHES", pattern] if subject in argument:
                    return self._match_source_files(pattern)
        return list(self._expand_arguments([argument]))

    def _expand_arguments(self, arguments: list[str]) -> dict[str, None]:
        """Return the items of `arguments` as an ordered set. Omit an argument that is only partly a variable."""
        items: dict[str, None] = {}
        for argument in arguments:
            argument = re.sub(r"^\$\{CMAKE_CURRENT_(?:SOURCE|LIST)_DIR\}/", "", argument)
            if reference := re.fullmatch(r"\$\{(\w+)\}", argument):
                items |= self._values.get(reference[1], {})
            elif "$" not in argument:
                items |= dict.fromkeys(filter(None, argument.split(";")))
        return items

    def _match_source_files(self, pattern: str) -> list[str]:
        """Return the source files in the script's directory whose name, with or without suffix, matches `pattern`."""
        try:
            regex = re.compile(translate_regex(pattern.replace("\\\\", "\\")))
        except ValueError:
            return []
        search = Pattern(regex, f"A filter in {self._directory}").search
        paths = [path for path in sorted(self._directory.iterdir()) if path.suffix in _SOURCE_SUFFIXES]
        return [path.name for path in paths if search(path.name) or search(path.stem)]

    def _find_source_file(self, item: str) -> Path | None:
        """Return the source file that the list `item` names, with or without its suffix."""
        for suffix in ("", *_SOURCE_SUFFIXES):
            path = self._directory / f"{item}{suffix}"
            if path.suffix in _SOURCE_SUFFIXES and os.path.isfile(path):
                return path
        return None

    def _describe_removal(self, command: CMakeCommand) -> str:
        """Return the location and the conditions of `command`, as the reason for a removal that has no comment."""
        description = f"removed at {self._script.name}:{command.line_number}"
        if self._branches:
            description += " under " + " and ".join(branch.description for branch in self._branches)
        return description

    def _is_test(self, name: str, source_file: Path | None, comment: str, variable: str) -> bool:
        """Guess from `name`, `source_file` and `comment` whether an item removed from `variable` is a test."""
        mentions_fault = bool(_FAULT_COMMENT.search(comment))
        if _HELPER_COMMENT.search(comment) and not mentions_fault:
            return False
        globs = self._globs[variable]
        has_test_name = bool(_TEST_NAME.search(name))
        is_test_variable = "TEST" in variable.upper()
        if source_file is None:
            return not globs and is_test_variable and has_test_name
        if globs and not any(fnmatchcase(source_file.name, pattern) for pattern in globs):
            return False
        if source_file.suffix != ".py":
            return has_test_name or (is_test_variable and mentions_fault)
        source = read_text_file(source_file)
        if "def test" in source:
            return True
        has_only_helpers = re.search(r"^(?:def|class) ", source, re.M) and not _DERIVED_CLASS.search(source)
        return has_test_name and (mentions_fault or (name.startswith("test") and not has_only_helpers))
