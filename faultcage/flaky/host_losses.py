"""Attempts during which the host went down. The driver died with it, so only the journal has them."""

from collections import defaultdict
from typing import NamedTuple

from faultcage.flaky.samples import Sample
from faultcage.flaky.sampling import get_original_name
from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import RerunReason
from faultcage.state.attempts import Attempt
from faultcage.state.run_state import RunState


class HostLoss(NamedTuple):
    #: The tests that were running, each once, by the names that the journal stores.
    test_names: list[str]
    #: The index in the journal's plan of the first of them.
    row_index: int
    #: The loss as one failure, however many attempts were running.
    sample: Sample


def find_host_losses(run: RunState) -> list[HostLoss]:
    """Return the host losses in `run`, oldest first. A driver must have opened it since the last one."""
    attempts_by_loss: defaultdict[float | None, list[Attempt]] = defaultdict(list)
    for attempt in run.attempts.values():
        if _has_lost_host(run, attempt):
            attempts_by_loss[attempt.end_time].append(attempt)
    return [_describe_loss(run, attempts) for attempts in attempts_by_loss.values()]


def _has_lost_host(run: RunState, attempt: Attempt) -> bool:
    """Return True if the host went down during `attempt` of `run`."""
    if attempt.rerun_reason is RerunReason.REBOOT:
        # If the next session is on another host, this one may only have been deallocated, as when a job is requeued.
        later_hosts = [session.host for session in run.sessions if session.time > attempt.start.time]
        return attempt.start.host in later_hosts[:1]
    return attempt.result is not None and attempt.result.cause is Cause.HOST_LOST


def _describe_loss(run: RunState, attempts: list[Attempt]) -> HostLoss:
    """Return the loss that ended `attempts` of `run`."""
    tests = [run.planned_tests[attempt.start.test_index] for attempt in attempts]
    start = attempts[0].start
    device = start.device
    if not set(device.split(",")).issubset(run.sessions[-1].devices):
        device = ""
    sample = Sample(
        failed=True,
        seed=tests[0].seed,
        device=device,
        under_load=len(attempts) > 1,
        outcome=Outcome.CRASH.value,
        message="the machine went down while it ran",
        log_path=str(run.directory / start.log_path),
    )
    return HostLoss(list(dict.fromkeys(map(get_original_name, tests))), start.test_index, sample)
