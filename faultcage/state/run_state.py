"""The state of a run, as replaying its journal gives it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from faultcage.model.outcomes import FAILING_OUTCOMES, FATAL_OUTCOMES, GPU_FAULT_CAUSES, Cause, Outcome
from faultcage.model.records import (
    AttemptFinished,
    AttemptStarted,
    Build,
    DeviceChange,
    DeviceEvent,
    Fault,
    FaultSource,
    FaultStatus,
    ForkDisabled,
    Note,
    Plan,
    ProbePassed,
    Record,
    RerunReason,
    Reservation,
    Result,
    RunDirectory,
    RunHeader,
    Session,
    SessionEnded,
    Test,
    TimedRecord,
    Versions,
    format_device_label,
)
from faultcage.state.attempts import Attempt
from faultcage.state.cases import CaseTable, CaseTest, build_case_table
from faultcage.state.verdicts import Verdict, compute_verdict, is_quarantined_failure
from faultcage.util.text import format_name_list

#: The kernel may log a fault this long after its process has exited.
KERNEL_LOG_DELAY_SECONDS = 0.6


class RunState:
    """All that is known about a run. Only `apply_records` and `add_damaged_line` change it."""

    def __init__(self, directory: RunDirectory, header: RunHeader) -> None:
        self.directory = directory
        self.header = header
        self.sessions: list[Session] = []
        self.is_planned = False
        self.planned_tests: list[Test] = []
        #: For a shard, the names of the tests of all shards.
        self.all_test_names: list[str] = []
        #: By id, in the order in which they started.
        self.attempts: dict[int, Attempt] = {}
        self.last_attempt_id = 0
        self.running_attempts: dict[int, Attempt] = {}
        #: The attempts that ended with a fatal outcome or found no device, by id.
        self.fatal_attempts: dict[int, Attempt] = {}
        #: The latest reservation of the last session for each host and slot.
        self.reservations: dict[tuple[str, int], Reservation] = {}
        self.faults: dict[int, Fault] = {}
        self.device_events: list[DeviceEvent] = []
        #: By host and device, the last time that its health was known, and that a probe created a context on it.
        self.healthy_at: dict[tuple[str, str], float] = {}
        self.fresh_context_at: dict[tuple[str, str], float] = {}
        self.probe_seconds = 0.0
        #: By host, the position up to which its kernel log has been read.
        self.kernel_log_positions: dict[str, str] = {}
        #: The files whose tests are no longer forked, each with the index of the test that showed the need.
        self.fork_disabled_files: dict[str, int] = {}
        self.last_time = 0.0
        self.notes: list[str] = []
        self.versions: dict[str, str] = {}
        self.builds: list[Build] = []
        self.narrowed_by = ""
        #: For a run that was read from another runner's JUnit XML, and has no directory: the names that gave it.
        self.junit_sources: list[str] = []
        #: The lines of the journal that replay could not apply, without a torn last line.
        self.damaged_line_numbers: list[int] = []
        #: When the last session ended normally; None if its driver is still running, or died.
        self.end_time: float | None = None
        self._is_complete = False
        self._attempts_by_test: defaultdict[int, list[Attempt]] = defaultdict(list)
        #: In the order in which they ended.
        self._finished_attempts_by_host: defaultdict[str, list[Attempt]] = defaultdict(list)
        self._cached_tests: list[Test] | None = None
        #: By the index of the entry, until one of its attempts changes.
        self._case_tables: dict[int, CaseTable] = {}

    # Updates

    def apply_records(self, *records: Record) -> None:
        """Update the state with `records`, in order. Raise LookupError if one refers to a missing record."""
        for record in records:
            self._apply_record(record)

    def add_damaged_line(self, line_number: int) -> None:
        """Fail the run, since the record on the journal's line `line_number` may have been a fault or a failure."""
        self.damaged_line_numbers.append(line_number)
        self._cached_tests = None

    def _apply_record(self, record: Record) -> None:
        self._cached_tests = None
        if isinstance(record, TimedRecord):
            self.last_time = max(self.last_time, record.time)
        match record:
            case AttemptStarted():
                self._apply_start(record)
            case AttemptFinished():
                self._apply_finish(record)
            case Reservation():
                self.reservations[record.host, record.slot] = record
            case ProbePassed():
                self.healthy_at[record.host, record.device] = record.time
                if not record.quick:
                    self.fresh_context_at[record.host, record.device] = record.time
                self.probe_seconds += record.seconds
            case Fault():
                self._apply_fault(record)
            case Plan():
                self._apply_plan(record)
            case Session():
                self.sessions.append(record)
                self.kernel_log_positions = dict(record.kernel_log_positions or {})
                self.reservations.clear()
                self.end_time = None
                self._is_complete = False
            case DeviceEvent():
                self.device_events.append(record)
                # Earlier attempts are not candidates for a later fault of this device.
                if record.event is DeviceChange.UNHEALTHY:
                    self.healthy_at[record.host, record.device] = record.time
                    self.fresh_context_at[record.host, record.device] = record.time
            case ForkDisabled():
                self.fork_disabled_files[record.file] = record.test_index
            case Note() if record.text not in self.notes:
                self.notes.append(record.text)
            case Versions():
                self.versions |= record.versions
            case Build():
                self.builds.append(record)
                if record.variables:
                    session = self.sessions[-1]
                    session.variables = record.variables | (session.variables or {})
            case SessionEnded():
                self.reservations.clear()
                self.end_time = record.time
                self._is_complete = record.complete

    def _apply_start(self, start: AttemptStarted) -> None:
        test = self.planned_tests[start.test_index]
        attempt = Attempt(start)
        self.attempts[start.id] = attempt
        self.running_attempts[start.id] = attempt
        self._attempts_by_test[test.index].append(attempt)
        self.last_attempt_id = max(self.last_attempt_id, start.id)

    def _apply_finish(self, finish: AttemptFinished) -> None:
        attempt = self.attempts[finish.id]
        attempt.finish = finish
        self._case_tables.pop(attempt.start.test_index, None)
        if self.running_attempts.pop(finish.id, None):
            self._finished_attempts_by_host[attempt.start.host].append(attempt)
        if finish.result.outcome in FATAL_OUTCOMES or finish.result.cause is Cause.NO_DEVICE:
            self.fatal_attempts[finish.id] = attempt

    def _apply_plan(self, plan: Plan) -> None:
        for index, test in enumerate(plan.tests, len(self.planned_tests)):
            test.index = index
        self.planned_tests += plan.tests
        self.all_test_names += plan.all_test_names
        self.is_planned = True
        self.narrowed_by = plan.narrowed_by or self.narrowed_by

    def _apply_fault(self, fault: Fault) -> None:
        for attempt in [self.attempts[attempt_id] for attempt_id in fault.candidate_ids]:
            attempt.faults = (*(other for other in attempt.faults if other.id != fault.id), fault)
            self._case_tables.pop(attempt.start.test_index, None)
        if fault.id not in self.faults and fault.source is FaultSource.KERNEL_LOG:
            self.kernel_log_positions[fault.host] = fault.kernel_log_position
            if fault.result.cause in GPU_FAULT_CAUSES and not fault.is_detail_line:
                lines = fault.result.kernel_log_lines
                self.device_events.append(DeviceEvent(fault.time, fault.host, fault.device, DeviceChange.FAULT, lines))
        self.faults[fault.id] = fault

    # The run as a whole

    @property
    def is_finished(self) -> bool:
        """Whether a resumed run would have nothing to do."""
        if not (self.is_planned and self._is_complete):
            return False
        return all(self.get_verdict(test).is_final for test in self.planned_tests)

    @property
    def partial_reason(self) -> str:
        """Why the run does not cover its whole list; empty if it does."""
        return ", ".join(filter(None, (self.header.partial_reason, self.narrowed_by)))

    @property
    def requires_a_pass(self) -> bool:
        """Whether the run fails if no test passes, as when a suite skips itself for lack of a device."""
        settings = self.header.settings
        return not (self.header.is_investigation or settings.tests or settings.failed_tests or settings.shard)

    @property
    def backend(self) -> str:
        return self.sessions[-1].backend if self.sessions else ""

    @property
    def device(self) -> str:
        devices = self.sessions[-1].devices if self.sessions else []
        return format_device_label(self.backend, devices)

    @property
    def runtime(self) -> str:
        return "+".join(sorted({test.runtime for test in self.planned_tests}))

    def describe_damage(self) -> str:
        """Return a message that names the first damaged line of the journal."""
        return f"line {self.damaged_line_numbers[0]} of the journal is damaged, and may have recorded a failure"

    # Tests and attempts

    @property
    def tests(self) -> list[Test]:
        """One test for each row: the planned tests, placeholders for unattributed faults and damage, then cases."""
        if self._cached_tests is None:
            placeholders = self._build_placeholder_tests()
            entries = (test for test in self.planned_tests if test.reports_cases)
            cases = [case for entry in entries for case in self._get_case_table(entry).cases]
            for index, case in enumerate(cases, len(self.planned_tests) + len(placeholders)):
                case.index = index
            self._cached_tests = self.planned_tests
            if placeholders or cases:
                self._cached_tests = [*self.planned_tests, *placeholders, *cases]
        return self._cached_tests

    def get_attempts(self, test: Test) -> list[Attempt]:
        """Return the attempts of `test`, in the order in which they started. A case has those of its entry."""
        if isinstance(test, CaseTest):
            test = test.entry
        return self._attempts_by_test.get(test.index, [])

    def get_verdict(self, test: Test) -> Verdict:
        """Return the verdict of `test` from its attempts so far."""
        if isinstance(test, CaseTest):
            return test.verdict
        if test.reports_cases:
            return self._get_case_table(test).entry_verdict
        return compute_verdict(test, self.get_attempts(test), self.header.settings.retries)

    def _get_case_table(self, entry: Test) -> CaseTable:
        if entry.index not in self._case_tables:
            retries = self.header.settings.retries
            self._case_tables[entry.index] = build_case_table(entry, self.get_attempts(entry), retries)
        return self._case_tables[entry.index]

    def has_failing_test(self) -> bool:
        """Return True if the verdict of some test, or an unattributed fault, fails the run."""
        for test in self.tests:
            verdict = self.get_verdict(test)
            if verdict.outcome in FAILING_OUTCOMES and not is_quarantined_failure(test, verdict):
                return True
        return False

    def get_affected_test_indexes(self, record: Record) -> list[int]:
        """Return the indexes of the tests whose verdicts `record` may have changed."""
        if isinstance(record, AttemptFinished):
            return [self.attempts[record.id].start.test_index]
        if isinstance(record, Fault):
            return [self.attempts[attempt_id].start.test_index for attempt_id in record.candidate_ids]
        return []

    def iterate_attempts_since(self, host: str, time: float) -> Iterator[Attempt]:
        """Yield the attempts that are running on `host` or ended there after `time`, the latest first."""
        yield from (attempt for attempt in reversed(self.running_attempts.values()) if attempt.start.host == host)
        finished_attempts = reversed(self._finished_attempts_by_host[host])
        yield from takewhile(lambda attempt: (attempt.end_time or 0) > time, finished_attempts)

    def _build_placeholder_tests(self) -> list[Test]:
        """Return a test with a preset result for each fault that needs a row, and for a damaged journal."""
        results = {f"(fault {number})": result for number, (_, result) in enumerate(self.iterate_fault_rows(), 1)}
        if self.damaged_line_numbers:
            results["(damaged journal)"] = Result(Outcome.ERROR, message=self.describe_damage())
        runtime = self.planned_tests[0].runtime if self.planned_tests else ""
        return [
            Test(name, "", "", runtime=runtime, preset_result=result, index=index)
            for index, (name, result) in enumerate(results.items(), len(self.planned_tests))
        ]

    # Faults that are attributed to no test

    def get_candidate_tests(self, fault: Fault) -> list[Test]:
        """Return the tests that may have caused `fault`, the most likely first."""
        return [self.planned_tests[index] for index in dict.fromkeys(self.get_affected_test_indexes(fault))]

    def iterate_unattributed_faults(self) -> Iterator[Fault]:
        """Yield the faults for which `is_unattributed` holds."""
        return filter(self.is_unattributed, self.faults.values())

    def iterate_fault_rows(self) -> Iterator[tuple[Fault, Result]]:
        """Yield each unattributed fault that no other failing row accounts for, with the result of its own row."""
        if not self.faults:
            return
        presets = filter(None, (test.preset_result for test in self.planned_tests))
        failed_discovery_logs = {result.log_path for result in presets if result.outcome in FATAL_OUTCOMES} - {""}
        for fault in self.iterate_unattributed_faults():
            has_discovery_row = fault.discovery_subjects and fault.result.log_path in failed_discovery_logs
            if not (has_discovery_row or self.is_accounted_for(fault)):
                yield fault, replace(fault.result, message=self._describe_fault(fault))

    def is_unattributed(self, fault: Fault) -> bool:
        """Return True if `fault` is the run's own, is attributed to no attempt, and repeats no other report."""
        is_own = fault.status in (FaultStatus.CONFIRMED, FaultStatus.UNCONFIRMED)
        if not is_own or fault.attributed_attempt_id is not None:
            return False
        return not (fault.source is FaultSource.KERNEL_LOG and self._is_duplicate_report(fault))

    def is_accounted_for(self, fault: Fault) -> bool:
        """Return True if the row of a candidate, or that of a later fault, already reports the unattributed `fault`."""
        return self.is_explained_by_candidate(fault) or self._is_failure_status(fault) or self._is_superseded(fault)

    def is_explained_by_candidate(self, fault: Fault) -> bool:
        """Return True if a candidate of `fault` has a final verdict with an outcome of the same kind."""
        matching_outcomes = {fault.result.outcome}
        if fault.result.outcome is not Outcome.GPU_FAULT:
            matching_outcomes |= FATAL_OUTCOMES
        verdicts = (self.get_verdict(test) for test in self.get_candidate_tests(fault))
        if fault.is_worker_failure and fault.result.group_id and fault.result.outcome not in FATAL_OUTCOMES:
            # An unrelated failure of one test must not hide a failed tear-down.
            verdicts = (verdict for verdict in verdicts if verdict.result.group_id == fault.result.group_id)
        return any(verdict.is_final and verdict.outcome in matching_outcomes for verdict in verdicts)

    def _describe_fault(self, fault: Fault) -> str:
        """Return the reason for the row of `fault`."""
        message = fault.result.message
        if fault.is_worker_failure:
            message += " in a bundle"
        names = [test.name for test in self.get_candidate_tests(fault)]
        names += [f"the discovery of {subject}" for subject in fault.discovery_subjects]
        if not names:
            return f"{message}; no test was running"
        return f"{message}; suspects: {format_name_list(names, 20)}"

    def _is_failure_status(self, fault: Fault) -> bool:
        """Return True if `fault` is only the exit status of a batch, and one of its tests fails with that status alone.

        A binary's main() may turn any failure into a status of its own.
        """
        exit_code = fault.result.exit_code
        if not (fault.is_worker_failure and exit_code and fault.result.outcome is Outcome.CRASH):
            return False
        if any(self.attempts[attempt_id].outcome in FATAL_OUTCOMES for attempt_id in fault.candidate_ids):
            return False
        verdicts = map(self.get_verdict, self.get_candidate_tests(fault))
        return any(verdict.outcome is Outcome.FAIL and verdict.result.exit_code == exit_code for verdict in verdicts)

    def _is_superseded(self, fault: Fault) -> bool:
        """Return True if `fault` recurred when its candidates ran again, so that a later fault has fewer of them."""
        candidate_tests = self.get_candidate_tests(fault)
        later_faults = {
            other.id: other
            for test in candidate_tests
            for attempt in self.get_attempts(test)
            if attempt.start.time >= fault.time
            for other in attempt.faults
            if other.id > fault.id and other.source is fault.source
        }
        candidate_indexes = {test.index for test in candidate_tests}
        for other in later_faults.values():
            # A worker that also ran other tests may have failed because of those.
            has_other_tests = not candidate_indexes.issuperset(self.get_affected_test_indexes(other))
            if self.is_unattributed(other) and not (other.is_worker_failure and has_other_tests):
                return True
        return False

    def _is_duplicate_report(self, fault: Fault) -> bool:
        """Return True if the kernel line `fault` only repeats another line, or a candidate's own device error."""
        if fault.is_detail_line:
            return any(not other.is_detail_line for other in self._iterate_adjacent_lines(fault))
        # Every fault logs one line. If there are no more lines than attempts with a device error, the lines are theirs.
        candidates = (self.attempts[attempt_id] for attempt_id in fault.candidate_ids)
        error_attempts = [attempt for attempt in candidates if _has_unlogged_device_error(attempt)]
        line_ids = {
            other.id
            for attempt in error_attempts
            for other in attempt.faults
            if other.source is FaultSource.KERNEL_LOG and other.attributed_attempt_id is None
            if not other.is_detail_line
        }
        return 0 < len(line_ids) <= len(error_attempts)

    def _iterate_adjacent_lines(self, fault: Fault) -> Iterator[Fault]:
        """Yield the kernel lines about device faults that were logged for the device of `fault` at about its time."""
        for step in (1, -1):
            other_id = fault.id + step
            while (other := self.faults.get(other_id)) and abs(other.time - fault.time) < KERNEL_LOG_DELAY_SECONDS:
                is_same_device = (other.host, other.device) == (fault.host, fault.device)
                if is_same_device and other.source is FaultSource.KERNEL_LOG and other.result.cause in GPU_FAULT_CAUSES:
                    yield other
                other_id += step


def _has_unlogged_device_error(attempt: Attempt) -> bool:
    """Return True if `attempt` reported a device fault of its own, and no kernel line is attributed to it."""
    if attempt.outcome is not Outcome.GPU_FAULT or attempt.is_affected_by_fault:
        return False
    if attempt.rerun_reason is RerunReason.INTERRUPTED:
        return False  # It only repeated the sticky error of an earlier test in its batch.
    lines = (fault for fault in attempt.faults if fault.source is FaultSource.KERNEL_LOG)
    return all(line.attributed_attempt_id != attempt.start.id for line in lines)
