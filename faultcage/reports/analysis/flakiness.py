"""A test's outcomes over several runs, as a string with one mark for each run, and what they show about flakiness."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from faultcage.model.outcomes import Cause, Outcome
from faultcage.reports.analysis.digests import Digest, read_digests
from faultcage.reports.evidence import get_list_name
from faultcage.state.run_state import RunState

#: An upper-case letter marks a failing outcome.
OUTCOME_MARKS: dict[str, str] = {
    Outcome.PASS: ".",
    Outcome.FLAKY: "~",
    Cause.ORDER_DEPENDENT: "o",
    Outcome.NO_ASSERTS: "0",
    Outcome.SKIP: "s",
    Outcome.KNOWN_FAULT: "k",
    Outcome.XFAIL: "x",
    Outcome.XPASS: "X",
    Outcome.FAIL: "F",
    Outcome.ERROR: "E",
    Outcome.CRASH: "C",
    Outcome.GPU_FAULT: "G",
    Outcome.TIMEOUT: "T",
    Outcome.NOT_RUN: "N",
}
ABSENT_MARK = "_"
#: After this many consecutive passes, a test is no longer considered flaky.
STABLE_PASS_COUNT = 20
_HISTORY_RUN_COUNT = 30
_MARK_SIMPLIFICATION = str.maketrans("XECGTxo", ".FFFFF~", f"0skN{ABSENT_MARK}")


class Flakiness(NamedTuple):
    #: How often the test changed between passing and failing.
    transition_count: int
    #: How often its outcome was `flaky`.
    retry_count: int
    run_count: int

    @property
    def is_flaky(self) -> bool:
        """One transition is a fix or a regression. Two make a test flaky, and so does a retry."""
        return self.transition_count > 1 or self.retry_count > 0


class RunHistory:
    """The outcomes in the other runs, partial ones included, of one run's list on its backend. It loads on demand."""

    def __init__(self, run: RunState) -> None:
        self._run = run

    def get_earlier_marks(self, test_name: str) -> str:
        """Return the marks of `test_name` in the last runs before this one, oldest first."""
        return self._earlier_marks.get(test_name, "")

    def get_later_marks(self, test_name: str) -> str:
        """Return the marks of `test_name` in the runs after this one, oldest first."""
        return self._later_marks.get(test_name, "")

    @cached_property
    def _digests(self) -> list[Digest]:
        digests, _ = read_digests(self._run.directory.parent)
        key = (get_list_name(self._run.header), self._run.backend)
        return [digest for digest in digests if (digest.list_name, digest.backend) == key]

    @cached_property
    def _earlier_marks(self) -> dict[str, str]:
        digests = [digest for digest in self._digests if digest.created < self._run.header.created]
        return build_outcome_marks(digests[-_HISTORY_RUN_COUNT:])

    @cached_property
    def _later_marks(self) -> dict[str, str]:
        digests = [digest for digest in self._digests if digest.created > self._run.header.created]
        return build_outcome_marks(digests[-_HISTORY_RUN_COUNT:])


def build_outcome_marks(digests: Sequence[Digest]) -> dict[str, str]:
    """Return, by test name, a string with one mark for each of `digests`."""
    marks_by_name: dict[str, bytearray] = {}
    absent_marks = "".ljust(len(digests), ABSENT_MARK).encode()
    mark_codes = {outcome: ord(mark) for outcome, mark in OUTCOME_MARKS.items()}
    for run_index, digest in enumerate(digests):
        for name, outcome in digest.iterate_outcomes():
            if (marks := marks_by_name.get(name)) is None:
                marks = marks_by_name[name] = bytearray(absent_marks)
            marks[run_index] = mark_codes[outcome]
    return {name: marks.decode() for name, marks in marks_by_name.items()}


def simplify_marks(marks: str) -> str:
    """Reduce `marks` to `.` for a pass, `F` for any failure and `~` for flaky. Drop runs that did not test it."""
    return marks.translate(_MARK_SIMPLIFICATION)


def measure_flakiness(marks: str) -> Flakiness:
    """Count the transitions, retries and runs in `marks`."""
    simple_marks = simplify_marks(marks)
    final_results = simple_marks.replace("~", ".")
    transition_count = final_results.count(".F") + final_results.count("F.")
    return Flakiness(transition_count, simple_marks.count("~"), len(simple_marks))


def count_trailing_passes(marks: str) -> int:
    """Count the consecutive passes at the end of `marks`."""
    simple_marks = simplify_marks(marks)
    return len(simple_marks) - len(simple_marks.rstrip("."))


def is_known_flake(marks: str) -> bool:
    """Return True if `marks` were flaky up to their last failure, and too few passes have followed it."""
    marks_to_last_failure = simplify_marks(marks).rstrip(".")
    return measure_flakiness(marks_to_last_failure).is_flaky and count_trailing_passes(marks) < STABLE_PASS_COUNT
