"""Merging of the runs of several shards into one run.

Each defect in the set of shards becomes a failing row of the merged run, so that every report shows it and resuming
the run cannot clear it.
"""

import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import (
    AttemptFinished,
    AttemptStarted,
    DeviceChange,
    Note,
    Plan,
    Record,
    RerunReason,
    Result,
    RunHeader,
    SessionEnded,
    Test,
    Versions,
)
from faultcage.model.schema import get_field
from faultcage.model.settings import Trait, format_long_option, list_options_with_trait
from faultcage.results.journal import JOURNAL, Journal, read_run
from faultcage.results.rows import build_rows
from faultcage.results.store import LOGS, create_run_directory, mark_latest
from faultcage.results.table import lacks_closing_checks, save_table
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.files import restrict_read_access
from faultcage.util.text import format_name_list

_BAD_MERGE = "bad merge"
_MAX_EXPECTED_START_SPREAD_HOURS = 12


def merge_runs(shard_directories: Iterable[Path], results_directory: Path, mixed_builds: bool = False) -> RunState:
    """Merge the runs in `shard_directories` into a new run in `results_directory`, and return it.

    With `mixed_builds`, shards that tested different builds get a note instead of failing the merge.
    """
    shards, defects = _select_shards(_read_shards(shard_directories))
    missing_shard_defects = _describe_missing_shards(shards)
    build_notes = []
    if differences := format_name_list(list(_describe_build_differences(shards)), 3):
        if mixed_builds:
            build_notes.append(f"The shards tested different builds: {differences}.")
        else:
            defects.append(f"the shards tested different builds: {differences}. To allow that, specify --mixed-builds")
    tests, partition_defects = _merge_tests(shards, missing_shard_defects, defects)
    all_defects = [*missing_shard_defects, *defects, *partition_defects]
    first_header = shards[0].header
    header = replace(
        first_header,
        created=min(shard.header.created for shard in shards),
        settings=replace(first_header.settings, shard=None),
        is_bad_merge=bool(all_defects),
    )
    defect_notes = [f"{_BAD_MERGE.capitalize()}: {defect}." for defect in all_defects]
    notes = [*defect_notes, *build_notes, *_generate_notes(shards)]
    return _save_merged_run(header, tests, shards, notes, results_directory)


def _get_shard_number(run: RunState) -> int:
    assert run.header.settings.shard
    return run.header.settings.shard[0]


def _get_shard_count(run: RunState) -> int:
    assert run.header.settings.shard
    return run.header.settings.shard[1]


def _format_shard(run: RunState) -> str:
    return f"shard {_get_shard_number(run)}/{_get_shard_count(run)}"


def _read_shards(directories: Iterable[Path]) -> list[RunState]:
    """Return the run in each of `directories`. Raise SetupError if one is not a shard."""
    runs: list[RunState] = []
    for directory in directories:
        run = read_run(directory)
        if not run.header.settings.shard:
            raise SetupError(f"{directory} is not a shard: it was run without --shard, or is itself a merge.")
        # Each shard stores every test name. Sharing equal copies avoids memory proportional to shards times tests.
        if runs and run.all_test_names == runs[0].all_test_names:
            run.all_test_names = runs[0].all_test_names
        if runs and run.header.list_text == runs[0].header.list_text:
            run.header.list_text = runs[0].header.list_text
        runs.append(run)
    return runs


def _find_selected_runtime(run: RunState) -> str:
    """Return the runtime that `run` selected for a framework that has several; empty if no test has a choice."""
    for test in run.planned_tests:
        # If a framework has only one runtime, the runtime has the framework's name.
        if test.runtime != test.kind and not test.preset_result:
            return test.runtime
    return ""


def _collect_configurations(runs: list[RunState]) -> list[dict[str, Hashable]]:
    """Return, for each of `runs`, the properties that must be equal across shards, keyed by their description."""
    runtimes = [_find_selected_runtime(run) for run in runs]
    runtime_counts = Counter(runtime for runtime in runtimes if runtime)
    majority_runtime = max(runtime_counts, key=runtime_counts.__getitem__, default="")
    # Shards share their test names and list text, so each distinct value is converted once.
    name_lists_by_id = {id(run.all_test_names): run.all_test_names for run in runs}
    name_sets_by_id = {object_id: frozenset(names) for object_id, names in name_lists_by_id.items()}
    lines_by_text = {text: tuple(text.splitlines()) for text in {run.header.list_text for run in runs}}
    return [
        {
            "number of shards": _get_shard_count(run),
            "list": lines_by_text[run.header.list_text],
            "backend": run.backend,
            "runtime": runtime or majority_runtime,
            "--known-faults": run.header.settings.known_faults,
            "--sanitize": run.header.settings.sanitize and run.header.settings.sanitizer_tool,
            "--wrap": run.header.settings.wrap,
            "set of tests": name_sets_by_id[id(run.all_test_names)],
        }
        for run, runtime in zip(runs, runtimes, strict=True)
    ]


def _select_shards(runs: list[RunState]) -> tuple[list[RunState], list[str]]:
    """Return the newest compatible run for each shard number in ascending order, and the defects in `runs`."""
    planned_runs = [run for run in runs if run.is_planned]
    if not planned_runs:
        raise SetupError("Every shard stopped before its tests were discovered, so there is nothing to merge.")
    defects = [f"{_format_shard(run)} stopped before its tests were discovered" for run in runs if not run.is_planned]
    defects += [f"in {_format_shard(run)}, {run.describe_damage()}" for run in runs if run.damaged_line_numbers]
    compatible_runs, configuration_defects = _select_compatible_runs(planned_runs)
    defects += configuration_defects

    runs_by_number = defaultdict(list)
    for run in compatible_runs:
        runs_by_number[_get_shard_number(run)].append(run)
    shards = []
    for _, duplicates in sorted(runs_by_number.items()):
        shard = max(duplicates, key=lambda run: run.header.created)
        shards.append(shard)
        # A shard with unrun tests needs no defect: those rows fail the merge, and resuming it also runs the checks.
        if lacks_closing_checks(shard, build_rows(shard)):
            defects.append(f"{_format_shard(shard)} stopped before its last probes and reruns, and must be resumed")
        if len(duplicates) > 1:
            names = format_name_list([run.directory.name for run in duplicates])
            defects.append(f"{_format_shard(shard)} is repeated ({names}), and only the newest is shown")
    return shards, defects


def _select_compatible_runs(runs: list[RunState]) -> tuple[list[RunState], list[str]]:
    """Return the `runs` that have the most common configuration, and a defect for each of the others."""
    configurations = _collect_configurations(runs)
    configuration_counts = Counter(tuple(configuration.items()) for configuration in configurations)
    majority_items, _ = configuration_counts.most_common(1)[0]
    compatible_runs = []
    defects = []
    for run, configuration in zip(runs, configurations, strict=True):
        differing_names = [name for name, value in majority_items if configuration[name] != value]
        if differing_names:
            defects.append(
                f"{_format_shard(run)} ({run.directory.name}) is left out, "
                f"since its {differing_names[0]} differs from the others'"
            )
        else:
            compatible_runs.append(run)
    return compatible_runs, defects


def _describe_build_differences(shards: list[RunState]) -> Iterator[str]:
    """Yield a message for each build component that differs between `shards`, or between one shard's sessions."""
    shard_labels: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for shard in shards:
        # The GPU driver's version is a property of the host, and hosts may differ.
        framework_versions = {name: version for name, version in shard.versions.items() if name != "driver"}
        for components in (*(build.parts for build in shard.builds), framework_versions):
            for name, value in components.items():
                shard_labels[name].setdefault(value, _format_shard(shard))
    for name, labels_by_value in shard_labels.items():
        if len(labels_by_value) > 1:
            first, second, *_ = (f"{value} in {label}" for value, label in labels_by_value.items())
            yield f"{name} is {first} but {second}"


def _describe_missing_shards(shards: list[RunState]) -> list[str]:
    """Return a message for each range of shard numbers that `shards`, which are sorted, do not include."""
    count = _get_shard_count(shards[0])
    messages = []
    for previous_number, next_number in pairwise([0, *map(_get_shard_number, shards), count + 1]):
        first_missing = previous_number + 1
        last_missing = next_number - 1
        if first_missing == last_missing:
            messages.append(f"shard {first_missing}/{count} is missing")
        elif first_missing < last_missing:
            messages.append(f"shards {first_missing}/{count} to {last_missing}/{count} are missing")
    return messages


def _merge_tests(
    shards: list[RunState], missing_shard_defects: list[str], other_defects: list[str]
) -> tuple[list[Test], list[str]]:
    """Return the tests of `shards` in list order, and a defect if the shards do not partition the tests.

    A test that no shard has gets a `not_run` placeholder. A defect gets an `error` placeholder, unless it is a missing
    shard that a `not_run` placeholder already reports.
    """
    tests_by_name = {test.name: test for shard in shards for test in shard.planned_tests}
    all_test_names = dict.fromkeys(shards[0].all_test_names) | dict.fromkeys(tests_by_name)
    has_missing_tests = len(all_test_names) > len(tests_by_name)
    has_duplicate_tests = len(tests_by_name) < sum(len(shard.planned_tests) for shard in shards)
    partition_defects = []
    if has_duplicate_tests or (has_missing_tests and not missing_shard_defects):
        partition_defects.append("the shards do not hold each test once")
    runtime = next((test.runtime for test in tests_by_name.values()), "shell")

    def create_placeholder(name: str, outcome: Outcome, defect: str) -> Test:
        result = Result(outcome, Cause.BAD_MERGE, f"{_BAD_MERGE}: {defect}")
        return Test(name, "", "", runtime=runtime, preset_result=result)

    missing_test_reason = format_name_list(missing_shard_defects or partition_defects, 3)
    tests = [
        tests_by_name.get(name) or create_placeholder(name, Outcome.NOT_RUN, missing_test_reason)
        for name in all_test_names
    ]
    unreported_defects = [*other_defects, *partition_defects]
    if not has_missing_tests:
        unreported_defects += missing_shard_defects
    for number, defect in enumerate(unreported_defects, 1):
        tests.append(create_placeholder(f"({_BAD_MERGE} {number})", Outcome.ERROR, defect))
    return tests, partition_defects


def _generate_notes(shards: list[RunState]) -> Iterator[str]:
    """Yield the notes about `shards` that do not fail the merge, followed by the shards' own notes."""
    sources = [f"{_format_shard(shard)} ({shard.directory.name})" for shard in shards]
    yield f"Merged from {format_name_list(sources)}."
    for name in list_options_with_trait(Trait.COMPARED_BY_MERGE):
        values = {str(get_field(shard.header.settings, name)) for shard in shards}
        if len(values) > 1:
            yield f"The shards differ in {format_long_option(name)}: {format_name_list(sorted(values))}."
    # No `Build` record reflects a rebuilt library that is loaded at run time and keeps its version.
    start_times = [shard.header.created for shard in shards]
    spread_hours = (max(start_times) - min(start_times)) / 3600
    if spread_hours > _MAX_EXPECTED_START_SPREAD_HOURS:
        yield f"The shards started {spread_hours:.0f} hours apart: check that they tested the same build."
    yield from dict.fromkeys(note for shard in shards for note in shard.notes)


def _save_merged_run(
    header: RunHeader, tests: list[Test], shards: list[RunState], notes: list[str], results_directory: Path
) -> RunState:
    """Write the merged run to a new directory in `results_directory`, which is removed if that fails."""
    for shard in shards:
        _relocate_log_paths(shard)
    run_directory = create_run_directory(results_directory.absolute())
    try:
        restrict_read_access(run_directory, *(shard.directory / JOURNAL for shard in shards))
        with closing(Journal.create(run_directory, header)) as journal:
            _write_merged_records(journal, tests, shards, notes)
        save_table(journal.run)
    except BaseException:
        shutil.rmtree(run_directory, ignore_errors=True)
        raise
    mark_latest(run_directory)
    return journal.run


def _write_merged_records(journal: Journal, tests: list[Test], shards: list[RunState], notes: list[str]) -> None:
    """Write the plan of `tests`, the `notes` and the records of `shards` to `journal`, and copy the shards' logs."""
    sessions = [session for shard in shards for session in shard.sessions]
    for session in sorted(sessions, key=lambda session: session.time):
        journal.write_records(session)
    # Applying the plan updates the index of each shard's `Test` objects, which maps their attempts to the new rows.
    journal.write_records(Plan(tests, narrowed_by=max(shard.narrowed_by for shard in shards)))
    for note in notes:
        journal.write_records(Note(note))
    for shard in shards:
        if (shard.directory / LOGS).is_dir():
            _copy_logs(shard.directory / LOGS, journal.run.directory / _get_log_directory(shard))
        else:
            journal.write_records(Note(f"The directory of {_format_shard(shard)} has no logs."))
        for record in _renumber_records(shard, tests, journal.run):
            journal.write_records(record)
    journal.write_records(SessionEnded(time.time()))
    journal.sync_to_disk()


def _copy_logs(source_directory: Path, target_directory: Path) -> None:
    """Hard-link or copy the regular files under `source_directory` to the new `target_directory`."""
    target_directory.mkdir(target_directory.parent.stat().st_mode & 0o777)
    for entry in os.scandir(source_directory):
        if entry.is_dir(follow_symlinks=False):
            _copy_logs(Path(entry.path), target_directory / entry.name)
        elif entry.is_file(follow_symlinks=False):
            target_path = os.path.join(target_directory, entry.name)
            try:
                os.link(entry.path, target_path)
            except OSError:  # the file is on another file system, or another user owns it
                shutil.copy(entry.path, target_path)


def _get_log_directory(shard: RunState) -> str:
    """Return the directory for the logs of `shard`, relative to the merged run."""
    return f"{LOGS}/shard-{_get_shard_number(shard)}"


def _relocate_log_paths(shard: RunState) -> None:
    """Update each log path in `shard` to that of the log's copy in the merged run."""
    records: list[AttemptStarted | Result | None] = [test.preset_result for test in shard.planned_tests]
    for attempt in shard.attempts.values():
        records += attempt.start, attempt.result
    records += [fault.result for fault in shard.faults.values()]
    log_directory = _get_log_directory(shard)
    for record in filter(None, records):
        if record.log_path.startswith(f"{LOGS}/"):
            record.log_path = log_directory + record.log_path.removeprefix(LOGS)
        else:
            record.log_path = ""


def _renumber_records(shard: RunState, tests: list[Test], merged_run: RunState) -> Iterator[Record]:
    """Yield the records of `shard`, with ids that follow those in `merged_run` and indexes into `tests`.

    The caller must apply each record to `merged_run` before it requests the next.
    """
    attempt_id_offset = max(merged_run.attempts, default=0)
    fault_id_offset = max(merged_run.faults, default=0)

    def offset_attempt_id(attempt_id: int | None) -> int | None:
        return attempt_id and attempt_id + attempt_id_offset

    yield Versions(shard.versions)
    # Replaying the shard has already copied each build's variables to its session.
    for build in shard.builds:
        yield replace(build, variables=None)
    for event in shard.device_events:
        # Replaying the faults recreates the device events of kernel log lines.
        if event.event is not DeviceChange.FAULT or not shard.faults:
            yield event
    for attempt in shard.attempts.values():
        start = attempt.start
        test = shard.planned_tests[start.test_index]
        if test.index >= len(tests) or tests[test.index] is not test:
            continue
        start.id += attempt_id_offset
        start.test_index = test.index
        start.bundle_id = offset_attempt_id(start.bundle_id)
        # An attempt without a finish would be attributed to a host crash if the merge were resumed on another host.
        interruption = AttemptFinished(
            0, start.time, Result(Outcome.NOT_RUN, log_path=start.log_path), RerunReason.INTERRUPTED
        )
        yield start
        yield replace(attempt.finish or interruption, id=start.id)
    for fault in shard.faults.values():
        candidate_ids = [attempt_id + attempt_id_offset for attempt_id in fault.candidate_ids]
        yield replace(
            fault,
            id=fault.id + fault_id_offset,
            candidate_ids=[attempt_id for attempt_id in candidate_ids if attempt_id in merged_run.attempts],
            attributed_attempt_id=offset_attempt_id(fault.attributed_attempt_id),
            primary_candidate_id=offset_attempt_id(fault.primary_candidate_id),
        )
