"""Formatting shared by all reports: outcomes, untrusted text, list names and log excerpts."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from faultcage.model.outcomes import Outcome
from faultcage.model.records import RunHeader
from faultcage.results.logs import read_log_excerpt
from faultcage.results.table import ResultTable
from faultcage.state.run_state import RunState

#: The most severe outcome is first.
OUTCOMES_BY_SEVERITY = (
    *(Outcome.GPU_FAULT, Outcome.CRASH, Outcome.TIMEOUT, Outcome.ERROR, Outcome.FAIL, Outcome.XPASS, Outcome.NOT_RUN),
    *(Outcome.FLAKY, Outcome.KNOWN_FAULT, Outcome.XFAIL, Outcome.NO_ASSERTS, Outcome.SKIP, Outcome.PASS),
)
SEVERITY_RANKS: dict[str, int] = {outcome: rank for rank, outcome in enumerate(OUTCOMES_BY_SEVERITY)}
_MAX_EXCERPT_BYTES = 32 * 2**10
_MIN_EXCERPT_BYTES = 2**10
_MAX_TOTAL_EXCERPT_BYTES = 6 * 2**20
#: Characters that XML forbids, that UTF-8 cannot encode, or that reorder or hide the text around them.
_UNSAFE_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def format_properties(properties: Mapping[str, object] | None) -> list[tuple[str, str]]:
    """Return the name and the value of each of a test's `properties` as printable text."""
    texts = []
    for name, value in (properties or {}).items():
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False)
        texts.append((escape_control_characters(name), escape_control_characters(value)))
    return texts


def escape_control_characters(text: str) -> str:
    """Replace each control character in `text`, except line feeds and tabs, with its escape sequence."""
    if text.isprintable():
        return text
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def truncate_text(text: str, max_length: int) -> str:
    """Shorten `text` to at most `max_length` characters, which then end in an ellipsis."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length - 3]}..."


def format_outcome_with_cause(outcome: str, cause: str) -> str:
    """Return `outcome`, followed by `cause` in parentheses unless that is empty."""
    if cause:
        return f"{outcome} ({cause})"
    return outcome


def get_list_name(header: RunHeader) -> str:
    """Return a name for the paths and lists in `header` that is the same in every checkout."""
    list_names = [_shorten_list_path(Path(path), header.cwd) for path in header.lists]
    return " + ".join([*sorted(header.settings.paths), *list_names])


def _shorten_list_path(path: Path, cwd: str) -> str:
    if path.parent.name == "testlists" and path.suffix == ".txt":
        return path.stem
    if path.is_relative_to(cwd):
        return str(path.relative_to(cwd))
    return path.name


def read_log_excerpts(run: RunState, table: ResultTable) -> dict[int, str]:
    """Return the start and end of the log of each failure in `table`, by row index.

    The failures share one size budget. The groups' examples are read first, and then the most severe failures.
    """
    rows = table.rows
    example_indexes = {group.example for group in table.groups}
    results = {index: run.get_verdict(run.tests[index]).result for group in table.groups for index in group.tests}
    failure_indexes = [index for index, result in results.items() if result.details or result.log_path]
    failure_indexes.sort(key=lambda index: (index not in example_indexes, SEVERITY_RANKS[rows[index].outcome]))
    equal_share_bytes = _MAX_TOTAL_EXCERPT_BYTES // max(len(failure_indexes), 1)
    excerpt_bytes = max(_MIN_EXCERPT_BYTES, min(_MAX_EXCERPT_BYTES, equal_share_bytes))

    run_directory = os.path.realpath(run.directory)
    excerpts = {}
    remaining_bytes = _MAX_TOTAL_EXCERPT_BYTES
    for index in failure_indexes:
        if remaining_bytes <= 0:
            break
        excerpt = results[index].details or read_log_excerpt(run_directory, rows[index].log, excerpt_bytes)
        excerpts[index] = escape_control_characters(excerpt)
        remaining_bytes -= len(excerpts[index])
    return excerpts
