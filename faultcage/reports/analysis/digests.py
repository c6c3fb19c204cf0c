"""A cache, beside each journal, of what `history` needs from a run. It makes months of runs quick to read."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from faultcage.model.outcomes import Cause
from faultcage.model.schema import TRANSIENT, Key, get_schema
from faultcage.reports.evidence import OUTCOMES_BY_SEVERITY, get_list_name
from faultcage.results.journal import JOURNAL, read_run
from faultcage.results.store import list_run_directories
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.files import replace_file
from faultcage.util.limits import MAX_JOURNAL_LINE_BYTES

#: Two lines of JSON: the journal's size with the totals, then the test names by outcome.
DIGEST_FILE_NAME = ".digest-1.jsonl"
_TOTALS_LINE_INDEX = 0
_NAMES_LINE_INDEX = 1
#: A digest holds less than its journal, apart from its own keys and the escapes in test names.
_MAX_SIZE_RELATIVE_TO_JOURNAL = 6


@dataclass
class Digest:
    """The totals of one run. Its test names are read on demand."""

    run_directory: Annotated[Path, TRANSIENT]
    created: Annotated[float, Key("created")]
    list_name: Annotated[str, Key("list")]
    runtime: Annotated[str, Key("runtime")]
    backend: Annotated[str, Key("backend")]
    partial_reason: Annotated[str, Key("partial")]
    outcome_counts: Annotated[dict[str, int], Key("counts")]
    #: For a run that has no directory to read them from.
    names_by_outcome: Annotated[dict[str, list[str]] | None, TRANSIENT] = None

    @property
    def trend_key(self) -> tuple[str, bool, str]:
        """Equal for the runs of one trend. A list that gains Python or shell tests stays in its trend."""
        return self.list_name, "embedded" in self.runtime.split("+"), self.backend

    def iterate_outcomes(self) -> Iterator[tuple[str, str]]:
        """Yield each test's name and outcome. The most severe are last, because a stress run repeats its tests.

        An order-dependent test is yielded once more at the end, with that cause in place of an outcome.
        """
        names_by_outcome = self.names_by_outcome or _read_digest_line(self.run_directory, _NAMES_LINE_INDEX)
        for outcome in (*reversed(OUTCOMES_BY_SEVERITY), Cause.ORDER_DEPENDENT):
            for name in names_by_outcome.get(outcome, ()):
                yield name, outcome


def read_digests(results_directory: Path) -> tuple[list[Digest], list[str]]:
    """Return the digests of the runs in `results_directory`, oldest first, and an error for each unreadable run."""
    digests = {}
    error_messages = []
    for run_directory in reversed(list_run_directories(results_directory)):
        try:
            totals = _read_digest_line(run_directory, _TOTALS_LINE_INDEX)
        except (SetupError, OSError) as error:
            error_messages.append(str(error))
            continue
        digest = Digest(run_directory, *(totals[key] for key in get_schema(Digest)))
        # A copied run directory, or the same shards merged twice, is still one run.
        identity = (digest.created, digest.trend_key, digest.partial_reason, *sorted(digest.outcome_counts.items()))
        digests[identity] = digest
    return sorted(digests.values(), key=lambda digest: digest.created), error_messages


def build_digest(run: RunState) -> Digest:
    """Return the digest of `run` without storing it."""
    totals, names_by_outcome = _compute_digest(run)
    digest = Digest(run.directory, *(totals[key] for key in get_schema(Digest)))
    digest.names_by_outcome = names_by_outcome
    return digest


def _read_digest_line(run_directory: Path, line_index: int) -> dict[str, Any]:
    """Return line `line_index` of the digest in `run_directory`. Rebuild the digest if it is stale or invalid."""
    # A journal only grows, so its size identifies its content. A copy between CI jobs changes its modification time.
    journal_size = (run_directory / JOURNAL).stat().st_size
    digest_path = run_directory / DIGEST_FILE_NAME
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        return _read_cached_line(digest_path, journal_size, line_index)
    totals, names_by_outcome = _compute_digest(read_run(run_directory))
    with contextlib.suppress(OSError):  # a read-only run directory is only slower
        replace_file(digest_path, f"{json.dumps([journal_size, totals])}\n{json.dumps(names_by_outcome)}\n".encode())
    return (totals, names_by_outcome)[line_index]


def _read_cached_line(path: Path, journal_size: int, line_index: int) -> dict[str, Any]:
    """Return line `line_index` of `path`. Raise ValueError unless it is a digest of a journal of `journal_size`."""
    max_line_bytes = min(_MAX_SIZE_RELATIVE_TO_JOURNAL * journal_size, MAX_JOURNAL_LINE_BYTES)
    with path.open("rb") as file:
        # A line that is cut off at the limit is not valid JSON.
        digested_size, totals = json.loads(file.readline(max_line_bytes))
        if digested_size != journal_size or set(totals) != set(get_schema(Digest)):
            raise ValueError(f"{path} does not describe a journal of {journal_size} bytes")
        if line_index == _TOTALS_LINE_INDEX:
            return dict(totals)
        return dict(json.loads(file.readline(max_line_bytes)))


def _compute_digest(run: RunState) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Return the totals of `run`, and its test names by outcome."""
    names_by_outcome: dict[str, list[str]] = {}
    order_dependent_names = []
    for test in run.tests:
        verdict = run.get_verdict(test)
        names_by_outcome.setdefault(verdict.outcome.value, []).append(test.name)
        if verdict.result.cause is Cause.ORDER_DEPENDENT:
            order_dependent_names.append(test.name)
    partial_reason = run.partial_reason
    if not run.tests and not partial_reason:
        partial_reason = "no tests"
    totals = {
        "created": run.header.created,
        "list": get_list_name(run.header),
        "runtime": run.runtime,
        "backend": run.backend,
        "partial": partial_reason,
        "counts": {outcome: len(names) for outcome, names in names_by_outcome.items()},
    }
    return totals, names_by_outcome | {Cause.ORDER_DEPENDENT.value: order_dependent_names}
