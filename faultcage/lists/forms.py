"""The lines that name tests by a pattern, ours or another tool's."""

import glob
import os
import re
from pathlib import Path

from faultcage.adapters.registry import get_entry_parser
from faultcage.model.entries import Entry, EntryState, is_fileless_id, split_reason
from faultcage.model.options import DEFAULT_ENTRY_OPTIONS

#: As pytest-skip has it: a test function, and a regular expression for the start of its parameters.
REGEXP = re.compile(r'(.+?)\[r"(.*)"\]@regexp(?:[,;:]?\s.*)?')
#: As unittest prints it and PyTorch disables it: `test_add (__main__.TestOps)`.
UNITTEST = re.compile(r"(test\S*) \((?:[\w<>]+\.)+?(\w+)(?:\.\1)?\)")
_PARAMETERS = re.compile(r"\[[^\[\]]*\]")
_FOREIGN_FILTER = re.compile(
    r"(?:--gtest_filter[= ]|GTEST_FILTER=)\S+|--(?:deselect|ignore)[= ]\S+"
    r"|-[\w/*?]+\.[\w/*?]+(?::[\w/*?.]+)*|[\w/*?]+\.[\w/*?]+(?:[:-]-?[\w/*?]+\.[\w/*?]+)+:?(?<!\.py)"
    r"""|"test\S* \([\w.]+\)"\s*:.*"""
)
_IMPORT_ADVICE = "if this is a list of tests to skip, turn it into known faults with: runtests import skips FILE"
LUA_ADVICE = "List its tests, as in nn.test(), with [suite=FILE] for the embedded th; or write NAME $ th FILE"


def reject_foreign_filter(text: str) -> None:
    """Raise ValueError if `text` is another tool's option or filter, which must not be read as prose or a name."""
    if ("." in text or "=" in text) and _FOREIGN_FILTER.fullmatch(split_reason(text)[0]):
        raise ValueError(f"this is another tool's filter; {_IMPORT_ADVICE}")


def is_kind_independent_id(comment: str) -> bool:
    """Return True if `comment`, the text after a #, names tests in a syntax that belongs to no one kind."""
    is_regexp = "@regexp" in comment and REGEXP.fullmatch(comment) and " " not in comment.partition("[")[0]
    return bool(is_regexp or comment.startswith("*::") or UNITTEST.match(comment))


def has_words_after_id(comment: str) -> bool:
    """Return True if `comment` starts with a test id that more words follow, outside its parameters and its reason."""
    target = split_reason(comment)[0]
    if unittest_id := UNITTEST.match(target):
        return unittest_id.end() < len(target)
    if comment.startswith('"'):
        return False
    test_id = target.partition("::")[2]
    return len(_PARAMETERS.sub("[]", test_id).split()) > 1


def is_pattern(entry: Entry) -> bool:
    """Return True if `entry` matches tests by their names. A glob of files does not, and is left to its kind."""
    if entry.is_literal or entry.command:
        return False
    if not entry.kind or ("@regexp" in entry.target and REGEXP.fullmatch(entry.target)):
        return True
    if "*" not in entry.target:
        return False
    path, separator, test_id = entry.target.partition("::")
    if not separator:
        return not path.endswith(".py")
    return "*" in test_id or path == "*"


def get_pattern_file(pattern: Entry) -> str:
    """Return the path or glob that `pattern` is restricted to; empty if it applies to every file."""
    path, separator, _ = pattern.target.partition("::")
    if separator and path != "*" and pattern.kind:
        return path
    return ""


def is_annotation_only(entry: Entry) -> bool:
    """Return True if `entry` adds no test to run: it is a known fault, or a pattern that marks other entries."""
    return entry.state is not EntryState.ACTIVE or (
        is_pattern(entry) and not (entry.is_glob or get_pattern_file(entry))
    )


def validate_entry(entry: Entry, cwd: Path) -> None:
    """Raise ValueError if `entry` cannot name a test. For a pattern, set `is_glob` from the files in `cwd`."""
    if is_pattern(entry) and entry.kind:
        _validate_pattern(entry, cwd)
        return
    if entry.state is not EntryState.ACTIVE or entry.command:
        return
    if entry.target.partition("::")[0].endswith(".lua"):
        raise ValueError(f"{entry.target} is a Lua file. {LUA_ADVICE}")
    if not entry.kind or _is_foreign_id(entry):
        raise ValueError(
            f"{entry.target} lacks its file, as in ops.py::TestOps::test_add or build/gemm_test::Gemm.Half; "
            + _IMPORT_ADVICE
        )


def _is_foreign_id(entry: Entry) -> bool:
    """Return True if `entry` is another tool's test id, such as `Suite.Case`, and no Torch7 test's name."""
    if get_entry_parser(entry.kind).has_paths or entry.is_literal:
        return False
    return is_fileless_id(entry.target) and entry.options.lib == DEFAULT_ENTRY_OPTIONS.lib


def _validate_pattern(entry: Entry, cwd: Path) -> None:
    if regexp := REGEXP.fullmatch(entry.target):
        try:
            re.compile(regexp[2])
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{regexp[2]} is not a regular expression: {error}") from None
    if get_pattern_file(entry):
        return
    path, _, test_id = entry.target.partition("::")
    if entry.kind and not regexp and "*" not in test_id and (entry.state is EntryState.ACTIVE or not test_id):
        matches = (cwd / name for name in glob.iglob(os.path.expanduser(path), root_dir=cwd, recursive=True))
        entry.is_glob = any(match.suffix == ".py" or os.access(match, os.X_OK) for match in matches)
    if entry.state is EntryState.ACTIVE and not (entry.is_glob or entry.options.has_mark):
        entry.is_glob = "/" in path  # its kind will say that there is no such file
        if not entry.is_glob:
            raise ValueError(
                f"{entry.target} matches no file. A pattern of names needs its file in front, as in ops.py::*half*, "
                f"unless it is commented out or has [xfail] or [quarantine]; {_IMPORT_ADVICE}"
            )
