"""Matching list entries with the cases that their test binaries list."""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING

from faultcage.adapters.interface import DiscoveredTest, DiscoveryExecutor, DiscoveryRequest, DiscoveryScope
from faultcage.adapters.paths import FILE_SPECIFICITY, GLOB_SPECIFICITY, FileFilter, ResolvedEntry, ResolvedFile
from faultcage.model.entries import Entry, EntryState
from faultcage.model.launch import Launch, ProcessExit
from faultcage.model.options import EntryOptions
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result
from faultcage.util.text import get_last_line

if TYPE_CHECKING:
    from faultcage.adapters.native.adapter import NativeAdapter

#: The specificity of a row that stands for a whole binary, before its entry's line number is subtracted.
_BINARY_ROW_SPECIFICITY = 10**9


@dataclass(slots=True)
class Case:
    """One case that a binary lists."""

    name: str
    #: The filter that selects the case, if its name is ambiguous. Such a case never joins a batch.
    selector: str = ""
    labels: list[str] | None = None
    #: The framework does not run the case.
    disabled: bool = False
    #: The case runs only if an entry names it.
    hidden: bool = False


@dataclass
class _Listing:
    """The cases that one binary lists under one set of options."""

    cases: dict[str, Case]
    #: The result of the binary's only row, if it listed no case.
    error: Result | None = None

    def find_cases(self, name: str, separators: str) -> list[Case]:
        """Return the case `name`, or else the cases whose names are `name`, one of `separators`, and more.

        The empty name matches every case. Only its exact name matches a hidden case.
        """
        if name in self.cases:
            return [self.cases[name]]
        cases: Iterable[Case] = self.cases.values()
        if name:
            matches = []
            for separator in separators:
                start = bisect_left(self._sorted_names, (name + separator,))
                end = bisect_left(self._sorted_names, (name + chr(ord(separator) + 1),))
                matches += self._sorted_names[start:end]
            matches.sort(key=lambda match: match[1])
            cases = (self.cases[case_name] for case_name, _ in matches)
        return [case for case in cases if not case.hidden]

    @cached_property
    def _sorted_names(self) -> list[tuple[str, int]]:
        """Each name with its index in the listing, sorted by name."""
        return sorted((name, index) for index, name in enumerate(self.cases))


class NativeDiscovery:
    """The discovery of one framework's `entries` in one run."""

    def __init__(self, adapter: NativeAdapter, entries: Sequence[Entry], scope: DiscoveryScope) -> None:
        self._adapter = adapter
        self._build_listing_launch = cache(adapter.build_listing_launch)
        self._get_files = cache(self._find_files)
        self._resolved_entries = [self._resolve_entry(entry) for entry in entries]
        self._file_filter = FileFilter(self._resolved_entries, scope)
        #: By the canonical path of the binary, and then by the launch that listed it.
        self._listings: defaultdict[str, dict[Launch, _Listing]] = defaultdict(dict)

    def find_tests(self, executor: DiscoveryExecutor) -> list[list[DiscoveredTest]]:
        """List the selected binaries through `executor`, and return the tests of each entry."""
        self._list_binaries(executor)
        tests_by_entry = []
        for resolved in self._resolved_entries:
            files = [file for file in resolved.files if self._is_selected(resolved, file)]
            tests = [test for file in files for test in self._find_file_tests(resolved, file)]
            # An entry such as `*_test::Gemm` is missing only if none of its binaries has that suite.
            tests_by_entry.append([test for test in tests if not test.is_missing] or tests)
        return tests_by_entry

    def _find_files(self, path: str, literal: bool) -> list[ResolvedFile]:
        adapter = self._adapter
        names = adapter.parser.find_binaries(path, literal, adapter.context.cwd) or [os.path.normpath(path)]
        return [ResolvedFile(name, os.path.realpath(adapter.resolve_path(name))) for name in names]

    def _resolve_entry(self, entry: Entry) -> ResolvedEntry:
        path, _, case_name = entry.target.partition("::")
        files = self._get_files(path, entry.is_literal)
        specificity = GLOB_SPECIFICITY
        if files[0].name == os.path.normpath(path):
            specificity = FILE_SPECIFICITY
        if case_name:
            specificity += FILE_SPECIFICITY + len(case_name)
        return ResolvedEntry(entry, path, case_name, files, specificity)

    def _get_listing_launch(self, resolved: ResolvedEntry, file: ResolvedFile) -> Launch:
        return self._build_listing_launch(self._adapter.resolve_path(file.name), resolved.entry.options)

    def _is_selected(self, resolved: ResolvedEntry, file: ResolvedFile) -> bool:
        if resolved.entry.state is EntryState.ACTIVE:
            return self._file_filter.is_selected(resolved, file)
        return file.real_path in self._file_filter.selected_real_paths

    def _list_binaries(self, executor: DiscoveryExecutor) -> None:
        """Run each binary that may be loaded once for each distinct listing command, and store its cases."""
        subjects = {
            self._get_listing_launch(resolved, file): (file, resolved.entry.options)
            for resolved in self._resolved_entries
            for file in resolved.files
            if self._file_filter.should_load(resolved, file)
        }
        default_timeout = self._adapter.context.settings.timeout
        requests = [
            DiscoveryRequest(file.name, launch, timeout_seconds=max(default_timeout, options.timeout or 0))
            for launch, (file, options) in subjects.items()
        ]
        for request, process_exit in zip(requests, executor.run_requests(requests), strict=True):
            file, options = subjects[request.launch]
            self._listings[file.real_path][request.launch] = self._parse_listing(options, process_exit, executor)

    def _parse_listing(self, options: EntryOptions, process_exit: ProcessExit, executor: DiscoveryExecutor) -> _Listing:
        cases = self._adapter.parse_listing(options, process_exit.report)
        if cases and not (process_exit.signal or process_exit.timed_out):
            return _Listing({case.name: case for case in cases})
        message = "it has no cases"
        if cases is None:
            last_line = get_last_line(process_exit.output)
            message = f"it exited with status {process_exit.exit_code} and listed nothing: {last_line}".rstrip(": ")
        error = executor.classify_exit(process_exit, Result(Outcome.ERROR, message=message, unreached=True))
        return _Listing({}, replace(error, message=f"when asked for its cases: {error.message}"))

    def _find_file_tests(self, resolved: ResolvedEntry, file: ResolvedFile) -> list[DiscoveredTest]:
        """Return the tests that the entry `resolved` selects in the binary `file`."""
        entry, case_name = resolved.entry, resolved.test_id
        is_active = entry.state is EntryState.ACTIVE
        listings_by_launch = {}
        if not self._file_filter.is_forbidden(resolved, file):
            listings_by_launch = self._listings[file.real_path]
        own_listing = listings_by_launch.get(self._get_listing_launch(resolved, file))
        # Entries with different options may share a binary's only row. The first of them provides it.
        specificity = _BINARY_ROW_SPECIFICITY - entry.line_number
        if own_listing and own_listing.error and self._file_filter.should_load(resolved, file):
            return [
                DiscoveredTest(file.name, file.name, (file.real_path, ""), specificity, preset_result=own_listing.error)
            ]

        # A known fault covers its cases under whatever options another entry listed them.
        listings = list(listings_by_launch.values())
        if own_listing and is_active:
            listings = [own_listing]
        listings = [listing for listing in listings if not listing.error]
        if cases := self._match_cases(resolved, listings):
            return [_build_test(file, case, resolved.specificity) for case in cases]

        name = "::".join(filter(None, (file.name, case_name)))
        placeholder = DiscoveredTest(name, name, (file.real_path, case_name), specificity)
        if listings:
            message = f"{file.name} has no case {case_name or 'that is not hidden'}"
            placeholder.preset_result = self._adapter.report_missing_test(message, case_name, listings[0].cases)
            placeholder.is_missing = True
        else:
            placeholder.preset_result = Result(Outcome.KNOWN_FAULT)
            if is_active:
                placeholder.key = (file.real_path, "")
        return [placeholder]

    def _match_cases(self, resolved: ResolvedEntry, listings: list[_Listing]) -> list[Case]:
        """Return the cases in `listings` that the entry `resolved` names."""
        cases = self._find_cases(resolved.test_id, listings)
        if resolved.entry.state is EntryState.ACTIVE or resolved.entry.is_literal:
            return cases
        # A name may contain spaces, so only the listing shows that `#a::Gemm.Half hangs there` ends in prose.
        prefix = resolved.test_id
        while not cases and " " in prefix:
            prefix = prefix.rpartition(" ")[0]
            cases = self._find_cases(prefix.rstrip(",;: ") or prefix, listings)
        return cases

    def _find_cases(self, name: str, listings: list[_Listing]) -> list[Case]:
        separators = self._adapter.name_separators
        cases_by_name = {case.name: case for listing in listings for case in listing.find_cases(name, separators)}
        return list(cases_by_name.values())


def _build_test(file: ResolvedFile, case: Case, specificity: int) -> DiscoveredTest:
    name = f"{file.name}::{case.name}"
    test = DiscoveredTest(name, name, (file.real_path, case.name), specificity, labels=case.labels)
    if case.selector:
        test.hints = {"selector": case.selector}
    if case.disabled:
        test.preset_result = Result(Outcome.SKIP, message="disabled")
    return test
