"""`-- ARGS`: arguments that a run appends to the `args=` of each Python file and test binary."""

import shlex
from dataclasses import replace

from faultcage.adapters.registry import get_entry_parser
from faultcage.model.entries import Entry
from faultcage.model.records import Test
from faultcage.model.settings import RunSettings
from faultcage.util.errors import SetupError


def append_test_arguments(entries: list[Entry], settings: RunSettings) -> list[Entry]:
    """Return `entries` with the test arguments of `settings`. Raise SetupError if explicit ones reach no entry."""
    arguments = tuple(shlex.split(settings.test_arguments))
    if not arguments:
        return entries
    if "args" in (settings.explicit_option_names or ()) and not any(
        _accepts_arguments(entry.kind) for entry in entries
    ):
        raise SetupError(
            f"-- {settings.test_arguments}: these arguments are for Python files and test binaries, and "
            f"{settings.source_description} has neither. Name tests before the --, or with --test."
        )
    updated_entries = []
    for entry in entries:
        if _accepts_arguments(entry.kind):
            entry = replace(entry, options=replace(entry.options, args=entry.options.args + arguments))
        updated_entries.append(entry)
    return updated_entries


def remove_test_arguments(tests: list[Test], settings: RunSettings) -> None:
    """Restore the `args=` that `tests` have in their list, by removing the test arguments of `settings`."""
    argument_count = len(shlex.split(settings.test_arguments))
    for test in tests:
        if argument_count and _accepts_arguments(test.kind):
            test.options = replace(test.options, args=test.options.args[:-argument_count])


def _accepts_arguments(kind: str) -> bool:
    return bool(kind) and get_entry_parser(kind).has_paths
