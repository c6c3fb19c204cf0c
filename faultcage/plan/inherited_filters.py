"""The inherited environment variables that make a test framework leave tests out.

A test of any kind can start a framework through a script or a subprocess, so the command does not decide this.
"""

import os
from collections.abc import Iterable

from faultcage.adapters.python.inherited_filters import find_inherited_filters
from faultcage.adapters.registry import get_entry_parser
from faultcage.model.records import Test


def add_inherited_filters(narrowed_by: str, tests: Iterable[Test]) -> str:
    """Return `narrowed_by`, a value of `Plan.narrowed_by`, with the filters that `tests` inherit from this process."""
    names = [*narrowed_by.split(", "), *_find_googletest_filters()]
    kind_names = {test.kind for test in tests if not test.preset_result}
    # Discovery shows whether a Python entry uses pytest, but nothing shows that for a command.
    if any(get_entry_parser(name).has_commands for name in kind_names):
        names += find_inherited_filters()
    return ", ".join(dict.fromkeys(filter(None, names)))


def _find_googletest_filters() -> list[str]:
    names = []
    if os.environ.get("GTEST_FILTER", "") not in ("", "*"):
        names.append("GTEST_FILTER")
    if os.environ.get("GTEST_FLAGFILE"):
        names.append("GTEST_FLAGFILE")
    if os.environ.get("GTEST_REPEAT") == "0":
        names.append("GTEST_REPEAT")
    return names
