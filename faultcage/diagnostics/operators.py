"""Finding the operators that an attempt shows to be missing, to lack a dtype, or to fall back to the CPU."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from faultcage.devices.signatures import Signatures
from faultcage.model.launch import ProcessExit
from faultcage.model.operators import OperatorFinding, OperatorStatus, format_fallback_reason, get_fallback_names
from faultcage.model.outcomes import FATAL_OUTCOMES, NONFATAL_FAILURES, Cause, Outcome
from faultcage.model.records import Result
from faultcage.results.groups.dtypes import get_dtype_name
from faultcage.util.secrets import mask_secrets

#: An attempt with one of these outcomes may have been stopped by an operator.
BLOCKED_OUTCOMES = NONFATAL_FAILURES | FATAL_OUTCOMES | {Outcome.XFAIL, Outcome.SKIP}
_FALLBACK_STATUSES = (OperatorStatus.CPU_FALLBACK,)
_ERROR_STATUSES = (OperatorStatus.MISSING, OperatorStatus.UNSUPPORTED_DTYPE)
_MAX_FINDINGS_PER_ATTEMPT = 1000


def find_operators(result: Result, output: str, signatures: Signatures) -> list[OperatorFinding]:
    """Return the distinct findings in the message of `result` and in the `output` of its attempt.

    An error counts only if the test did not pass, since a passing test has expected or handled it.
    """
    statuses: Collection[OperatorStatus] = _FALLBACK_STATUSES
    if result.outcome in BLOCKED_OUTCOMES:
        statuses = tuple(OperatorStatus)
    findings = dict.fromkeys(_iterate_findings(f"{result.message}\n{output}", statuses, signatures))
    return list(findings)[:_MAX_FINDINGS_PER_ATTEMPT]


def record_operators(result: Result, process_exit: ProcessExit, signatures: Signatures) -> None:
    """Store in `result` the findings in `process_exit`, with the cause and the state independence that they imply."""
    warning_texts = (process_exit.reply or {}).get("warnings", ())
    result.operators = find_operators(result, "\n".join([*warning_texts, process_exit.output]), signatures)
    if not result.operators:
        return
    fallback_names = get_fallback_names(result.operators)
    if fallback_names and result.outcome is Outcome.PASS:
        result.cause = Cause.CPU_FALLBACK
        result.message = f"{format_fallback_reason(fallback_names)}; {result.message}".removesuffix("; ")
    elif result.outcome in NONFATAL_FAILURES and not result.cause:
        # Only the exception counts: the output may show an error that the test has handled. An unsupported dtype does
        # not count either, since an earlier test may have changed the default dtype.
        exception_statuses = {item.status for item in _iterate_findings(result.message, _ERROR_STATUSES, signatures)}
        if exception_statuses == {OperatorStatus.MISSING}:
            result.is_state_independent = True


def has_cpu_fallback(output: str, signatures: Signatures) -> bool:
    """Return True if `output` reports that an operator fell back to the CPU."""
    return bool(signatures.find_operators(output, _FALLBACK_STATUSES))


def count_results_before_hidden_fallbacks(results: Sequence[Result]) -> int:
    """Return how many of `results`, which one process gave in this order, cannot have a fallback that went unreported.

    An operator that only one test reports may warn once in each process, and so hide from the later tests.
    """
    names_by_position = [get_fallback_names(result.operators) for result in results]
    test_counts = Counter(name for names in names_by_position for name in names)
    for position, names in enumerate(names_by_position):
        if any(test_counts[name] == 1 for name in names):
            return position + 1
    return len(results)


def _iterate_findings(
    text: str, statuses: Collection[OperatorStatus], signatures: Signatures
) -> Iterator[OperatorFinding]:
    """Yield the findings in `text` that have one of `statuses`, with NumPy's dtype names and without secrets."""
    for finding in signatures.find_operators(text, statuses):
        dtype = get_dtype_name(mask_secrets(finding.dtype))
        yield OperatorFinding(mask_secrets(finding.name), finding.status, dtype)
