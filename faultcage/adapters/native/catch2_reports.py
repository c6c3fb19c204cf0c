"""Parsing Catch2's listings, and the output of its XML and compact reporters."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from faultcage.adapters.native.reports import Report, replace_invalid_xml_characters, summarize_failures
from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result
from faultcage.util.text import join_lines, strip_ansi_escapes

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

#: Version 3 exits with this status if every case was skipped.
ALL_SKIPPED_STATUS = 4
#: Later releases exit with this status after any failure. Earlier ones exit with the number of failed assertions.
_FAILURE_STATUS = 42
#: The start of a case in the XML report, which follows the terminal's output in the log.
BOUNDARY_PATTERN = rb'<TestCase name="([^"\n]*)"'
_TOTALS = re.compile(
    r"^(?:(?P<none>No tests ran)\.?|(?:All tests passed \(|Passed (?:\d+|both|all) )[^\n']*[).]|"
    r"(?P<failed>Failed) (?:\d+|both|all) [^\n']*\.|test cases: (?P<counts>[ \w|]+)\nassertions: [- \w|]+)\s*\Z",
    re.M,
)
_ASSERTION = re.compile(r"^([^\n]+?:\d+): (failed - but was ok|failed|skipped|passed|warning|info|fatal error)", re.M)
_SKIP_REASON = re.compile(r"^(?:explicitly with \d+ \w+: )?'(.*)'$")
_MAY_FAIL_TAG = re.compile(r"\[!(?:mayfail|shouldfail)\]", re.I)
_NONFAILING_MACROS = ("CHECK_NOFAIL", "CHECKED_IF", "CHECKED_ELSE")
_TAG = re.compile(r"\[([^\]]*)\]")

type NamesAndTags = list[tuple[str, list[str]]]


def normalize_case_name(name: str) -> str:
    """Return `name` as it is after parsing the XML report."""
    return re.sub(r"[\t\r\n]", " ", name.strip())


def escape_case_name(name: str) -> str:
    """Return `name` as Catch2 writes it in an XML attribute."""
    return name.replace("&", "&amp;").replace("<", "&lt;").replace('"', "&quot;").replace("]]>", "]]&gt;")


def parse_names_and_tags(listing: str) -> NamesAndTags | None:
    """Return the name and the tags of each case in `listing`, or None if it is incomplete."""
    if not listing.startswith("<?xml"):
        return _parse_text_listing(listing)
    for event, element in _iterate_xml_events(listing):
        if event == "end" and element.tag == "MatchingTests":
            return [(case.findtext("Name", ""), _TAG.findall(case.findtext("Tags", ""))) for case in element]
    return None


def parse_report(process_exit: ProcessExit, case_names: Sequence[str]) -> Report:
    """Return the report of `process_exit`, a process that ran `case_names`."""
    report = Report()
    if process_exit.report.startswith("<?xml"):
        _parse_xml_report(process_exit.report, report)
        # The report has only what cases write to C++ streams. Any other output precedes it, without boundaries.
        report.has_unbounded_output = not process_exit.output.startswith(process_exit.report[:4096])
    elif len(case_names) == 1:
        _parse_compact_report(strip_ansi_escapes(process_exit.report), case_names[0], report)
    if all(result.outcome is Outcome.SKIP for result in report.results.values()):
        report.success_statuses = (0, ALL_SKIPPED_STATUS)
    return report


def _iterate_xml_events(text: str) -> Iterator[tuple[str, Element]]:
    """Yield the start and the end of each element in `text`, which may be truncated."""
    from xml.etree.ElementTree import ParseError, XMLPullParser

    parser: XMLPullParser[Element] = XMLPullParser(("start", "end"))
    parser.feed(replace_invalid_xml_characters(text))
    with contextlib.suppress(ParseError):
        yield from parser.read_events()  # type: ignore[misc]


def _parse_text_listing(listing: str) -> NamesAndTags | None:
    """Parse the `listing` of version 2: the cases with their tags, their count, and then their full names."""
    sections = re.search(r"Matching test cases:\n(.*)^(\d+) matching test cases?\n\n(.*)", listing, re.M | re.S)
    if not sections:
        return None
    tag_section, case_count, name_section = sections.groups()
    names = [quoted or plain for quoted, plain in re.findall(r'^(?:"(#.*)"|(.*))\t@.*$', name_section, re.M)]
    if len(names) != int(case_count):
        return None
    case_blocks = re.split(r"^  (?!  )", tag_section, flags=re.M)[1:]
    if len(case_blocks) != len(names):
        return [(name, []) for name in names]
    tag_lists = [_TAG.findall("".join(re.findall(r"^ {6}(.*)", block, re.M))) for block in case_blocks]
    return list(zip(names, tag_lists, strict=True))


def _parse_compact_report(text: str, case_name: str, report: Report) -> None:
    """Add the result of `case_name` in the compact reporter's `text` to `report`.

    The totals at the end are the verdict. A case's own messages are quoted, so they cannot end the text.
    """
    totals = _TOTALS.search(text, max(len(text) - 1000, 0))
    if not totals:
        return
    report.is_complete = True
    counts = totals["counts"] or ""
    messages_by_status = _group_assertions(text[: totals.start()].rstrip("=\n"))
    failures = messages_by_status["failed"]
    if failures and totals[0].startswith(("All tests passed", "Failed 0 ")):
        # Catch2 counts no case as failed for a listener's assertion.
        report.fixture_errors[case_name] = summarize_failures(failures)
    elif totals["failed"] or re.search(r"\d failed(?! as)", counts):
        report.add_result(case_name, Result(Outcome.FAIL, message=summarize_failures(failures)))
    elif "skipped" in counts:
        reason = next(iter(messages_by_status["skipped"]), "").partition(": ")[2]
        report.add_result(case_name, Result(Outcome.SKIP, message=_SKIP_REASON.sub(r"\1", reason)))
    elif failures:
        report.add_result(case_name, Result(Outcome.XFAIL, message=summarize_failures(failures)))
    elif not totals["none"]:
        report.add_result(case_name, Result(Outcome.PASS))


def _group_assertions(text: str) -> defaultdict[str, list[str]]:
    """Return the message of each assertion in the compact reporter's `text`, by its status."""
    parts = _ASSERTION.split(text)[1:]
    messages_by_status: defaultdict[str, list[str]] = defaultdict(list)
    for source_location, status, details in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        messages_by_status[status].append(f"{source_location}: {join_lines(details.lstrip(': '))}")
    return messages_by_status


def _parse_xml_report(text: str, report: Report) -> None:
    """Add the results in the XML reporter's `text` to `report`."""
    running_case = ""
    for event, element in _iterate_xml_events(text):
        if element.tag == "TestCase" and event == "start":
            running_case = normalize_case_name(element.get("name", ""))
            report.boundaries.append(escape_case_name(running_case))
        elif element.tag == "TestCase" and (result := _parse_case_result(element)):
            report.add_result(running_case, result)
            if result.outcome is Outcome.XFAIL and not _MAY_FAIL_TAG.search(element.get("tags", "")):
                report.fixture_errors[running_case] = result.message  # A listener's assertion failed.
            running_case = ""
        elif element.tag == "OverallResults":
            report.failure_statuses = (_FAILURE_STATUS, min(int(element.get("failures", 0)), 255))
        elif element.tag == "OverallResultsCases":
            report.is_complete = True
    if running_case:
        report.is_complete = False
        report.add_result(running_case, Result(Outcome.CRASH))


def _parse_case_result(case: Element) -> Result | None:
    """Return the result in the element `case`, or None if the process died in that case."""
    overall_result = case.find("OverallResult")
    if overall_result is None or case.find(".//FatalErrorCondition") is not None:
        return None
    failures = [_format_failure(element) for element in case.iter() if _is_failure(element)]
    duration = float(overall_result.get("durationInSeconds", 0))
    if overall_result.get("success") != "true":
        return Result(Outcome.FAIL, message=summarize_failures(failures), duration=duration)
    if failures:
        return Result(Outcome.XFAIL, message=summarize_failures(failures), duration=duration)
    if overall_result.get("skips", "0") != "0":
        return Result(Outcome.SKIP, message=join_lines(case.findtext(".//Skip", "")), duration=duration)
    return Result(Outcome.PASS, duration=duration)


def _is_failure(element: Element) -> bool:
    if element.get("type") in _NONFAILING_MACROS:
        return False
    is_false_expression = element.tag == "Expression" and element.get("success") == "false"
    return is_false_expression or element.tag in ("Failure", "Exception")


def _format_failure(element: Element) -> str:
    """Return the source location of `element`, its expression and the expansion of that, as one line."""
    texts = filter(None, map(join_lines, element.itertext()))
    return f"{element.get('filename')}:{element.get('line')}: {' for: '.join(texts)}"
