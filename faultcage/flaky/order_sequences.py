"""Choosing the target of `bisect order`, and the sequences of earlier tests to search, from a list and stored runs."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from faultcage.flaky.investigation import Investigation, JsonObject
from faultcage.flaky.sampling import Sampler
from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import RerunReason, Test
from faultcage.model.schema import Key, get_field
from faultcage.model.settings import Trait, list_options_with_trait
from faultcage.plan.project import find_project
from faultcage.results.journal import read_header, read_run
from faultcage.results.store import list_run_directories
from faultcage.results.stored_secrets import restore_secrets
from faultcage.state.attempts import Attempt
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError

LIST_SOURCE = "the list"


@dataclass
class CandidateSequence:
    """A sequence of tests that may cause the target's failure."""

    test_names: Annotated[list[str], Key("names")]
    #: The tests share a process if they can.
    uses_workers: Annotated[bool, Key("bundled")]
    #: Where the order comes from: `LIST_SOURCE`, or a run.
    source: Annotated[str, Key("source")]
    #: None if the investigation chooses the seeds.
    seed: Annotated[int | None, Key("seed")] = None


def read_latest_run_options(results_directory: Path, select_target: bool) -> JsonObject:
    """Return the options that select the tests and the interpreters of the latest run in `results_directory`.

    With `select_target`, they also name the first test that the run found to be order-dependent.
    """
    run_directory = _find_latest_run(results_directory)
    if run_directory is None:
        return {}
    header = read_header(run_directory)
    if Path(header.cwd) != find_project().root:
        raise SetupError(f"The latest run's paths are relative to {header.cwd}. Run the command there, or give --list.")
    programs = {name: get_field(header.settings, name) for name in list_options_with_trait(Trait.PROGRAM)}
    options = restore_secrets(programs, header.lists) | {"list": tuple(header.lists), "paths": header.settings.paths}
    if select_target:
        options["tests"] = (_find_order_dependent_test(read_run(run_directory)).name,)
    return options


def build_list_sequences(
    investigation: Investigation, sampler: Sampler, predecessors: list[Test], target: Test
) -> list[CandidateSequence]:
    """Return the `predecessors` of `target` in the list, with workers and then without, as `--isolation` allows."""
    if not predecessors:
        return []
    workers_requested = investigation.parameters["bundled"]
    if workers_requested is None and investigation.settings.isolation == "cold":
        workers_requested = False  # inherited, or implied by --wrap or --sanitize
    process_groups = sampler.group_by_process([*predecessors, target], use_workers=True)
    can_share_process = any(len(indexes) > 1 for indexes in process_groups)
    test_names = [test.name for test in predecessors]
    sequences = []
    if can_share_process and workers_requested is not False:
        sequences.append(CandidateSequence(test_names, uses_workers=True, source=LIST_SOURCE))
    if not (can_share_process and workers_requested):
        sequences.append(CandidateSequence(test_names, uses_workers=False, source=LIST_SOURCE))
    return sequences


def read_stored_sequence(
    investigation: Investigation, target: Test, runnable_names: Collection[str]
) -> CandidateSequence | None:
    """Return the tests among `runnable_names` that ran before `target` when it failed in the list's latest run.

    If it failed in a worker, these are its predecessors in that worker.
    """
    run_directory = _find_latest_run(investigation.run_directory.parent, investigation.header.list_path)
    if run_directory is None:
        return None
    run = read_run(run_directory)
    failure = _find_first_failure(run, target.name)
    if failure is None or investigation.parameters["bundled"] not in (None, failure.has_predecessors):
        return None
    test_names: dict[str, None] = {}
    for attempt in run.attempts.values():
        is_relevant = attempt.process_key == failure.process_key or not failure.has_predecessors
        name = run.planned_tests[attempt.start.test_index].name
        if is_relevant and attempt.start.id < failure.start.id and name in runnable_names and name != target.name:
            test_names[name] = None
    if not test_names:
        return None
    sequence = CandidateSequence(list(test_names), failure.has_predecessors, f"run {run_directory.name}")
    if investigation.parameters["seed"] is None:
        sequence.seed = run.planned_tests[failure.start.test_index].seed
    return sequence


def _find_latest_run(results_directory: Path, list_path: str | None = None) -> Path | None:
    """Return the newest run in `results_directory` that is no investigation, and has `list_path` if that is given."""
    for run_directory in list_run_directories(results_directory):
        header = read_header(run_directory)
        if list_path in (None, header.list_path) and not header.is_investigation:
            return run_directory
    return None


def _find_order_dependent_test(run: RunState) -> Test:
    """Return the first test of `run` that is flaky with the cause `order_dependent`, or raise SetupError."""
    for test in run.planned_tests:
        verdict = run.get_verdict(test)
        if verdict.outcome is Outcome.FLAKY and verdict.result.cause is Cause.ORDER_DEPENDENT:
            return test
    raise SetupError(
        f"The latest run, {run.directory.name}, has no test with the cause order_dependent. "
        "Name a test, as in: runtests bisect order tests/a.py::test_add"
    )


def _find_first_failure(run: RunState, test_name: str) -> Attempt | None:
    """Return the first attempt of `test_name` in `run` that failed for another reason than a lost host or device."""
    for attempt in run.attempts.values():
        is_failure = attempt.failed and attempt.rerun_reason in (None, RerunReason.WORKER_DIED)
        if is_failure and run.planned_tests[attempt.start.test_index].name == test_name:
            return attempt
    return None
