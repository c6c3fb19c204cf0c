"""googletest binaries, from version 1.8.1: their command lines and filters."""

import os
import re
from collections.abc import Sequence
from functools import cached_property

from faultcage.adapters.interface import FrameworkAdapter, RunContext
from faultcage.adapters.native.adapter import NativeAdapter
from faultcage.adapters.native.discovery import Case
from faultcage.adapters.native.entries import NativeEntryParser
from faultcage.adapters.native.googletest_reports import BOUNDARY_PATTERN, parse_case_names, parse_report
from faultcage.adapters.native.reports import Report
from faultcage.model.launch import EVENT_ADDRESS, REPORT_FILE, Launch, ProcessExit
from faultcage.model.options import EntryOptions
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result, Test
from faultcage.util.text import strip_ansi_escapes

_FILTER_OPTION = "--gtest_filter="
_RUN_DISABLED_OPTION = "--gtest_also_run_disabled_tests"
_XML_OUTPUT_OPTION = f"--gtest_output=xml:{REPORT_FILE}"
#: A filter cannot quote these characters.
_FILTER_METACHARACTER = re.compile(r"[-:*?]")
_DISABLED_NAME = re.compile(r"(?:^|[./])DISABLED_")
_RUN_SUMMARY = re.compile(r"\[==========\] (\d+) tests? from \d+ test \w+ ran\.")
_MAX_SEED = 99_999


class GoogletestEntryParser(NativeEntryParser):
    name = "googletest"
    # The first is in the help text. The others are for a binary that has googletest in a shared library.
    binary_markers = (
        b"--gtest_list_tests@D",
        b"_ZN7testing8UnitTest",
        b"23MakeAndRegisterTestInfo",
        b"libgtest_main.so",
    )
    library_name_pattern = "gtest|googletest"

    def create_adapter(self, context: RunContext) -> FrameworkAdapter:
        return GoogletestAdapter(context)

    def parse_arguments(self, arguments: Sequence[str]) -> tuple[str, list[str]]:
        arguments = [argument for argument in arguments if not argument.startswith("--gtest_output=")]
        case_name = ""
        other_arguments = []
        for argument in arguments:
            if argument.startswith(_FILTER_OPTION):
                case_name = argument.removeprefix(_FILTER_OPTION)
            elif argument != _RUN_DISABLED_OPTION:
                other_arguments.append(argument)
        if not case_name or _FILTER_METACHARACTER.search(case_name):
            return "", arguments
        return case_name, other_arguments

    def interpret_command_exit(self, program: str, process_exit: ProcessExit) -> Result | None:
        output = strip_ansi_escapes(process_exit.output)
        test_counts = _RUN_SUMMARY.findall(output)
        if "0" in test_counts and "Note: This is test shard" not in output:
            return Result(Outcome.ERROR, message="googletest ran no test: its filter matches none", unreached=True)
        has_unfinished_run = output.count("[==========] Running ") > len(test_counts)
        if has_unfinished_run and not (process_exit.output_truncated and test_counts):
            return Result(Outcome.CRASH, message="it ended before googletest had finished")
        return None


PARSER = GoogletestEntryParser()


class GoogletestAdapter(NativeAdapter):
    parser = PARSER
    name_separators = "./"

    def supports_batches(self) -> bool:
        return self._has_loopback

    def build_listing_launch(self, binary_path: str, options: EntryOptions) -> Launch:
        default_filter = _FILTER_OPTION + (_get_variable(options, "GTEST_FILTER") or "*")
        argv = (binary_path, default_filter, *options.args, "--gtest_list_tests", _XML_OUTPUT_OPTION)
        launch = self.context.create_launch(argv, options, {}, self.context.get_seed(options), report=True)
        # A main() that does not pass its arguments to googletest would otherwise run every test now.
        return launch._replace(env=(*launch.env, ("GTEST_FILTER", "-*")))

    def parse_listing(self, options: EntryOptions, listing: str) -> list[Case] | None:
        names = parse_case_names(listing)
        if names is None:
            return None
        skips_disabled_cases = not _runs_disabled_cases(options)
        exact_filters = _build_exact_filters(names)
        return [
            Case(name, exact_filters.get(name, ""), disabled=skips_disabled_cases and bool(_DISABLED_NAME.search(name)))
            for name in names
        ]

    def format_selector(self, case_name: str) -> str:
        return _FILTER_METACHARACTER.sub("?", case_name)

    def build_filtered_launch(self, binary_path: str, test: Test, selectors: Sequence[str]) -> Launch:
        argv = (binary_path, *test.options.args, _FILTER_OPTION + ":".join(selectors))
        env = {"GTEST_RANDOM_SEED": str((test.seed - 1) % _MAX_SEED + 1)}
        return self.context.create_launch(argv, test.options, env, test.seed)

    def add_reporting(self, launch: Launch, tests: Sequence[Test]) -> Launch:
        launch = launch._replace(argv=(*launch.argv, _XML_OUTPUT_OPTION), writes_report=True)
        if len(tests) == 1:
            return launch
        # The XML is written at the very end, so only the event stream shows which case a batch died in.
        return launch._replace(
            argv=(*launch.argv, f"--gtest_stream_result_to={EVENT_ADDRESS}"),
            progress_pattern=rb"event=Test(?:Start|End)&",
            boundary_pattern=BOUNDARY_PATTERN,
        )

    def format_boundary(self, case_name: str) -> str:
        return case_name

    def parse_report(self, process_exit: ProcessExit, case_names: Sequence[str]) -> Report:
        return parse_report(process_exit)

    @cached_property
    def _has_loopback(self) -> bool:
        """A batch sends its events to a loopback socket, which a sandbox may not allow."""
        import socket

        try:
            socket.create_server(("127.0.0.1", 0)).close()
        except OSError:
            return False
        return True


def _get_variable(options: EntryOptions, name: str) -> str:
    """Return the value that the environment variable `name` has for an entry with `options`."""
    return dict(options.env).get(name, os.environ.get(name, ""))


def _runs_disabled_cases(options: EntryOptions) -> bool:
    """Return True if the arguments or the environment in `options` make googletest run `DISABLED_` cases."""
    value = _get_variable(options, "GTEST_ALSO_RUN_DISABLED_TESTS") or "0"
    for argument in options.args:
        if argument.startswith(_RUN_DISABLED_OPTION):
            value = argument.partition("=")[2] or "1"
    return value[0] not in "0fF"


def _build_exact_filters(names: list[str]) -> dict[str, str]:
    """Return a filter for each of `names` whose selector, with `?` for each metacharacter, matches other names too."""
    names_by_mask: dict[tuple[int, ...], list[str]] = {}
    for name in filter(_FILTER_METACHARACTER.search, names):
        mask = (*(match.start() for match in _FILTER_METACHARACTER.finditer(name)), len(name))
        names_by_mask.setdefault(mask, []).append(name)
    names_by_length: dict[int, list[str]] = {}
    for name in names:
        names_by_length.setdefault(len(name), []).append(name)

    filters = {}
    for mask, masked_names in names_by_mask.items():
        matches_by_pattern: dict[str, list[str]] = {}
        for name in names_by_length[mask[-1]]:
            matches_by_pattern.setdefault(_apply_mask(name, mask), []).append(name)
        for name in masked_names:
            pattern = _apply_mask(name, mask)
            if len(matches_by_pattern[pattern]) > 1:
                filters[name] = _exclude_other_matches(name, pattern, matches_by_pattern[pattern])
    return filters


def _apply_mask(name: str, mask: tuple[int, ...]) -> str:
    """Return `name` with `?` at each index in `mask`, whose last element is the length of `name`."""
    return "?".join(name[start + 1 : end] for start, end in zip((-1, *mask), mask, strict=False))


def _exclude_other_matches(name: str, pattern: str, matching_names: list[str]) -> str:
    """Return `pattern` with a negative pattern for each of `matching_names` that can be distinguished from `name`."""
    exclusions = []
    for matching_name in matching_names:
        exclusion = re.sub("[:*]", "?", matching_name)  # After its first dash, a filter takes dashes literally.
        character_pairs = zip(exclusion, name, strict=True)
        if any(character not in (own_character, "?") for character, own_character in character_pairs):
            exclusions.append(exclusion)
    if not exclusions:
        return pattern
    return f"{pattern}-{':'.join(exclusions)}"
