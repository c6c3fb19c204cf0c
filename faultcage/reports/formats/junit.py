"""JUnit XML, limited to what both Ant's schema and that of Jenkins's xUnit plugin allow.

The exception is the properties of a test that records some, which are where pytest puts them.
"""

import re
from collections import Counter
from datetime import UTC, datetime
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from faultcage.model.outcomes import Outcome
from faultcage.model.records import Test
from faultcage.reports.console.summary import format_rerun_command, format_runtime_and_device
from faultcage.reports.evidence import (
    escape_control_characters,
    format_outcome_with_cause,
    format_properties,
    get_list_name,
    read_log_excerpts,
    truncate_text,
)
from faultcage.reports.pass_rate import format_pass_rate, format_rate_without_suite_skips
from faultcage.reports.run_notes import build_run_notes
from faultcage.results.rows import ResultRow, compute_exit_status
from faultcage.results.table import ResultTable, lacks_closing_checks
from faultcage.state.run_state import RunState

_MAX_MESSAGE_LENGTH = 1000
_MAX_FLAKY_REASON_LENGTH = 200


def render_junit(run: RunState, table: ResultTable) -> str:
    """Return the JUnit XML of `run`, whose results are `table`."""
    rows = table.rows
    suite_name = escape_control_characters(get_list_name(run.header)).strip() or "tests"
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=suite_name, package=suite_name, id="0")
    _add_properties(suite, run, rows)

    log_excerpts = read_log_excerpts(run, table)
    for test, row in zip(run.tests, rows, strict=True):
        _add_test_case(suite, run, test, row, log_excerpts.get(test.index, ""))
    tag_counts = Counter(map(_get_result_tag, rows))
    # A run can fail without a failing row, and its report must then fail too.
    if not any(row.fails_run for row in rows) and (message := _describe_run_failure(run, rows)):
        case = SubElement(suite, "testcase", name="(the run)", classname=_build_class_name("", suite_name), time="0")
        SubElement(case, "error", type="error", message=message)
        tag_counts["error"] += 1

    output_lines = build_run_notes(run)
    for row in rows:
        if row.outcome == Outcome.FLAKY:
            output_lines.append(f"Flaky: {row.test}: {truncate_text(row.reason, _MAX_FLAKY_REASON_LENGTH)}")
    SubElement(suite, "system-out").text = escape_control_characters("\n".join(output_lines))
    SubElement(suite, "system-err")
    suite.attrib |= {
        "timestamp": f"{datetime.fromtimestamp(run.header.created, UTC):%Y-%m-%dT%H:%M:%S}",
        "hostname": escape_control_characters(next((session.host for session in run.sessions), "")) or "localhost",
        "tests": str(tag_counts.total()),
        "failures": str(tag_counts["failure"]),
        "errors": str(tag_counts["error"]),
        "skipped": str(tag_counts["skipped"]),
        "time": f"{sum(row.duration_s or 0 for row in rows):.3f}",
    }
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_properties(suite: Element, run: RunState, rows: list[ResultRow]) -> None:
    properties = SubElement(suite, "properties")
    values_by_name = {
        "run": run.directory.name,
        "where": format_runtime_and_device(run),
        "pass_rate": format_pass_rate(rows),
        "pass_rate_without_skips": format_rate_without_suite_skips(run, rows),
        "partial": run.partial_reason,
    }
    for name, value in values_by_name.items():
        if value:
            SubElement(properties, "property", name=name, value=escape_control_characters(value))


def _get_result_tag(row: ResultRow) -> str:
    """Return the tag of the element inside the test case of `row`. Readers count a case without one as a success."""
    if row.outcome in (Outcome.PASS, Outcome.FLAKY):
        return ""
    if not row.fails_run:
        return "skipped"
    if row.outcome in (Outcome.FAIL, Outcome.XPASS):
        return "failure"
    return "error"


def _add_test_case(suite: Element, run: RunState, test: Test, row: ResultRow, log_excerpt: str) -> None:
    name = escape_control_characters(row.test)
    class_name = _build_class_name(name, suite.attrib["name"])
    case = SubElement(suite, "testcase", name=name, classname=class_name, time=f"{row.duration_s or 0:.3f}")
    if properties := format_properties(run.get_verdict(test).result.properties):
        properties_element = SubElement(case, "properties")
        for property_name, value in properties:
            SubElement(properties_element, "property", name=property_name, value=value)
    tag = _get_result_tag(row)
    if not tag:
        return
    message = format_outcome_with_cause(row.outcome, row.cause)
    if row.reason:
        message += f": {row.reason}"
    result = SubElement(case, tag, message=escape_control_characters(truncate_text(message, _MAX_MESSAGE_LENGTH)))
    if row.fails_run:
        result.set("type", row.outcome)
        if row.outcome != Outcome.NOT_RUN:
            result.text = _format_failure_details(run, test, row, log_excerpt)


def _describe_run_failure(run: RunState, rows: list[ResultRow]) -> str:
    """Return why `run` fails although none of its `rows` does, or "" if it does not fail."""
    if lacks_closing_checks(run, rows):
        return "it is unfinished"
    if compute_exit_status(rows, run.requires_a_pass) == 1:
        return "nothing passed"
    return ""


def _build_class_name(test_name: str, suite_name: str) -> str:
    """Return the class name of `test_name`, or one from `suite_name` if it has no file.

    Jenkins shows the part before the last dot as the package: `tests/a.py::T::test_x` is in class T of tests.a.
    """
    file, *scopes = test_name.partition("[")[0].split("::")
    if not scopes:
        return _convert_path_to_package(suite_name)
    # A Python test's classes precede its last scope, and a googletest case has its suite before a dot.
    class_names = [*scopes[:-1], *re.findall(r"^([\w/]+)\.[\w/]+$", scopes[-1])]
    return ".".join([_convert_path_to_package(file), *(name.replace(".", "_") for name in class_names)])


def _convert_path_to_package(path: str) -> str:
    components = re.sub(r"\.(?:py|txt)$", "", path).split("/")
    return ".".join(component.replace(".", "_") for component in components if component.strip(".")) or "tests"


def _format_failure_details(run: RunState, test: Test, row: ResultRow, log_excerpt: str) -> str:
    paragraphs = []
    if row.reason:
        paragraphs.append(row.reason)
    if kernel_log_lines := run.get_verdict(test).result.kernel_log_lines:
        paragraphs.append(f"Kernel log:\n{kernel_log_lines}")
    if row.attempts and test.target:
        paragraphs.append(f"On device {row.device} of {row.host}. To reproduce: {format_rerun_command(run, test)}")
    if row.log:
        paragraphs.append(f"{row.log}:\n{log_excerpt}")
    elif log_excerpt:
        paragraphs.append(log_excerpt)
    return escape_control_characters("\n\n".join(paragraphs))
