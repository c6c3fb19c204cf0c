"""Reading the test cases of JUnit XML, as pytest, CTest, googletest and Bazel write it."""

import contextlib
import math
import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from faultcage.model.outcomes import FAILING_OUTCOMES, Outcome
from faultcage.model.records import CaseResult
from faultcage.results.groups.error_lines import find_error_line
from faultcage.util.errors import SetupError
from faultcage.util.limits import (
    JUNIT_LIMITS,
    MAX_JUNIT_CASE_ELEMENTS,
    MAX_JUNIT_NESTING,
    check_case_count,
    create_limit_error,
    read_input_file,
)
from faultcage.util.text import join_lines

_FAILURE_TAGS = ("failure", "error")
_SUITE_TAGS = ("testsuites", "testsuite")
#: The first line of googletest's messages.
_GOOGLETEST_LOCATION = re.compile(r"(\S+:\d+|unknown file)\n")
#: How CTest describes a program that a signal killed.
_CTEST_CRASH = re.compile(r"SEGFAULT|ILLEGAL|NUMERICAL|INTERRUPT|OTHER_FAULT|Bus error|SIG[A-Z]+|Subprocess \w+")
_BAZEL_EXIT = re.compile(r"exited with error code (\d{1,3})")
#: Bazel reports a signal as 128 plus its number, and a timeout as SIGALRM.
_BAZEL_OUTCOMES_BY_STATUS = {128 + signal.SIGALRM: Outcome.TIMEOUT} | {
    128 + signal.Signals[name]: Outcome.CRASH
    for name in ("SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE", "SIGKILL", "SIGSEGV", "SIGSYS")
}
#: Bazel's directories for the shards and the repetitions of one target.
_BAZEL_SUBDIRECTORY = re.compile(r"/(?:shard|run)_\d+_of_\d+\w*$")
_BAZEL_REPORT_NAME = "test.xml"
#: It holds the reports of the attempts that Bazel repeated.
_BAZEL_ATTEMPTS_DIRECTORY = "test_attempts"


class NotJunitError(SetupError):
    """The root element of an XML file is not a JUnit suite."""


@dataclass
class JunitReport:
    cases: list[CaseResult] = field(default_factory=list)
    #: The earliest timestamp of a suite, in seconds since the epoch. One without a time zone is read as UTC.
    start_time: float | None = None


def read_junit_files(paths: Iterable[Path], directory: Path | None = None) -> JunitReport:
    """Return the cases in the files `paths`. Raise SetupError if one is invalid, or exceeds a limit.

    If `paths` were found by searching `directory`, other types of XML among them are ignored.
    """
    report = JunitReport()
    for path in paths:
        if directory and path.parent.name.endswith(_BAZEL_ATTEMPTS_DIRECTORY):
            continue
        try:
            _JunitParser(path, report, _get_name_prefix(path, directory)).parse_file()
        except NotJunitError:
            if directory is None:
                raise
    return report


def _get_name_prefix(path: Path, directory: Path | None) -> str:
    """Return the prefix for the cases of `path`: its Bazel target, if it is a `test.xml` below `directory`."""
    if directory is None or path.name != _BAZEL_REPORT_NAME:
        return ""
    target = _BAZEL_SUBDIRECTORY.sub("", f"/{path.parent.relative_to(directory)}").removeprefix("/")
    if target in ("", "."):
        return ""
    return f"{target}::"


@dataclass
class _OpenSuite:
    attributes: dict[str, str]
    #: The index in the report of its first case.
    first_case_index: int


class _JunitParser:
    """Adds the cases of the file `path` to `report`. Only one `testcase` is held as a tree at a time."""

    def __init__(self, path: Path, report: JunitReport, name_prefix: str) -> None:
        self._path = path
        self._report = report
        self._name_prefix = name_prefix
        self._depth = 0
        self._suites: list[_OpenSuite] = []
        #: The builder of the open child of a suite, and the depth at which that element began.
        self._builder: TreeBuilder | None = None
        self._builder_depth = 0
        self._element_count = 0
        self._last_failure_index = -1
        #: The cases of the open suite that failed as whole programs, and whose output the suite holds.
        self._cases_without_output: list[CaseResult] = []

    def parse_file(self) -> None:
        """Read the file. Raise SetupError unless it is a complete JUnit report."""
        content = read_input_file(self._path, JUNIT_LIMITS)
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler = self._start_element
        parser.EndElementHandler = self._end_element
        parser.CharacterDataHandler = self._add_text
        # expat loads no external resource without a handler for that. These declarations could multiply the content.
        parser.EntityDeclHandler = self._reject_declaration
        parser.AttlistDeclHandler = self._reject_declaration
        try:
            parser.Parse(content, True)
        except (expat.ExpatError, LookupError, ValueError) as error:
            raise SetupError(f"{self._path} is truncated, or is not valid XML: {error}.") from None

    def _reject_declaration(self, *_arguments: object) -> None:
        raise SetupError(f"{self._path} declares an XML entity or attribute list, which a JUnit report must not.")

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > MAX_JUNIT_NESTING:
            raise create_limit_error(self._path, JUNIT_LIMITS.description, f"{MAX_JUNIT_NESTING} levels of elements")
        if self._depth == 1 and tag not in _SUITE_TAGS:
            raise NotJunitError(f"{self._path} is not JUnit XML: its root is <{tag}>, not <testsuites> or <testsuite>.")
        if self._builder is None and tag in _SUITE_TAGS:
            self._suites.append(_OpenSuite(attributes, len(self._report.cases)))
            self._update_start_time(attributes.get("timestamp", ""))
        elif self._builder is None and tag in ("testcase", "system-out", *_FAILURE_TAGS):
            self._builder = TreeBuilder()
            self._builder_depth = self._depth
            self._element_count = 0
        if self._builder is not None:
            self._element_count += 1
            if self._element_count > MAX_JUNIT_CASE_ELEMENTS:
                raise create_limit_error(self._path, "a <testcase>", f"{MAX_JUNIT_CASE_ELEMENTS:,} elements")
            self._builder.start(tag, attributes)

    def _add_text(self, text: str) -> None:
        if self._builder is not None:
            self._builder.data(text)

    def _end_element(self, tag: str) -> None:
        if self._builder is not None:
            element = self._builder.end(tag)
            if self._depth == self._builder_depth:
                self._builder = None
                self._handle_element(element)
        elif tag in _SUITE_TAGS:
            self._close_suite(self._suites.pop())
        self._depth -= 1

    def _update_start_time(self, timestamp: str) -> None:
        with contextlib.suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(timestamp)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
            # googletest gives a suite that did not run the start of the epoch, in local time.
            if 1970 < moment.year < 9999:
                self._report.start_time = min(seconds, self._report.start_time or seconds)

    def _handle_element(self, element: Element) -> None:
        """Add the case or the failure in `element`, or give a suite's `system-out` to the cases that lack it."""
        if element.tag == "system-out":
            for case in self._cases_without_output:
                _add_program_output(case, element.text or "")
            self._cases_without_output.clear()
            return
        if element.tag in _FAILURE_TAGS:  # It belongs to the suite itself.
            failure, element = element, Element("testcase")
            element.append(failure)
        case = _convert_case(element, self._suites[-1].attributes.get("name", ""))
        # Bazel names the only case of a program that wrote no report after the target.
        if not self._name_prefix.startswith(f"{case.name}::"):
            case.name = self._name_prefix + case.name
        if _BAZEL_EXIT.fullmatch(case.message):
            self._cases_without_output.append(case)
        self._add_case(case)

    def _add_case(self, case: CaseResult) -> None:
        cases = self._report.cases
        previous_case = cases[-1] if cases else None
        # pytest writes a second element for a failed test whose tear-down fails too.
        if previous_case and previous_case.name == case.name and case.message.startswith("failed on teardown"):
            previous_case.outcome = case.outcome
            previous_case.message += f"; {case.message}"
            previous_case.details += f"\n{case.details}"
        else:
            cases.append(case)
            check_case_count(self._path, len(cases))
        if case.outcome in FAILING_OUTCOMES:
            self._last_failure_index = len(cases) - 1

    def _close_suite(self, suite: _OpenSuite) -> None:
        """Add a failing case if `suite` counts a failure that none of its cases shows."""
        self._cases_without_output.clear()
        if self._last_failure_index >= suite.first_case_index:
            return
        for count_name in ("failures", "errors"):
            count_text = suite.attributes.get(count_name, "")
            if re.fullmatch("0*[1-9][0-9]*", count_text):
                name = self._name_prefix + _format_suite_case_name(suite.attributes.get("name", ""))
                message = f'the suite has {count_name}="{count_text}", but none of its cases failed'
                self._add_case(CaseResult(name, Outcome.ERROR, message))
                return


def _format_suite_case_name(suite_name: str) -> str:
    """Return the name of the case that stands for a failure in `suite_name` outside its tests."""
    return f"{suite_name}.(suite)".removeprefix(".")


def _convert_case(element: Element, suite_name: str) -> CaseResult:
    """Return the result in the `testcase` `element`, which belongs to the suite `suite_name`."""
    name = element.get("name", "")
    class_name = element.get("classname", "")
    if not name:
        name = _format_suite_case_name(class_name or suite_name)
    elif class_name not in ("", name):
        name = f"{class_name}.{name}"
    case = CaseResult(name, Outcome.PASS, duration=_parse_duration(element.get("time", "")))
    status = element.get("status", "")
    failures = [child for child in element if child.tag in _FAILURE_TAGS]
    skip = element.find("skipped")
    if failures:
        _apply_failures(case, element, failures)
    elif status in ("fail", "failed"):
        case.outcome = Outcome.FAIL
    elif skip is not None:
        _apply_skip(case, element, skip)
    elif status in ("notrun", "disabled", "skipped") or element.get("result") in ("skipped", "suppressed"):
        case.outcome = Outcome.SKIP
        case.message = "disabled"
    return case


def _parse_duration(text: str) -> float:
    """Return the seconds in `text`, or 0 if it is not a finite number."""
    try:
        seconds = float(text)
    except ValueError:
        return 0.0
    if not 0 < seconds < math.inf:
        return 0.0
    return seconds


def _get_message(element: Element) -> str:
    """Return the message of the `failure`, `error` or `skipped` `element`."""
    message = (element.get("message") or element.text or "").strip()
    if location := _GOOGLETEST_LOCATION.match(message):
        return f"{location[1]}: {join_lines(message[location.end() :])}".removeprefix("unknown file: ")
    return message


def _apply_failures(case: CaseResult, element: Element, failures: list[Element]) -> None:
    """Give `case` the outcome, message and text of `failures`, which are children of the `testcase` `element`."""
    case.outcome = Outcome.FAIL
    if failures[0].tag == "error":
        case.outcome = Outcome.ERROR
    case.message = _get_message(failures[0])
    failure_text = "\n".join(failure.text for failure in failures if failure.text)
    output = "\n".join(child.text for child in element if child.tag in ("system-out", "system-err") and child.text)
    if failure_text.strip():
        case.details = f"{failure_text}\n{output}"
    elif bazel_exit := _BAZEL_EXIT.fullmatch(case.message):
        case.outcome = _BAZEL_OUTCOMES_BY_STATUS.get(int(bazel_exit[1]), Outcome.FAIL)
        case.details = output
    else:
        if case.message == "Timeout":
            case.outcome = Outcome.TIMEOUT
        elif _CTEST_CRASH.fullmatch(case.message):
            case.outcome = Outcome.CRASH
        _add_program_output(case, output)


def _add_program_output(case: CaseResult, output: str) -> None:
    """Add `output` to `case`, a whole program whose message says only how it ended."""
    case.details += output
    if case.outcome is Outcome.FAIL:
        case.message = f"{case.message or 'Failed'}: {find_error_line(output)}".removesuffix(": ")


def _apply_skip(case: CaseResult, element: Element, skip: Element) -> None:
    """Give `case` the outcome and the message of `skip`, which is a child of the `testcase` `element`."""
    case.outcome = Outcome.SKIP
    case.message = _get_message(skip)
    is_ctest_case = element.get("status") == "notrun" and element.get("classname") == element.get("name")
    if skip.get("type") == "pytest.xfail":
        case.outcome = Outcome.XFAIL
    elif is_ctest_case and not case.message.startswith(("SKIP_", "Disabled")):
        # CTest fails for a test that it could not start, such as a missing program, but reports it as skipped.
        case.outcome = Outcome.ERROR
