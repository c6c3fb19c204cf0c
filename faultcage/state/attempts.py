"""One execution of a test, as the journal records it."""

from dataclasses import dataclass

from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.model.records import (
    AttemptFinished,
    AttemptStarted,
    Fault,
    FaultSource,
    FaultStatus,
    RerunReason,
    Result,
)

_SUCCESSFUL_OUTCOMES = (Outcome.PASS, Outcome.NO_ASSERTS)


@dataclass(slots=True)
class Attempt:
    start: AttemptStarted
    #: None while the attempt is running, or if the driver died meanwhile.
    finish: AttemptFinished | None = None
    #: The faults that have this attempt among their candidates.
    faults: tuple[Fault, ...] = ()

    @property
    def result(self) -> Result | None:
        if self.finish is None:
            return None
        return self.finish.result

    @property
    def rerun_reason(self) -> RerunReason | None:
        if self.finish is None:
            return None
        return self.finish.rerun_reason

    @property
    def end_time(self) -> float | None:
        if self.finish is None:
            return None
        return self.finish.time

    @property
    def outcome(self) -> Outcome:
        if self.finish is None:
            return Outcome.NOT_RUN
        return self.finish.result.outcome

    @property
    def duration(self) -> float:
        if self.finish is None:
            return 0.0
        return self.finish.result.duration

    @property
    def failed(self) -> bool:
        return self.outcome in FAILING_OUTCOMES and self.outcome is not Outcome.NOT_RUN

    @property
    def process_key(self) -> int:
        """A number that is equal for the attempts of one process."""
        return self.start.bundle_id or self.start.id

    @property
    def has_predecessors(self) -> bool:
        """Whether other tests may have run before this one in its process."""
        return self.process_key != self.start.id

    @property
    def failed_after_predecessors(self) -> bool:
        """Whether it failed after other tests had run in its process."""
        return self.failed and self.has_predecessors and self.rerun_reason in (None, RerunReason.WORKER_DIED)

    @property
    def device_was_shared(self) -> bool:
        return self.finish is not None and self.finish.device_was_shared

    @property
    def is_affected_by_fault(self) -> bool:
        """Whether it did not succeed, and another process's fault on its device may be the reason."""
        if self.outcome in _SUCCESSFUL_OUTCOMES:
            return False
        for fault in self.faults:
            if not fault.affects_other_tests or fault.status is FaultStatus.DISMISSED:
                continue
            if self.device_was_shared or fault.source is FaultSource.PROBE or fault.status is FaultStatus.FOREIGN:
                return True
        return False
