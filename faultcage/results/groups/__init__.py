"""A run's failures, grouped by root cause.

A group id is a hash of one failure's symptom (see `symptoms.py`), so no other test can change it. The driver stores it
with the result, so deleting the log cannot change it either.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache, partial
from typing import Annotated, NamedTuple

from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.model.records import Result, Test
from faultcage.model.schema import Key
from faultcage.results.groups.error_lines import strip_line_prefixes
from faultcage.results.groups.messages import MASK
from faultcage.results.groups.symptoms import Symptom, extract_symptom
from faultcage.results.groups.titles import build_title
from faultcage.results.logs import read_log_excerpt
from faultcage.state.run_state import RunState
from faultcage.util.text import format_name_list

#: The outcomes that belong to a failure group.
GROUPED_OUTCOMES = (FAILING_OUTCOMES - {Outcome.NOT_RUN}) | {Outcome.FLAKY}
_MAX_LOG_BYTES = 128 * 2**10
_MAX_VALUE_LENGTH = 60
#: A symptom depends on its test only if that is a placeholder.
_CASE = Test("case", "shell", "case")


class FailureGroup(NamedTuple):
    """The failures that have one root cause."""

    #: The same in every run that has this cause.
    id: Annotated[str, Key("id")]
    #: One line from the tests' output, so it may hold any character.
    title: Annotated[str, Key("title")]
    #: Indexes into `run.tests` and the rows, in list order.
    tests: Annotated[list[int], Key("tests")]
    #: The index of the test with the shortest message, and then the shortest name.
    example: Annotated[int, Key("example")]
    #: For each `*` that masks part of `title`, the distinct texts that it stands for, most frequent first.
    values: Annotated[list[list[str]], Key("values")]

    def describe_values(self, max_count: int) -> list[str]:
        """Return a line such as `* = add, mul` for each mask in `title`, with at most `max_count` of its values."""
        lines = []
        for number, mask_values in enumerate(self.values, 1):
            label = MASK
            if len(self.values) > 1:
                label += str(number)
            shortened_values = [_shorten_value(value) for value in mask_values]
            lines.append(f"{label} = {format_name_list(shortened_values, max_count)}")
        return lines


def assign_group_ids(results: Iterable[tuple[Test, Result | None]], log_path: str) -> None:
    """Set `group_id` on each failure in `results`, which come from one process whose log is at `log_path`."""
    failures = [(test, result) for test, result in results if result and result.outcome in GROUPED_OUTCOMES]
    if not failures:
        return
    directory, file_name = os.path.split(os.path.realpath(log_path))
    read_log = cache(partial(_read_log, directory, file_name))
    for test, result in failures:
        result.group_id = _compute_group_id(extract_symptom(test, result.outcome, result, read_log))


def compute_case_group_id(result: Result) -> str:
    """Return the group id of `result`, the failure of one case of a JUnit or TAP report."""
    return _compute_group_id(extract_symptom(_CASE, result.outcome, result, str))


def group_failures(run: RunState) -> list[FailureGroup]:
    """Return the failure groups of `run`, largest first."""
    run_directory = os.path.realpath(run.directory)
    symptoms: dict[int, Symptom] = {}
    example_ranks: dict[int, tuple[int, int]] = {}
    indexes_by_id: dict[str, list[int]] = defaultdict(list)
    for index, test in enumerate(run.tests):
        verdict = run.get_verdict(test)
        if verdict.outcome not in GROUPED_OUTCOMES or verdict.repeats_cases:
            continue
        result = verdict.result
        symptoms[index] = extract_symptom(
            test, verdict.outcome, result, partial(_read_log, run_directory, result.log_path)
        )
        example_ranks[index] = len(result.message), len(test.name)
        group_id = result.group_id
        # An unattributed fault has a preset result, whose id would be that of the attempt it was copied from.
        if test.preset_result or not group_id:
            group_id = _compute_group_id(symptoms[index])
        indexes_by_id[group_id].append(index)

    groups = []
    for group_id, indexes in indexes_by_id.items():
        example_index = min(indexes, key=example_ranks.__getitem__)
        title, values = build_title(symptoms[example_index], Counter(symptoms[index].line for index in indexes))
        groups.append(FailureGroup(group_id, title, indexes, example_index, values))
    return sorted(groups, key=lambda group: (-len(group.tests), group.tests[0]))


def _shorten_value(value: str) -> str:
    """Return `value` truncated, and in parentheses if it contains the comma that separates values."""
    if len(value) > _MAX_VALUE_LENGTH:
        value = value[:_MAX_VALUE_LENGTH] + "..."
    if "," in value:
        return f"({value})"
    return value


def _read_log(directory: str, relative_path: str) -> str:
    if not relative_path:
        return ""
    return strip_line_prefixes(read_log_excerpt(directory, relative_path, _MAX_LOG_BYTES))


def _compute_group_id(failure: Symptom) -> str:
    """Return the id for `failure`. Lists hold these ids, so any change to the hashed key breaks users' lists."""
    key = (failure.id_category, failure.template.words, tuple(sorted(failure.dtypes)), failure.location)
    digest = hashlib.sha256(ascii(key).encode()).hexdigest()
    # The letter keeps a spreadsheet, and pandas, from reading an id as a number.
    return f"g{digest[:8]}"
