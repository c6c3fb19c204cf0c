"""Computing a test's outcome from its attempts and the faults that name them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from faultcage.model.entries import EntryState
from faultcage.model.options import EntryOptions
from faultcage.model.outcomes import (
    FAILING_OUTCOMES,
    FATAL_OUTCOMES,
    GPU_FAULT_CAUSES,
    NONFATAL_FAILURES,
    Cause,
    Outcome,
)
from faultcage.model.records import AttemptPurpose, AttemptStarted, Fault, FaultSource, RerunReason, Result, Test
from faultcage.state.attempts import Attempt

#: The kernel log often reports only that a kernel failed, where the test's own process would report these causes.
_CAUSES_LOGGED_AS_KERNEL_ERROR = frozenset({Cause.MEMORY_FAULT, Cause.DEVICE_ASSERT})
_MAX_KERNEL_LOG_CHARACTERS = 20_000


@dataclass(slots=True)
class Verdict:
    outcome: Outcome
    #: The result that explains the outcome. For a flaky test, this is its failure.
    result: Result
    #: The attempt that `result` comes from; None for a test that was never started.
    start: AttemptStarted | None = None
    #: False if the test needs another attempt.
    is_final: bool = True
    #: The purpose of that attempt. None for a first attempt or a retry.
    pending_check: AttemptPurpose | None = None
    #: It only counts the failures of the test's cases, which have rows of their own.
    repeats_cases: bool = False

    @property
    def was_poisoned(self) -> bool:
        """Whether `result` comes from an attempt with poisoned memory, so that reproducing it needs `--poison`."""
        return self.start is not None and self.start.poisoned


@dataclass(slots=True)
class _Evidence:
    """An attempt that counts towards a verdict, with its result after fault attribution."""

    attempt: Attempt
    result: Result

    @property
    def purpose(self) -> AttemptPurpose | None:
        return self.attempt.start.purpose

    def build_verdict(self, outcome: Outcome | None = None, cause: Cause | None = None) -> Verdict:
        """Return a verdict that shows this result. `outcome` and `cause` override the result's own."""
        result = self.result
        if cause:
            result = replace(result, cause=cause)
        return Verdict(outcome or result.outcome, result, self.attempt.start)


def compute_verdict(test: Test, attempts: Sequence[Attempt], retries: int) -> Verdict:
    """Return the verdict of `test` from its `attempts`, in order. A nonfatal failure is retried `retries` times."""
    if test.preset_result:
        return Verdict(test.preset_result.outcome, test.preset_result)
    evidence = [_Evidence(attempt, result) for attempt in attempts if (result := get_effective_result(test, attempt))]
    if not evidence:
        return _build_unfinished_verdict(attempts)
    if fatal_verdict := _find_fatal_verdict(test, evidence):
        return fatal_verdict
    if test.options.xfail:
        return _apply_xfail(test.options, evidence)
    failures = [item for item in evidence if item.result.outcome in NONFATAL_FAILURES]
    if failures:
        return _judge_failures(test, evidence, failures, retries)
    if any(item.purpose is AttemptPurpose.CONFIRMATION for item in evidence) and _has_passed_confirmation(evidence):
        for attempt in attempts:
            if attempt.result and attempt.rerun_reason is RerunReason.WORKER_DIED and not attempt.is_affected_by_fault:
                return _build_order_dependent_verdict(_Evidence(attempt, attempt.result), evidence)
    return evidence[0].build_verdict()


def get_effective_result(test: Test, attempt: Attempt) -> Result | None:
    """Return what `attempt` shows about `test`, or None if it shows nothing.

    A device fault that is attributed to the attempt counts even if the attempt itself was discarded.
    """
    if not attempt.faults:
        if attempt.rerun_reason:
            return None
        return attempt.result
    result = attempt.result or Result(Outcome.NOT_RUN, log_path=attempt.start.log_path)
    caused_device_fault = False
    for fault in attempt.faults:
        if fault.attributed_attempt_id == attempt.start.id and not _is_provoked(test, fault):
            result = _apply_fault(result, fault)
            caused_device_fault |= fault.result.cause in GPU_FAULT_CAUSES
    is_valid = attempt.finish is not None and not attempt.rerun_reason and not attempt.is_affected_by_fault
    if caused_device_fault or is_valid:
        return result
    return None


def can_be_expected(result: Result) -> bool:
    """Return True if an `xfail` option can cover `result`: the test ran and failed, with no device or host cause."""
    return result.outcome in NONFATAL_FAILURES and result.cause in (None, Cause.RESOURCE_LIMIT) and not result.unreached


def is_quarantined_failure(test: Test, verdict: Verdict) -> bool:
    """Return True if the `quarantine` option of `test` covers `verdict`. It covers what an `xfail` option could."""
    if not test.options.quarantine or test.preset_result:
        return False
    return verdict.outcome in NONFATAL_FAILURES and can_be_expected(verdict.result)


def _find_fatal_verdict(test: Test, evidence: Sequence[_Evidence]) -> Verdict | None:
    """Return the verdict of `test` for the first device fault in `evidence`, else for its first other fatal result."""
    fatal = [item for item in evidence if item.result.outcome in FATAL_OUTCOMES or item.result.cause is Cause.NO_DEVICE]
    if not fatal:
        return None
    for item in fatal:
        if item.result.outcome is Outcome.GPU_FAULT:
            return item.build_verdict()
    if fatal[0].result.outcome is Outcome.CRASH and all(item.attempt.start.poisoned for item in fatal):
        return _judge_poisoned_crash(test, fatal[0], evidence)
    return fatal[0].build_verdict()


def _judge_poisoned_crash(test: Test, crash: _Evidence, evidence: Sequence[_Evidence]) -> Verdict:
    """Return the verdict of `test` for `crash`, given that `evidence` has fatal results only with poisoned memory."""
    # A rerun that attributes a worker's crash has conditions that a confirmation lacks.
    is_attribution = crash.attempt.start.is_isolated_rerun or crash.purpose is AttemptPurpose.GROUP_RERUN
    verdict = crash.build_verdict()
    if is_attribution or any(fault.is_worker_failure for fault in crash.attempt.faults):
        return verdict
    if not all(item.attempt.start.poisoned for item in evidence):
        return crash.build_verdict(cause=Cause.UNINITIALIZED_MEMORY)
    # A known fault is not started more often than was asked for.
    if test.state is EntryState.ACTIVE:
        verdict.is_final = False
        verdict.pending_check = AttemptPurpose.CONFIRMATION
    return verdict


def _judge_failures(test: Test, evidence: Sequence[_Evidence], failures: Sequence[_Evidence], retries: int) -> Verdict:
    """Return the verdict of `test`, whose `evidence` includes the nonfatal `failures` and nothing fatal."""
    for failure in failures:
        # The test passed in its worker only because the tear-down that it fails came after a later test.
        if failure.purpose is AttemptPurpose.GROUP_RERUN:
            return failure.build_verdict()
    independent = [item for item in evidence if _is_independent(item, failures[0])]
    confirmed_failures = [item for item in independent if item.result.outcome in NONFATAL_FAILURES]
    if not confirmed_failures and _has_passed_confirmation(evidence):
        return _build_order_dependent_verdict(failures[0], evidence)

    shown_failure = (confirmed_failures or failures)[0]
    passes = [item for item in evidence if item.result.outcome is Outcome.PASS]
    # An isolated rerun only checks whether the test faults, so its pass does not excuse an earlier failure.
    has_regular_pass = any(not item.attempt.start.is_isolated_rerun for item in passes)
    if passes and (has_regular_pass or evidence[0] is passes[0] or test.options.provokes):
        return shown_failure.build_verdict(Outcome.FLAKY)

    verdict = shown_failure.build_verdict()
    verdict.is_final = len(independent) > retries
    if not independent:
        verdict.pending_check = AttemptPurpose.CONFIRMATION
    return verdict


def _is_independent(item: _Evidence, first_failure: _Evidence) -> bool:
    """Return True if neither poisoned memory nor the predecessors of `first_failure` can explain `item`."""
    if item.result.is_state_independent:
        return True
    if item.attempt.start.poisoned:
        return False
    if not item.attempt.has_predecessors:
        return True
    # Predecessors leave non-zero values in memory too, and so can repeat a failure that poisoned memory caused.
    if first_failure.attempt.start.poisoned:
        return False
    # A confirmation has other predecessors. Their state could cause a failure too, but hardly the same one.
    is_same_failure = item.result.group_id == first_failure.result.group_id
    is_later = item is not first_failure
    return item.purpose is AttemptPurpose.CONFIRMATION and is_same_failure and is_later


def _has_passed_confirmation(evidence: Sequence[_Evidence]) -> bool:
    """Return True if `evidence` has a pass in a confirmation, or in an isolated rerun, which serves as one."""
    for item in evidence:
        is_confirmation = item.purpose is AttemptPurpose.CONFIRMATION or item.attempt.start.is_isolated_rerun
        if is_confirmation and item.result.outcome is Outcome.PASS:
            return True
    return False


def _build_order_dependent_verdict(failure: _Evidence, evidence: Sequence[_Evidence]) -> Verdict:
    """Return the verdict of a test that passed without the predecessors, or the poisoned memory, of its `failure`.

    A predecessor may only have left non-zero values in memory that the test reads before it writes. The test is
    therefore flaky only if `evidence` shows that it also passes with poisoned memory.
    """
    has_poison_check = False
    for item in evidence:
        is_poison_check = item.purpose is AttemptPurpose.POISON_CHECK
        has_poison_check |= is_poison_check
        was_poisoned_alone = item.attempt.start.poisoned and not item.attempt.has_predecessors
        if (is_poison_check or was_poisoned_alone) and item.result.outcome in NONFATAL_FAILURES:
            return item.build_verdict(Outcome.FAIL, Cause.UNINITIALIZED_MEMORY)
    if has_poison_check:
        return failure.build_verdict(Outcome.FLAKY, Cause.ORDER_DEPENDENT)
    verdict = failure.build_verdict()
    verdict.is_final = False
    verdict.pending_check = AttemptPurpose.POISON_CHECK
    return verdict


def _apply_xfail(options: EntryOptions, evidence: Sequence[_Evidence]) -> Verdict:
    """Return the verdict of a test whose `options` have `xfail`, from its `evidence` in order."""
    # A result that predecessors may have caused is replaced by its confirmation.
    independent = [item for item in evidence if item.purpose or not item.attempt.has_predecessors]
    candidates = independent or evidence
    for item in candidates:
        if item.result.outcome in NONFATAL_FAILURES and not options.expects_group(item.result.group_id):
            verdict = item.build_verdict()
            break
    else:
        verdict = candidates[0].build_verdict()
        if verdict.outcome is Outcome.PASS:
            verdict.outcome = Outcome.XPASS
        elif can_be_expected(verdict.result):
            verdict.outcome = Outcome.XFAIL
    if not independent and verdict.outcome in FAILING_OUTCOMES and not verdict.result.is_state_independent:
        verdict.is_final = False
        verdict.pending_check = AttemptPurpose.CONFIRMATION
    return verdict


def _build_unfinished_verdict(attempts: Sequence[Attempt]) -> Verdict:
    """Return the verdict of a test none of whose `attempts` counts."""
    verdict = Verdict(Outcome.NOT_RUN, Result(Outcome.NOT_RUN, message="the run ended before it"), is_final=False)
    for attempt in attempts:
        if attempt.result and any(fault.primary_candidate_id == attempt.start.id for fault in attempt.faults):
            return Verdict(attempt.outcome, attempt.result, attempt.start, is_final=False)
        if attempt.failed and attempt.is_affected_by_fault:
            message = f"it gave {attempt.outcome} on a device in trouble, and has not run on a healthy one"
            verdict.result.message = message
        elif attempt.rerun_reason is RerunReason.WORKER_DIED:
            verdict.pending_check = AttemptPurpose.CONFIRMATION
    return verdict


def _is_provoked(test: Test, fault: Fault) -> bool:
    """Return True if `fault` is a kernel line with a cause that the `provokes` option of `test` declares."""
    if fault.source is not FaultSource.KERNEL_LOG:
        return False
    cause = fault.result.cause
    declared_causes = test.options.provokes
    if cause in declared_causes:
        return True
    return cause is Cause.KERNEL_ERROR and not _CAUSES_LOGGED_AS_KERNEL_ERROR.isdisjoint(declared_causes)


def _apply_fault(result: Result, fault: Fault) -> Result:
    """Return a copy of `result` with the evidence of `fault`, which is attributed to its attempt."""
    fault_result = fault.result
    kernel_log_lines = f"{result.kernel_log_lines}\n{fault_result.kernel_log_lines}".strip()
    result = replace(result, kernel_log_lines=kernel_log_lines[:_MAX_KERNEL_LOG_CHARACTERS])
    becomes_gpu_fault = fault_result.cause in GPU_FAULT_CAUSES and result.outcome is not Outcome.GPU_FAULT

    if fault.source is FaultSource.PROBE:
        result.message = f"{result.message}; afterwards {fault_result.message}".removeprefix("; ")
    elif becomes_gpu_fault:
        result.message = fault_result.message

    if becomes_gpu_fault:
        result.outcome = Outcome.GPU_FAULT
    if becomes_gpu_fault or (result.outcome in FAILING_OUTCOMES and not result.cause):
        result.cause = fault_result.cause
        result.signature = fault_result.signature
        # A failure with any other cause is grouped by that cause, so the attempt's own group no longer applies.
        if fault_result.cause not in (None, Cause.HOST_CRASH):
            result.group_id = ""
    return result
