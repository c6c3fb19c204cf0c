"""Matching the patterns of a list against tests."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from faultcage.adapters.interface import DiscoveredTest
from faultcage.adapters.registry import get_entry_parser
from faultcage.lists.forms import REGEXP, UNITTEST, get_pattern_file
from faultcage.model.entries import Entry, EntryState, is_fileless_id
from faultcage.model.names import NameIndex
from faultcage.model.outcomes import Outcome
from faultcage.model.patterns import Pattern
from faultcage.model.records import Result, Test

#: The suffix that PyTorch adds to a test that it instantiates for each device and dtype. Group 1 is the device.
_TORCH_SUFFIX = re.compile(r"(?:_([a-z0-9]+))?_(?:bool|b?float\d+|u?int\d+|complex\d+)")


def build_file_entry(pattern: Entry) -> Entry:
    """Return the entry for the whole file of `pattern`, which is discovered instead of the pattern."""
    return replace(pattern, target=get_pattern_file(pattern), reason="")


def match_patterns(patterns: Sequence[Entry], file_tests: list[DiscoveredTest]) -> Iterator[list[DiscoveredTest]]:
    """Yield, for each of `patterns`, the elements of `file_tests` that it matches and any file that failed to load."""
    tests = [test for test in file_tests if "::" in test.name]
    unloaded_files = [test for test in file_tests if "::" not in test.name]
    id_index = NameIndex([test.name.partition("::")[2] for test in tests])
    for entry in patterns:
        indexes = _find_matching_names(id_index, entry.target.partition("::")[2], entry, anchored=True)
        matches = [tests[index] for index in indexes] + unloaded_files
        if file_tests and not matches:
            error = Result(Outcome.ERROR, message=f"no test matches {entry.target}")
            matches = [DiscoveredTest(entry.target, entry.target, entry.target, preset_result=error, is_missing=True)]
        yield matches


def _find_matching_names(name_index: NameIndex, pattern: str, entry: Entry, *, anchored: bool) -> list[int]:
    """Return the indexes in `name_index` that match `pattern`, whose parameter part may be a regular expression."""
    regexp_form = REGEXP.fullmatch(pattern)
    if not regexp_form:
        return name_index.find_matching(pattern, anchored)
    indexes = name_index.find_matching(regexp_form[1], anchored)
    parameter_ids = [_get_parameter_id(name_index.names[index]) for index in indexes]
    parameter_pattern = Pattern(re.compile(regexp_form[2]), entry.source_location)
    return [indexes[position] for position in parameter_pattern.find_matches(parameter_ids)]


def _get_parameter_id(name: str) -> str:
    """Return the text between the square brackets of the test `name`."""
    test_id = name.partition("::")[2] or name
    return test_id.partition("[")[2].removesuffix("]")


class PatternMatcher:
    """Finds the tests of a run that a known fault or an `xfail` pattern matches."""

    def __init__(self, tests: Sequence[Test], cwd: Path) -> None:
        self._tests = tests
        self._cwd = cwd
        self._name_index = NameIndex([test.name for test in tests])
        self._get_real_path = cache(self._compute_real_path)

    def find_matching_tests(self, entry: Entry) -> list[Test]:
        """Return the tests that `entry` matches.

        An id may contain spaces, so the text after a space is treated as prose only if nothing matches with it.
        """
        target = entry.target
        indexes = self._find_indexes(entry, target)
        may_end_in_prose = entry.kind and entry.state is not EntryState.ACTIVE and not entry.is_tentative
        while not indexes and may_end_in_prose and " " in target.partition("::")[2]:
            target = target.rpartition(" ")[0].rstrip(",;: ")
            indexes = self._find_indexes(entry, target)
        tests = [self._tests[index] for index in indexes]
        return [test for test in tests if entry.options.name in ("", test.options.name)]

    def may_match_unloaded_file(self, entry: Entry) -> bool:
        """Return True if `entry` may refer to a file whose tests are unknown, such as one that failed to load."""
        if path := get_pattern_file(entry):
            return bool(self._unloaded_file_index.find_matching(self._get_real_path(path)))
        return bool(self._unloaded_file_index.names)

    def is_file_loaded(self, path: str) -> bool:
        """Return True if the run has an individual test from the file `path`."""
        return bool(path) and self._get_real_path(path) in self._loaded_files

    def _find_indexes(self, entry: Entry, target: str) -> list[int]:
        """Return the indexes of the tests that match `target`, which is the target of `entry` or a prefix of it."""
        if not entry.kind and (unittest_form := UNITTEST.fullmatch(target)):
            method_name, class_name = unittest_form[1], unittest_form[2]
            indexes = self._name_index.find_matching(f"*::{class_name}*::{method_name}*")
            return [index for index in indexes if _is_torch_instance(self._tests[index].name, class_name, method_name)]
        path = get_pattern_file(entry)
        if not path:
            return _find_matching_names(self._name_index, target, entry, anchored=False)

        suffix = f"::{target.partition('::')[2]}"
        if os.path.isdir(self._cwd / path):
            suffix = f"/*{suffix}"
        listed_pattern = (_normalize_glob(path) + suffix).removeprefix("./")
        real_pattern = (self._get_real_path(path) + suffix).removeprefix("./")
        indexes = _find_matching_names(self._target_index, real_pattern, entry, anchored=True)
        if listed_pattern != real_pattern or self._target_index is not self._name_index:
            indexes = sorted({*indexes, *_find_matching_names(self._name_index, listed_pattern, entry, anchored=True)})
        return indexes

    def _compute_real_path(self, path: str) -> str:
        """Return `path` without symbolic links, relative to the run's working directory."""
        real_path = os.path.realpath(self._cwd / os.path.expanduser(_normalize_glob(path)))
        return os.path.relpath(real_path, os.path.realpath(self._cwd))

    @cached_property
    def _target_index(self) -> NameIndex:
        """The ids of the tests with real paths, which do not depend on a symbolic link or on `name=`."""
        targets = []
        for test in self._tests:
            if path := get_entry_parser(test.kind).get_target_file(test.target):
                targets.append(self._get_real_path(path) + test.target[len(path) :])
            else:
                targets.append(test.name)
        if targets == self._name_index.names:
            return self._name_index
        return NameIndex(targets)

    @cached_property
    def _loaded_files(self) -> set[str]:
        return {target.partition("::")[0] for target in self._target_index.names if "::" in target}

    @cached_property
    def _unloaded_file_index(self) -> NameIndex:
        targets_and_tests = zip(self._target_index.names, self._tests, strict=True)
        return NameIndex([target for target, test in targets_and_tests if is_unloaded_file(test)])


def _normalize_glob(path: str) -> str:
    """Convert the glob `path` to the syntax of `NameIndex`, whose `*` also matches slashes."""
    return os.path.normpath(path).replace("**/", "*")


def is_unloaded_file(test: Test) -> bool:
    """Return True if `test` represents a whole file or library whose tests were not listed."""
    if not (test.preset_result and test.kind):
        return False
    return get_entry_parser(test.kind).get_target_file(test.target) == test.target


def _is_torch_instance(test_name: str, class_name: str, method_name: str) -> bool:
    """Return True if PyTorch's rule for disabled tests matches `test_name` to `class_name` and `method_name`.

    The class may have a device suffix, and the method a suffix of that device and a dtype.
    """
    test_class, test_method = test_name.split("::", 2)[1:]
    if not (test_class.startswith(class_name) and test_method.startswith(method_name)):
        return False
    if test_method == method_name:
        return True
    suffix = _TORCH_SUFFIX.fullmatch(test_method.removeprefix(method_name))
    if not suffix:
        return False
    device_type = suffix[1] or ""
    return test_class.upper().endswith((device_type.upper(), "PRIVATEUSE1"))


def list_alternative_patterns(fault: Entry) -> list[Entry]:
    """Return the patterns that the known `fault`, which names no test, would mean in another tool's spelling."""
    target = fault.target
    if UNITTEST.fullmatch(target):
        return [replace(fault, kind="", is_literal=False)]
    if (
        fault.is_literal
        or "*" in target
        or (fault.is_tentative and not (fault.has_trailing_text or is_fileless_id(target)))
    ):
        return []
    path, separator, test_id = target.partition("::")
    if not path.endswith(".py"):
        dotted_name, bracket, parameter_id = target.partition("[")
        class_and_method = "::".join(dotted_name.split(".")[-2:])
        patterns = [f"*::{target}", f"*::{class_and_method}{bracket}{parameter_id}"]
    elif separator:
        patterns = [f"{path}::*::{test_id}", f"{path}::{test_id.replace('.', '::', 1)}"]
    else:
        return []
    return [replace(fault, target=pattern, is_tentative=False) for pattern in dict.fromkeys(patterns)]
