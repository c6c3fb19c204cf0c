"""A porter's work list: the operators that are missing, lack a dtype or fall back to the CPU, with their tests."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from faultcage.devices.signatures import Signatures
from faultcage.diagnostics.operators import BLOCKED_OUTCOMES, find_operators
from faultcage.model.operators import OperatorFinding, OperatorStatus
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result, Test
from faultcage.results.logs import read_log_excerpt
from faultcage.state.run_state import RunState

if TYPE_CHECKING:
    import pandas

_MAX_LOG_BYTES = 2**20
_COLUMNS = ["name", "status", "dtypes", "tests"]


@dataclass
class OperatorEntry:
    """One operator with one status."""

    name: str
    status: OperatorStatus
    dtypes: set[str] = field(default_factory=set)
    #: The name of each test by its index, in list order.
    test_names: dict[int, str] = field(default_factory=dict)

    def to_mapping(self) -> dict[str, Any]:
        """Return the entry as the JSON output and the DataFrame give it."""
        values = (self.name, self.status.value, sorted(self.dtypes), list(self.test_names.values()))
        return dict(zip(_COLUMNS, values, strict=True))

    def describe_status(self) -> str:
        """Return the status, followed by the dtypes if there are any."""
        if self.dtypes:
            return f"{self.status} ({', '.join(sorted(self.dtypes))})"
        return self.status.value


def build_operator_entries(run: RunState) -> list[OperatorEntry]:
    """Return the operators that the tests of `run` lack, those with the most tests first."""
    reader = _FindingReader(run)
    entries: dict[tuple[str, OperatorStatus], OperatorEntry] = {}
    for test in run.planned_tests:
        for finding in reader.iterate_test_findings(test):
            entry = entries.setdefault((finding.name, finding.status), OperatorEntry(finding.name, finding.status))
            entry.test_names[test.index] = test.name
            if finding.dtype:
                entry.dtypes.add(finding.dtype)
    statuses = list(OperatorStatus)
    return sorted(entries.values(), key=lambda item: (-len(item.test_names), statuses.index(item.status), item.name))


def build_operator_frame(run: RunState) -> pandas.DataFrame:
    """Return the operators of `run` as a DataFrame, with the number of tests in `test_count`."""
    import pandas

    frame = pandas.DataFrame([entry.to_mapping() for entry in build_operator_entries(run)], columns=_COLUMNS)
    frame["test_count"] = frame["tests"].map(len).astype("int64")
    return frame


class _FindingReader:
    """Reads the findings of `run`. Where a result stores none, as before journal format 3, it searches the text."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._run_directory = str(run.directory.resolve())
        self._signatures = Signatures()
        results = filter(None, (attempt.result for attempt in run.attempts.values()))
        self._attempt_counts_by_log = Counter(result.log_path for result in results if result.operators is None)

    def iterate_test_findings(self, test: Test) -> Iterator[OperatorFinding]:
        """Yield the errors that explain the verdict of `test`, and the CPU fallbacks of all its attempts."""
        attempts = self._run.get_attempts(test)
        if attempts and all(attempt.result and attempt.result.operators == [] for attempt in attempts):
            return  # This is the usual case, and it needs no verdict.
        verdict = self._run.get_verdict(test)
        is_blocked = verdict.outcome in BLOCKED_OUTCOMES and not verdict.repeats_cases
        for finding in self._get_findings(verdict.result):
            if is_blocked or finding.status is OperatorStatus.CPU_FALLBACK:
                yield finding
        for attempt in attempts:
            if attempt.result and attempt.start is not verdict.start:
                findings = attempt.result.operators or ()
                yield from (finding for finding in findings if finding.status is OperatorStatus.CPU_FALLBACK)

    def _get_findings(self, result: Result) -> list[OperatorFinding]:
        if result.operators is not None:
            return result.operators
        if result.outcome in (Outcome.NOT_RUN, Outcome.KNOWN_FAULT):
            return []
        if result.details is not None and not result.message:
            return []
        if result.details is not None:
            return find_operators(result, result.details, self._signatures)
        log_text = ""
        # The log of a batch has the output of other tests too.
        if result.log_path and self._attempt_counts_by_log[result.log_path] <= 1:
            log_text = read_log_excerpt(self._run_directory, result.log_path, _MAX_LOG_BYTES)
        return find_operators(result, log_text, self._signatures)
