"""Giving a failed multi-process test the reason of the first rank that failed, instead of its launcher's."""

import re

from faultcage.model.launch import ProcessExit, RankFailure
from faultcage.model.outcomes import NONFATAL_FAILURES, Outcome
from faultcage.model.records import Result

#: A failure with none of these terms is the test's own, and the test may have expected its rank to fail.
_RELAYED_FAILURE = re.compile(
    r"process|rank|child|worker|exit|return ?code|status|signal|peer|^\w*\.?Empty\b|EOFError|Barrier", re.IGNORECASE
)


def apply_rank_failure(result: Result, reported: Result | None, process_exit: ProcessExit) -> None:
    """Update `result`, for which the test gave `reported`, with the rank failure in `process_exit`, if there is one."""
    failure = process_exit.rank_failure
    if failure is None:
        return
    if result.outcome is Outcome.TIMEOUT:
        result.message += f"; earlier, {_describe_failure(failure)}"
        return
    is_relayed = bool(reported and reported.outcome in NONFATAL_FAILURES and _RELAYED_FAILURE.search(reported.message))
    is_same_crash = result.outcome is Outcome.CRASH and not process_exit.signal and result.signal == failure.signal
    if result.outcome in NONFATAL_FAILURES and is_relayed:
        result.message = _describe_failure(failure)
        if failure.signal:
            result.outcome = Outcome.CRASH
            result.signal = failure.signal
    elif failure.signal and is_same_crash and is_relayed:
        result.message = _describe_failure(failure)
    elif failure.signal and is_same_crash and failure.name.startswith("rank "):
        result.message = result.message.replace("a child process", failure.name, 1)


def _describe_failure(failure: RankFailure) -> str:
    if failure.signal:
        return f"{failure.name} was killed by {failure.signal}"
    return f"{failure.name}: {failure.message}"
