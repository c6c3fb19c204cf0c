"""Selecting tests by name, by pattern, by an earlier run's failures, and with -k and -m."""

import os
from collections import defaultdict
from difflib import get_close_matches

from faultcage.adapters.interface import DiscoveryScope
from faultcage.model.names import NameIndex, find_entry_name, iterate_enclosing_names, normalize_name
from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.model.records import Result, Test
from faultcage.model.settings import RunSettings
from faultcage.plan.patterns import is_unloaded_file
from faultcage.util.errors import SetupError
from faultcage.util.expressions import evaluate_expression
from faultcage.util.text import format_name_list

_MAX_KEYWORDS_WITH_SUGGESTIONS = 3


def build_discovery_scope(settings: RunSettings) -> DiscoveryScope:
    """Return the part of the list that the names and paths in `settings` require to be discovered."""
    paths = frozenset(settings.paths)
    explicit_names = frozenset(map(normalize_name, settings.tests))
    requested_names = explicit_names | frozenset(settings.failed_tests)
    if not requested_names and settings.list:
        requested_names = paths
    if "." in requested_names & paths:
        requested_names = frozenset()
    patterns = _filter_patterns(requested_names, settings)
    enclosing_paths = {_find_enclosing_path(pattern, settings) for pattern in patterns}
    selected_names = (requested_names - patterns) | enclosing_paths
    if "" in enclosing_paths:
        selected_names = frozenset()
    # A pattern starts no known fault. Nor does a path, which the shell may have expanded from a pattern.
    return DiscoveryScope(selected_names, explicit_names - paths - patterns, settings.known_faults, requested_names)


def _filter_patterns(names: frozenset[str], settings: RunSettings) -> set[str]:
    """Return the `names` that are patterns. The name of a failed test is literal, even if it contains `*`."""
    return {name for name in names.difference(settings.failed_tests) if "*" in name}


def _find_enclosing_path(pattern: str, settings: RunSettings) -> str:
    """Return the file or directory that contains every match of `pattern`, or an empty string."""
    prefix = pattern.partition("*")[0]
    path, separator, _ = prefix.partition("::")
    if not separator:
        path = prefix.rpartition("/")[0]
    if path and os.path.exists(os.path.join(os.path.dirname(settings.project_file), path)):
        return path
    return ""


def select_by_name(tests: list[Test], scope: DiscoveryScope, settings: RunSettings) -> list[Test]:
    """Return the `tests` that the names and patterns in `scope` select.

    Raise SetupError for an explicit name that matches nothing. An earlier failure that no longer exists is an `error`.
    """
    requested_names = scope.requested_patterns or scope.selected_names
    if not requested_names:
        if not tests:
            raise SetupError(f"{settings.source_description} has no tests.")
        return tests
    name_index = NameIndex([test.name for test in tests])
    indexes, unmatched_names = _match_names(tests, name_index, requested_names, settings)
    selected_by_name = {tests[index].name: tests[index] for index in sorted(indexes)}
    if not unmatched_names:
        return list(selected_by_name.values())

    # The row of a file that failed to load represents all of its tests.
    unstarted_by_name = {test.name: test for test in tests if test.preset_result}
    reporting_tests = {test.name: test for test in tests if test.reports_cases}
    for name in sorted(unmatched_names):
        # Only the whole command of an entry can run one of its cases.
        if entry_name := find_entry_name(name, reporting_tests):
            entry = selected_by_name[entry_name] = reporting_tests[entry_name]
            entry.selected_cases = [*(entry.selected_cases or ()), name.removeprefix(f"{entry_name}::")]
            continue
        message = f"{settings.source_description} has no test {name}"
        enclosing_name = next((parent for parent in iterate_enclosing_names(name) if parent in unstarted_by_name), None)
        if enclosing_name is not None:
            selected_by_name[enclosing_name] = unstarted_by_name[enclosing_name]
        elif name in settings.failed_tests:
            error = Result(Outcome.ERROR, message=message)
            selected_by_name[name] = Test(name, "", "", seed=settings.seed or 0, preset_result=error)
        elif tests:
            raise SetupError(message + _format_suggestions(name_index.suggest_names(name)))
        else:
            raise SetupError(
                f"{message}. Give a full id such as file.py::Class::test, a short name from a recent run, or -k."
            )
    return list(selected_by_name.values())


def _match_names(
    tests: list[Test], name_index: NameIndex, requested_names: frozenset[str], settings: RunSettings
) -> tuple[set[int], set[str]]:
    """Return the indexes of the `tests` that `requested_names` match, and the names that match none."""
    patterns = _filter_patterns(requested_names, settings)
    literal_names = requested_names - patterns
    indexes: set[int] = set()
    unmatched_names = set(literal_names)
    if literal_names:
        for index, test in enumerate(tests):
            if matched_names := literal_names.intersection(iterate_enclosing_names(test.name)):
                indexes.add(index)
                unmatched_names -= matched_names
    if patterns:
        load_failures = [index for index, test in enumerate(tests) if _is_load_failure(test)]
        for pattern in patterns:
            path = _find_enclosing_path(pattern, settings)
            matches = [index for index in load_failures if tests[index].name.startswith(path)]
            matches += name_index.find_matching(pattern, anchored=False)
            indexes.update(matches)
            if not matches:
                unmatched_names.add(pattern)
    # googletest separates a suite from its cases with a dot.
    for name in unmatched_names.difference(settings.failed_tests):
        if "::" in name and (matches := name_index.find_matching(f"{name}.*")):
            indexes.update(matches)
            unmatched_names.remove(name)
    return indexes, unmatched_names


def select_by_expression(tests: list[Test], settings: RunSettings, notes: list[str]) -> list[Test]:
    """Return the `tests` that -k and -m select, and append any warnings to `notes`. Raise SetupError if none is."""
    if not (settings.keyword or settings.marks):
        return tests
    matcher = _ExpressionMatcher(tests, notes)
    indexes = matcher.all_indexes
    if settings.keyword:
        indexes = matcher.match_keywords(settings.keyword)
    if settings.marks:
        indexes = indexes & matcher.match_labels(settings.marks)
    if selected_tests := [test for index, test in enumerate(tests) if index in indexes or _is_load_failure(test)]:
        return selected_tests

    message = f"{settings.expression_arguments} selects no test of {settings.source_description}"
    if matcher.unknown_terms:
        message += f": none has {format_name_list(matcher.unknown_terms)}"
    if matcher.suggestions:
        message += _format_suggestions(matcher.suggestions)
    else:
        message += f". Its first test is {tests[0].name}"
    raise SetupError(message)


class _ExpressionMatcher:
    """Evaluates the expressions of -k and -m, and collects the terms that match no test."""

    def __init__(self, tests: list[Test], notes: list[str]) -> None:
        self.all_indexes = set(range(len(tests)))
        self.unknown_terms: list[str] = []
        self.suggestions: list[str] = []
        self._tests = tests
        self._labels_by_test = [(*(test.labels or ()), *test.options.labels) for test in tests]
        self._notes = notes

    def match_keywords(self, expression: str) -> set[int]:
        """Return the indexes of the tests whose names and labels satisfy the -k `expression`."""
        tests_and_labels = zip(self._tests, self._labels_by_test, strict=True)
        text_index = NameIndex([" ".join((test.name, *labels)).lower() for test, labels in tests_and_labels])

        def match_keyword(keyword: str) -> set[int]:
            matches = set(text_index.find_containing(keyword.lower()))
            if not matches:
                self.unknown_terms.append(keyword)
            return matches

        indexes = evaluate_expression(expression, match_keyword, self.all_indexes)
        if not indexes:
            for keyword in self.unknown_terms[:_MAX_KEYWORDS_WITH_SUGGESTIONS]:
                self.suggestions += text_index.suggest_keywords(keyword.lower())
        return indexes

    def match_labels(self, expression: str) -> set[int]:
        """Return the indexes of the tests whose labels satisfy the -m `expression`."""
        indexes_by_label = defaultdict(set)
        for index, labels in enumerate(self._labels_by_test):
            for label in labels:
                indexes_by_label[label].add(index)
        label_index = NameIndex(list(indexes_by_label))

        def match_label(term: str) -> set[int]:
            if "*" in term:
                matched_labels = {label_index.names[index] for index in label_index.find_matching(term)}
            else:
                matched_labels = indexes_by_label.keys() & {term}
            if not matched_labels:
                similar_labels = get_close_matches(term, label_index.names)
                self.unknown_terms.append(term)
                self.suggestions += similar_labels
                self._notes.append(f"-m: no test has the label {term}{_format_suggestions(similar_labels)}")
            return set().union(*(indexes_by_label[label] for label in matched_labels))

        return evaluate_expression(expression, match_label, self.all_indexes)


def _is_load_failure(test: Test) -> bool:
    """Return True if `test` is a file that failed to load. It may contain selected tests, so it is always selected."""
    if not test.preset_result or test.preset_result.outcome not in FAILING_OUTCOMES:
        return False
    return is_unloaded_file(test) or not test.kind


def _format_suggestions(names: list[str]) -> str:
    """Return the end of an error message, which suggests `names` if there are any."""
    if not names:
        return "."
    return f"; did you mean {', '.join(dict.fromkeys(names))}?"
