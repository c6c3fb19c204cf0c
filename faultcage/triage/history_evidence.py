"""What a run and the other runs of its list show about one test. An objection is a reason not to edit the list."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime

from faultcage.model.outcomes import FATAL_OUTCOMES, NONFATAL_FAILURES, Cause, Outcome
from faultcage.model.records import RerunReason, Test
from faultcage.reports.analysis.flakiness import (
    OUTCOME_MARKS,
    STABLE_PASS_COUNT,
    RunHistory,
    count_trailing_passes,
    simplify_marks,
)
from faultcage.state.run_state import RunState
from faultcage.state.verdicts import can_be_expected
from faultcage.util.text import make_printable

#: A test that has failed in this many consecutive runs is broken, and no longer flaky.
_BROKEN_RUN_COUNT = 3
_FATAL_MARKS = frozenset(OUTCOME_MARKS[outcome] for outcome in FATAL_OUTCOMES)
#: The platform in a generated comment, which `format_platform_and_date` wrote.
_NOTED_PLATFORM = re.compile(r"(?:Seen to fault|Seen to be flaky|Listed again as flaky): .*? on (.+?), \d{4}-")


def find_noted_platform(reason: str) -> str | None:
    """Return the platform that a generated comment in `reason` names, if there is one."""
    if match := _NOTED_PLATFORM.search(reason):
        return match[1]
    return None


class HistoryEvidence:
    """Judges the tests of one run."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._history = RunHistory(run)

    def format_platform(self, test: Test) -> str:
        """Describe the backend and runtime that `test` ran on."""
        platform = make_printable(self._run.backend or "an unknown backend")
        if test.runtime == "embedded":
            platform += " (embedded)"
        return platform

    def format_platform_and_date(self, test: Test) -> str:
        """Return the end of a generated comment about `test`."""
        return f"on {self.format_platform(test)}, {datetime.fromtimestamp(self._run.header.created, UTC).date()}"

    def iterate_objections_to_pass(self, test: Test, subject: str) -> Iterator[str]:
        """Yield each reason why the pass of `test` does not show a fix. Each sentence starts with `subject`."""
        attempts = self._run.get_attempts(test)
        harmless_reasons = (None, RerunReason.INTERRUPTED, RerunReason.FALLBACK_CHECK)
        if any(attempt.rerun_reason not in harmless_reasons for attempt in attempts):
            yield f"{subject} needed more than one attempt"
        if simplify_marks(self._history.get_later_marks(test.name)).strip("."):
            yield f"{subject} has failed in a later run"
        if simplify_marks(self._history.get_earlier_marks(test.name)).replace("~", "F.").count(".F") > 1:
            yield f"{subject} has passed and then failed again more than once, so one pass proves little"

    def is_stable(self, test: Test) -> bool:
        """Return True if `test` passed at its first attempt in this run, and in enough consecutive runs."""
        has_passed = self._run.get_verdict(test).outcome is Outcome.PASS
        return has_passed and count_trailing_passes(self._get_marks(test)) >= STABLE_PASS_COUNT

    def is_flaky(self, test: Test) -> bool:
        """Return True if `test` needed a retry or began to fail at least twice. Once may be a bug that was fixed."""
        marks = self._get_simple_marks(test)
        return marks.replace("~", ".F.").count(".F") > 1 and count_trailing_passes(marks) < STABLE_PASS_COUNT

    def describe_flakiness(self, test: Test) -> str:
        """Return the reason for quarantining `test`."""
        marks = self._get_simple_marks(test)
        return f"failed in {len(marks) - marks.count('.')} of {len(marks)} runs {self.format_platform_and_date(test)}"

    def find_objection_to_quarantine(self, test: Test) -> str:
        """Return why the flaky `test` should not be quarantined, or ""."""
        verdict = self._run.get_verdict(test)
        if not _FATAL_MARKS.isdisjoint(self._get_marks(test)):
            return "it is flaky, but it has crashed, faulted or timed out, which quarantine never covers"
        if verdict.outcome in NONFATAL_FAILURES and not can_be_expected(verdict.result):
            return "it is flaky, but quarantine covers only a test that ran, and failed with no device or host cause"
        simple_marks = self._get_simple_marks(test)
        if len(simple_marks) - len(simple_marks.rstrip("F")) >= _BROKEN_RUN_COUNT:
            return f"it was flaky, but it has failed in each of its last {_BROKEN_RUN_COUNT} runs"
        return ""

    def _get_marks(self, test: Test) -> str:
        """Return the marks of `test` in the earlier runs, this run and the later runs."""
        verdict = self._run.get_verdict(test)
        mark = OUTCOME_MARKS[verdict.outcome]
        if verdict.result.cause is Cause.ORDER_DEPENDENT:
            mark = OUTCOME_MARKS[Cause.ORDER_DEPENDENT]
        return self._history.get_earlier_marks(test.name) + mark + self._history.get_later_marks(test.name)

    def _get_simple_marks(self, test: Test) -> str:
        """Return the simplified marks of `test`. An order-dependent failure is a pass, since another test causes it."""
        return simplify_marks(self._get_marks(test).replace(OUTCOME_MARKS[Cause.ORDER_DEPENDENT], "."))
