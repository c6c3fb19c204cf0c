"""Importing other tools' skip lists as known faults: pytest ids, PyTorch's disabled tests and googletest filters."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from faultcage.importers.files import read_text_file
from faultcage.lists.forms import REGEXP, UNITTEST
from faultcage.lists.parser import parse_list
from faultcage.lists.writer import format_prose
from faultcage.model.entries import EntryState, is_fileless_id, quote_name, split_reason
from faultcage.util.errors import SetupError
from faultcage.util.limits import SKIP_LIST_LIMITS, check_entry_count, check_nesting
from faultcage.util.text import format_name_list, make_printable

_BACKEND_BY_PYTORCH_PLATFORM = {"rocm": "rocm", "xpu": "intel"}
#: PyTorch's remaining platforms, except `linux`. PyTorch ignores a platform that it does not know.
_OTHER_PYTORCH_PLATFORMS = ("mac", "macos", "win", "windows", "asan", "dynamo", "dynamo_wrapped", "inductor", "slow")
_PYTORCH_JSON_EXAMPLE = '{"test_add (__main__.TestOps)": ["LINK", ["linux"]]}'
_GTEST_FILTER_OPTION = re.compile(r"""(?:--gtest_filter[= ]|GTEST_FILTER=)["']?([^\s"']*)""")
_GTEST_FILTER = re.compile(r"(?=.*[.*])(?!.*::)[\w/.*?:-]+(?<!\.py)")
_DESELECT_OPTION = re.compile(r"--(?:deselect|ignore)[= ]\s*(['\"]?)(.*)\1")
_NAME_WITHOUT_FILE = re.compile(r"\w+(?:::\w+)*(?:\[.*\](?:@regexp)?)?")


class _SkipLine(NamedTuple):
    """A line of a skip list that is not a comment, joined with its continuation lines."""

    line_number: int
    text: str
    reason: str


class SkipList:
    """Builds a list of known faults from one or more skip lists."""

    def __init__(self, root: str = "", binary: str = "") -> None:
        """`root` is the directory that pytest ids are relative to, and `binary` the program that filters apply to."""
        self._root = root
        self._binary = binary
        self.lines: list[str] = []
        #: For each note's message, the names that it applies to.
        self._notes: defaultdict[str, list[str]] = defaultdict(list)

    def format_notes(self) -> list[str]:
        """Return one printable line for each thing that the import could not preserve."""
        return [
            make_printable(f"{message} ({len(names)}): {format_name_list(names)}")
            for message, names in self._notes.items()
        ]

    def format_text(self) -> str:
        """Return the text of the list: the notes as comments, then the known faults."""
        header_lines = [format_prose(note) for note in self.format_notes()]
        if header_lines:
            header_lines.append("")
        return "\n".join([*header_lines, *self.lines])

    def add_file(self, path: Path) -> None:
        """Add the tests that the skip list `path` names."""
        text = read_text_file(path, SKIP_LIST_LIMITS)
        previous_line_count = len(self.lines)
        if text.lstrip().startswith(("{", "[")):
            self._add_pytorch_json(path, text)
        else:
            self._add_text_lines(path, text)
        if len(self.lines) == previous_line_count:
            self._notes["Files from which no test was imported"].append(str(path))

    def _add_known_fault(self, location: str, target: str, reason: str, options: str = "") -> None:
        """Add a line for `target` with `reason` and `options`. An error names the input's `location`."""
        line = f"#{target}"
        if options:
            line = f"#[{options}] {target}"
        reason = make_printable(" ".join(reason.split()).lstrip("# "))
        if reason:
            line += f"  # {reason}"
        try:
            entries = parse_list(line, "", Path.cwd())
        except SetupError as error:
            message_without_location = str(error).partition(" ")[2]
            raise SetupError(f"{location}: {message_without_location}") from None
        if not entries or any(entry.state is EntryState.ACTIVE or entry.is_tentative for entry in entries):
            raise SetupError(f"{location}: {target} cannot be written as a known fault in a list.")
        self.lines.append(line)
        check_entry_count(location, len(self.lines))

    def _add_pytorch_json(self, path: Path, text: str) -> None:
        """Add the disabled tests in `text`, the content of PyTorch's JSON file `path`."""
        check_nesting(path, text.encode(), SKIP_LIST_LIMITS)
        try:
            disabled_tests = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path}: the file is not valid JSON: {error}") from None
        expected_format = f"is not in PyTorch's format for disabled tests: {_PYTORCH_JSON_EXAMPLE}"
        if not isinstance(disabled_tests, dict):
            raise SetupError(f"{path}: the file {expected_format}")
        for name, details in disabled_tests.items():
            match details:
                case [*_, str(link), list(platforms)]:
                    self._add_pytorch_test(str(path), " ".join(name.split()), link, list(map(str, platforms)))
                case _:
                    raise SetupError(f"{path}: the value of {name[:200]!r} {expected_format}")

    def _add_pytorch_test(self, location: str, name: str, link: str, platforms: list[str]) -> None:
        """Add the test `name`, which PyTorch disables on `platforms`, with `link` as its reason."""
        backends = [backend for platform, backend in _BACKEND_BY_PYTORCH_PLATFORM.items() if platform in platforms]
        has_known_platform = bool(backends) or any(platform in _OTHER_PYTORCH_PLATFORMS for platform in platforms)
        applies_to_all_backends = "linux" in platforms or not has_known_platform
        method_match = UNITTEST.match(name)
        if not (applies_to_all_backends or backends):
            self._notes["Not imported, as disabled only on another system or in a mode such as dynamo"].append(name)
        elif not method_match:
            self._notes["Not imported, as not of the form test_add (__main__.TestOps)"].append(name)
        elif applies_to_all_backends:
            self._add_known_fault(location, method_match[0], link)
        else:
            self._add_known_fault(location, method_match[0], link, f"backend={','.join(backends)}")

    def _add_text_lines(self, path: Path, text: str) -> None:
        """Add the pytest ids and googletest filters in `text`, the content of `path`."""
        lines = list(_parse_lines(text))
        candidates = [_strip_filter_option(line.text) for line in lines]
        # A filter skips only what follows its dash. A file without any dash or filter option lists names to skip.
        has_dash = any("-" in candidate and _GTEST_FILTER.fullmatch(candidate) for candidate in candidates)
        uses_filter_syntax = has_dash or _GTEST_FILTER_OPTION.search(text)
        for line, candidate in zip(lines, candidates, strict=True):
            location = f"{path}:{line.line_number}"
            if not _GTEST_FILTER.fullmatch(candidate) or os.path.isdir(os.path.join(self._root, line.text)):
                self._add_known_fault(location, self._convert_pytest_id(location, line.text), line.reason)
            elif uses_filter_syntax:
                self._add_gtest_filter(location, candidate, line.reason)
            else:
                self._add_gtest_filter(location, f"-{candidate}", line.reason)

    def _add_gtest_filter(self, location: str, gtest_filter: str, reason: str) -> None:
        """Add the negative patterns of `gtest_filter`, which has the form POSITIVE-NEGATIVE, with `reason`."""
        positive_patterns, _, negative_patterns = gtest_filter.partition("-")
        if positive_patterns.strip(":*"):
            self._notes["Not imported, as they select tests to run"] += filter(None, positive_patterns.split(":"))
        for pattern in negative_patterns.split(":"):
            if pattern := pattern.lstrip("-"):
                self._add_known_fault(location, self._convert_gtest_pattern(pattern), reason)

    def _convert_gtest_pattern(self, pattern: str) -> str:
        """Return the list target for the googletest `pattern`."""
        if "?" in pattern:
            self._notes["Broadened, with * instead of ?"].append(pattern)
        # `TestOps.test_add` may be a unittest name. Without a file, the target matches both frameworks' tests.
        if not self._binary and is_fileless_id(pattern) and ".test" in pattern and "/" not in pattern:
            return pattern
        return f"{self._binary or '*'}::{pattern.replace('?', '*')}"

    def _convert_pytest_id(self, location: str, line: str) -> str:
        """Return the list target for `line`, which is a pytest id or an option with one. An error names `location`."""
        test_id = line
        if option := _DESELECT_OPTION.fullmatch(line):
            test_id = option[2]
        if UNITTEST.fullmatch(test_id):
            return test_id
        path, separator, name = test_id.partition("::")
        rooted_path = os.path.join(self._root, path)
        if path.endswith(".py"):
            return _quote_if_needed(f"{os.path.normpath(rooted_path)}{separator}{name}")
        if os.path.isdir(rooted_path):
            return _quote_if_needed(f"{os.path.normpath(rooted_path)}/{separator}{name}")
        if _NAME_WITHOUT_FILE.fullmatch(test_id):
            return f"*::{test_id}"
        raise SetupError(f"{location}: {line[:200]!r} is neither a pytest id nor a googletest filter.")


def _quote_if_needed(target: str) -> str:
    """Quote `target` if a list would not read it literally. An `@regexp` target is never quoted."""
    if REGEXP.fullmatch(target) or (re.fullmatch(r"[\w./][^\s*#]*", target) and target.isprintable()):
        return target
    return quote_name(target)


def _strip_filter_option(line: str) -> str:
    """Return the value of `--gtest_filter` or `GTEST_FILTER` if `line` has one, and otherwise `line`."""
    if option := _GTEST_FILTER_OPTION.search(line):
        return option[1]
    return line


def _parse_lines(text: str) -> Iterator[_SkipLine]:
    """Yield the lines of `text` that are not comments. A comment applies up to the next blank line or comment."""
    comments: list[str] = []
    comments_were_used = False
    joined_line = ""
    for line_number, line in enumerate([*map(str.strip, text.split("\n")), ""], 1):
        is_comment = line.startswith("#")
        if is_comment or not (line or joined_line):
            if comments_were_used or not is_comment:
                comments = []
            if is_comment:
                comments.append(line.lstrip("# "))
            comments_were_used = False
            continue
        line, trailing_comment = _split_trailing_comment(line)
        joined_line += line.removesuffix("\\").rstrip()
        # A long filter is often continued after a colon and, in a script, after a backslash.
        if line.endswith((":", "\\")) and not line.lstrip().startswith(("--deselect", "--ignore")):
            continue
        unquoted_line = joined_line.strip("'\"")
        if _GTEST_FILTER.fullmatch(unquoted_line):
            joined_line = unquoted_line
        yield _SkipLine(line_number, joined_line, " ".join([*comments, trailing_comment]))
        joined_line = ""
        comments_were_used = True


def _split_trailing_comment(line: str) -> tuple[str, str]:
    """Return `line` without its comment, and the comment. A `#` inside the brackets of a pytest id starts none."""
    if line.endswith(("]", "]@regexp")) and "[" in line.partition(" #")[0]:
        return line, ""
    return split_reason(line)
