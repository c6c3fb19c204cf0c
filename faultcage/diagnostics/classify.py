"""Classification of a test from the result that it reported, the exit status of its process, and its output."""

import re
from dataclasses import replace

from faultcage.devices.signatures import Finding, Signatures
from faultcage.diagnostics.kernel_names import find_kernel_name
from faultcage.diagnostics.rank_failures import apply_rank_failure
from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import (
    FAILING_OUTCOMES,
    FATAL_OUTCOMES,
    GPU_FAULT_CAUSES,
    NONFATAL_FAILURES,
    Cause,
    Outcome,
)
from faultcage.model.records import Result
from faultcage.util.secrets import mask_json_secrets, mask_secrets

_MAX_MESSAGE_LENGTH = 2000
_OUTPUT_OVERFLOW_MESSAGE = "it printed too many different lines for all of them to be searched for a fault"
_PYTEST_EXCEPTION_PREFIX = re.compile(r"^E {3,}")


def classify_exit(
    process_exit: ProcessExit,
    reported: Result | None,
    signatures: Signatures,
    accelerated: bool,
    kernel_log_unreadable: bool = False,
    is_wrapped: bool = False,
    provoked_causes: tuple[str, ...] = (),
) -> Result:
    """Return the final result of a test that gave `reported` and whose process ended as `process_exit`.

    `accelerated` means that the test was given an accelerator, so using the CPU is an error. `is_wrapped` means that
    a user's checker also wrote to the output. `provoked_causes` are faults that the test raises on purpose, which do
    not fail it if it succeeds.
    """
    result = _classify_abnormal_exit(process_exit, reported) or replace(reported or Result(Outcome.CRASH))
    result.exit_code = process_exit.exit_code
    result.duration = round(process_exit.duration, 6)
    result.signal = result.signal or process_exit.signal
    apply_rank_failure(result, reported, process_exit)
    if properties := (process_exit.reply or {}).get("properties") or result.properties:
        result.properties = mask_json_secrets(properties)
    used_cpu = result.cause is Cause.NO_DEVICE
    result.cause = None

    is_output_decisive = True
    if result.outcome in FAILING_OUTCOMES or result.outcome is Outcome.XFAIL:
        finding = _diagnose_failure(result, process_exit, signatures)
    elif result.outcome is Outcome.PASS and process_exit.exit_code:
        # An option accepted this exit code. Like xfail, it does not cover a device error.
        causes = {*GPU_FAULT_CAUSES, Cause.NO_DEVICE}
        finding = signatures.find_cause(process_exit.output, causes, include_inconclusive=True)
        finding = finding or signatures.find_no_device_warning(process_exit.output)
    else:
        # A fault message from a test that reports success counts only if there is no better evidence.
        was_synchronized = (process_exit.reply or {}).get("synchronised")
        is_output_decisive = is_wrapped or (accelerated and kernel_log_unreadable and not was_synchronized)
        finding = None
        if is_output_decisive and process_exit.output:
            finding = signatures.find_cause(process_exit.output, GPU_FAULT_CAUSES, include_inconclusive=False)
        if accelerated and not finding:
            finding = signatures.find_no_device_warning(process_exit.output)

    if (
        finding
        and finding.cause is Cause.NO_DEVICE
        and not accelerated
        and signatures.find_no_device_warning(finding.line)
    ):
        finding = None
    if finding and finding.cause in provoked_causes and result.outcome not in FAILING_OUTCOMES:
        finding = None
    if used_cpu and accelerated and not finding:
        finding = Finding(Cause.NO_DEVICE, "it was given an accelerator, and ran on the CPU")

    if finding:
        _apply_finding(result, finding, process_exit)
    elif is_output_decisive and process_exit.output_overflowed and result.outcome not in FATAL_OUTCOMES:
        _apply_output_overflow(result)
    elif result.outcome in NONFATAL_FAILURES:
        _apply_resource_limit(result, signatures)
    if signatures.timeout_error and result.outcome not in FAILING_OUTCOMES:
        result.outcome = Outcome.ERROR
        result.message = str(signatures.timeout_error)
        result.unreached = True
    result.message = mask_secrets(result.message)
    if len(result.message) > _MAX_MESSAGE_LENGTH:
        result.message = result.message[:_MAX_MESSAGE_LENGTH] + "..."
    return result


def _diagnose_failure(result: Result, process_exit: ProcessExit, signatures: Signatures) -> Finding | None:
    """Return the signature that matches the message or the signal of `result`, or the output in `process_exit`."""
    text = process_exit.output
    if result.message not in text:
        text += f"\n{result.message}"
    if process_exit.timed_out:  # The signal is the supervisor's.
        return signatures.diagnose_failure(text, None)
    return signatures.diagnose_failure(text, result.signal or None)


def _classify_abnormal_exit(process_exit: ProcessExit, reported: Result | None) -> Result | None:
    """Return the result that `process_exit` implies whatever the test `reported`, or None after a normal exit."""
    if process_exit.error_message and process_exit.pid:
        return Result(Outcome.CRASH, message=process_exit.error_message)
    if process_exit.error_message:
        return Result(Outcome.ERROR, message=process_exit.error_message, unreached=True)

    interim_failure = process_exit.interim_failure or {}
    if reported and not (process_exit.timed_out or process_exit.survived_sigkill):
        if process_exit.descendant_crashes and not process_exit.signal:
            return _build_descendant_crash(process_exit.descendant_crashes[0], reported)
        if process_exit.exit_code and process_exit.exit_code == interim_failure.get("exit_code"):
            return _add_interim_failure(reported, interim_failure)

    message = _describe_abnormal_exit(process_exit, has_verdict=reported is not None)
    if not message:
        return None
    if reported and process_exit.ready:
        message += f" after reporting {reported.outcome}"
        if reported.message:
            message += f": {reported.message}"
    if interim_failure:
        message += f"; earlier {interim_failure['outcome']}: {interim_failure['message']}"
    if process_exit.survived_sigkill:
        message += "; one of its processes survives SIGKILL"
    result = Result(Outcome.CRASH, message=message)
    if process_exit.timed_out:
        result.outcome = Outcome.TIMEOUT
    if reported:
        result.assertion_count = reported.assertion_count
    return result


def _describe_abnormal_exit(process_exit: ProcessExit, has_verdict: bool) -> str:
    """Return how the process ended, or an empty string if `process_exit` is a normal exit."""
    if process_exit.timed_out:
        return f"killed at its limit of {process_exit.timed_out:g} s"
    if process_exit.signal:
        return f"killed by {process_exit.signal}"
    if not has_verdict:
        return f"exited with status {process_exit.exit_code} without a verdict"
    if process_exit.ready and not process_exit.exited_cleanly:
        return f"exited with status {process_exit.exit_code}"
    if process_exit.survived_sigkill:
        return "ended"
    return ""


def _build_descendant_crash(signal_name: str, reported: Result) -> Result:
    """Return the result of a test that gave `reported` though `signal_name` killed one of its descendants."""
    message = f"a child process was killed by {signal_name}, and the test did not check its exit status"
    if reported.message:
        message += f"; it reported {reported.outcome}: {reported.message}"
    return Result(Outcome.CRASH, message=message, signal=signal_name, assertion_count=reported.assertion_count)


def _add_interim_failure(reported: Result, interim_failure: dict[str, str]) -> Result:
    """Combine `reported` with `interim_failure`, which followed it. No expected failure covers the combination."""
    if reported.outcome in FAILING_OUTCOMES:
        return replace(reported, message=f"{reported.message}; {interim_failure['message']}", unreached=True)
    outcome = Outcome(interim_failure["outcome"])
    return replace(reported, outcome=outcome, message=interim_failure["message"], unreached=True)


def _apply_resource_limit(result: Result, signatures: Signatures) -> None:
    """Set the cause of the failed `result` if its message reports that a kernel exceeds a resource limit."""
    if finding := signatures.find_cause(result.message, {Cause.RESOURCE_LIMIT}, include_inconclusive=True):
        result.cause = finding.cause
        result.signature = finding.signature_name


def _apply_output_overflow(result: Result) -> None:
    """Make `result` a failure, because part of the output could not be searched for a fault."""
    if result.outcome not in FAILING_OUTCOMES:
        result.outcome = Outcome.ERROR
    result.message = f"{result.message}; {_OUTPUT_OVERFLOW_MESSAGE}".removeprefix("; ")
    result.unreached = True  # An xfail must not cover it.


def _apply_finding(result: Result, finding: Finding, process_exit: ProcessExit) -> None:
    """Set the outcome, the cause, the kernel name and the message of `result` from `finding`."""
    if finding.cause in GPU_FAULT_CAUSES:
        result.outcome = Outcome.GPU_FAULT
    elif finding.cause is Cause.NO_DEVICE:
        if result.outcome not in (Outcome.CRASH, Outcome.TIMEOUT):
            result.outcome = Outcome.ERROR
    elif result.outcome is Outcome.XFAIL:
        result.outcome = Outcome.ERROR
    elif finding.cause is Cause.HOST_CRASH and result.outcome in NONFATAL_FAILURES and not process_exit.reply:
        result.outcome = Outcome.CRASH  # A wrapper script reported that the real test crashed.
    result.cause = finding.cause
    result.signature = finding.signature_name
    if finding.signature_name and (finding.cause in GPU_FAULT_CAUSES or finding.cause is Cause.HOST_CRASH):
        result.kernel_name = find_kernel_name(f"{process_exit.output}\n{result.message}")
    line = _PYTEST_EXCEPTION_PREFIX.sub("", finding.line)
    if not result.message:
        result.message = line
    elif line not in result.message:
        result.message = f"{line} ({result.message})"
