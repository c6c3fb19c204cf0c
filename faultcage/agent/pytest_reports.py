"""Running one pytest item, and turning pytest's reports into its verdict and its log."""

from __future__ import annotations

import re
import sys
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Generator

import pytest

from .verdicts import (
    FAILURE_OUTCOMES,
    NEVER_RAN,
    Verdict,
    classify_exception,
    combine_verdicts,
    create_teardown_verdict,
    log_exception,
)

if TYPE_CHECKING:
    from .pytest_fixtures import ScopedFixtures

HookWrapper = Generator[None, Any, None]
_RETURNED_GENERATOR = re.compile(r"None, but .* returned <(?:class ')?generator")
_DOCTEST_FAILURES = ("doctest.DocTestFailure", "_pytest.doctest.Multiple")
_NO_EXCEPTION = Verdict("fail")


class ItemRunner:
    """A plugin that runs items. It calls `on_failure` as soon as a phase or a subtest fails."""

    def __init__(self, fixtures: ScopedFixtures, on_failure: Callable[[Verdict], None]) -> None:
        self._fixtures = fixtures
        self._on_failure = on_failure
        #: The verdicts of the phases and subtests of the running item.
        self.verdicts: list[Verdict] = []
        self.has_any_item_failed = False
        self.item_count = 0
        #: The verdict for the exception of each phase whose report is not logged yet.
        self._exception_verdicts: dict[str, Verdict] = {}
        #: The item's failed reports as they were created, each with `_exception_verdicts` at that time.
        self._failed_reports: list[tuple[Any, dict[str, Verdict]]] = []
        self._has_test_started = False
        #: The distinct warnings that no log has yet.
        self._warning_texts: dict[str, None] = {}

    def run_item(self, item: Any, next_test: Any) -> Verdict:
        """Run `item`. See `TestRunner` for `next_test`."""
        self.verdicts = []
        self._exception_verdicts = {}
        self.item_count += 1
        is_unittest_case = hasattr(item, "startTest")
        self._has_test_started = not is_unittest_case
        if is_unittest_case:
            self._intercept_unittest_callbacks(item)
        next_item = self._fixtures.prepare_item(item, next_test)
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
        except BaseException as error:  # such as that of `pytest.exit`
            self.verdicts.append(Verdict("error", classify_exception(error).message))
            self.verdicts += self._fixtures.tear_down(next_test)
        # Some plugins that run a failed test again never log the failure.
        for report, exception_verdicts in self._failed_reports:
            if report.failed and combine_verdicts(self.verdicts).outcome not in FAILURE_OUTCOMES:
                self._exception_verdicts = exception_verdicts
                self.pytest_runtest_logreport(report)
        self._failed_reports = []
        if self._warning_texts:
            _write_to_log("".join(self._warning_texts).rstrip())
            self._warning_texts = {}
        verdict = combine_verdicts(self.verdicts)
        self.has_any_item_failed |= verdict.outcome in FAILURE_OUTCOMES
        return verdict

    def _intercept_unittest_callbacks(self, item: Any) -> None:
        """Observe the calls that unittest makes on `item`, which is its result object."""
        item.startTest = lambda _: setattr(self, "_has_test_started", True)
        item.addExpectedFailure = partial(_add_expected_failure, item)
        for method_name in ("addError", "addFailure"):
            setattr(item, method_name, partial(self._report_unittest_failure, item, method_name))

    def _report_unittest_failure(self, item: Any, method_name: str, case: Any, exception_info: Any) -> None:
        """Report `exception_info` at once, since pytest creates its report only after `tearDown`."""
        if isinstance(exception_info, tuple):
            self._on_failure(classify_exception(exception_info[1]))
        getattr(type(item), method_name)(item, case, exception_info)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> HookWrapper:
        hook_result = yield
        # Only now does `call` have the exception of a unittest case.
        if call.excinfo:
            self._record_exception(call.excinfo.value, call.when)
        if hook_result.excinfo:
            return
        report = hook_result.get_result()
        if report and report.failed:
            self._failed_reports.append((report, dict(self._exception_verdicts)))
        elif report and report.skipped and call.excinfo:
            if hasattr(report, "wasxfail") and self._exception_verdicts[call.when].outcome != "xfail":
                _write_to_log(report.longreprtext)
            else:
                log_exception(call.excinfo.value)

    def _record_exception(self, error: BaseException, phase: str) -> None:
        verdict = self._exception_verdicts[phase] = classify_exception(error)
        # The test's `xfail` mark does not cover this, since another test could have been the last of the scope.
        if verdict.outcome in FAILURE_OUTCOMES and self._fixtures.is_scope_teardown_error(error, phase):
            self.verdicts.append(create_teardown_verdict(f"teardown: {verdict.message}"))

    def pytest_warning_recorded(self, warning_message: Any) -> None:
        message = str(warning_message.message)
        if _RETURNED_GENERATOR.search(message):
            self.verdicts.append(Verdict("error", "the test returned a generator, which nothing ran"))
        location = warning_message.filename, warning_message.lineno
        self._warning_texts[warnings.formatwarning(message, warning_message.category, *location)] = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_report_teststatus(self, report: Any, config: Any) -> HookWrapper:
        """Print no progress dot for a pass. It would be the only output of most tests, and output must be searched."""
        hook_result = yield
        if report.passed and config.option.verbose <= 0 and not hook_result.excinfo:
            category, letter, _ = hook_result.get_result()
            if letter == ".":
                hook_result.force_result((category, "", ""))

    def pytest_runtest_logreport(self, report: Any) -> None:
        exception_verdict = self._exception_verdicts.pop(report.when, _NO_EXCEPTION)
        # A plugin that runs a failed test again gives the report an outcome of its own. It is still a failure.
        if report.outcome not in ("passed", "skipped"):
            text = report.longreprtext
            sections = (f"{title}:\n{content}" for title, content in report.sections if title.endswith(report.when))
            _write_to_log(text, *sections)
            self.verdicts.append(_classify_failure(report.when, text, exception_verdict))
            self._on_failure(self.verdicts[-1])
        elif hasattr(report, "wasxfail") and report.skipped:
            self.verdicts.append(Verdict("xfail", exception_verdict.message or report.wasxfail))
        elif hasattr(report, "context"):
            return  # A subtest that did not fail leaves the verdict to its test.
        elif report.skipped:
            self.verdicts.append(Verdict("skip", _get_skip_reason(report)))
        elif report.passed and report.when == "call":
            if not self._has_test_started:
                self.verdicts.append(NEVER_RAN)
            elif hasattr(report, "wasxfail"):
                self.verdicts.append(Verdict("pass", "it passed, though it is marked xfail (not strictly)"))
            else:
                self.verdicts.append(Verdict("pass"))


def _classify_failure(phase: str, report_text: str, exception_verdict: Verdict) -> Verdict:
    """Return the verdict for a failed report of `phase`, from its text and the verdict of its exception."""
    message = exception_verdict.message or report_text
    if report_text.startswith("[XPASS(strict)]") or message.startswith("Unexpected success"):
        return Verdict("xpass", message)
    if phase != "call":
        return Verdict("error", f"{phase}: {message}", unreached=phase == "setup")
    if message.startswith(_DOCTEST_FAILURES):
        return Verdict("fail", " ".join(report_text[report_text.rfind("\nExpected") + 1 :].split()))
    if exception_verdict.outcome == "fail":
        return Verdict("fail", message)
    return Verdict("error", message)


def _write_to_log(*texts: str) -> None:
    print("", *texts, sep="\n", file=sys.__stderr__, flush=True)


def _add_expected_failure(item: Any, case: Any, exception_info: Any, reason: str = "") -> None:
    """Log the exception of a unittest case that is expected to fail, which pytest discards."""
    log_exception(exception_info[1])
    type(item).addExpectedFailure(item, case, exception_info, reason or classify_exception(exception_info[1]).message)


def classify_collection_report(report: Any) -> Verdict | None:
    """Return the verdict for a collector whose `report` shows a failure or a skip, and None otherwise."""
    if report.failed:
        error_lines = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
        return Verdict("error", f"at import: {' '.join(error_lines) or report.longreprtext}")
    if report.skipped:
        return Verdict("skip", _get_skip_reason(report))
    return None


def _get_skip_reason(report: Any) -> str:
    reason = report.longrepr
    if isinstance(reason, tuple):
        _, _, reason = reason
    return re.sub("^Skipped: ", "", str(reason))
