"""Serving scripts with pytest: those that pytest's configuration applies to, and those that call `pytest.main`."""

from __future__ import annotations

import ast
import os
import sys
import unittest
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from .identity import CaseIndex
from .interception import call_with_absl_flags
from .module_inspection import find_suite_class_origins, is_parametrized_instance
from .pytest_session import PytestSession, get_item_name
from .pytest_suite_items import are_warnings_errors, run_suite_as_item
from .script import Script
from .unittest_loader import name_suite_members
from .unittest_suites import SuiteMember, SuiteRun
from .verdicts import Verdict

if TYPE_CHECKING:
    from .harness import Harness


class _CollectionDeferral:
    """The plugin that postpones the collection of a script until it runs a suite."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool | None:
        return self._harness.job.is_script or None


class ScriptAwareSession(PytestSession):
    """A session that executes a script as `__main__`, and collects that module when it runs a suite.

    It imports any other file as usual. A shared parent starts the session before the file is known.
    """

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        self._session: Any = None
        self._suite_run: SuiteRun | None = None
        #: The member of the current suite run that each item stands for.
        self._members: dict[Any, SuiteMember] = {}
        #: The results of `_find_unittest_member`, by item.
        self._unittest_members: dict[Any, SuiteMember | None] = {}
        self._suite_order: list[str] = []
        self._omitted_names: list[str] = []
        self._is_first_suite_run = True

    def run_job(self) -> None:
        """Run pytest for the job, which may be a search, a shared parent or a file."""
        job = self._harness.job
        arguments = [job.pytest_anchor]
        if not job.has_script_arguments:
            arguments += job.arguments
        status = self.run_pytest(pytest.main, arguments, [_CollectionDeferral(self._harness)])
        if status == pytest.ExitCode.INTERNAL_ERROR or self.was_failed_by_hook:
            sys.exit(status)

    def _serve_session(self, session: Any) -> None:
        self._session = session
        if self._harness.job.is_script:
            Script(self._harness, self).execute_file()
        else:
            super()._serve_session(session)

    def rewrite_tree(self, tree: ast.Module, source: bytes) -> None:
        config = self._session.config
        if config.getoption("assertmode") == "rewrite":
            rewrite_asserts(tree, source, self._harness.job.file, config)

    def serve_module(self, module: ModuleType) -> None:
        self._collect_module(module)
        call_with_absl_flags(partial(self._serve_file, self._session))
        self._is_first_suite_run = False

    def serve_suite(self, module: ModuleType, suite_run: SuiteRun) -> None:
        self._suite_run = suite_run
        self.serve_module(module)
        # A file may have only pytest-style tests, which its unittest runner does not count.
        suite_run.test_count = suite_run.test_count or len(self._file.selected_items)

    def _collect_module(self, module: ModuleType) -> None:
        if self._file.module_node:
            self._collect_again(self._session)
        else:
            self._file.module = module
            self._session.perform_collect()
            self._file.selected_items = list(self._session.items)
            if self._has_collection_failed():
                assert self._collection_failure
                self._harness.abort_job(self._collection_failure)
            self._collection_failure = None
        self._rebuild_case_index()

    def _rebuild_case_index(self) -> None:
        """Name the items, deselect the test cases that the suite omits, and add those that only the suite has."""
        super()._rebuild_case_index()
        if not self._suite_run:
            return
        file = self._file
        suite_cases = name_suite_members(file.module, self._suite_run.members)
        self._members = {}
        self._suite_order = list(suite_cases.by_name)
        self._omitted_names = []
        excluded_items = set()
        for name, case in file.cases.by_name.items():
            item = case.runnable
            if name in suite_cases.by_name:
                self._members[item] = suite_cases.by_name[name].runnable
            elif issubclass(getattr(item, "cls", None) or object, unittest.TestCase):
                self._omitted_names.append(name)
                excluded_items.add(item)
            elif not self._is_first_suite_run:
                excluded_items.add(item)
        file.selected_items = [item for item in file.selected_items if item not in excluded_items]
        self._add_uncollected_cases(suite_cases)

    def _add_uncollected_cases(self, suite_cases: CaseIndex) -> None:
        for name, case in suite_cases.by_name.items():
            if name not in self._file.cases.by_name and not _is_marked_as_no_test(case.runnable.case):
                self._file.cases.add_case(name, case)

    def _build_listing(self) -> dict[str, Any]:
        listing = super()._build_listing()
        if self._suite_run:
            listing["homes"].update(find_suite_class_origins(self._suite_run.members))
            listing["omitted"] = self._omitted_names
            tests = listing["tests"]
            listing["tests"] = {**{name: tests[name] for name in self._suite_order if name in tests}, **tests}
        return listing

    def run_test(self, runnable: Any, next_test: Any) -> Verdict:
        if not self._suite_run:
            return super().run_test(runnable, next_test)
        next_member = self._find_unittest_member(next_test)
        member = self._find_unittest_member(runnable)
        if isinstance(runnable, SuiteMember):  # pytest does not collect it.
            return self._suite_run.run_test(runnable, next_member)
        # The suite and pytest must not both have a class set up.
        if isinstance(next_test, SuiteMember) or (next_member and not member):
            next_test = None
        run_item = partial(super().run_test, runnable, next_test)
        if member:
            run_suite = partial(self._suite_run.run_test, member, next_member)
            return run_suite_as_item(runnable, member.case, run_suite, run_item)
        if runnable in self._members:
            return self._suite_run.report_member(self._members[runnable], run_item)
        return run_item()

    def tear_down(self, next_test: Any) -> list[Verdict]:
        if not self._suite_run:
            return super().tear_down(next_test)
        next_member = self._find_unittest_member(next_test)
        if isinstance(next_test, SuiteMember):
            next_test = None
        return self._suite_run.tear_down(next_member) + super().tear_down(next_test)

    def _find_unittest_member(self, runnable: Any) -> SuiteMember | None:
        """Return the suite member that `runnable` stands for, if unittest must run its body instead of pytest."""
        if isinstance(runnable, SuiteMember):
            return runnable
        if runnable in self._members and runnable not in self._unittest_members:
            member = self._members[runnable]
            self._unittest_members[runnable] = None
            # pytest would create an instance of its own, outside any suite, and apply warning filters of its own.
            if member.custom_suites or are_warnings_errors() or is_parametrized_instance(member.case):
                self._unittest_members[runnable] = member
        return self._unittest_members.get(runnable)


def _is_marked_as_no_test(case: Any) -> bool:
    method = getattr(case, getattr(case, "_testMethodName", ""), None)
    return not (getattr(case, "__test__", True) and getattr(method, "__test__", True))


class _MainCallSession(PytestSession):
    """The session that a script starts by calling `pytest.main`."""

    def _select_paths(self, session: Any) -> None:
        """Replace each directory argument that contains the script with the script. Other files have own entries."""
        script_path = self._harness.job.file
        selections = []
        for argument in session.config.args:
            directory = os.path.join(os.path.realpath(argument), "")
            if os.path.realpath(script_path).startswith(directory):
                selections.append(script_path)
            else:
                selections.append(argument)
        session.config.args = list(dict.fromkeys(selections))

    def _serve_session(self, session: Any) -> None:
        if self._has_collection_failed():
            return
        self._collection_failure = None
        self._file.selected_items = list(session.items)
        self._rebuild_case_index()
        self._serve_file(session)
        session.testsfailed = 0  # The harness has reported these failures.

    def _get_case_name(self, item: Any) -> str:
        path = str(item.fspath)
        if self._is_job_file(path):
            return get_item_name(item)
        return f"{os.path.relpath(path, os.path.dirname(self._harness.job.file))}::{get_item_name(item)}"

    def _build_listing(self) -> dict[str, Any]:
        listing = super()._build_listing()
        listing["omitted"] = listing["deselected"]
        for name, case in self._file.cases.by_name.items():
            path = str(case.runnable.fspath)
            if not self._is_job_file(path):
                relative_path, top_level_name = name.partition("[")[0].split("::")[:2]
                listing["homes"][f"{relative_path}::{top_level_name}"] = os.path.realpath(path), top_level_name
        return listing


def serve_pytest_main(harness: Harness, main: Callable[..., Any], args: Any, plugins: Any) -> Any:
    """Serve the tests that `main(args, plugins)` collects, and return its exit code as if they had all passed."""
    if args is None:
        args = sys.argv[1:]
    elif isinstance(args, os.PathLike):
        args = [args]
    elif not isinstance(args, list):
        return main(args, plugins)  # pytest raises its TypeError
    return _MainCallSession(harness).run_pytest(main, list(map(os.fspath, args)), plugins or ())
