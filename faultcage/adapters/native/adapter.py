"""Starting the cases of a test binary and parsing their results, whatever the framework."""

import os
from abc import abstractmethod
from collections.abc import Sequence

from faultcage.adapters.interface import (
    BatchAdapter,
    BatchResult,
    Discovery,
    DiscoveryExecutor,
    DiscoveryScope,
    SchedulingConstraints,
    WorkerSupport,
)
from faultcage.adapters.native.binaries import contains_any_string
from faultcage.adapters.native.discovery import Case, NativeDiscovery
from faultcage.adapters.native.entries import NativeEntryParser
from faultcage.adapters.native.reports import LEAK_REPORT, Report
from faultcage.model.entries import Entry
from faultcage.model.launch import SELF_TRACING_MARKERS, Launch, ProcessExit
from faultcage.model.options import EntryOptions
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result, Test
from faultcage.util.text import get_last_line

#: Linux accepts at most 128 KiB in one argument. A batch leaves the tests that do not fit for the next process.
_MAX_FILTER_BYTES = 100_000


class NativeAdapter(BatchAdapter):
    """The part that all C++ frameworks share. A subclass builds the binary's arguments and parses its reports."""

    parser: NativeEntryParser
    #: The characters that follow the name of a suite, or of a parametrized test, in the name of a case.
    name_separators = ""

    @abstractmethod
    def build_listing_launch(self, binary_path: str, options: EntryOptions) -> Launch:
        """Return the launch that makes `binary_path` list its cases in REPORT_FILE, and run none."""

    @abstractmethod
    def parse_listing(self, options: EntryOptions, listing: str) -> list[Case] | None:
        """Return the cases in `listing` in their order of execution, or None if `listing` is incomplete."""

    @abstractmethod
    def format_selector(self, case_name: str) -> str:
        """Return the filter that selects `case_name`, a case without a `Case.selector`."""

    @abstractmethod
    def build_filtered_launch(self, binary_path: str, test: Test, selectors: Sequence[str]) -> Launch:
        """Return how a user would run the cases that `selectors` select, with the options and the seed of `test`."""

    @abstractmethod
    def add_reporting(self, launch: Launch, tests: Sequence[Test]) -> Launch:
        """Return `launch` changed to write REPORT_FILE and, for several `tests`, to show progress and boundaries."""

    @abstractmethod
    def format_boundary(self, case_name: str) -> str:
        """Return the text that `Launch.boundary_pattern` captures where `case_name` starts."""

    @abstractmethod
    def parse_report(self, process_exit: ProcessExit, case_names: Sequence[str]) -> Report:
        """Return the report of the process that ran `case_names`. In a batch, the case that it died in is a `crash`."""

    def supports_batches(self) -> bool:
        return True

    def discover_tests(self, entries: Sequence[Entry], scope: DiscoveryScope, executor: DiscoveryExecutor) -> Discovery:
        return Discovery(NativeDiscovery(self, entries, scope).find_tests(executor), self.parser.name)

    def get_scheduling_constraints(self, test: Test) -> SchedulingConstraints:
        options = test.options
        # A checker reports on the process as a whole, and a provoked device fault would reach the later cases.
        if self._uses_checker or options.provokes or test.hints or not self.supports_batches():
            return SchedulingConstraints()
        binary_name = self.parser.get_target_file(test.target)
        worker_key = (binary_name, options.env, options.dir, options.args, options.timeout, test.seed)
        return SchedulingConstraints(WorkerSupport.BY_DEFAULT, worker_key, is_batch=True, scope=(binary_name,))

    def build_launch(self, test: Test) -> Launch:
        return self.build_batch_launch([test])

    def build_standalone_launch(self, test: Test) -> Launch:
        return self._build_user_launch([test])

    def build_batch_launch(self, tests: Sequence[Test]) -> Launch:
        launch = self.add_reporting(self._build_user_launch(tests), tests)
        if len(tests) > 1:
            boundaries = tuple(self.format_boundary(_get_case_name(test)) for test in tests)
            launch = launch._replace(test_boundaries=boundaries)
        return launch._replace(dump_stacks_on_timeout=not self._uses_checker, traced=self._can_trace(launch))

    def parse_result(self, test: Test, process_exit: ProcessExit) -> Result | None:
        case_name = _get_case_name(test)
        report = self.parse_report(process_exit, [case_name])
        exit_description = f"exited with status {process_exit.exit_code}"
        if not report.is_complete:
            message = f"{exit_description} without a verdict"
            if process_exit.exit_code:
                message += f": {get_last_line(process_exit.output)}".rstrip(": ")
            return Result(Outcome.CRASH, message=message)
        result = report.results.get(case_name)
        if case_name in report.fixture_errors:
            return _build_fixture_error(report.fixture_errors[case_name], result)
        if not result:
            return Result(Outcome.ERROR, message=f"the binary has no case {case_name} now", unreached=True)
        if not report.explains_exit(process_exit):
            verdict = ": ".join(filter(None, [result.outcome, result.message]))
            return Result(Outcome.CRASH, message=f"{exit_description} after reporting {verdict}")
        return result

    def parse_batch_result(self, tests: Sequence[Test], process_exit: ProcessExit) -> BatchResult:
        case_names = [_get_case_name(test) for test in tests]
        report = self.parse_report(process_exit, case_names)
        # Any other status may be a checker's, which a failure in the same batch must not hide.
        is_framework_status = process_exit.exit_code in (*report.success_statuses, *report.failure_statuses)
        failed_exit_check = bool(process_exit.exit_code) and (
            report.failed_exit_check or LEAK_REPORT in process_exit.output
        )
        error_message = ""
        if report.fixture_errors:
            error_message = f"a set-up or tear-down failed: {next(iter(report.fixture_errors.values()))}"
        indexes_by_boundary = {self.format_boundary(name): index for index, name in enumerate(case_names)}
        reliable_boundaries = report.find_reliable_boundaries(process_exit.boundaries)
        return BatchResult(
            results=[_get_batch_case_result(report, name) for name in case_names],
            exited_cleanly=is_framework_status and not failed_exit_check and report.explains_exit(process_exit),
            error_message=error_message,
            failed_exit_check=failed_exit_check,
            start_order=[indexes_by_boundary[text] for text in report.boundaries if text in indexes_by_boundary],
            own_log_indexes={index for text, index in indexes_by_boundary.items() if text in reliable_boundaries},
        )

    def resolve_path(self, binary_name: str) -> str:
        """Return the absolute path of `binary_name`, a path as the list spells it."""
        return os.path.join(self.context.cwd, os.path.expanduser(binary_name))

    @property
    def _uses_checker(self) -> bool:
        return bool(self.context.settings.wrap or self.context.settings.sanitize)

    def _can_trace(self, launch: Launch) -> bool:
        """Return True if the supervisor may trace `launch`. A process that traces itself can have no other tracer."""
        preloaded_libraries = dict(launch.env).get("LD_PRELOAD") or os.environ.get("LD_PRELOAD", "")
        if self.context.settings.isolation == "cold" or "san" in preloaded_libraries:
            return False
        return not contains_any_string(launch.argv[0], SELF_TRACING_MARKERS)

    def _build_user_launch(self, tests: Sequence[Test]) -> Launch:
        binary_path = self.resolve_path(self.parser.get_target_file(tests[0].target))
        return self.build_filtered_launch(binary_path, tests[0], self._build_selectors(tests))

    def _build_selectors(self, tests: Sequence[Test]) -> list[str]:
        """Return the selectors of as many of `tests` as fit in one argument, and at least that of the first."""
        selectors: list[str] = []
        byte_count = 0
        for test in tests:
            selector = (test.hints or {}).get("selector") or self.format_selector(_get_case_name(test))
            byte_count += len(selector.encode()) + 1
            if selectors and byte_count > _MAX_FILTER_BYTES:
                break
            selectors.append(selector)
        return selectors


def _get_case_name(test: Test) -> str:
    return test.target.partition("::")[2]


def _get_batch_case_result(report: Report, case_name: str) -> Result | None:
    """Return the result of `case_name` in a batch's `report`, or None if the case must run again."""
    result = report.results.get(case_name)
    if case_name not in report.fixture_errors or (result and result.outcome is Outcome.CRASH):
        return result
    if result:  # Any case that ran may have made the tear-down fail. Smaller batches show which.
        return None
    return _build_fixture_error(report.fixture_errors[case_name], None)


def _build_fixture_error(error_message: str, case_result: Result | None) -> Result:
    """Return the result of a case that gave `case_result`, and whose fixture failed with `error_message`."""
    message = f"its set-up or tear-down failed: {error_message}"
    if case_result and case_result.outcome is Outcome.FAIL:
        message = f"{case_result.message}; {message}"
    return Result(Outcome.ERROR, message=message, unreached=True)
