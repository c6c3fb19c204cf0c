"""Reading the test cases of the Test Anything Protocol (TAP), versions 12 to 14."""

import io
import re
from collections import defaultdict, deque
from typing import NamedTuple

from faultcage.model.outcomes import Outcome
from faultcage.model.records import CaseResult
from faultcage.util.limits import MAX_CASE_COUNT
from faultcage.util.text import format_count, strip_ansi_escapes

_PLAN = re.compile(r"1\.\.(\d{1,18})\s*(?:#.*)?")
_TEST_POINT = re.compile(r"(not )?ok\b(?:\s+(\d{1,18})(?!\S))?\s*(?:-(?!\S))?(.*)")
_DIRECTIVE = re.compile(r"(?<!\S)#\s*+(?:(skip)\S*|(todo)\b):?(.*)", re.IGNORECASE)
_BAIL_OUT = re.compile(r"\s*+Bail out!.*", re.IGNORECASE)
_ESCAPE = re.compile(r"\\([#\\])")
#: What Perl's Test::More prints to standard error about a failure: its name, if it has one, and further comments.
_TEST_MORE_DIAGNOSTIC = re.compile(r"^#   Failed test(?: '(.*)'$)?.*\n(?:#(?!   Failed test| Looks like).*\n)*+", re.M)
#: Lines of a diagnostic that give only a location, delimit a YAML block, or are a subtest's passes and plan.
_UNINFORMATIVE_LINE = re.compile(r"---|\.\.\.|\(in test file .*|ok\b.*|1\.\.\d+|Failed test\b.*|at .* line \d+\.|")


class TapReport(NamedTuple):
    cases: list[CaseResult]
    #: Why the stream is not a complete report; empty if it is one.
    error_message: str


def parse_tap(stream_text: str, error_output: str = "") -> TapReport:
    """Return the cases in `stream_text`. `error_output` is searched for the diagnostics of failures."""
    parser = _TapParser()
    for line in io.StringIO(strip_ansi_escapes(stream_text).removeprefix("\ufeff"), newline=None):
        if error_message := parser.parse_line(line.rstrip()):
            break
    else:
        error_message = parser.check_plan()
    parser.attach_diagnostics(error_output)
    return TapReport(parser.cases, error_message)


class _TapParser:
    def __init__(self) -> None:
        self.cases: list[CaseResult] = []
        self._planned_count: int | None = None
        self._has_trailing_plan = False
        self._numbers: set[int] = set()
        #: Each failed case, with its description and the lines that explain it.
        self._failures: list[tuple[CaseResult, str, list[str]]] = []
        #: The lines of the last test point, if it failed and nothing has ended its diagnostic.
        self._open_diagnostic: list[str] | None = None
        #: The indented lines of a subtest, which precede its own test point.
        self._subtest_lines: list[str] = []

    def parse_line(self, line: str) -> str:
        """Process `line`. Return a message if it makes the stream invalid, and otherwise an empty string."""
        if test_point := _TEST_POINT.fullmatch(line):
            return self._add_test_point(test_point)
        if plan := _PLAN.fullmatch(line):
            if self._planned_count is not None:
                return f"its TAP has a second plan, {line}"
            self._planned_count = int(plan[1])
            self._has_trailing_plan = bool(self.cases)
        elif _BAIL_OUT.fullmatch(line):
            return line.strip()
        elif line.lstrip().startswith("# Subtest"):
            self._open_diagnostic = None
        elif self._open_diagnostic is not None:
            self._open_diagnostic.append(line)
        elif line.startswith("    "):
            self._subtest_lines.append(line)
        return ""

    def _add_test_point(self, test_point: re.Match[str]) -> str:
        negation, number_text, text = test_point.groups()
        number = int(number_text or len(self.cases) + 1)
        directive = _DIRECTIVE.search(text)
        if directive:
            text = text[: directive.start()]
        description = _ESCAPE.sub(r"\1", text.strip())
        case = CaseResult(description or str(number), Outcome.PASS)
        self._open_diagnostic = None
        if negation and directive and directive[2]:
            case.outcome = Outcome.XFAIL
            case.message = directive[3].strip()
        elif negation:
            case.outcome = Outcome.FAIL
            self._open_diagnostic = self._subtest_lines
            self._failures.append((case, description, self._open_diagnostic))
        elif directive and directive[1]:
            case.outcome = Outcome.SKIP
            case.message = directive[3].strip()
        self._subtest_lines = []
        self.cases.append(case)

        if len(self.cases) > MAX_CASE_COUNT:
            return f"a report is limited to {MAX_CASE_COUNT:,} cases"
        if self._has_trailing_plan:
            return f"its TAP has case {number} after the closing plan"
        if number in self._numbers:
            return f"its TAP has case {number} twice"
        self._numbers.add(number)
        return ""

    def check_plan(self) -> str:
        """Return a message if the cases do not meet the plan, and otherwise an empty string."""
        case_count = format_count(len(self.cases), "case")
        if self._planned_count is None:
            return f"its standard output has {case_count} and no TAP plan"
        if len(self.cases) != self._planned_count:
            return f"its TAP plan is 1..{self._planned_count}, and it reported {case_count}"
        if unplanned_numbers := self._numbers.difference(range(1, self._planned_count + 1)):
            return f"its TAP plan is 1..{self._planned_count}, and it reported case {min(unplanned_numbers)}"
        return ""

    def attach_diagnostics(self, error_output: str) -> None:
        """Set the message and the details of each failure, from its lines and from those in `error_output`."""
        diagnostics_by_description: defaultdict[str, deque[str]] = defaultdict(deque)
        for diagnostic in _TEST_MORE_DIAGNOSTIC.finditer(error_output):
            diagnostics_by_description[diagnostic[1] or ""].append(diagnostic[0])
        for case, description, lines in self._failures:
            if diagnostics := diagnostics_by_description.get(description):
                lines += diagnostics.popleft().splitlines()
            texts = [line.removeprefix("#").removeprefix(" ") for line in lines]
            case.details = "\n".join(texts)
            informative_texts = [text for text in map(str.strip, texts) if not _UNINFORMATIVE_LINE.fullmatch(text)]
            case.message = "; ".join(informative_texts) or "not ok"
