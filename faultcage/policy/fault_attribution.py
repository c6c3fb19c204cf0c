"""Creating `Fault` records, each with the attempts that may have caused it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from faultcage.model.outcomes import FATAL_OUTCOMES, GPU_FAULT_CAUSES, Cause, Outcome
from faultcage.model.records import Fault, FaultSource, FaultStatus, RerunReason, Result
from faultcage.policy.messages import KernelFaultLogged
from faultcage.state.attempts import Attempt
from faultcage.state.run_state import KERNEL_LOG_DELAY_SECONDS, RunState

#: A fault with one of these causes can fail every test on the device.
DEVICE_WIDE_CAUSES = frozenset({Cause.DEVICE_HANG, Cause.DEVICE_LOST})


@dataclass
class DiscoveryProcess:
    """A process that loaded the tests of `subject` on `devices`, and so can be a candidate for a fault."""

    subject: str
    host: str
    devices: tuple[str, ...]
    end_time: float = math.inf


class FaultAttributor:
    """Builds faults from evidence. A resumed run needs none of its state, since the journal has the faults."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self.discoveries: list[DiscoveryProcess] = []

    def build_kernel_log_fault(self, line: KernelFaultLogged, now: float, faults_spread: bool) -> Fault | None:
        """Return the fault for `line`, or None if the line concerns no test.

        A pid that leads to one attempt is proof. Otherwise the candidates are all recent users of the device.
        `faults_spread` says that a fault on the device reaches all its processes.
        """
        is_device_fault = line.result.cause in GPU_FAULT_CAUSES
        device = line.devices[0] if len(line.devices) == 1 else ""
        fault = self._create_fault(now, line.host, device, FaultSource.KERNEL_LOG, line.result)
        fault.pid = line.pid
        fault.is_detail_line = line.is_detail_line
        fault.kernel_log_position = line.position
        fault.affects_other_tests = line.result.cause in DEVICE_WIDE_CAUSES or (faults_spread and is_device_fault)

        since = now - line.max_age_seconds - KERNEL_LOG_DELAY_SECONDS
        recent_attempts = self._find_device_users(line.host, line.devices, since)
        candidates = [self._run.attempts[attempt_id] for attempt_id in reversed(line.attempt_ids)]
        subjects = list(line.discovery_subjects)
        if not line.pid_is_traced:
            candidates = list({attempt.start.id: attempt for attempt in (*recent_attempts, *candidates)}.values())
            subjects = list(dict.fromkeys(subjects + self._find_discovery_subjects(line.host, line.devices, since)))
        elif not (candidates or subjects):
            fault.status = FaultStatus.FOREIGN

        named_processes = {attempt.process_key for attempt in candidates if _has_pid(attempt, line.pid)}
        if named_processes:
            candidates = [attempt for attempt in candidates if attempt.process_key in named_processes]
            subjects = []
        if len(candidates) == 1 and not subjects:
            repeats_in_isolation = candidates[0].start.is_isolated_rerun and is_device_fault and not line.is_detail_line
            if line.pid_is_traced or named_processes or repeats_in_isolation:
                fault.attributed_attempt_id = candidates[0].start.id
        if not is_device_fault and fault.attributed_attempt_id is None:
            return None  # A line about the host, such as an OOM kill, concerns only the test that it names.

        if fault.affects_other_tests:
            candidates += recent_attempts
        fault.candidate_ids = _get_unique_ids(candidates)
        fault.discovery_subjects = subjects
        return fault

    def attribute_by_pid(self, attempt: Attempt) -> Iterator[Fault]:
        """Yield the faults whose pid is that of the finished `attempt`, now attributed to it.

        A kernel line can be read after its process has exited, but before the pid of the attempt is known.
        """
        if attempt.start.bundle_id:
            return
        for fault in attempt.faults:
            if fault.attributed_attempt_id is None and _has_pid(attempt, fault.pid):
                yield replace(fault, attributed_attempt_id=attempt.start.id)

    def build_worker_fault(self, attempts: Sequence[Attempt], result: Result, now: float) -> Fault:
        """Return the fault for a worker that ended with `result`, which any of its `attempts` may have caused."""
        start = attempts[0].start
        fault = self._create_fault(now, start.host, start.device, FaultSource.PROCESS, result)
        ranked = sorted(attempts, key=lambda attempt: (attempt.outcome not in FATAL_OUTCOMES, -attempt.start.id))
        fault.candidate_ids = _get_unique_ids(ranked)
        return fault

    def build_shared_error_fault(self, attempt: Attempt, result: Result, now: float) -> Fault:
        """Return the fault for a `result` of `attempt` that any process on its device may have caused."""
        start = attempt.start
        fault = self._create_fault(now, start.host, start.device, FaultSource.PROCESS, result)
        concurrent_attempts = self._find_device_users(start.host, start.device.split(","), start.time)
        fault.candidate_ids = _get_unique_ids([attempt, *concurrent_attempts])
        fault.affects_other_tests = True
        return fault

    def build_discovery_fault(self, discovery: DiscoveryProcess, result: Result, now: float) -> Fault:
        """Return the fault for a `discovery` that ended with `result`."""
        fault = self._create_fault(now, discovery.host, ",".join(discovery.devices), FaultSource.PROCESS, result)
        fault.discovery_subjects = [discovery.subject]
        return fault

    def build_probe_fault(self, host: str, device: str, error_message: str, since: float, now: float) -> Fault:
        """Return the unconfirmed fault for a failed probe of `device`, which last worked at the time `since`."""
        result = Result(Outcome.GPU_FAULT, Cause.DEVICE_LOST, f"the device was unhealthy: {error_message}")
        fault = self._create_fault(now, host, device, FaultSource.PROBE, result)
        fault.candidate_ids = _get_unique_ids(self._find_device_users(host, [device], since))
        fault.discovery_subjects = self._find_discovery_subjects(host, [device], since)
        fault.status = FaultStatus.UNCONFIRMED
        fault.affects_other_tests = True
        return fault

    def confirm_probe_fault(self, fault: Fault, was_monitored: bool) -> Fault:
        """Return a confirmed copy of `fault`, whose device has failed another probe after it was drained.

        `was_monitored` says that no other program can have used the device since it last worked.
        """
        later_ids = _get_unique_ids(self._find_device_users(fault.host, [fault.device], fault.time))
        candidate_ids = list(dict.fromkeys(fault.candidate_ids + later_ids))
        fault = replace(fault, status=FaultStatus.CONFIRMED, candidate_ids=candidate_ids)
        if not was_monitored or fault.discovery_subjects:
            return fault
        candidates = [self._run.attempts[attempt_id] for attempt_id in candidate_ids]
        if len({attempt.start.test_index for attempt in candidates}) == 1 and not candidates[0].has_predecessors:
            fault.attributed_attempt_id = candidate_ids[0]
        elif primary := _find_primary_candidate(candidates, fault.time):
            fault.primary_candidate_id = primary.start.id
            fault.candidate_ids = _get_unique_ids([primary, *candidates])
        return fault

    def _create_fault(self, now: float, host: str, device: str, source: FaultSource, result: Result) -> Fault:
        """Return a fault with the next id and no candidates."""
        last_id = next(reversed(self._run.faults), 0)
        return Fault(last_id + 1, now, host, device, source, result)

    def _find_device_users(self, host: str, devices: Sequence[str], since: float) -> list[Attempt]:
        """Return the attempts that used any of `devices` after `since`: failures first, and then the latest."""
        device_names = set(devices)
        attempts = [
            attempt
            for attempt in self._run.iterate_attempts_since(host, since)
            if not device_names.isdisjoint(attempt.start.device.split(","))
        ]
        return sorted(attempts, key=lambda attempt: not attempt.failed)

    def _find_discovery_subjects(self, host: str, devices: Sequence[str], since: float) -> list[str]:
        """Return the subjects of the discoveries that used any of `devices` after `since`."""
        subjects = [
            discovery.subject
            for discovery in self.discoveries
            if discovery.host == host and discovery.end_time > since and set(discovery.devices) & set(devices)
        ]
        return list(dict.fromkeys(subjects))


def get_other_candidates(primary: Attempt, candidates: Sequence[Attempt]) -> list[Attempt]:
    """Return the `candidates` that belong to other tests than `primary` does."""
    return [attempt for attempt in candidates if attempt.start.test_index != primary.start.test_index]


def is_implicated_by_timing(primary: Attempt, other_candidates: Sequence[Attempt], detection_time: float) -> bool:
    """Return True if the order of events points at `primary` for a fault that was detected at `detection_time`."""
    if is_only_finisher(primary, other_candidates, detection_time):
        return True
    # If another test passed after `primary` had failed, an unhealthy device did not cause that failure.
    primary_end_time = primary.end_time or 0
    all_passed = all(attempt.outcome is Outcome.PASS for attempt in other_candidates)
    any_ended_later = any((attempt.end_time or 0) > primary_end_time for attempt in other_candidates)
    return all_passed and any_ended_later and primary_end_time <= detection_time


def is_only_finisher(primary: Attempt, other_candidates: Sequence[Attempt], detection_time: float) -> bool:
    """Return True if only `primary` had ended by `detection_time`, and all `other_candidates` then ended normally."""
    for attempt in other_candidates:
        ended_normally = attempt.outcome not in FATAL_OUTCOMES and attempt.outcome is not Outcome.NOT_RUN
        if not ended_normally or (attempt.end_time or 0) <= detection_time:
            return False
    return (primary.end_time or 0) <= detection_time


def _find_primary_candidate(candidates: Sequence[Attempt], detection_time: float) -> Attempt | None:
    """Return the first of `candidates` to fail, if it is the only one that crashed or the timing implicates it."""
    # A failure that the load of other tests may have caused shows nothing about the device.
    contention_reasons = (RerunReason.SHARED, RerunReason.OOM_KILLED)
    failures = [attempt for attempt in candidates if attempt.failed and attempt.rerun_reason not in contention_reasons]
    first_failure = min(failures, key=lambda attempt: attempt.end_time or 0, default=None)
    if first_failure is None or first_failure.has_predecessors:
        return None
    other_candidates = get_other_candidates(first_failure, candidates)
    has_other_fatal = any(attempt.outcome in FATAL_OUTCOMES for attempt in other_candidates)
    is_only_crash = first_failure.outcome is Outcome.CRASH and not has_other_fatal
    if is_only_crash or is_implicated_by_timing(first_failure, other_candidates, detection_time):
        return first_failure
    return None


def _has_pid(attempt: Attempt, pid: int | None) -> bool:
    """Return True if `attempt` has finished and its process had `pid`."""
    return attempt.finish is not None and attempt.finish.pid == pid


def _get_unique_ids(attempts: Sequence[Attempt]) -> list[int]:
    """Return the ids of `attempts` in order, without duplicates."""
    return list(dict.fromkeys(attempt.start.id for attempt in attempts))
