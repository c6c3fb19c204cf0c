"""The outcome of a test as a harness reports it, and the conversion of exceptions to outcomes."""

from __future__ import annotations

import re
import sys
import traceback
import unittest
from typing import Any, Iterable, NamedTuple

#: A test has a verdict for each phase and subtest. The first of these outcomes that occurs is the test's.
_PRECEDENCE = ("timeout", "fail", "error", "xpass", "xfail", "pass", "skip")
FAILURE_OUTCOMES = ("timeout", "fail", "error", "xpass")
_PYTEST_OUTCOMES = {"Skipped": "skip", "XFailed": "xfail", "Failed": "fail"}
_MAX_MESSAGE_LENGTH = 4000
#: Paddle's `OpTest` finally audits what all tests of a class have done, which a process with some of them cannot pass.
_PADDLE_CLASS_AUDIT = re.compile(
    r"tear[dD]own(?:Class)?: AssertionError: This test (?:of \S+ op needs check_grad|do not have op_type)"
)


class Verdict(NamedTuple):
    outcome: str
    message: str = ""
    #: The failure is not in the test's own code, so no expected failure covers it.
    unreached: bool = False
    #: The tear-down of a class, module or session failed, which any earlier test of the process may have caused.
    scope_teardown_failed: bool = False

    def to_reply(self) -> dict[str, Any]:
        """Return the fields that stand for this verdict in a message to the supervisor."""
        reply = {"outcome": self.outcome, "message": self.message, "unreached": self.unreached}
        if self.scope_teardown_failed:
            reply["scope_teardown_failed"] = True
        return reply


NEVER_RAN = Verdict("error", "the test was never run", unreached=True)


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the verdict of a test whose phases and subtests gave `verdicts`."""
    verdicts = discard_class_audits(verdicts)
    combined = min(verdicts, key=lambda verdict: _PRECEDENCE.index(verdict.outcome), default=NEVER_RAN)
    for verdict in verdicts:
        if verdict.scope_teardown_failed and not combined.scope_teardown_failed:
            return Verdict(combined.outcome, f"{combined.message}; {verdict.message}", True, True)
    return combined


def discard_class_audits(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Return `verdicts` without the failures of an audit that needs every test of a class in one process."""
    return [verdict for verdict in verdicts if not _PADDLE_CLASS_AUDIT.match(verdict.message)]


def create_teardown_verdict(message: str) -> Verdict:
    """Return the verdict for the tear-down of a class, module or session that failed with `message`."""
    return Verdict("error", message, unreached=True, scope_teardown_failed=True)


def classify_exception(error: BaseException) -> Verdict:
    """Return the verdict of a test that raised `error`."""
    error_type = type(error)
    if isinstance(error, unittest.SkipTest):
        return Verdict("skip", str(error))
    if error_type.__name__ in _PYTEST_OUTCOMES and hasattr(error, "pytrace"):
        return Verdict(_PYTEST_OUTCOMES[error_type.__name__], str(error)[:_MAX_MESSAGE_LENGTH])
    text = "".join(traceback.format_exception_only(error_type, error))[:_MAX_MESSAGE_LENGTH]
    message = " ".join(filter(None, map(str.strip, text.splitlines())))
    if isinstance(error, AssertionError):
        return Verdict("fail", message)
    return Verdict("error", message)


def log_exception(error: BaseException | None) -> None:
    """Print `error`, so that the driver finds a device's error even if the test expected it or skipped for it."""
    while error and not isinstance(error, unittest.SkipTest):  # A `SkipTest` has logged its cause already.
        if type(error).__name__ not in ("Skipped", "XFailed") or not hasattr(error, "pytrace"):
            traceback.print_exception(type(error), error, error.__traceback__, file=sys.__stderr__)
            return
        error = error.__context__


def log_causes_of_skips() -> None:
    """Make each `SkipTest` log the exception that is being handled, since a runner receives only the skip's reason."""

    def initialize_skip(skip: unittest.SkipTest, *arguments: object) -> None:
        super(unittest.SkipTest, skip).__init__(*arguments)
        log_exception(sys.exc_info()[1])

    unittest.SkipTest.__init__ = initialize_skip  # type: ignore[method-assign]
