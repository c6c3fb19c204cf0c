"""Converting CTest tests that run a googletest or Catch2 binary to entries whose cases are discovered at each run."""

import os
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from faultcage.adapters.entry_parser import GLOB
from faultcage.adapters.interface import RunContext
from faultcage.adapters.native.adapter import NativeAdapter
from faultcage.adapters.native.discovery import Case
from faultcage.adapters.native.entries import NativeEntryParser, find_native_parser
from faultcage.importers.ctest_listing import LISTING_TIMEOUT_SECONDS, CTestTest
from faultcage.importers.files import format_list_path, read_text_file
from faultcage.importers.list_builder import ListBuilder
from faultcage.model.entries import Entry, EntryState
from faultcage.model.launch import REPORT_FILE
from faultcage.model.options import EntryOptions
from faultcage.model.settings import RunSettings
from faultcage.util.limits import LOG_LIMITS
from faultcage.util.text import make_printable

#: The properties that gtest_discover_tests and catch_discover_tests add. The framework's report makes them redundant.
DISCOVERY_PROPERTIES = {"SKIP_REGULAR_EXPRESSION": [r"\[  SKIPPED \]"], "SKIP_RETURN_CODE": 4}
DISABLED_REASON = "DISABLED in CTest"
_HELP_OR_LIST_OPTION = re.compile(r"(^| )(-[hl?]\b|--(gtest_)?(help|list))")


@dataclass(eq=False)
class BinaryInvocation:
    """A CTest test whose command runs a test binary."""

    test: CTestTest
    framework: NativeEntryParser
    #: The single case that the command runs. Empty if it runs all the cases that its arguments select.
    case_name: str
    options: EntryOptions

    @classmethod
    def from_test(cls, test: CTestTest, options: EntryOptions) -> BinaryInvocation | None:
        """Parse the command of `test` and add its arguments to `options`. Return None if it runs no test cases."""
        program, *arguments = test.command
        framework = find_native_parser(program)
        argument_text = " ".join(arguments)
        if not framework or not argument_text.isprintable() or _HELP_OR_LIST_OPTION.search(argument_text):
            return None
        case_name, other_arguments = framework.parse_arguments(arguments)
        return cls(test, framework, case_name, replace(options, args=tuple(other_arguments)))

    @property
    def program(self) -> str:
        return self.test.command[0]

    def create_entry(self, case_name: str, options: EntryOptions) -> Entry:
        """Create an entry with `options` for the case `case_name` or, if that is empty, for the whole binary."""
        target = format_list_path(self.program)
        # A path without a slash could be parsed as another kind of test.
        if "/" not in target.partition("::")[0]:
            target = f"./{target}"
        if case_name:
            target += f"::{case_name}"
        has_glob_characters = "*" in case_name or bool(GLOB.search(self.program))
        entry = Entry(self.framework.name, target, options, is_literal=has_glob_characters)
        if self.test.is_disabled and case_name == self.case_name:
            entry.state = EntryState.KNOWN_FAULT
            entry.reason = DISABLED_REASON
        return entry


def add_binary_entries(invocations: list[BinaryInvocation], builder: ListBuilder) -> set[CTestTest]:
    """Add the entries for `invocations` to `builder`, and return the tests that they cover.

    The tests of a binary that cannot list its cases are not covered.
    """
    covered_tests: set[CTestTest] = set()
    group_counts: Counter[str] = Counter()
    for group in _group_invocations(invocations):
        program = group[0].program
        cases = _discover_cases(group[0])
        if not cases:
            test_names = [invocation.test.name for invocation in group]
            builder.add_note("These tests remain commands, because their binary lists no cases", *test_names)
            continue
        group_counts[program] += 1
        for entry in _create_group_entries(group, cases, group_counts[program], builder):
            builder.add_entry(program, entry)
        covered_tests.update(invocation.test for invocation in group)
    return covered_tests


def _group_invocations(invocations: list[BinaryInvocation]) -> Iterable[list[BinaryInvocation]]:
    """Group the `invocations` that have the same binary and arguments. No group runs a case twice."""
    groups: defaultdict[tuple[object, ...], list[BinaryInvocation]] = defaultdict(list)
    repeat_counts: Counter[tuple[object, ...]] = Counter()
    # The ids of a binary's first group get no prefix, so that group should be one whose cases CTest runs separately.
    for invocation in sorted(invocations, key=lambda item: (not item.case_name, item.test.is_disabled)):
        command_key = (invocation.program, invocation.options.args, bool(invocation.case_name))
        repeat_counts[command_key, invocation.case_name] += 1
        repeat_count = repeat_counts[command_key, invocation.case_name]
        groups[command_key, repeat_count].append(invocation)
    return groups.values()


def _create_group_entries(
    group: list[BinaryInvocation], cases: dict[str, Case], group_number: int, builder: ListBuilder
) -> Iterator[Entry]:
    """Yield the entries for `group`, whose binary has `cases`, and add notes to `builder`.

    `group_number` counts the groups of this binary from 1. The ids of every group but the first need a prefix.
    """
    needs_prefix = group_number > 1

    def add_prefix(options: EntryOptions, prefix: str) -> EntryOptions:
        if needs_prefix:
            return replace(options, name=make_printable(prefix))
        return options

    first = group[0]
    if not first.case_name:
        yield first.create_entry("", add_prefix(first.options, first.test.name))
        return
    group = _remove_framework_settings(group, cases)
    common_options = Counter(invocation.options for invocation in group).most_common(1)[0][0]
    default_case_names = {name for name, case in cases.items() if not (case.hidden or case.disabled)}
    listed_separately = [
        invocation
        for invocation in group
        if invocation.options != common_options
        or invocation.case_name not in default_case_names
        or invocation.test.is_disabled
    ]
    runs_all_default_cases = default_case_names <= {invocation.case_name for invocation in group}
    if runs_all_default_cases and not (needs_prefix and listed_separately):
        yield first.create_entry("", add_prefix(common_options, f"{os.path.basename(first.program)}-{group_number}"))
    else:
        builder.add_note("Listed case by case, so import again when cases are added", format_list_path(first.program))
        listed_separately = group
    for invocation in listed_separately:
        yield invocation.create_entry(invocation.case_name, add_prefix(invocation.options, invocation.test.name))


def _remove_framework_settings(group: list[BinaryInvocation], cases: dict[str, Case]) -> list[BinaryInvocation]:
    """Return `group` without what the adapter reads from the binary's `cases`: disabled cases, and tags as labels."""
    disabled_case_names = {name for name, case in cases.items() if case.disabled}
    enabled_invocations = [invocation for invocation in group if invocation.case_name not in disabled_case_names]
    group = enabled_invocations or group
    for invocation in group:
        if invocation.case_name in cases:
            tags = cases[invocation.case_name].labels or ()
            labels = tuple(label for label in invocation.options.labels if label not in tags)
            invocation.options = replace(invocation.options, labels=labels)
    return group


def _discover_cases(invocation: BinaryInvocation) -> dict[str, Case]:
    """Run the binary of `invocation` to list its cases, and return them by name. The result is empty on failure."""
    suite = invocation.framework.create_adapter(RunContext(RunSettings(), Path.cwd(), ""))
    assert isinstance(suite, NativeAdapter)
    launch = suite.build_listing_launch(invocation.program, invocation.options)
    launch_environment = {name: value or "" for name, value in launch.env}
    with tempfile.TemporaryDirectory() as temporary_directory:
        report_path = Path(temporary_directory, "report")
        try:
            subprocess.run(
                [argument.replace(REPORT_FILE, str(report_path)) for argument in launch.argv],
                cwd=launch.cwd,
                env=os.environ | {"TEST_TMPDIR": temporary_directory} | launch_environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=LISTING_TIMEOUT_SECONDS,
            )
            report = read_text_file(report_path, LOG_LIMITS)
        except OSError, subprocess.TimeoutExpired:
            return {}
    return {case.name: case for case in suite.parse_listing(invocation.options, report) or ()}
