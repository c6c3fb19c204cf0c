"""The results of `bisect order` and `bisect commits`, as text and as JSON data."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from faultcage.flaky.bisection_result import BisectionResult, BisectionStatus
from faultcage.flaky.commits import CommitBisection
from faultcage.flaky.investigation import JsonObject
from faultcage.flaky.order import OrderBisection, describe_isolation
from faultcage.flaky.order_search import EMPTY_SUBSET, OrderSearch, Subset
from faultcage.flaky.order_sequences import CandidateSequence
from faultcage.flaky.report_formatting import (
    MAX_LISTED_ITEMS,
    format_failure_rate,
    format_reproduction_command,
    format_resume_hint,
    format_sample_message,
)
from faultcage.model.settings import get_default
from faultcage.util.text import format_name_list, format_relative_path

#: A reproduction command allows enough runs for this many expected failures, and at least the minimum.
_EXPECTED_REPRODUCTION_FAILURES = 10
_MIN_REPRODUCTION_RUNS = 20


def format_order_report(bisection: OrderBisection, program: str) -> Iterator[str]:
    """Yield the report of `bisection`, with commands that call `program`."""
    if not (bisection.search and bisection.sequence):
        return
    match bisection.result.status:
        case BisectionStatus.FOUND:
            yield from _format_order_causes(bisection, bisection.search, bisection.sequence, program)
        case BisectionStatus.NO_DIFFERENCE:
            yield from _format_order_independence(bisection, bisection.search)
        case BisectionStatus.STATE_PERSISTS:
            yield (
                f"No cause found: {bisection.target.name} passed alone at first, and now fails alone every time. "
                "State persists between sequences."
            )
            if bisection.investigation.parameters["reset"]:
                yield "Give a --reset command that clears it: this one does not."
            else:
                yield "Give a --reset command that clears it."
        case _:
            candidate_names = format_name_list(bisection.list_candidate_names(), 20)
            yield f"No cause is established after {bisection.run_count} runs. Candidates: {candidate_names}"
            yield format_resume_hint(bisection.investigation, program)


def build_order_json(bisection: OrderBisection, program: str) -> JsonObject:
    """Return the JSON output of `bisection`, with a command that calls `program`."""
    test_names = []
    candidates = []
    if bisection.sequence and bisection.search:
        test_names = bisection.sequence.test_names
        if bisection.result.status in (BisectionStatus.OUT_OF_BUDGET, BisectionStatus.INTERRUPTED):
            candidates = bisection.search.list_candidates()
    return _build_common_json(bisection, candidates, test_names) | {
        "list": bisection.reproduction_path and str(bisection.reproduction_path),
        "reproduce": _format_order_command(bisection, program),
    }


def format_commits_report(bisection: CommitBisection, program: str) -> Iterator[str]:
    """Yield the report of `bisection`, with commands that call `program`."""
    search = bisection.search
    commits = bisection.commits
    cost = f"{bisection.run_count} runs, {bisection.build_count} builds"
    match bisection.result.status:
        case BisectionStatus.FOUND:
            (commit,) = bisection.result.cause_indexes
            counts_without, counts_with = search.split_counts(commit)
            confidence = _format_confidence(bisection.result)
            yield f"The failure rate rose at {commits.hashes[commit]} (confidence {confidence}, {cost})."
            yield f"    {commits.subjects[commit]}"
            yield f"    without it: {format_failure_rate(counts_without, bisection.confidence)}"
            yield f"    with it: {format_failure_rate(counts_with, bisection.confidence)}"
        case BisectionStatus.NO_DIFFERENCE:
            yield f"No cause found: the test fails no more often at the bad end than at the good one ({cost})."
            for end_name, commit in (("bad", search.bad_commit), ("good", search.good_commit)):
                if search.counts[commit].runs:
                    failure_rate = format_failure_rate(search.counts[commit], bisection.confidence)
                    yield f"    {end_name}, {commits.format_commit(commit)}: {failure_rate}"
            yield "If the ends should differ, check that the test runs the output of --build, not an installed copy."
        case BisectionStatus.UNTESTABLE:
            yield f"No cause is established, since the deciding commits cannot be tested ({cost}). Candidates:"
            yield from _format_commit_candidates(bisection)
        case _:
            yield f"No cause is established ({cost}). Candidates:"
            yield from _format_commit_candidates(bisection)
            yield format_resume_hint(bisection.investigation, program)
    if search.good_commit not in (0, search.bad_commit):
        oldest_commit = commits.format_commit(search.good_commit)
        yield f"--good cannot be tested, so nothing older than {oldest_commit} was searched."


def build_commits_json(bisection: CommitBisection) -> JsonObject:
    """Return the JSON output of `bisection`."""
    hashes = bisection.commits.hashes
    return _build_common_json(bisection, _list_commit_candidates(bisection), hashes) | {
        "builds": bisection.build_count,
        "untestable": {hashes[commit]: reason for commit, reason in bisection.untestable_reasons.items()},
    }


def _format_order_causes(
    bisection: OrderBisection, search: OrderSearch, sequence: CandidateSequence, program: str
) -> Iterator[str]:
    """Yield the tests of `sequence` that `search` found to cause the failure, and how to reproduce it."""
    result = bisection.result
    cause_names = " and ".join(sequence.test_names[index] for index in result.cause_indexes)
    confidence = _format_confidence(result)
    yield f"{bisection.target.name} fails after {cause_names} (confidence {confidence}, {bisection.run_count} runs)."
    failure_rate = format_failure_rate(search.counts[Subset.from_indexes(result.cause_indexes)], bisection.confidence)
    yield f"    in that order, {describe_isolation(sequence)}: {failure_rate}"
    yield f"    alone: {format_failure_rate(search.counts[EMPTY_SUBSET], bisection.confidence)}"
    if bisection.example_failure and bisection.reproduction_path:
        yield f"    {format_sample_message(bisection.example_failure)}"
        yield f"    log: {format_relative_path(Path(bisection.example_failure.log_path))}"
        yield f"    list: {format_relative_path(bisection.reproduction_path)}"
        yield f"    reproduce: {_format_order_command(bisection, program)}"


def _format_order_independence(bisection: OrderBisection, search: OrderSearch) -> Iterator[str]:
    """Yield the evidence of `search` that the earlier tests do not raise the target's failure rate."""
    counts_alone = search.counts[EMPTY_SUBSET]
    counts_after = search.counts[search.full_subset]
    if counts_alone.failures:
        conclusion = "fails as often alone"
    elif counts_after.failures:
        conclusion = "fails no more often after the earlier tests"
    else:
        conclusion = "did not fail"
    yield f"No cause found: {bisection.target.name} {conclusion} ({bisection.run_count} runs)."
    test_count = search.full_subset.prefix_length
    yield f"    after the {test_count} earlier tests: {format_failure_rate(counts_after, bisection.confidence)}"
    yield f"    alone: {format_failure_rate(counts_alone, bisection.confidence)}"
    if counts_alone.failures == counts_alone.runs:
        yield "If an earlier run may have left state behind, give a --reset command that clears it."


def _format_order_command(bisection: OrderBisection, program: str) -> str | None:
    """Return the command of `program` that reproduces the failure that `bisection` has explained, if any.

    It uses `stress`, since a plain run would rerun the failed test without its predecessors.
    """
    if not (bisection.example_failure and bisection.reproduction_path and bisection.sequence and bisection.search):
        return None
    investigation = bisection.investigation
    failures, runs = bisection.search.counts[Subset.from_indexes(bisection.result.cause_indexes)]
    max_runs = max(_MIN_REPRODUCTION_RUNS, _EXPECTED_REPRODUCTION_FAILURES * runs // failures)
    arguments = ["stress", "--in-order", "--until-failure", "--runs", str(max_runs)]
    overrides = {"list": format_relative_path(bisection.reproduction_path)}
    if bisection.sequence.uses_workers:
        arguments += ["--isolation", investigation.worker_isolation]
        overrides["isolation"] = get_default("isolation")  # so that the option is not printed twice
    if reset_command := investigation.parameters["reset"]:
        arguments += ["--reset", reset_command]
    command_prefix = f"{program} {shlex.join(arguments)}"
    return format_reproduction_command(
        investigation, bisection.target, bisection.example_failure, command_prefix, overrides
    )


def _list_commit_candidates(bisection: CommitBisection) -> list[tuple[int, float]]:
    if bisection.result.status is BisectionStatus.INTERRUPTED:
        return bisection.search.list_candidates()
    return bisection.result.candidates


def _format_commit_candidates(bisection: CommitBisection) -> Iterator[str]:
    candidates = _list_commit_candidates(bisection)
    for commit, probability in candidates[:MAX_LISTED_ITEMS]:
        line = f"    {probability:4.0%} {bisection.commits.format_commit(commit)}"
        if commit in bisection.untestable_reasons:
            line += f" ({bisection.untestable_reasons[commit]})"
        yield line
    if len(candidates) > MAX_LISTED_ITEMS:
        yield f"    ... and {len(candidates) - MAX_LISTED_ITEMS} more"


def _build_common_json(
    bisection: OrderBisection | CommitBisection, candidates: list[tuple[int, float]], names: list[str]
) -> JsonObject:
    """Return the JSON keys of any `bisection` with `candidates`. `names` has the name of each test or commit."""
    result = bisection.result
    return {
        "culprits": [names[index] for index in result.cause_indexes],
        "confidence": result.confidence,
        "runs": bisection.run_count,
        "status": result.status,
        "candidates": [{"name": names[index], "chance": probability} for index, probability in candidates],
        "folder": str(bisection.investigation.run_directory),
    }


def _format_confidence(result: BisectionResult) -> str:
    """Return the confidence of `result` as a percentage. It is rounded down, and never shown as 100%."""
    return f"{min(int(result.confidence * 1000), 999) / 10}%"
