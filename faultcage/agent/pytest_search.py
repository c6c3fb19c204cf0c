"""Asking pytest which files of a directory it would collect, without importing any of them."""

from __future__ import annotations

import os
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from .pytest_reports import classify_collection_report

if TYPE_CHECKING:
    from .harness import Harness


def is_test_module(node: Any) -> bool:
    """Return True if `node` is a test module, and not a package or a file that doctest or a plugin collects."""
    is_doctest = type(node).__module__ == "_pytest.doctest"
    return isinstance(node, pytest.Module) and not (is_doctest or isinstance(node, pytest.Package))


class FileSearch:
    """A plugin that records the files that pytest reaches, and keeps it from collecting them."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._is_searching = False
        #: For each file: whether it is collected as a test module.
        self._files: dict[str, bool] = {}
        #: The outcome and message of each directory whose conftest fails or skips.
        self._failures: dict[str, tuple[str, str]] = {}
        self._paths_by_node_id: dict[str, str] = {}
        #: The directories that contain a file which pytest does not ignore.
        self._directories: dict[str, None] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> None:
        plugin_manager = early_config.pluginmanager
        import_conftest = plugin_manager._importconftest

        def import_unless_excluded(path: Any, *arguments: Any, **keywords: Any) -> Any:
            if os.path.realpath(path).startswith(tuple(self._harness.job.excluded_directories)):
                return ModuleType("conftest")
            return import_conftest(path, *arguments, **keywords)

        plugin_manager._importconftest = import_unless_excluded

    def search_and_exit(self, session: Any) -> NoReturn:
        """Search the paths of `session`, send the result and exit."""
        self._is_searching = True
        if not session.config.inipath:
            session.config.getini("python_files").append("test*.py")  # The driver keeps those that unittest would run.
        # Hooks that check the collected tests would find none.
        for name in ("pytest_collection_modifyitems", "pytest_collection_finish"):
            getattr(session.config.pluginmanager.hook, name)._hookexec = lambda *_: []
        try:
            session.perform_collect()
        except pytest.UsageError:
            if not self._failures:
                raise
        reply = {"files": self._files, "troubles": self._failures, "folders": list(self._directories)}
        self._harness.finish_search(reply)

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: Any) -> Any:
        if not self._is_searching or not isinstance(collector, pytest.File) or isinstance(collector, pytest.Package):
            return None
        path = get_node_path(collector)
        self._files[path] = self._files.get(path) or is_test_module(collector)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_collect_file(self, parent: Any) -> None:
        if self._is_searching:
            self._directories[get_node_path(parent)] = None

    def pytest_collectstart(self, collector: Any) -> None:
        if self._is_searching:
            self._paths_by_node_id[collector.nodeid] = get_node_path(collector)

    def pytest_collectreport(self, report: Any) -> None:
        if self._is_searching and (verdict := classify_collection_report(report)):
            self._failures[self._paths_by_node_id[report.nodeid]] = verdict.outcome, verdict.message


def get_node_path(node: Any) -> str:
    """Return the path of `node`, which has only `fspath` before pytest 7."""
    return str(getattr(node, "path", None) or node.fspath)
