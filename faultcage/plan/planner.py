"""Builds the plan of a run from list entries: discovery, known faults, duplicates, selection and sharding."""

import sys
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cache

from faultcage.adapters.interface import DiscoveredTest, DiscoveryExecutor, FrameworkAdapter, RunContext
from faultcage.adapters.registry import get_entry_parser
from faultcage.devices.detection import find_accelerator_evidence
from faultcage.devices.hardware import Hardware
from faultcage.devices.vendors.registry import get_backend_names
from faultcage.lists.forms import get_pattern_file, is_pattern
from faultcage.model.entries import Entry, EntryState, is_fileless_id
from faultcage.model.names import normalize_name
from faultcage.model.options import EntryOptions, allows_backend, merge_xfail
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Plan, Result, Test
from faultcage.model.settings import RunSettings
from faultcage.plan.case_marks import extract_case_marks
from faultcage.plan.comment_conflicts import ConflictChecker
from faultcage.plan.entry_arguments import append_test_arguments
from faultcage.plan.patterns import PatternMatcher, build_file_entry, list_alternative_patterns, match_patterns
from faultcage.plan.selection import build_discovery_scope, select_by_expression, select_by_name
from faultcage.results.stored_secrets import restore_name_secrets
from faultcage.util.errors import SetupError
from faultcage.util.text import format_count, format_name_list

#: A discovered test, with the entry that it was discovered for.
type EntryTest = tuple[Entry, DiscoveredTest]

#: The specificity of a command-line path and of another backend's known fault. Any other entry takes precedence.
_FALLBACK_SPECIFICITY = (-1, 0)
_MAX_UNMATCHED_NOTES = 10


class Planner:
    """Selects the entries to discover on this backend, and creates one `Test` for each distinct discovered test."""

    def __init__(self, entries: list[Entry], settings: RunSettings, hardware: Hardware) -> None:
        settings = replace(
            settings,
            tests=tuple(map(restore_name_secrets, settings.tests)),
            failed_tests=tuple(map(restore_name_secrets, settings.failed_tests)),
        )
        self.notes: list[str] = []
        self.scope = build_discovery_scope(settings)
        self._settings = settings
        self._hardware = hardware
        self._narrowed_by = ""
        self._explicit_names = frozenset(map(normalize_name, settings.tests))
        self._backend = hardware.backend
        if not self._backend and not find_accelerator_evidence():
            self._backend = "cpu"
        self._backend_names = get_backend_names(self._backend)
        #: The lines of known faults of other backends, which are active here unless another line has the same name.
        self._fallback_lines: set[int] = set()

        entries, self._case_marks = extract_case_marks(entries, self._backend_names)
        for kind in _group_by_kind(entries):
            entries = get_entry_parser(kind).complete_entries(entries)
        entries = append_test_arguments(entries, settings)
        entries = [entry for entry in map(self._resolve_fault_backend, entries) if entry]
        #: Patterns that mark the tests of other entries as known faults or as `xfail`.
        self._marking_patterns = [
            entry for entry in entries if _is_marking_pattern(entry) and self._is_for_this_backend(entry)
        ]
        entries = [entry for entry in entries if not is_pattern(entry) or entry.is_glob or _provides_tests(entry)]
        entries = self._remove_shadowed_fallbacks(entries)
        #: The entries to discover. Those for other backends are never loaded.
        self.entries = [entry for entry in entries if self._is_for_this_backend(entry)]
        self._other_backend_entries = self._find_other_backend_entries(entries)

    def _is_for_this_backend(self, entry: Entry) -> bool:
        """Return True if the `backend=` option of `entry` allows this run's backend."""
        return allows_backend(entry.options.backend, self._backend_names)

    def _resolve_fault_backend(self, entry: Entry) -> Entry | None:
        """Return `entry` as it applies to this backend: a known fault of another one is active, or is dropped."""
        # Unidentified hardware may be the backend that has the fault.
        is_backend_unknown = not self._backend or (entry.state is EntryState.HAZARD and not self._hardware.backend)
        if is_backend_unknown or allows_backend(entry.fault_backends, self._backend_names):
            return entry
        if (is_pattern(entry) and not entry.is_glob) or (entry.is_bare_name and is_fileless_id(entry.target)):
            return None
        self._fallback_lines.add(entry.line_number)
        return replace(entry, state=EntryState.ACTIVE, reason="")

    def _remove_shadowed_fallbacks(self, entries: list[Entry]) -> list[Entry]:
        """Return `entries` without the fallback entries whose name another line has."""
        if not self._fallback_lines:
            return entries
        listed_names = {_get_entry_name(entry) for entry in entries if entry.line_number not in self._fallback_lines}
        return [
            entry
            for entry in entries
            if entry.line_number not in self._fallback_lines or _get_entry_name(entry) not in listed_names
        ]

    def _find_other_backend_entries(self, entries: list[Entry]) -> list[Entry]:
        """Return the `entries` that get a `skip` row because only another backend has them."""
        if len(self.entries) == len(entries):
            return []
        applicable_names = {_get_entry_name(entry) for entry in self.entries}
        return [
            entry
            for entry in entries
            if not (
                self._is_for_this_backend(entry) or entry.is_tentative or _get_entry_name(entry) in applicable_names
            )
        ]

    def build_plan(
        self, context: RunContext, adapters: Mapping[str, FrameworkAdapter], executor: DiscoveryExecutor
    ) -> Plan:
        """Discover the entries with `adapters`, which are keyed by kind, and return the selected tests."""
        self._context = context
        self._runtimes_by_kind: dict[str, str] = {}
        self._unmatched_entries: list[Entry] = []
        listed_entries = (entry for entry in self.entries if entry.line_number not in self._fallback_lines)
        self._conflict_checker = ConflictChecker(listed_entries, context.cwd)

        entry_tests = self._discover_tests(adapters, executor)
        entry_tests, fault_patterns = self._convert_faults_to_patterns(entry_tests)
        tests = self._build_tests(self._remove_prose(entry_tests))
        self._apply_patterns(tests, entry_tests, [*self._marking_patterns, *fault_patterns])
        self.notes += _format_unmatched_notes(self._unmatched_entries)
        self.notes += self._conflict_checker.format_notes()

        tests = select_by_name(tests, self.scope, self._settings)
        tests = select_by_expression(tests, self._settings, self.notes)
        if not self._settings.shard:
            return Plan(tests, narrowed_by=self._narrowed_by)
        # Shards are assigned by name, because history and discovery order differ between hosts.
        shard_number, shard_count = self._settings.shard
        all_test_names = [test.name for test in tests]
        shard_names = set(sorted(all_test_names)[shard_number - 1 :: shard_count])
        return Plan([test for test in tests if test.name in shard_names], all_test_names, self._narrowed_by)

    def _discover_tests(self, adapters: Mapping[str, FrameworkAdapter], executor: DiscoveryExecutor) -> list[EntryTest]:
        """Return the tests of every entry, in list order."""
        tests_by_entry_id: dict[int, list[DiscoveredTest]] = {}
        for kind, entries in _group_by_kind(self.entries).items():
            tests_by_entry_id |= self._discover_kind(kind, entries, adapters[kind], executor)

        def is_missing(entry: Entry) -> bool:
            return all(test.is_missing for test in tests_by_entry_id[id(entry)])

        # A glob or a directory has an entry for each kind of file in it, and is missing only if all of them are.
        existing_paths = {_get_path_key(entry) for entry in self.entries if not is_missing(entry)}
        return [
            (entry, test)
            for entry in self.entries
            if _get_path_key(entry) not in existing_paths or not is_missing(entry)
            for test in tests_by_entry_id[id(entry)]
        ]

    def _discover_kind(
        self, kind: str, entries: list[Entry], adapter: FrameworkAdapter, executor: DiscoveryExecutor
    ) -> dict[int, list[DiscoveredTest]]:
        """Discover `entries`, which are all of `kind`, and return their tests by the `id` of the entry."""
        # Patterns with the same file and options share one discovery of that file.
        pattern_groups: dict[Hashable, list[Entry]] = {}
        plain_entries = []
        for entry in entries:
            if _provides_tests(entry) and is_pattern(entry):
                pattern_groups.setdefault((get_pattern_file(entry), entry.options), []).append(entry)
            else:
                plain_entries.append(entry)
        file_entries = [build_file_entry(patterns[0]) for patterns in pattern_groups.values()]
        discovery = adapter.discover_tests([*plain_entries, *file_entries], self.scope, executor)

        tests_by_entry_id = dict(zip(map(id, plain_entries), discovery.tests_by_entry, strict=False))
        tests_by_file = discovery.tests_by_entry[len(plain_entries) :]
        for patterns, file_tests in zip(pattern_groups.values(), tests_by_file, strict=True):
            tests_by_entry_id.update(zip(map(id, patterns), match_patterns(patterns, file_tests), strict=True))
        self._runtimes_by_kind[kind] = discovery.runtime
        self.notes += discovery.notes
        self._narrowed_by = discovery.narrowed_by or self._narrowed_by
        return tests_by_entry_id

    def _convert_faults_to_patterns(self, entry_tests: list[EntryTest]) -> tuple[list[EntryTest], list[Entry]]:
        """Convert each known fault that matches only in another tool's spelling into a pattern.

        Return the rest of `entry_tests`, and the patterns.
        """
        unmatched_faults = [
            entry
            for entry, test in entry_tests
            if entry.state is not EntryState.ACTIVE and (test.is_missing or (entry.is_bare_name and test.preset_result))
        ]
        candidates = [(fault, pattern) for fault in unmatched_faults for pattern in list_alternative_patterns(fault)]
        if not candidates:
            return entry_tests, []
        active_tests = [
            Test(_get_test_name(entry, test), entry.kind, test.target, entry.options)
            for entry, test in entry_tests
            if entry.state is EntryState.ACTIVE
        ]
        matcher = PatternMatcher(active_tests, self._context.cwd)
        conversions = [(fault, pattern) for fault, pattern in candidates if matcher.find_matching_tests(pattern)]
        # An id without a file cannot be a Torch7 test. If it matches in no spelling, it is only reported as unmatched.
        matched_ids = {id(fault) for fault, _ in conversions}
        for fault in unmatched_faults:
            if (
                id(fault) not in matched_ids
                and fault.is_bare_name
                and is_fileless_id(fault.target)
                and not fault.is_tentative
            ):
                conversions.append((fault, fault))

        active_names = {test.name for test in active_tests}
        converted_ids = {id(fault) for fault, _ in conversions if fault.target not in active_names}
        remaining = [entry_test for entry_test in entry_tests if id(entry_test[0]) not in converted_ids]
        return remaining, [pattern for _, pattern in conversions]

    def _apply_patterns(self, tests: list[Test], entry_tests: list[EntryTest], patterns: list[Entry]) -> None:
        """Mark the `tests` that `patterns` match as known faults or as `xfail`."""
        if not patterns:
            return
        matcher = PatternMatcher(tests, self._context.cwd)
        tests_by_name = {test.name: test for test in tests}
        entries_by_line = {entry.line_number: entry for entry in self.entries}
        test_counts_by_line = Counter(test.line for test in tests if test.state is EntryState.ACTIVE)
        # Discovery has matched a pattern that provides tests, but a more specific entry may have supplied their rows.
        provider_ids = {id(pattern) for pattern in patterns if _provides_tests(pattern)}
        matches = [
            (tests_by_name[_get_test_name(entry, test)], entry)
            for entry, test in entry_tests
            if id(entry) in provider_ids
        ]
        for pattern in patterns:
            if id(pattern) in provider_ids:
                continue
            matched_tests = matcher.find_matching_tests(pattern)
            matches += ((test, pattern) for test in matched_tests)
            if not matched_tests:
                self._check_unmatched_pattern(pattern, matcher)
            elif pattern.state is not EntryState.ACTIVE:
                self._check_pattern_overrides(pattern, matched_tests, test_counts_by_line, entries_by_line)

        for test, pattern in matches:
            source_entry = entries_by_line.get(test.line)
            has_own_entry = source_entry and source_entry.target == test.target
            if pattern.state is not EntryState.ACTIVE:
                self._mark_known_fault(test, pattern)
            elif not has_own_entry:
                if not test.options.has_mark:
                    test.reason = pattern.reason or test.reason
                test.options = _add_marks(test.options, pattern.options)

    def _check_unmatched_pattern(self, pattern: Entry, matcher: PatternMatcher) -> None:
        """Report `pattern`, which matches no test of `matcher`, unless that is expected."""
        is_prose = pattern.is_tentative and not pattern.is_bare_name
        if pattern.is_glob or is_prose:
            return
        # A partial run has not discovered the files outside its selection.
        if self.scope.selected_names and not matcher.is_file_loaded(get_pattern_file(pattern)):
            return
        if matcher.may_match_unloaded_file(pattern):
            self._unmatched_entries.append(pattern)
        else:
            self._report_unmatched(pattern)

    def _report_unmatched(self, entry: Entry) -> None:
        """Record that `entry` matches no test. Raise SetupError if it is a hazard."""
        if entry.state is EntryState.HAZARD:
            raise SetupError(
                f"{entry.source_location}: the hazard {entry.target} matches no test. "
                "If the test was renamed it would now run: correct the line, or remove it."
            )
        self._unmatched_entries.append(entry)

    def _check_pattern_overrides(
        self,
        pattern: Entry,
        matched_tests: list[Test],
        test_counts_by_line: Counter[int],
        entries_by_line: dict[int, Entry],
    ) -> None:
        """Check the known fault `pattern` against each active line whose tests are all in `matched_tests`."""
        match_counts_by_line = Counter(test.line for test in matched_tests if test.state is EntryState.ACTIVE)
        for line, match_count in match_counts_by_line.items():
            entry = entries_by_line.get(line)
            if not entry or match_count < test_counts_by_line[line]:
                continue
            # A partial run has not discovered every file of a directory or a glob.
            is_path = get_entry_parser(entry.kind).has_paths and "::" not in entry.target
            if not (self.scope.selected_names and is_path):
                self._conflict_checker.check_override(pattern, entry)

    def _mark_known_fault(self, test: Test, pattern: Entry) -> None:
        """Give `test` the state and reason of `pattern`, and keep it from running unless the options request it."""
        if test.state is EntryState.HAZARD:
            return
        test.state = pattern.state
        test.reason = pattern.reason or test.reason
        is_included = pattern.state is EntryState.KNOWN_FAULT and self.scope.includes_known_faults
        if test.name not in self._explicit_names and not is_included:
            test.preset_result = Result(Outcome.KNOWN_FAULT)
            test.hints = None

    def _remove_prose(self, entry_tests: list[EntryTest]) -> list[EntryTest]:
        """Return `entry_tests` without the comments of the form `# text` whose text is not the name of a test."""
        active_entries_by_key = {
            test.key: entry for entry, test in entry_tests if entry.state is EntryState.ACTIVE and test.specificity
        }
        commands_by_name = {
            entry.target: entry for entry in self.entries if entry.command and entry.state is EntryState.ACTIVE
        }
        tentative_kinds = {entry.kind for entry in self.entries if entry.is_tentative}
        existing_names = {
            test.name for entry, test in entry_tests if entry.kind in tentative_kinds and not test.is_missing
        }

        def is_known_fault(comment: Entry, test: DiscoveredTest) -> bool:
            if get_entry_parser(comment.kind).has_paths:
                # Only discovery can distinguish an id that contains spaces from an id followed by prose.
                return _is_exact_match(comment, test)
            active_entry = active_entries_by_key.get(test.key)
            names_command = comment.has_trailing_text and comment.target in commands_by_name
            if test.is_missing and comment.target not in existing_names and not names_command:
                return False
            if names_command and not active_entry:
                active_entry = commands_by_name[comment.target]
            if active_entry:
                raise SetupError(
                    f"{comment.source_location}: this comment is ambiguous, since {comment.target} is also a test at "
                    f"{active_entry.source_location}. Reword it if it is a heading, or write #{comment.target} for a "
                    "known fault."
                )
            return True

        remaining = []
        previous_comment = None
        for entry, test in entry_tests:
            if previous_comment and previous_comment.line_number + 1 == entry.line_number:
                _prepend_comment_to_reason(previous_comment, entry)
            if entry.is_tentative and not is_known_fault(entry, test):
                previous_comment = entry
            else:
                previous_comment = None
                remaining.append((entry, test))
        return remaining

    def _build_tests(self, entry_tests: list[EntryTest]) -> list[Test]:
        """Create one `Test` for each name in `entry_tests`, and for each entry of another backend."""
        faults_by_key = _index_known_faults(entry_tests)
        active_entries_by_key = {}
        if faults_by_key:
            active_entries_by_key = _index_active_entries(entry_tests)
        selected_by_name = self._deduplicate_tests(entry_tests, active_entries_by_key)

        tests = []
        for name, (entry, test) in selected_by_name.items():
            fault = None
            if faults_by_key:
                faults = [faults_by_key[key] for key in _list_match_keys(entry, test) if key in faults_by_key]
                fault = max(faults, key=lambda candidate: candidate.state is EntryState.HAZARD, default=None)
            tests.append(self._build_test(name, entry, test, fault))

        other_backend_entries = {_get_entry_name(entry): entry for entry in self._other_backend_entries}
        skipped_tests = [
            self._build_test(name, entry, self._build_other_backend_skip(entry), None)
            for name, entry in other_backend_entries.items()
            if name not in selected_by_name
        ]
        if skipped_tests:
            tests += skipped_tests
            tests.sort(key=lambda test: test.line)
        return tests

    def _deduplicate_tests(
        self, entry_tests: list[EntryTest], active_entries_by_key: dict[Hashable, list[Entry]]
    ) -> dict[str, EntryTest]:
        """Return, by test name, the element of `entry_tests` that takes precedence."""
        selected_by_name: dict[str, EntryTest] = {}
        for entry, test in entry_tests:
            if entry.state is not EntryState.ACTIVE:
                covered_entries = [
                    active_entry
                    for key in _list_covered_keys(entry, test)
                    for active_entry in active_entries_by_key.get(key, ())
                ]
                for covered_entry in covered_entries:
                    self._conflict_checker.check_fault(entry, covered_entry)
                if covered_entries:
                    continue  # The active entry's row reports the known fault.
                # No library was loaded to look up this bare name, which may be that of a renamed test.
                is_unverified = entry.is_bare_name and test.preset_result and not self.scope.selected_names
                if test.is_missing or is_unverified:
                    self._report_unmatched(entry)
            name = _get_test_name(entry, test)
            if name not in selected_by_name or self._takes_precedence((entry, test), selected_by_name[name], name):
                selected_by_name[name] = (entry, test)
        return selected_by_name

    def _takes_precedence(self, new: EntryTest, old: EntryTest, name: str) -> bool:
        """Return True if `new` replaces `old` as the test `name`. Raise SetupError if they are different tests."""
        new_entry, new_test = new
        old_entry, old_test = old
        if new_test.key == old_test.key:
            new_specificity = self._get_specificity(*new)
            old_specificity = self._get_specificity(*old)
            if new_specificity != old_specificity or new_specificity == _FALLBACK_SPECIFICITY:
                return new_specificity > old_specificity
            if new_test.target == old_test.target and self._are_equivalent(new_entry.options, old_entry.options):
                return False
            if EntryState.ACTIVE not in (new_entry.state, old_entry.state):
                return False
        # A known fault that names no test gives way to a test that exists.
        if new_test.is_missing and not old_test.is_missing and new_entry.state is not EntryState.ACTIVE:
            return False
        if old_test.is_missing and not new_test.is_missing and old_entry.state is not EntryState.ACTIVE:
            return True
        raise SetupError(
            f"{new_entry.source_location}: {name} is also at {old_entry.source_location}, with another library, "
            "command, seed or options. Give one of them a name of its own with [name=...]."
        )

    def _are_equivalent(self, first: EntryOptions, second: EntryOptions) -> bool:
        """Return True if the options `first` and `second` are equal once their seeds are resolved."""
        has_same_seed = self._context.get_seed(first) == self._context.get_seed(second)
        return has_same_seed and replace(first, seed=second.seed) == second

    def _get_specificity(self, entry: Entry, test: DiscoveredTest) -> tuple[int, int]:
        """Return a sort key for `entry`. A pattern is more specific than its file, and than a shorter pattern."""
        if entry.line_number in self._fallback_lines or not entry.origin:
            return _FALLBACK_SPECIFICITY
        if "*" in entry.target and test.target == entry.target:
            return sys.maxsize, 0
        if _provides_tests(entry) and is_pattern(entry):
            return test.specificity, len(entry.target)
        return test.specificity, 0

    def _build_test(self, name: str, entry: Entry, discovered: DiscoveredTest, fault: Entry | None) -> Test:
        """Create the test `name` from `discovered` and its `entry`. `fault` is the known fault that covers it."""
        runtime = self._runtimes_by_kind.get(entry.kind) or get_entry_parser(entry.kind).runtime or entry.kind
        seed = self._context.get_seed(entry.options)
        state_entry = fault or entry
        test = Test(name, entry.kind, discovered.target, entry.options, seed, runtime, state_entry.state)
        test.reason = state_entry.reason
        test.line = entry.line_number
        test.labels = discovered.labels
        test.case_marks = self._case_marks.get(name)
        test.preset_result = discovered.preset_result or self._build_device_count_skip(entry.options.gpus)
        if test.state is not EntryState.ACTIVE:
            may_run = self.scope.may_run(state_entry, name) or (name in self._explicit_names and "*" in name)
            if discovered.is_missing or not may_run:
                test.preset_result = Result(Outcome.KNOWN_FAULT)
        if test.preset_result is discovered.preset_result:
            test.hints = discovered.hints
        return test

    def _build_other_backend_skip(self, entry: Entry) -> DiscoveredTest:
        """Create the skipped test that represents `entry`, which is for another backend."""
        message = f"it is for backend={','.join(entry.options.backend)}, and this is {self._backend or 'unknown'}"
        skip = Result(Outcome.SKIP, message=message)
        return DiscoveredTest(entry.target, entry.command or entry.target, None, preset_result=skip)

    def _build_device_count_skip(self, required_count: int | None) -> Result | None:
        """Return a `skip` result if the run has fewer than `required_count` devices."""
        device_count = len(self._hardware.devices)
        if not device_count and self._backend != "cpu":
            device_count = 1  # Hardware that cannot be enumerated counts as one device.
        if required_count is None or required_count <= device_count:
            return None
        message = f"it needs {format_count(required_count, 'GPU')}, and this run has {device_count}"
        return Result(Outcome.SKIP, message=message)


def _format_unmatched_notes(entries: list[Entry]) -> Iterator[str]:
    """Yield the notes for `entries`, which match no test."""
    distinct_entries = list({entry.line_number: entry for entry in entries}.values())
    for entry in distinct_entries[:_MAX_UNMATCHED_NOTES]:
        description = entry.state.replace("_", " ")
        if entry.state is EntryState.ACTIVE and entry.options.xfail:
            description = "xfail pattern"
        elif entry.state is EntryState.ACTIVE:
            description = "quarantine pattern"
        yield f"{entry.source_location}: the {description} {entry.target} matches no test."
    if remaining_locations := [entry.source_location for entry in distinct_entries[_MAX_UNMATCHED_NOTES:]]:
        yield f"Nor do these lines: {format_name_list(remaining_locations)}."


@cache
def _add_marks(options: EntryOptions, pattern_options: EntryOptions) -> EntryOptions:
    """Return `options` with the `xfail` and `quarantine` of `pattern_options` added."""
    xfail = merge_xfail(options.xfail, pattern_options.xfail)
    return replace(options, xfail=xfail, quarantine=options.quarantine or pattern_options.quarantine)


def _prepend_comment_to_reason(comment: Entry, entry: Entry) -> None:
    """Add the text of the prose `comment` to the reason of `entry`, which is on the next line."""
    parts = [comment.reason]
    if not comment.has_trailing_text:
        parts.append(comment.target)
    entry.reason = " ".join(filter(None, [*parts, entry.reason]))


def _is_exact_match(entry: Entry, test: DiscoveredTest) -> bool:
    """Return True if the id of `test` is all of the text that `entry` has after its file."""
    if test.is_missing or test.preset_result:
        return False
    return test.target.partition("::")[2] == entry.target.partition("::")[2]


def _is_marking_pattern(entry: Entry) -> bool:
    """Return True if `entry` is a pattern that is a known fault or has `xfail` or `quarantine`."""
    return (entry.state is not EntryState.ACTIVE or entry.options.has_mark) and is_pattern(entry)


def _provides_tests(pattern: Entry) -> bool:
    """Return True if `pattern` adds tests to the run, which requires it to be active and to name a file."""
    return pattern.state is EntryState.ACTIVE and bool(get_pattern_file(pattern))


def _get_path_key(entry: Entry) -> tuple[int, str]:
    """Return a key that is equal for all entries that one path on one line expands to."""
    if get_entry_parser(entry.kind).has_paths:
        return entry.line_number, ""
    return entry.line_number, entry.target


def _group_by_kind(entries: list[Entry]) -> dict[str, list[Entry]]:
    entries_by_kind: dict[str, list[Entry]] = {}
    for entry in entries:
        entries_by_kind.setdefault(entry.kind, []).append(entry)
    return entries_by_kind


def _get_entry_name(entry: Entry) -> str:
    return entry.options.name or get_entry_parser(entry.kind).get_entry_name(entry)


def _get_test_name(entry: Entry, test: DiscoveredTest) -> str:
    """Return the name of `test` in the results, which the `name=` option of `entry` replaces or prefixes."""
    if not entry.options.name:
        return test.name
    if test.name == normalize_name(entry.target):
        return entry.options.name
    return f"{entry.options.name}/{test.name}"


def _index_known_faults(entry_tests: list[EntryTest]) -> dict[Hashable, Entry]:
    """Return the known faults in `entry_tests` by each match key that they cover."""
    faults = [(entry, test) for entry, test in entry_tests if entry.state is not EntryState.ACTIVE]
    # Hazards sort last, so that they replace other known faults for the same test.
    faults.sort(key=lambda entry_test: entry_test[0].state is EntryState.HAZARD)
    return {key: entry for entry, test in faults for key in _list_covered_keys(entry, test)}


def _index_active_entries(entry_tests: list[EntryTest]) -> dict[Hashable, list[Entry]]:
    """Return the active entries in `entry_tests` by each match key of their tests."""
    entries_by_key: dict[Hashable, list[Entry]] = {}
    for entry, test in entry_tests:
        if entry.state is EntryState.ACTIVE and not test.is_missing:
            for key in _list_match_keys(entry, test):
                entries_by_key.setdefault(key, []).append(entry)
    return entries_by_key


def _list_match_keys(entry: Entry, test: DiscoveredTest) -> list[Hashable]:
    """Return the keys by which a known fault can refer to `test` of `entry`."""
    keys: list[Hashable] = [(entry.kind, test.key), _get_test_name(entry, test)]
    if entry.options.name:
        keys.append(entry.options.name)
    return keys


def _list_covered_keys(fault: Entry, test: DiscoveredTest) -> list[Hashable]:
    """Return the match keys that the known `fault` covers. A bare name covers every test that has that name."""
    keys: list[Hashable] = []
    if fault.options.name:
        keys.append(_get_test_name(fault, test))
        if fault.state is EntryState.HAZARD:
            keys.append((fault.kind, test.key))
    else:
        keys.append((fault.kind, test.key))
        if fault.is_bare_name:
            keys.append(test.name)
    return keys
