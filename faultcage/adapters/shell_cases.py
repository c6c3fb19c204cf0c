"""The result of a shell test whose entry has `junit=` or `tap`, from the cases that it reported and its exit."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from faultcage.adapters.shell_junit import read_junit_files
from faultcage.adapters.shell_results import parse_shell_result
from faultcage.adapters.shell_tap import parse_tap
from faultcage.devices.signatures import Signatures
from faultcage.diagnostics.classify import classify_exit
from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.model.records import CaseResult, Result, Test
from faultcage.results.groups import compute_case_group_id
from faultcage.util.errors import SetupError
from faultcage.util.files import get_search_directory
from faultcage.util.limits import MAX_CASE_DETAILS_LENGTH, MAX_CASE_MESSAGE_LENGTH, MAX_TOTAL_DETAILS_LENGTH
from faultcage.util.secrets import mask_secrets
from faultcage.util.text import format_count, format_name_list, get_last_line


def parse_harness_result(test: Test, process_exit: ProcessExit, run_cwd: Path) -> Result:
    """Return the result of `test`, with its cases, from `process_exit`. `run_cwd` is the run's directory."""
    cases, report_error = _read_cases(test, process_exit, run_cwd)
    failure_count = sum(case.outcome in FAILING_OUTCOMES for case in cases)
    status = process_exit.exit_code
    # Some harnesses exit with their number of failures, which is then neither a signal nor a skip.
    if status and status == failure_count and not (report_error or process_exit.shell_crashes):
        process_exit = process_exit._replace(exit_code=1)
    options = test.options
    if cases:
        options = replace(options, skip_code=None, skip_regex=())
    # The exit status is judged below, against the cases.
    result = parse_shell_result(replace(test, options=options), process_exit, run_cwd, ignores_status=True)

    if result is None or result.outcome is Outcome.PASS or (cases and result.outcome is Outcome.SKIP):
        result = _judge_report(cases, failure_count, report_error, process_exit)
    elif result.outcome is not Outcome.SKIP:
        result.unreached = True
    result.cases = cases or None
    return result


def _read_cases(test: Test, process_exit: ProcessExit, run_cwd: Path) -> tuple[list[CaseResult], str]:
    """Return the cases that `test` reported in `process_exit`, and a message if its report is not complete."""
    if test.options.tap:
        return parse_tap(process_exit.report, process_exit.output)
    pattern = test.options.junit
    if not (process_exit.written_files or process_exit.stale_files):
        return [], f"it wrote no report at junit={pattern}"
    cwd = run_cwd / test.options.dir
    directory = get_search_directory(cwd, pattern)
    try:
        cases = read_junit_files(map(Path, process_exit.written_files), directory).cases
        stale_paths = [path for path in process_exit.stale_files if _has_cases(Path(path), directory)]
    except (SetupError, OSError) as error:
        return [], str(error).removesuffix(".")
    if stale_paths:
        stale_names = format_name_list([os.path.relpath(path, cwd) for path in stale_paths], 3)
        return cases, f"its report is stale, since the command did not write {stale_names}"
    return cases, ""


def _has_cases(path: Path, directory: Path | None) -> bool:
    """Return True if `path` is the entry's own report or, if it was found in `directory`, a JUnit report."""
    return directory is None or bool(read_junit_files([path], directory).cases)


def _judge_report(cases: list[CaseResult], failure_count: int, report_error: str, process_exit: ProcessExit) -> Result:
    """Return the result of a command that ended with `process_exit` and reported `cases`, of which some failed."""
    exit_description = ""
    if process_exit.exit_code:
        exit_description = f"exited with status {process_exit.exit_code}"
    last_line = get_last_line(process_exit.output)
    if report_error or not cases:
        message = report_error or "its report has no cases"
        if exit_description:
            message += f"; it {exit_description}: {last_line}".removesuffix(": ")
        return Result(Outcome.ERROR, message=message, unreached=True)
    if failure_count:
        return Result(Outcome.FAIL, message=f"{failure_count} of {format_count(len(cases), 'case')} failed")
    if exit_description:
        message = f"{exit_description}, though no case failed: {last_line}".removesuffix(": ")
        return Result(Outcome.FAIL, message=message, unreached=True)
    if not any(case.outcome is Outcome.PASS for case in cases):
        return Result(Outcome.SKIP, message="each of its cases was skipped, or was expected to fail")
    return Result(Outcome.PASS)


def attach_cases(result: Result, cases: list[CaseResult], signatures: Signatures) -> None:
    """Add `cases` to the classified `result` of their entry. A device fault in a case becomes its outcome."""
    classify_cases(cases, signatures)
    result.cases = cases
    total_details_length = 0
    for case in cases:
        if case.outcome in FAILING_OUTCOMES:
            case.group_id = compute_case_group_id(case.build_result())
        total_details_length += len(case.details)
        if total_details_length > MAX_TOTAL_DETAILS_LENGTH:
            case.details = ""
        if case.outcome is Outcome.GPU_FAULT and result.outcome is not Outcome.GPU_FAULT:
            result.outcome = Outcome.GPU_FAULT
            result.cause = case.cause
            result.signature = case.signature
            result.kernel_name = case.kernel_name
            result.message = f"{case.name}: {case.message}"


def classify_cases(cases: Sequence[CaseResult], signatures: Signatures) -> None:
    """Give each of `cases` a unique name, text that is masked and bounded, and for a failure its cause."""
    _assign_unique_names(cases)
    failures = [case for case in cases if case.outcome in FAILING_OUTCOMES or case.outcome is Outcome.XFAIL]
    # One search of all the text is much faster than one for each case, and usually finds nothing.
    texts = dict.fromkeys(f"{case.message}\n{case.details}" for case in failures)
    has_finding = bool(texts) and signatures.diagnose_failure("\n".join(texts), None) is not None

    @cache
    def classify_failure(outcome: Outcome, message: str, details: str) -> Result:
        result = Result(outcome, message=message)
        if has_finding:
            result = classify_exit(ProcessExit(output=details), result, signatures, accelerated=False)
        result.message = _truncate_middle(mask_secrets(result.message), MAX_CASE_MESSAGE_LENGTH)
        result.details = _truncate_middle(mask_secrets(details), MAX_CASE_DETAILS_LENGTH)
        return result

    for case in failures:
        case.update_from(classify_failure(case.outcome, case.message, case.details))
    for case in cases:
        if case.outcome is Outcome.SKIP:
            case.message = _truncate_middle(mask_secrets(case.message), MAX_CASE_MESSAGE_LENGTH)


def _assign_unique_names(cases: Sequence[CaseResult]) -> None:
    """Mask the secrets in the names of `cases`, and number each repetition of a name, as in `name (2)`."""
    counts_by_name: dict[str, int] = {}
    for case in cases:
        name = case.name = mask_secrets(case.name)
        while case.name in counts_by_name:
            counts_by_name[name] += 1
            case.name = f"{name} ({counts_by_name[name]})"
        counts_by_name[case.name] = 1


def _truncate_middle(text: str, max_length: int) -> str:
    """Return `text`, or its start and its end if it is longer than `max_length`."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}\n[...]\n{text[-max_length // 2 :]}"
