"""Building the step that starts an attempt, and classifying its exit, for any test framework.

`--wrap` and `--sanitize` are applied here, so they cover every framework and every command. They do not apply to
discovery.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from faultcage.adapters.interface import BatchAdapter, FrameworkAdapter, RunContext
from faultcage.devices.signatures import Signatures
from faultcage.devices.vendors.registry import supports_compute_sanitizer
from faultcage.diagnostics import sanitizer
from faultcage.diagnostics.classify import classify_exit
from faultcage.diagnostics.kernel_names import find_kernel_name
from faultcage.diagnostics.sanitizer import SanitizedExit, SanitizerReport
from faultcage.diagnostics.wrapping import parse_wrapper_command, wrap_launch
from faultcage.model.launch import Launch, ProcessExit, Step
from faultcage.model.outcomes import FAILING_OUTCOMES, FATAL_OUTCOMES, GPU_FAULT_CAUSES, Cause, Outcome
from faultcage.model.records import Result, Test
from faultcage.model.settings import RunSettings
from faultcage.util.errors import SetupError
from faultcage.util.text import get_last_line

_VALGRIND_SUMMARY = re.compile(r"==\d+== (ERROR SUMMARY: [1-9][\d,]* errors)")
_VALGRIND_FIRST_ERROR = re.compile(r"==\d+== (\S.*)\n==\d+== +at 0x\w+: (.*)")


def check_wrappers(settings: RunSettings, cwd: Path, backend: str) -> None:
    """Raise SetupError if the `--wrap` or `--sanitize` in `settings` cannot work in `cwd` on `backend`."""
    if settings.wrap:
        parse_wrapper_command(settings.wrap, "--wrap", cwd)
    if settings.sanitize:
        if backend not in ("cpu", "") and not supports_compute_sanitizer(backend):
            raise SetupError(f"--sanitize checks only CUDA kernels, and this is {backend}. Give its checker to --wrap.")
        sanitizer.find_sanitizer()


def build_test_step(
    adapter: FrameworkAdapter,
    tests: Sequence[Test],
    log_path: str,
    next_test: Test | None = None,
    in_worker: bool = False,
) -> Step:
    """Return the step that runs `tests`, which is one test or a batch. The driver adds the device pinning.

    `in_worker` says that the process runs other tests too, of which `next_test` is the next.
    """
    settings = adapter.context.settings
    timeout_seconds = max(
        test.options.timeout or adapter.get_declared_timeout(test) or settings.timeout for test in tests
    )
    if len(tests) > 1:
        assert isinstance(adapter, BatchAdapter)
        launch = adapter.build_batch_launch(tests)
    elif in_worker:
        launch = adapter.build_worker_launch(tests[0])
    else:
        launch = adapter.build_launch(tests[0])
    if settings.wrap:
        launch = wrap_launch(launch, parse_wrapper_command(settings.wrap, "--wrap", adapter.context.cwd))
    if settings.sanitize:
        launch = sanitizer.build_sanitized_launch(launch, settings.sanitizer_tool)
        timeout_seconds = sanitizer.scale_timeout(timeout_seconds, settings.sanitizer_tool)
    command = adapter.build_harness_command(tests[0], next_test)
    # A timeout that the test declares does not limit the import of its file.
    load_timeout_seconds = tests[0].options.timeout or settings.timeout
    return Step(launch, command, log_path, timeout_seconds, min_load_timeout_seconds=load_timeout_seconds)


def apply_checkers(context: RunContext, launch: Launch, sanitizer_program: str) -> Launch:
    """Return `launch` under the run's `--wrap` and `--sanitize`, for a debugger or a reproducer.

    Unlike `build_test_step`, do not check that the programs exist: the command may be run on another machine.
    """
    settings = context.settings
    if settings.wrap:
        program, *arguments = shlex.split(settings.wrap)
        if "/" in program:
            program = str(context.cwd / program)
        launch = wrap_launch(launch, [program, *arguments])
    if settings.sanitize:
        options = sanitizer.build_sanitizer_options(settings.sanitizer_tool)
        launch = wrap_launch(sanitizer.disable_memory_pools(launch), [sanitizer_program, *options])
    return launch


def classify_test_exit(
    adapter: FrameworkAdapter,
    test: Test,
    process_exit: ProcessExit,
    signatures: Signatures,
    accelerated: bool,
    kernel_log_unreadable: bool = False,
) -> Result:
    """Return the result of `test` from `process_exit`, including what a wrapper or the sanitizer reported.

    `accelerated` means that the test was given an accelerator.
    """
    settings = adapter.context.settings
    is_wrapped = _is_wrapped(settings, process_exit)
    process_exit, reports, tool_error = _extract_sanitizer_reports(settings, process_exit, is_wrapped)
    reported = adapter.parse_result(test, process_exit)
    provoked_causes = test.options.provokes
    result = classify_exit(
        process_exit, reported, signatures, accelerated, kernel_log_unreadable, is_wrapped, provoked_causes
    )
    if reported and reported.cases:
        from faultcage.adapters.shell_cases import attach_cases

        attach_cases(result, reported.cases, signatures)
    for report in reports:
        fault = _apply_sanitizer_report(result, report, signatures)
        if result.outcome in FAILING_OUTCOMES or fault.cause not in provoked_causes:
            return replace(fault, kernel_name=report.kernel_name or find_kernel_name(process_exit.output))
    if tool_error and result.outcome not in (Outcome.GPU_FAULT, Outcome.TIMEOUT) and not result.signal:
        message = f"Compute Sanitizer could not check it: {tool_error}"
        return replace(result, outcome=Outcome.ERROR, message=message, unreached=True)
    if is_wrapped:
        return _apply_wrapper_output(result, process_exit)
    return result


def find_fault_in_output(
    output: str, settings: RunSettings, signatures: Signatures, kernel_log_unreadable: bool
) -> Result | None:
    """Return the device fault that would have failed a test with this `output`, even if it had then passed."""
    result = classify_exit(
        ProcessExit(exit_code=0, output=output),
        Result(Outcome.PASS),
        signatures,
        accelerated=kernel_log_unreadable,
        kernel_log_unreadable=kernel_log_unreadable,
        is_wrapped=bool(settings.wrap),
    )
    if settings.wrap or sanitizer.has_banner(output):
        reports, _ = sanitizer.parse_output(output)
        if reports:
            result = _apply_sanitizer_report(result, reports[0], signatures)
            result.kernel_name = reports[0].kernel_name
    if result.outcome is not Outcome.GPU_FAULT:
        return None
    return replace(result, exit_code=None)


def _is_wrapped(settings: RunSettings, process_exit: ProcessExit) -> bool:
    """Return True if the test ran under a user's wrapper, which `--python` or `--th` may also be."""
    # Valgrind runs in the test's own process, and prefixes its lines with the pid.
    is_under_valgrind = f"=={process_exit.pid}== " in process_exit.output
    return bool(settings.wrap) or (process_exit.wrapped and not settings.sanitize) or is_under_valgrind


def _extract_sanitizer_reports(settings: RunSettings, process_exit: ProcessExit, is_wrapped: bool) -> SanitizedExit:
    """Return `process_exit` with the reports of a Compute Sanitizer that ran the test, whoever started it."""
    if settings.sanitize:
        return sanitizer.parse_sanitized_exit(process_exit)
    # The test's own command may start the sanitizer, which by default exits with 0 after errors.
    if sanitizer.has_banner(process_exit.output):
        return SanitizedExit(process_exit, *sanitizer.parse_output(process_exit.output))
    reports: list[SanitizerReport] = []
    if is_wrapped:
        reports, _ = sanitizer.parse_output(process_exit.output)
    return SanitizedExit(process_exit, reports, "")


def _apply_sanitizer_report(result: Result, report: SanitizerReport, signatures: Signatures) -> Result:
    """Return `result` as the `gpu_fault` that `report` describes."""
    fault = replace(result, outcome=Outcome.GPU_FAULT, cause=Cause.KERNEL_ERROR, message=str(report), signature="")
    if finding := signatures.diagnose_failure(f"========= {report.error_type}", None):
        fault.signature = finding.signature_name
        if finding.cause in GPU_FAULT_CAUSES:
            fault.cause = finding.cause
    # The sanitizer makes the next CUDA call fail, so the test's message adds nothing, except for a device assertion.
    if result.cause is Cause.DEVICE_ASSERT:
        fault.message += f": {result.message}"
    return fault


def _apply_wrapper_output(result: Result, process_exit: ProcessExit) -> Result:
    """Return `result` with the errors that the wrapper printed, which the test itself may not have noticed."""
    # By default Valgrind exits with the test's status.
    if valgrind_message := _describe_valgrind_errors(process_exit.output):
        is_exit_code_crash = result.outcome is Outcome.CRASH and not result.signal
        if result.outcome not in FATAL_OUTCOMES or is_exit_code_crash:
            return replace(result, outcome=Outcome.CRASH, message=valgrind_message)
        result.message += f"; {valgrind_message}"
    elif process_exit.exit_code and result.outcome is Outcome.CRASH:
        last_line = get_last_line(process_exit.output)
        if last_line not in result.message:
            result.message += f": {last_line}"
    return result


def _describe_valgrind_errors(output: str) -> str:
    """Return Valgrind's first error and its summary in `output`, or an empty string if it counted no error."""
    summary = _VALGRIND_SUMMARY.search(output)
    if not summary:
        return ""
    if first_error := _VALGRIND_FIRST_ERROR.search(output.replace("\r", "")):
        return f"{first_error[1]} in {first_error[2]}; {summary[1]}"
    return summary[1]
