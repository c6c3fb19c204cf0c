"""Finishing the attempts that were running when their host or their driver was lost."""

from collections.abc import Iterator, Mapping

from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import (
    AttemptFinished,
    AttemptStarted,
    DeviceChange,
    DeviceEvent,
    Fault,
    FaultSource,
    RerunReason,
    Result,
)
from faultcage.policy.messages import HostLossKind
from faultcage.state.run_state import KERNEL_LOG_DELAY_SECONDS, RunState


def finish_abandoned_attempts(run: RunState, boot_ids: Mapping[str, str]) -> list[AttemptStarted | AttemptFinished]:
    """Return records that finish what the last session of `run` left running.

    `boot_ids` has the current boot id of each available host, by name.
    """
    if not run.sessions:
        return []
    session = run.sessions[-1]
    # The attempts ran until the driver died, which was after its last record.
    time = run.last_time + 0.001
    hosts = [attempt.start.host for attempt in run.running_attempts.values()] + [host for host, _ in run.reservations]
    records: list[AttemptStarted | AttemptFinished] = []
    next_id = run.last_attempt_id + 1
    for host in dict.fromkeys(hosts):
        if (session.node_boot_ids or {}).get(host, session.boot_id) in boot_ids.values():
            records += finish_running_attempts(run, time, RerunReason.INTERRUPTED, host)
            continue
        reserved_starts = _build_reserved_starts(run, host, next_id, time)
        next_id += len(reserved_starts)
        if reserved_starts:
            records += finish_running_attempts(run, time, RerunReason.REBOOT, host)
            records += reserved_starts
            records += [_build_finish(start, time, RerunReason.REBOOT) for start in reserved_starts]
        elif host in boot_ids:
            records += finish_lost_host_attempts(run, host, time, HostLossKind.DOWN)
        else:
            # A host that is merely absent may have left with its allocation, as when a job is requeued.
            records += finish_lost_host_attempts(run, host, time, HostLossKind.UNCERTAIN)
    return records


def finish_lost_host_attempts(run: RunState, host: str, time: float, loss_kind: HostLossKind) -> list[AttemptFinished]:
    """Return records that finish the attempts on `host`, which was lost at `time`.

    The loss is attributed to a test that ran alone, but if `loss_kind` is uncertain only at its second loss. Several
    tests each run again, last and alone.
    """
    if loss_kind is HostLossKind.PREEMPTED:
        return finish_running_attempts(run, time, RerunReason.INTERRUPTED, host)
    finishes = finish_running_attempts(run, time, RerunReason.REBOOT, host)
    if len(finishes) != 1:
        return finishes
    start = run.attempts[finishes[0].id].start
    attempts = run.get_attempts(run.planned_tests[start.test_index])
    if loss_kind is HostLossKind.DOWN or any(attempt.rerun_reason is RerunReason.REBOOT for attempt in attempts):
        result = Result(Outcome.CRASH, Cause.HOST_LOST, "the machine went down while it ran", log_path=start.log_path)
        return [AttemptFinished(start.id, time, result)]
    return finishes


def finish_running_attempts(
    run: RunState, time: float, rerun_reason: RerunReason, host: str | None = None
) -> list[AttemptFinished]:
    """Return records that discard the running attempts for `rerun_reason`: those on `host`, or by default all."""
    starts = [attempt.start for attempt in run.running_attempts.values() if host in (None, attempt.start.host)]
    return [_build_finish(start, time, rerun_reason) for start in starts]


def find_unattributed_events(run: RunState) -> list[DeviceEvent]:
    """Return the kernel lines that a `run` of format 1 attributed to no test. That format kept them only as events."""
    results = [attempt.result for attempt in run.attempts.values() if not attempt.rerun_reason]
    results += [fault.result for fault in run.faults.values()]
    known_lines = "\n".join(result.kernel_log_lines for result in results if result)
    fault_events = [event for event in run.device_events if event.event is DeviceChange.FAULT]
    return [event for event in fault_events if event.detail not in known_lines]


def migrate_format_1_faults(run: RunState) -> Iterator[Fault]:
    """Yield a fault for each unattributed kernel line of a `run` of format 1, so that resuming does not lose it."""
    if run.faults:
        return
    for fault_id, event in enumerate(find_unattributed_events(run), 1):
        recent_attempts = run.iterate_attempts_since(event.host, event.time - KERNEL_LOG_DELAY_SECONDS)
        candidate_ids = [attempt.start.id for attempt in recent_attempts if attempt.start.time <= event.time]
        message = f"kernel log: {event.detail.splitlines()[0]}"
        result = Result(Outcome.GPU_FAULT, message=message, kernel_log_lines=event.detail)
        yield Fault(fault_id, run.last_time, event.host, event.device, FaultSource.KERNEL_LOG, result, candidate_ids)


def _build_reserved_starts(run: RunState, host: str, first_id: int, time: float) -> list[AttemptStarted]:
    """Return start records, numbered from `first_id`, for the reserved tests that may have been running on `host`.

    Their real start records may not have reached the disk before the host went down.
    """
    starts: list[AttemptStarted] = []
    isolation = run.header.settings.isolation
    for reservation in run.reservations.values():
        if reservation.host != host:
            continue
        for test_index in reservation.test_indexes:
            attempts = run.get_attempts(run.planned_tests[test_index])
            if not attempts or attempts[-1].start.time < reservation.time:
                attempt_id = first_id + len(starts)
                starts.append(AttemptStarted(attempt_id, test_index, time, host, reservation.device, isolation, ""))
    return starts


def _build_finish(start: AttemptStarted, time: float, rerun_reason: RerunReason) -> AttemptFinished:
    """Return the record that discards the attempt `start` at `time`, for `rerun_reason`."""
    return AttemptFinished(start.id, time, Result(Outcome.NOT_RUN, log_path=start.log_path), rerun_reason)
