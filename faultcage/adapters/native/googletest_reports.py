"""Parsing googletest's XML report and, for a batch that may die before it writes one, its event stream."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from faultcage.adapters.native.reports import Report, replace_invalid_xml_characters, summarize_failures
from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result
from faultcage.util.text import join_lines, strip_ansi_escapes

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_GLOBAL_TEAR_DOWN = "Global test environment tear-down"
#: The line that starts a case, a suite or the global tear-down, with or without colours.
BOUNDARY_PATTERN = (
    rb"(?:\x1b\[0;32m)?\[(?: RUN      \] (?:\x1b\[m)?(.+)"
    rb"|-{10}\] (?:\x1b\[m)?(?:\d+ tests? from (\S+?)(?:, where .*)?|(%b)))\n" % _GLOBAL_TEAR_DOWN.encode()
)
_PRINTED_FAILURE = re.compile(r"^(.+): Failure\n((?:[^\[\n].*\n)*)", re.M)
_PRINTED_SKIP = re.compile(r"^.+: Skipped\n((?:[^\[\n].*\n)*)", re.M)
#: The name ends before the description of a parameter, or before the duration.
_PRINTED_FAILED_CASE = re.compile(r"\[  FAILED  \] (.+?)(?:, where .*| \(\d+ ms\))?\r?$", re.M)
_EVENT = re.compile(r"^event=(\w+)&?(.*)\n", re.M)
_PASSED_FIELDS = re.compile(r"passed=1&elapsed_time=(\d+)ms")
_ELAPSED_TIME = re.compile(r"elapsed_time=(\d+)ms")
#: Newer reports put the failure of a global environment in a suite of this name.
_GLOBAL_SUITE = "NonTestSuiteFailure"


def parse_case_names(listing: str) -> list[str] | None:
    """Return the case names in the XML `listing`, or None if it is incomplete."""
    root = _parse_xml(listing)
    if root is None:
        return None
    return [name for name, _ in _iterate_cases(root)]


def parse_report(process_exit: ProcessExit) -> Report:
    """Return the report of `process_exit`, from its XML if that is complete and otherwise from its events."""
    output = strip_ansi_escapes(process_exit.output)
    stream = _EventStream(process_exit.events, output)
    root = _parse_xml(process_exit.report)
    if root is None:
        report = stream.report
        for name in report.results:
            if message := _get_fixture_error(name, stream.suite_errors):
                report.fixture_errors[name] = message
        return report

    report = Report(is_complete=True, boundaries=stream.report.boundaries)
    unstarted_names = _add_xml_results(report, root)
    # A check at exit, such as gMock's for leaked mocks, fails with the same status as a case does.
    report.failed_exit_check = "error" in output[output.rfind(" FAILED TEST") :].lower()
    # Under --gtest_repeat the XML has only the last iteration.
    for name in stream.unpassed_names:
        if name in report.results and report.results[name].outcome is Outcome.PASS:
            report.add_result(name, Result(Outcome.FAIL, message="it did not pass in every round"))

    has_failed_case = report.has_failed_case
    suite_errors = stream.suite_errors | _find_suite_errors(root)
    # Older versions omit a failed set-up from the report, and up to 1.10 from the exit status too.
    if not (process_exit.exit_code or unstarted_names):
        output = _get_output_outside_cases(output)
    if not (has_failed_case or suite_errors) and (failure := _PRINTED_FAILURE.search(output)):
        suite_errors[_GLOBAL_SUITE] = _format_failure("\n".join(failure.groups()))
    for name in (*report.results, *unstarted_names):
        if message := _get_fixture_error(name, suite_errors):
            report.fixture_errors[name] = message
        elif name not in report.results and not has_failed_case:  # After a failure, --gtest_fail_fast skips the rest.
            report.add_result(name, Result(Outcome.SKIP, message=_find_set_up_skip_reason(name, output)))
    return report


class _EventStream:
    """The parsed `events` of --gtest_stream_result_to.

    The events do not distinguish a skip from a failure. A case that ended without passing therefore has a result only
    if `output` says that it failed.
    """

    def __init__(self, events: str, output: str) -> None:
        self.report = Report()
        #: The message of each suite that failed outside its cases.
        self.suite_errors: dict[str, str] = {}
        #: The cases that ended without passing.
        self.unpassed_names: list[str] = []
        self._output = output
        self._printed_failed_names = set(_PRINTED_FAILED_CASE.findall(output))
        self._suite_name = _GLOBAL_SUITE
        #: The first message since the suite started that came from outside its cases.
        self._suite_message = ""
        self._running_case = ""
        self._case_messages: list[str] = []
        for event_name, fields in _EVENT.findall(events):
            self._handle_event(event_name, fields)
        if self._running_case:
            self.report.add_result(self._running_case, Result(Outcome.CRASH))

    def _handle_event(self, event_name: str, fields: str) -> None:
        match event_name:
            case "TestStart":
                self._running_case = f"{self._suite_name}.{fields.removeprefix('name=')}"
                self._case_messages = []
                self.report.boundaries.append(self._running_case)
            case "TestEnd":
                self._end_case(fields)
            case "TestPartResult":
                self._add_part_result(fields)
            case "TestCaseStart":  # The events call a suite a test case.
                self._suite_name = fields.removeprefix("name=")
                self._suite_message = ""
                self.report.boundaries.append(self._suite_name)
            case "TestCaseEnd":
                if self._suite_message and fields.startswith("passed=0"):
                    self.suite_errors[self._suite_name] = self._suite_message
                self._suite_name = _GLOBAL_SUITE
                self._suite_message = ""
            case "TestIterationEnd":
                self.report.boundaries.append(_GLOBAL_TEAR_DOWN)

    def _end_case(self, fields: str) -> None:
        name = self._running_case
        self._running_case = ""
        if passed := _PASSED_FIELDS.fullmatch(fields):
            self.report.add_result(name, Result(Outcome.PASS, duration=int(passed[1]) / 1000))
            return
        self.unpassed_names.append(name)
        if name in self._printed_failed_names:
            failure = Result(Outcome.FAIL, message=next(iter(self._case_messages), ""))
            if elapsed_time := _ELAPSED_TIME.search(fields):
                failure.duration = int(elapsed_time[1]) / 1000
            self.report.add_result(name, failure)

    def _add_part_result(self, fields: str) -> None:
        """Record the failure, skip or SUCCEED() that the `fields` of a TestPartResult event describe."""
        from urllib.parse import unquote

        file_name, line_number, text = (unquote(field.partition("=")[2]) for field in fields.split("&"))
        source_location = f"{file_name}:{line_number}"
        message = _format_failure(f"{source_location}\n{text}")
        if self._running_case:
            self._case_messages.append(message)
            return
        self._suite_message = self._suite_message or message
        if f"{source_location}: Failure" in self._output:
            self.suite_errors.setdefault(self._suite_name, self._suite_message)


def _parse_xml(text: str) -> Element | None:
    from xml.etree import ElementTree

    try:
        return ElementTree.fromstring(replace_invalid_xml_characters(text))
    except ElementTree.ParseError:
        return None


def _iterate_cases(root: Element) -> Iterator[tuple[str, Element]]:
    """Yield the full name and the element of each case under `root`."""
    for suite in root.iterfind("testsuite"):
        suite_name = suite.get("name")
        for case in suite.iterfind("testcase"):
            if case_name := case.get("name"):
                yield f"{suite_name}.{case_name}", case


def _add_xml_results(report: Report, root: Element) -> list[str]:
    """Add the results under `root` to `report`, and return the names of the cases that never started."""
    unstarted_names = []
    for name, case in _iterate_cases(root):
        if case.get("status") == "notrun":
            report.add_result(name, Result(Outcome.SKIP, message="disabled"))
        elif case.get("timestamp", "").startswith(("1969", "1970")):
            unstarted_names.append(name)  # Only its start time of 0 distinguishes it from a case that passed.
        else:
            result = _parse_case_result(case)
            properties = case.iterfind("properties/property")
            result.properties = {element.get("name", ""): element.get("value") for element in properties} or None
            report.add_result(name, result)
    return unstarted_names


def _parse_case_result(case: Element) -> Result:
    duration = float(case.get("time", 0))
    if failures := case.findall("failure"):
        messages = [_format_failure(failure.get("message", "")) for failure in failures]
        return Result(Outcome.FAIL, message=summarize_failures(messages), duration=duration)
    if case.get("result") == "skipped":
        reason = next((skip.get("message", "").partition("\n")[2] for skip in case.iterfind("skipped")), "")
        return Result(Outcome.SKIP, message=join_lines(reason), duration=duration)
    return Result(Outcome.PASS, duration=duration)


def _find_suite_errors(root: Element) -> dict[str, str]:
    """Return the message of each suite under `root` that failed outside its cases."""
    suite_errors = {}
    for suite in root.iterfind("testsuite"):
        failure = suite.find("testcase[@name='']/failure")
        if failure is not None:
            suite_errors[suite.get("name", "")] = _format_failure(failure.get("message", ""))
    return suite_errors


def _get_fixture_error(case_name: str, suite_errors: dict[str, str]) -> str:
    """Return the global error in `suite_errors`, or else that of the suite of `case_name`, or an empty string."""
    return suite_errors.get(_GLOBAL_SUITE) or suite_errors.get(case_name.rpartition(".")[0], "")


def _find_set_up_skip_reason(case_name: str, output: str) -> str:
    """Return the reason in `output` for which a set-up skipped `case_name`."""
    suite_name = case_name.rpartition(".")[0]
    suite_offset = max(output.find(f" from {suite_name}\n"), 0)
    if skip := _PRINTED_SKIP.search(output, suite_offset):
        return join_lines(skip[1])
    return "skipped in set-up"


def _format_failure(message: str) -> str:
    """Return `message`, whose first line is its source location, as one line."""
    source_location, _, text = message.partition("\n")
    return f"{source_location}: {join_lines(text)}".removeprefix("unknown file: ")


def _get_output_outside_cases(output: str) -> str:
    """Return the `output` before the first case and after the last, which no case can have written."""
    first_offset = output.find("[ RUN      ]")
    last_offset = output.rfind("[       OK ]")
    if 0 <= first_offset < last_offset:
        return output[:first_offset] + output[last_offset:]
    return ""
