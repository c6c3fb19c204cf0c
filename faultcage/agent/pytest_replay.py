"""The report session: a pytest session that runs no test, and passes the run's final results to the plugins."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any, NoReturn

import pytest
from _pytest.reports import TestReport

from .job import LOG_FILE_PREFIX
from .pytest_coverage import copy_coverage_data, disable_distribution, get_coverage_plugin
from .pytest_recording import JUNIT_MODULE, find_reporters, get_data_directory
from .pytest_reports import HookWrapper
from .pytest_session import override_options
from .pytest_session_files import SessionFileProtector, get_package_name

if TYPE_CHECKING:
    from .harness import Harness

_MAX_OUTPUT_BYTES = 64 * 1024


def run_report_session(harness: Harness) -> NoReturn:
    """Replay the results in the job's file, one JSON object a line, and reply with the verdict on the coverage."""
    job = harness.job
    replayer = _ResultReplayer(job.file)
    pytest.main([job.pytest_anchor, *job.arguments], [replayer])
    replayer.restore_files()
    harness.finish_search(replayer.build_reply())


class _ResultReplayer:
    def __init__(self, results_path: str) -> None:
        self._results_path = results_path
        self._directory = get_data_directory()
        self._config: Any = None
        self._protector: SessionFileProtector | None = None
        self._has_finished_session = False

    def restore_files(self) -> None:
        """Restore the files that the session has replaced, and whose content does not derive from the reports."""
        if self._protector:
            self._protector.restore_files()

    def build_reply(self) -> dict[str, Any]:
        reply: dict[str, Any] = {"finished": self._has_finished_session}
        plugin = self._config and get_coverage_plugin(self._config)
        if plugin and plugin.cov_total is not None:
            from coverage.results import display_covered, should_fail_under

            precision = plugin.options.cov_precision
            reply["coverage"] = display_covered(plugin.cov_total, precision)
            minimum = plugin.options.cov_fail_under
            if minimum and should_fail_under(plugin.cov_total, minimum, precision):
                reply["unmet_coverage"] = minimum
        return reply

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> HookWrapper:
        disable_distribution(early_config.known_args_namespace)
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: Any) -> HookWrapper:
        self._config = config
        override_options(config)
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: Any) -> bool:
        session.items = []
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool:
        with open(self._results_path, encoding="utf-8") as results_file:
            for line in results_file:
                self._replay_result(json.loads(line))
                session.testscollected += 1
        if self._directory:
            copy_coverage_data(self._config, self._directory)
            for path in sorted(self._directory.glob(f"{LOG_FILE_PREFIX}*"), key=os.path.getmtime):
                logging_plugin = self._config.pluginmanager.get_plugin("logging-plugin")
                logging_plugin.log_file_handler.stream.write(path.read_text("utf-8", "replace"))
        return True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> HookWrapper:
        self._protector = SessionFileProtector([get_package_name(name) for name in find_reporters(self._config)])
        hook_result = yield
        is_complete = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._has_finished_session = is_complete and not hook_result.excinfo

    def _replay_result(self, result: dict[str, Any]) -> None:
        """Call the hooks that running the test of `result` would have called to report it."""
        hook = self._config.hook
        record = result["record"] or {}
        reports = [
            hook.pytest_report_from_serializable(config=self._config, data=self._rename_report(data, result))
            for data in record.get("reports", ())
        ]
        if _get_status(reports) != result["status"]:
            reports = self._create_reports(result, record)
        node_id, location = reports[0].nodeid, tuple(reports[0].location)
        output = _read_output(result["log"])
        hook.pytest_runtest_logstart(nodeid=node_id, location=location)
        self._replay_junit_fixtures(node_id, record)
        for report in reports:
            report.location = location
            report.sections = list(map(tuple, report.sections))
            report.user_properties = list(map(tuple, report.user_properties))
            if report.skipped and isinstance(report.longrepr, list):
                report.longrepr = tuple(report.longrepr)
            if output and report.when != "setup":
                report.sections.append(("Captured stdout call", output))
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=node_id, location=location)

    def _rename_report(self, data: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
        """Return the serialized report `data` with the node id of `result`."""
        return {**data, "nodeid": data["nodeid"] + result["suffix"]}

    def _replay_junit_fixtures(self, node_id: str, record: dict[str, Any]) -> None:
        """Repeat the calls of `record_testsuite_property` and `record_xml_attribute` in `record`, of test `node_id`."""
        if not (record.get("suite_properties") or record.get("xml_attributes")):
            return
        if junit_plugin := find_reporters(self._config).get(JUNIT_MODULE):
            for name, value in record["suite_properties"]:
                if (name, value) not in junit_plugin.global_properties:
                    junit_plugin.global_properties.append((name, value))
            for name, value in record["xml_attributes"].items():
                junit_plugin.node_reporter(node_id).add_attribute(name, value)

    def _create_reports(self, result: dict[str, Any], record: dict[str, Any]) -> list[Any]:
        """Return the reports of a test whose `record` has none that agree with its final `result`."""
        path = ""
        if result["file"]:
            path = os.path.relpath(result["file"], str(self._config.rootdir))
        node_id = "::".join(filter(None, (path, result["id"])))
        if record.get("reports"):
            node_id = record["reports"][0]["nodeid"]
        node_id += result["suffix"]
        location = path, 0, result["id"]
        properties = list(result["properties"].items())

        def create_report(phase: Any, outcome: Any = "passed", details: Any = None, duration: float = 0) -> Any:
            return TestReport(node_id, location, {}, outcome, details, phase, [], duration, user_properties=properties)

        details: Any = None
        if result["status"] == "failed":
            details = result["message"]
        elif result["status"] == "skipped":
            details = path, 0, result["message"]
        call_report = create_report("call", result["status"], details, result["duration"])
        return [create_report("setup"), call_report, create_report("teardown")]


def _get_status(reports: list[Any]) -> str:
    """Return `failed`, `skipped` or `passed` for a test with `reports`; empty if they are incomplete."""
    if not reports or reports[-1].when != "teardown":
        return ""
    if any(report.failed for report in reports):
        return "failed"
    # A subtest's report has a context.
    if any(report.skipped and not hasattr(report, "context") for report in reports):
        return "skipped"
    return "passed"


def _read_output(log_path: str) -> str:
    """Return the end of the log at `log_path`, or an empty string if there is none."""
    if not os.path.isfile(log_path):
        return ""
    with open(log_path, "rb") as log:
        log.seek(max(os.path.getsize(log_path) - _MAX_OUTPUT_BYTES, 0))
        return log.read().decode(errors="replace")
