"""The output of `operators`, and the summary's lines about operators."""

from collections import Counter
from collections.abc import Iterator

from faultcage.model.operators import OperatorStatus
from faultcage.model.outcomes import Cause, Outcome
from faultcage.reports.analysis.operators import OperatorEntry
from faultcage.results.rows import ResultRow
from faultcage.util.text import format_count, format_name_list, make_printable

_MAX_EXAMPLE_TESTS = 3
_STATUS_DESCRIPTIONS = {
    OperatorStatus.MISSING: "missing",
    OperatorStatus.UNSUPPORTED_DTYPE: "with an unsupported dtype",
    OperatorStatus.CPU_FALLBACK: "with a CPU fallback",
}


def format_operator_counts(entries: list[OperatorEntry]) -> str:
    """Count `entries` by status, as in "3 operators: 2 missing, 1 with a CPU fallback"."""
    counts = Counter(entry.status for entry in entries)
    clauses = [f"{counts[status]} {text}" for status, text in _STATUS_DESCRIPTIONS.items() if counts[status]]
    return f"{format_count(len({entry.name for entry in entries}), 'operator')}: {', '.join(clauses)}"


def format_operators(entries: list[OperatorEntry]) -> str:
    """List each of `entries` with its status and its first tests."""
    if not entries:
        return "No test shows a missing operator, an unsupported dtype or a CPU fallback."
    lines = [format_operator_counts(entries), ""]
    for entry in entries:
        lines.append(f"{format_count(len(entry.test_names), 'test')}: {entry.name}, {entry.describe_status()}")
        lines.append(f"    {format_name_list(list(entry.test_names.values()), _MAX_EXAMPLE_TESTS)}")
    return "\n".join(map(make_printable, lines))


def describe_fallback_passes(rows: list[ResultRow]) -> Iterator[str]:
    """Yield a sentence that counts the passes in `rows` that had a CPU fallback, if there are any."""
    passes = [row for row in rows if row.outcome == Outcome.PASS]
    if fallback_count := sum(row.cause == Cause.CPU_FALLBACK for row in passes):
        yield f"{fallback_count} of {format_count(len(passes), 'passing test')} fell back to the CPU."
