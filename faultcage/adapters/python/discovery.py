"""Matching the Python entries of a list with the tests that their files define."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence

from faultcage.adapters.interface import DiscoveredTest, Discovery, DiscoveryExecutor, DiscoveryScope, FrameworkAdapter
from faultcage.adapters.paths import FileFilter, ResolvedEntry, ResolvedFile
from faultcage.adapters.python.files import EntryResolver
from faultcage.adapters.python.hints import build_hints
from faultcage.adapters.python.inherited_filters import find_inherited_filters
from faultcage.adapters.python.launches import LaunchBuilder, LoadSpec
from faultcage.adapters.python.listings import ID_BOUNDARY, FileDemand, FileLister, Listing
from faultcage.model.entries import Entry, EntryState
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result
from faultcage.util.text import format_name_list

_DESELECTED = Result(Outcome.SKIP, message="pytest's options or hooks, or the file's main block, deselect it")
_MAX_LINE_NUMBER = 10**9


class PythonDiscovery:
    """One discovery of `entries` within `scope`. Creating it resolves the entries and imports their files."""

    def __init__(
        self,
        adapter: FrameworkAdapter,
        launches: LaunchBuilder,
        entries: Sequence[Entry],
        scope: DiscoveryScope,
        executor: DiscoveryExecutor,
    ) -> None:
        self._adapter = adapter
        self._context = adapter.context
        self._launches = launches
        self._resolver = EntryResolver(self._context, launches, scope, executor)
        self._resolved_entries = self._resolver.resolve_entries(entries)
        self._file_filter = FileFilter(self._resolved_entries, scope)
        self._listings = FileLister(launches, self._select_files_to_import(scope), executor).list_files()
        self._specs_by_real_path = defaultdict(list)
        for spec, listing in self._listings.items():
            self._specs_by_real_path[os.path.realpath(spec.path)].append(spec)
            for key in ("deselected", "unrunnable"):
                listing.reply[key] = set(listing.reply.get(key, ()))

    def build_result(self) -> Discovery:
        tests_by_entry = [self._find_entry_tests(resolved) for resolved in self._resolved_entries]
        self._extend_known_faults_to_importers(tests_by_entry)
        notes = [*self._describe_fork_obstacles(), *self._describe_omitted_tests(), *self._describe_lost_reports()]
        return Discovery(tests_by_entry, "python", notes, self._describe_inherited_filters())

    def _select_files_to_import(self, scope: DiscoveryScope) -> dict[LoadSpec, FileDemand]:
        """Return the files that the run may import, each with what its entries within `scope` ask of it."""
        demands: defaultdict[LoadSpec, FileDemand] = defaultdict(FileDemand)
        for resolved in self._resolved_entries:
            timeout_seconds = resolved.entry.options.timeout or self._context.settings.timeout
            for file in resolved.files:
                if self._file_filter.should_load(resolved, file) and not os.path.isdir(file.real_path):
                    demand = demands[self._create_load_spec(resolved, file)]
                    demand.timeout_seconds = max(demand.timeout_seconds, timeout_seconds)
                    demand.max_worker_count += _estimate_worker_count(resolved.test_id)
        if scope.selected_names and all("::" in name for name in scope.selected_names):
            max_worker_count = sum(_estimate_worker_count(name.partition("::")[2]) for name in scope.selected_names)
            for demand in demands.values():
                demand.max_worker_count = min(demand.max_worker_count, max_worker_count)
        return dict(demands)

    def _create_load_spec(self, resolved: ResolvedEntry, file: ResolvedFile) -> LoadSpec:
        options = resolved.entry.options
        plugins_only = self._resolver.pytest_files.get(file.real_path, False)
        return self._launches.create_load_spec(file.name, options, self._context.get_seed(options), plugins_only)

    def _find_entry_tests(self, resolved: ResolvedEntry) -> list[DiscoveredTest]:
        if not resolved.files:
            return [self._build_missing_file_row(resolved)]
        is_active = resolved.entry.state is EntryState.ACTIVE
        if is_active:
            files = [file for file in resolved.files if self._file_filter.is_selected(resolved, file)]
        else:
            files = [file for file in resolved.files if file.real_path in self._file_filter.selected_real_paths]
        tests = [test for file in files for test in self._find_file_tests(resolved, file)]
        if tests:
            # An entry such as `*.py::Class` is missing only if none of its files has that class.
            return [test for test in tests if not test.is_missing] or tests
        selects_all_files = is_active and len(files) == len(resolved.files)
        if selects_all_files and not any(self._has_deselected_tests(resolved, file) for file in files):
            return [self._build_missing_file_row(resolved)]
        return []

    def _has_deselected_tests(self, resolved: ResolvedEntry, file: ResolvedFile) -> bool:
        listing = self._listings.get(self._create_load_spec(resolved, file))
        return bool(listing and listing.reply["deselected"])

    def _get_listings(self, resolved: ResolvedEntry, file: ResolvedFile) -> dict[LoadSpec, Listing]:
        """Return the listings of `file` that apply to the entry `resolved`."""
        if self._file_filter.is_forbidden(resolved, file):
            return {}
        specs = [self._create_load_spec(resolved, file)]
        if resolved.entry.state is not EntryState.ACTIVE:
            # A known fault covers its tests under the options of every other entry that found them.
            specs += self._specs_by_real_path.get(file.real_path, [])
        return {spec: self._listings[spec] for spec in specs if spec in self._listings}

    def _find_file_tests(self, resolved: ResolvedEntry, file: ResolvedFile) -> list[DiscoveredTest]:
        """Return the tests that the entry `resolved` selects in `file`, or a row that explains why there are none."""
        all_listings = self._get_listings(resolved, file)
        listings = {spec: listing for spec, listing in all_listings.items() if listing.test_ids_by_selector}
        if not listings:
            return self._build_file_rows(resolved, file, list(all_listings.values()))

        selected_tests: dict[str, DiscoveredTest] = {}
        deselected_tests: dict[str, DiscoveredTest] = {}
        for spec, listing in listings.items():
            for test_id in _select_test_ids(resolved, listing):
                test = self._build_test(resolved, file, spec, test_id)
                if test_id in listing.reply["deselected"]:
                    deselected_tests.setdefault(test_id, test)
                else:
                    selected_tests.setdefault(test_id, test)
        # A deselected test has no row, as in pytest, unless an entry that names it would then have no row at all.
        if selected_tests or (deselected_tests and not resolved.test_id):
            return list(selected_tests.values())
        if deselected_tests:
            return list(deselected_tests.values())

        selectors = filter(None, next(iter(listings.values())).test_ids_by_selector)
        message = f"{file.name} has no test {resolved.test_id}"
        result = self._adapter.report_missing_test(message, resolved.test_id, selectors)
        name = _join_test_name(file.name, resolved.test_id)
        key = file.real_path, resolved.test_id
        return [DiscoveredTest(name, name, key, _rank_by_line(resolved), preset_result=result, is_missing=True)]

    def _build_file_rows(
        self, resolved: ResolvedEntry, file: ResolvedFile, listings: Sequence[Listing]
    ) -> list[DiscoveredTest]:
        """Return the row, if any, that stands for `file`, whose `listings` have no test."""
        specificity = _rank_by_line(resolved)
        key = file.real_path, ""
        search_failure = self._resolver.search_failures.get(file.real_path)
        if not (self._file_filter.should_load(resolved, file) and (listings or search_failure)):
            if resolved.entry.state is not EntryState.ACTIVE:
                key = file.real_path, resolved.test_id
            name = _join_test_name(file.name, resolved.test_id)
            return [DiscoveredTest(name, name, key, specificity, preset_result=Result(Outcome.KNOWN_FAULT))]
        result = search_failure or listings[0].preset_result
        if not result and file.real_path in self._resolver.pytest_files:
            return []  # A file that pytest's search finds need not have tests.
        result = result or Result(Outcome.ERROR, message="the file has no tests")
        row = DiscoveredTest(file.name, file.name, key, specificity, preset_result=result)
        if listings and (report_session := listings[0].reply.get("report_session")):
            row.hints = {"report_session": report_session}
        return [row]

    def _build_test(self, resolved: ResolvedEntry, file: ResolvedFile, spec: LoadSpec, test_id: str) -> DiscoveredTest:
        listing = self._listings[spec]
        reply = listing.reply
        hints = build_hints(test_id, spec, self._launches.get_source_info(spec), listing)
        name = f"{file.name}::{test_id}"
        test = DiscoveredTest(name, name, (file.real_path, test_id), resolved.specificity, hints)
        test.labels = reply.get("marks", {}).get(test_id) or None
        if test_id in reply["deselected"]:
            test.preset_result = _DESELECTED
        elif test_id in reply["unrunnable"]:
            message = f"it needs pytest, which {self._context.settings.python} does not have"
            test.preset_result = Result(Outcome.ERROR, message=message)
        elif message := reply["unidentified"].get(test_id):
            test.preset_result = Result(Outcome.ERROR, message=message)
        return test

    def _build_missing_file_row(self, resolved: ResolvedEntry) -> DiscoveredTest:
        """Return the row of the entry `resolved`, which matches no file with tests."""
        path = self._context.cwd / resolved.path
        if os.path.isdir(path) or resolved.files:
            message = f"{resolved.path} holds no tests, in files such as test_*.py or *_test.py"
            result = Result(Outcome.ERROR, message=message)
        else:
            directory_name = os.path.dirname(resolved.path)
            sibling_names = (os.path.join(directory_name, file.name) for file in path.parent.glob("*.py"))
            result = self._adapter.report_missing_test(f"no file matches {resolved.path}", resolved.path, sibling_names)
        name = _join_test_name(resolved.path, resolved.test_id)
        key = str(path), resolved.test_id
        return DiscoveredTest(name, name, key, resolved.entry.line_number, preset_result=result, is_missing=True)

    def _extend_known_faults_to_importers(self, tests_by_entry: list[list[DiscoveredTest]]) -> None:
        """Add to each known fault in `tests_by_entry` its tests in the files that import their class or function."""
        active_tests: dict[Hashable, DiscoveredTest] = {}
        known_faults = []
        for resolved, tests in zip(self._resolved_entries, tests_by_entry, strict=True):
            if resolved.entry.state is EntryState.ACTIVE:
                active_tests |= {test.key: test for test in tests}
            else:
                known_faults.append((resolved, tests))
        importers = defaultdict(list)
        for spec, listing in self._listings.items():
            for alias, (defining_file, original_name) in listing.reply.get("homes", {}).items():
                for selector in ("", original_name):
                    importers[defining_file, selector].append((spec.path, listing, alias))
        for resolved, tests in known_faults:
            top_level_name = ID_BOUNDARY.split(resolved.test_id)[0]
            selector_suffix = resolved.test_id.removeprefix(top_level_name)
            for file in resolved.files:
                for importer_path, listing, alias in importers.get((file.real_path, top_level_name), ()):
                    real_path = os.path.realpath(importer_path)
                    for test_id in listing.test_ids_by_selector.get(alias + selector_suffix, ()):
                        if test := active_tests.get((real_path, test_id)):
                            tests.append(test)

    def _describe_fork_obstacles(self) -> list[str]:
        """Return notes on the files that each test's process must import again: why, and at what cost."""
        if self._context.settings.isolation != "process":
            return []
        listings_by_obstacle: dict[str, dict[str, Listing]] = defaultdict(dict)
        for spec, listing in self._listings.items():
            if listing.fork_obstacle and len(listing.test_ids_by_selector.get("", ())) > 1:
                listings_by_obstacle[listing.fork_obstacle][os.path.relpath(spec.path, self._context.cwd)] = listing
        notes = []
        for obstacle, listings in listings_by_obstacle.items():
            total_test_count = 0
            saved_seconds = 0.0
            for listing in listings.values():
                test_count = len(listing.test_ids_by_selector[""])
                total_test_count += test_count
                saved_seconds += listing.repeated_import_seconds * (test_count - 1)
            note = f"Each test of {format_name_list(sorted(listings), 3)} imports its file anew, since {obstacle}."
            if saved_seconds >= 1:
                note += f" --isolation auto would save about {saved_seconds:,.0f} s over all {total_test_count:,}."
            notes.append(note)
        return notes

    def _describe_omitted_tests(self) -> list[str]:
        """Return a note on the tests that files define and their main blocks do not pass to a runner."""
        names = {
            f"{os.path.relpath(spec.path, self._context.cwd)}::{test_id}"
            for spec, listing in self._listings.items()
            for test_id in listing.reply.get("omitted", ())
        }
        if not names:
            return []
        return [f"Main blocks do not run these tests: {format_name_list(sorted(names), 3)}."]

    def _describe_lost_reports(self) -> list[str]:
        """Return a note if pytest's plugins write reports, and the run is on a cluster, which cannot combine them."""
        sessions = filter(None, (listing.reply.get("report_session") for listing in self._listings.values()))
        if self._context.settings.cluster and any(session["required"] for session in sessions):
            return [
                "With --cluster, a file that a pytest plugin writes, such as coverage, has only one process's tests."
            ]
        return []

    def _describe_inherited_filters(self) -> str:
        has_pytest_listing = any(listing.reply.get("pytest") for listing in self._listings.values())
        if not (self._resolver.pytest_files or has_pytest_listing):
            return ""
        return ", ".join(find_inherited_filters())


def _select_test_ids(resolved: ResolvedEntry, listing: Listing) -> list[str]:
    """Return the ids of the tests in `listing` that the entry `resolved` selects."""
    test_ids = listing.test_ids_by_selector.get(resolved.test_id, [])
    if test_ids or resolved.entry.state is EntryState.ACTIVE or resolved.entry.is_literal:
        return test_ids
    # An id may contain spaces, so only now is it clear that `#a.py::test hangs there` ends in a comment.
    first_token = re.split(r"[,;:]?\s", resolved.test_id)[0]
    return listing.test_ids_by_selector.get(first_token or resolved.test_id, [])


def _estimate_worker_count(selector: str) -> int:
    """Return how many workers are worth loading for `selector` before its tests are known: one for a function."""
    last_name = selector.partition("[")[0].rpartition("::")[2]
    if last_name.startswith("test"):
        return 1
    return sys.maxsize


def _rank_by_line(resolved: ResolvedEntry) -> int:
    """Return a specificity with which the first of several entries gives the options of a file's only row."""
    return _MAX_LINE_NUMBER - resolved.entry.line_number


def _join_test_name(file_name: str, selector: str) -> str:
    return "::".join(filter(None, (file_name, selector)))
