"""Recording, in a test's process, what pytest's plugins need in order to report on the whole run.

After the last test, `pytest_replay` passes the records to the plugins in one more session, the *report session*.
"""

from __future__ import annotations

import hashlib
import os
from json import dumps, loads  # These are bound now, since a test file may mock them.
from pathlib import Path
from typing import TYPE_CHECKING, Any, Sequence

import pytest

from .job import LOG_FILE_PREFIX, PYTEST_DIRECTORY_VARIABLE
from .pytest_coverage import flush_coverage, get_coverage_plugin, redirect_coverage
from .pytest_reports import HookWrapper
from .pytest_session_files import SessionFileArchiver, get_package_name

if TYPE_CHECKING:
    from .harness import Harness

JUNIT_MODULE = "_pytest.junitxml"


def get_data_directory() -> Path | None:
    """Return where the sessions that start in the working directory keep their data, or None if the run keeps none."""
    root = os.environ.get(PYTEST_DIRECTORY_VARIABLE)
    if not root:
        return None
    return Path(root, hashlib.sha256(os.getcwdb()).hexdigest()[:8])


def find_reporters(config: Any) -> dict[str, Any]:
    """Return the plugins of `config` that receive the tests' reports and may write a file, by their modules' names."""
    reporters = {}
    terminal_reporter = config.pluginmanager.get_plugin("terminalreporter")
    for implementation in config.pluginmanager.hook.pytest_runtest_logreport.get_hookimpls():
        module_name = implementation.function.__module__ or ""
        is_internal = module_name.startswith(("_pytest.", f"{__package__}.")) and module_name != JUNIT_MODULE
        if not is_internal and implementation.plugin is not terminal_reporter:
            reporters[module_name] = implementation.plugin
    return reporters


class SessionRecorder:
    """A plugin that adds each test's properties and reports to its reply, and keeps the session's files."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._directory = get_data_directory()
        self._config: Any = None
        self._reporters: dict[str, Any] = {}
        self._has_log_file = False
        self._archiver: SessionFileArchiver | None = None
        #: The running test's serialized reports.
        self._reports: list[Any] = []
        #: The attributes that the running test has given to `record_xml_attribute`.
        self._xml_attributes: dict[str, str] = {}

    def describe_report_session(
        self, script_options: Sequence[str], own_options: Sequence[str]
    ) -> dict[str, Any] | None:
        """Return how to start the report session, or None if no plugin has a use for one.

        `script_options` are the options that pytest has received in addition to those of its invocation, which end
        with the harness's `own_options`.
        """
        config = self._config
        self._reporters = find_reporters(config)
        is_required = bool(self._get_installed_reporters() or get_coverage_plugin(config) or self._has_log_file)
        if not (is_required or self._reporters):
            return None
        options = [*config.invocation_params.args[: -len(own_options)], *script_options]
        # The paths would give each file a report session of its own.
        for path in config.option.file_or_dir:
            for index, option in enumerate(options):
                if option == path and not (index and options[index - 1] == "--cov"):
                    del options[index]
                    break
        return {
            "directory": str(config.invocation_params.dir),
            "root": str(config.rootdir),
            "options": options,
            "required": is_required,
        }

    def archive_files(self) -> None:
        """Keep the files that the session has written. Call it when pytest has returned."""
        if self._archiver:
            self._archiver.copy_files()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> HookWrapper:
        if not self._directory:
            yield
            return
        with redirect_coverage(early_config, self._directory):
            yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: Any) -> None:
        self._config = config
        if not config.pluginmanager.has_plugin("logging"):
            return
        log_path = config.getoption("log_file") or config.getini("log_file")
        self._has_log_file = bool(log_path) and not str(log_path).startswith("/dev/")
        if self._has_log_file and self._directory:
            self._directory.mkdir(parents=True, exist_ok=True)
            config.option.log_file = str(self._directory / f"{LOG_FILE_PREFIX}{os.getpid()}")
            config.option.log_file_mode = "a"  # Forks can share such a file.

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        self._reporters = find_reporters(self._config)
        flush_coverage(self._config)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> HookWrapper:
        self._reports = []
        self._xml_attributes = {}
        junit_plugin = self._reporters.get(JUNIT_MODULE)
        initial_properties = list(item.user_properties)
        yield
        if not self._harness.is_own_process():
            return
        flush_coverage(self._config)
        fields: dict[str, Any] = {}
        if item.user_properties:
            fields["properties"] = _build_property_object(item.user_properties)
            item.user_properties[:] = initial_properties  # The item may run again.
        if self._reporters and self._directory:
            fields["pytest_record"] = {"reports": self._reports}
            if junit_plugin:
                fields["pytest_record"].update(
                    xml_attributes=self._xml_attributes, suite_properties=junit_plugin.global_properties
                )
        self._harness.add_reply_fields(fields)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> HookWrapper:
        if fixturedef.argname == "record_xml_attribute" and JUNIT_MODULE in self._reporters:
            node_reporter = self._reporters[JUNIT_MODULE].node_reporter(request.node.nodeid)
            node_reporter.add_attribute = self._add_xml_attribute
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        if self._reporters and self._directory:
            data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
            self._reports.append({name: _convert_to_json(value, allow_nan=True) for name, value in data.items()})

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> HookWrapper:
        if self._directory:
            self._reporters = find_reporters(self._config)
            if junit_plugin := self._reporters.get(JUNIT_MODULE):
                junit_plugin.logfile = os.devnull  # A CI server would take one process's cases for the whole run.
            self._archiver = SessionFileArchiver(self._directory, self._get_installed_reporters())
        yield

    def _add_xml_attribute(self, name: str, value: object) -> None:
        self._xml_attributes[str(name)] = str(value)

    def _get_installed_reporters(self) -> list[str]:
        """Return the packages of the reporters, except conftests, whose files need not derive from the reports."""
        return [get_package_name(name) for name in self._reporters if name.rpartition(".")[2] != "conftest"]


def _build_property_object(properties: Sequence[tuple[Any, Any]]) -> dict[str, Any]:
    """Return the names and values in `properties` as JSON data. A name with several values has a list of them."""
    values_by_name: dict[str, list[Any]] = {}
    for name, value in properties:
        values_by_name.setdefault(str(name), []).append(_convert_to_json(value))
    property_object: dict[str, Any] = dict(values_by_name)
    for name, values in values_by_name.items():
        if len(values) == 1:
            property_object[name] = values[0]
    return property_object


def _convert_to_json(value: Any, allow_nan: bool = False) -> Any:
    """Return `value` as JSON data, or as text if JSON cannot hold it. `allow_nan` permits NaN and the infinities."""
    try:
        return loads(dumps(value, allow_nan=allow_nan, default=_convert_object))
    except (TypeError, ValueError):
        return str(value)


def _convert_object(value: Any) -> Any:
    """Return the number in `value` if it is a scalar of an array library, and otherwise its text."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    return str(value)
