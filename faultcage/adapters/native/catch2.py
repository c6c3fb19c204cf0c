"""Catch2 binaries, of versions 2 and 3: their command lines and test specs.

The XML reporter captures std::cout and std::cerr, and loses their text if the process dies. So a case that runs alone
uses the compact reporter, and a batch uses XML.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from faultcage.adapters.interface import FrameworkAdapter, RunContext
from faultcage.adapters.native.adapter import NativeAdapter
from faultcage.adapters.native.binaries import contains_any_string
from faultcage.adapters.native.catch2_reports import (
    ALL_SKIPPED_STATUS,
    BOUNDARY_PATTERN,
    escape_case_name,
    normalize_case_name,
    parse_names_and_tags,
    parse_report,
)
from faultcage.adapters.native.discovery import Case
from faultcage.adapters.native.entries import NativeEntryParser, find_native_parser
from faultcage.adapters.native.reports import Report
from faultcage.model.launch import REPORT_FILE, Launch, ProcessExit
from faultcage.model.options import EntryOptions
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result, Test
from faultcage.util.text import strip_ansi_escapes

_VERSION_2_MARKERS = (b"--list-test-names-only",)
#: The root element of the XML report, and the library that contains it in a shared build.
_VERSION_3_MARKERS = (b"Catch2TestRun", b"libCatch2")
#: An option that does not take the next argument as its value, so that argument is a test spec.
_COMPLETE_OPTION = re.compile(
    r"-[sbeia#]+|--(success|break|nothrow|invisibles|abort|filenames-as-tags|allow-running-no-tests|"
    r"skip-benchmarks|benchmark-no-analysis)|--?[^=: ]+[=: ].*"
)
_REPORT_OPTIONS = ("-r", "--reporter", "-o", "--out", "-d", "--durations", "-D", "--min-duration", "-v", "--verbosity")
_SELECTION_OPTIONS = ("-f", "--input-file", "--shard-count", "--shard-index")
#: A test spec that is one name, without wildcards, tags or exclusions.
_SINGLE_NAME_SPEC = re.compile(r'(?![*~"-])(?:[^\\,\[\]]|\\.)+(?<!\*)')
_HIDING_TAGS = frozenset({".", "!hide"})


class Catch2EntryParser(NativeEntryParser):
    name = "catch2"
    binary_markers = (*_VERSION_2_MARKERS, *_VERSION_3_MARKERS)
    library_name_pattern = "catch2"

    def create_adapter(self, context: RunContext) -> FrameworkAdapter:
        return Catch2Adapter(context)

    def parse_arguments(self, arguments: Sequence[str]) -> tuple[str, list[str]]:
        selection, other_arguments = _split_arguments(arguments)
        if len(selection) == 1 and _SINGLE_NAME_SPEC.fullmatch(selection[0]):
            unescaped_name = re.sub(r"\\(.)", r"\1", selection[0])
            return normalize_case_name(unescaped_name), other_arguments
        return "", [*selection, *other_arguments]

    def interpret_command_exit(self, program: str, process_exit: ProcessExit) -> Result | None:
        output = strip_ansi_escapes(process_exit.output)
        if process_exit.exit_code == 0 and re.search(r"^No (?:test cases matched '|tests ran\.?$)", output, re.M):
            return Result(Outcome.ERROR, message="Catch2 ran no test: its filter matches none", unreached=True)
        if process_exit.exit_code == ALL_SKIPPED_STATUS:
            return None
        # Catch2's exit status is the number of failed assertions.
        if re.search(r"^test cases: .*\d failed(?! as)", output, re.M) or find_native_parser(program) is self:
            return Result(Outcome.FAIL)
        return None


PARSER = Catch2EntryParser()


class Catch2Adapter(NativeAdapter):
    parser = PARSER

    def build_listing_launch(self, binary_path: str, options: EntryOptions) -> Launch:
        selection, other_arguments = _split_arguments(options.args)
        # The spec * includes the hidden cases.
        argv = (binary_path, *(selection or ["*"]), *other_arguments, "--list-tests")
        if contains_any_string(binary_path, _VERSION_2_MARKERS):
            # Version 2 lists only to standard output: first with tags and wrapped names, then with full names.
            argv = ("/bin/sh", "-c", 'exec "$@" >"$0"', REPORT_FILE, *argv, "--list-test-names-only", "-v", "high")
        else:
            argv = (*argv, "--reporter", "xml", "--out", REPORT_FILE)
        return self.context.create_launch(argv, options, {}, self.context.get_seed(options), report=True)

    def parse_listing(self, options: EntryOptions, listing: str) -> list[Case] | None:
        names_and_tags = parse_names_and_tags(listing)
        if names_and_tags is None:
            return None
        selection, _ = _split_arguments(options.args)
        names_by_folded_name: defaultdict[bytes, list[str]] = defaultdict(list)
        for name, _ in names_and_tags:
            names_by_folded_name[_fold_case(name)].append(name)
        return [
            Case(
                normalize_case_name(name),
                _build_exact_spec(name.strip(), names_by_folded_name),
                labels=[tag for tag in tags if tag not in _HIDING_TAGS] or None,
                hidden=not selection and not _HIDING_TAGS.isdisjoint(tags),
            )
            for name, tags in names_and_tags
        ]

    def format_selector(self, case_name: str) -> str:
        return _format_spec(case_name)

    def build_filtered_launch(self, binary_path: str, test: Test, selectors: Sequence[str]) -> Launch:
        _, arguments = _split_arguments(test.options.args)
        if not any(argument.startswith("--rng-seed") for argument in arguments):
            arguments += ["--rng-seed", str(test.seed)]
        return self.context.create_launch((binary_path, ",".join(selectors), *arguments), test.options, {}, test.seed)

    def add_reporting(self, launch: Launch, tests: Sequence[Test]) -> Launch:
        is_batch = len(tests) > 1
        reporter_arguments = ["--reporter", "compact"]
        if is_batch or tests[0].hints:  # Only XML separates the results of cases that no spec can select apart.
            reporter_arguments = ["--reporter", "xml", "--durations", "yes"]
        if is_batch:
            launch = launch._replace(progress_pattern=b"<TestCase ", boundary_pattern=BOUNDARY_PATTERN)
        argv = (*launch.argv, "--out", REPORT_FILE, *reporter_arguments)
        return launch._replace(argv=argv, writes_report=True, log_report=True)

    def format_boundary(self, case_name: str) -> str:
        return escape_case_name(case_name)

    def parse_report(self, process_exit: ProcessExit, case_names: Sequence[str]) -> Report:
        return parse_report(process_exit, case_names)


def _split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the `arguments` that select cases, which only discovery uses, and the others. Omit reporter options."""
    selection: list[str] = []
    other_arguments: list[str] = []
    stack = [argument for argument in reversed(arguments) if argument]
    while stack:
        argument = stack.pop()
        if not argument.startswith("-"):
            selection.append(argument)
            continue
        option_with_value = [argument]
        if stack and not (_COMPLETE_OPTION.fullmatch(argument) or stack[-1].startswith(("-", "[", "~"))):
            option_with_value.append(stack.pop())
        option_name = re.split("[=: ]", argument)[0]
        if option_name in _SELECTION_OPTIONS:
            selection += option_with_value
        elif option_name not in _REPORT_OPTIONS:
            other_arguments += option_with_value
    return selection, other_arguments


def _fold_case(name: str) -> bytes:
    """Return `name` as Catch2 compares it, without regard to the case of ASCII letters."""
    return name.strip().encode().lower()


def _find_wildcard_ends(name: str) -> tuple[bool, bool]:
    """Return whether the spec for `name` needs a wildcard at its start, and at its end.

    A * at either end of a spec cannot be escaped, but a second one beside it makes it literal.
    """
    return name.startswith(("*", "exclude:")), name.endswith("*")


def _format_spec(name: str) -> str:
    """Return the quoted test spec that selects the case `name`."""
    has_leading_wildcard, has_trailing_wildcard = _find_wildcard_ends(name)
    spec = re.sub(r'[\\",]', r"\\\g<0>", name)
    if has_leading_wildcard:
        spec = "*" + spec
    if has_trailing_wildcard:
        spec += "*"
    return f'"{spec}"'


def _spec_matches(name: str, other_folded_name: bytes) -> bool:
    """Return True if the spec for `name` selects the case `other_folded_name`."""
    has_leading_wildcard, has_trailing_wildcard = _find_wildcard_ends(name)
    folded_name = _fold_case(name)
    if has_leading_wildcard and has_trailing_wildcard:
        return folded_name in other_folded_name
    if has_leading_wildcard:
        return other_folded_name.endswith(folded_name)
    if has_trailing_wildcard:
        return other_folded_name.startswith(folded_name)
    return other_folded_name == folded_name


def _build_exact_spec(name: str, names_by_folded_name: dict[bytes, list[str]]) -> str:
    """Return a spec for `name` that excludes the other cases, or an empty string if its normalized name suffices."""
    folded_name = _fold_case(name)
    folded_matches = [folded_name]
    if any(_find_wildcard_ends(name)):
        folded_matches = [other for other in names_by_folded_name if _spec_matches(name, other)]
    matching_names = [match.strip() for folded_match in folded_matches for match in names_by_folded_name[folded_match]]
    if len(matching_names) == 1 and name == normalize_case_name(name):
        return ""
    exclusions = [f"~{_format_spec(match)}" for match in matching_names if not _spec_matches(match, folded_name)]
    return _format_spec(name) + "".join(exclusions)
