"""A plugin of the user's own pytest that collects and runs what the harness's commands name."""

from __future__ import annotations

import os
import sys
from collections import Counter
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Callable, Sequence

import pytest
from _pytest.assertion import rewrite
from _pytest.python import PyCollector

from .identity import Case, CaseIndex
from .interception import call_with_absl_flags, forbid_unittest_main, reject_unexecuted_test_bodies
from .module_inspection import find_imported_definitions, get_template_name, resolve_lazy_imports
from .pytest_containment import ContainmentPlugin
from .pytest_fixtures import ScopedFixtures
from .pytest_narrowing import CollectionNarrower
from .pytest_recording import SessionRecorder
from .pytest_reports import HookWrapper, ItemRunner, classify_collection_report
from .pytest_search import FileSearch, is_test_module
from .pytest_timeouts import get_declared_timeout
from .verdicts import Verdict, classify_exception

if TYPE_CHECKING:
    from .harness import Harness

#: Replaces the options in a project's `addopts` that would run tests in other processes, or select by an earlier run.
_OPTION_OVERRIDES = {
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "forked": False,
    "lf": False,
    "stepwise": False,
    "maxfail": 0,
}
#: Output that pytest captures would be lost in a crash. Its closing summaries would go to the last test's log.
_OUTPUT_OPTIONS = ("--capture=no", "-qq", "--no-header", "--tb=short", "--color=no", "-rN", "--disable-warnings")
_resolve_path = lru_cache(maxsize=None)(os.path.realpath)


class _CollectedFile:
    def __init__(self) -> None:
        #: The node and the module, if the file is collected as a test module and not only by doctest or a plugin.
        self.module_node: Any = None
        self.module: Any = None
        #: Every item in the order of collection, with the node id that it had then.
        self.collected_items: dict[Any, str] = {}
        #: The items that hooks and options have left, in the order in which pytest would run them.
        self.selected_items: list[Any] = []
        self.cases = CaseIndex()


class PytestSession:
    """The plugin that replaces pytest's loop over the items. It is also their `TestRunner`."""

    def __init__(self, harness: Harness) -> None:
        #: A hook has failed the session as it ended, as a check for leaks does.
        self.was_failed_by_hook = False
        #: The arguments of a script that pytest declares as options, and so receives.
        self.pytest_arguments: Sequence[str] = ()
        self._harness = harness
        self._has_finished_serving = False
        #: The exception that ended the serving. It is raised again outside pytest.
        self._exception: BaseException | None = None
        #: Why the current file could not be collected.
        self._collection_failure: Verdict | None = None
        self._fixtures = ScopedFixtures(harness.seeder)
        self._item_runner = ItemRunner(self._fixtures, harness.report_interim_failure)
        self._search = FileSearch(harness)
        self._recorder = SessionRecorder(harness)
        self._narrower = CollectionNarrower()
        self._file = _CollectedFile()
        #: Every file that has been collected, by path. A worker may return to one.
        self._collected_files: dict[str, _CollectedFile] = {}
        self._directory_nodes: dict[Any, Any] = {}

    def run_pytest(self, main: Callable[..., Any], arguments: Sequence[str], plugins: Sequence[Any]) -> Any:
        """Call `main`, which is `pytest.main`, with `arguments`, `plugins` and this plugin. Return its exit code."""
        harness = self._harness
        vars(rewrite)["exec"] = harness.execute_module  # pytest calls it for each module whose assertions it rewrote.
        containment = ContainmentPlugin(harness, self._item_runner)
        own_plugins = [self, self._item_runner, self._fixtures, self._search, self._recorder, containment]
        exit_code = main([*arguments, *_OUTPUT_OPTIONS], [*plugins, *own_plugins])
        self._recorder.archive_files()
        if self._exception:
            raise self._exception
        if self._collection_failure:
            harness.abort_job(self._collection_failure)
        if not self._has_finished_serving:
            harness.abort_job(Verdict("error", f"pytest stopped with status {int(exit_code)}"), reason_in_output=True)
        return exit_code

    def run_test(self, runnable: Any, next_test: Any) -> Verdict:
        return self._item_runner.run_item(runnable, next_test)

    def tear_down(self, next_test: Any) -> list[Verdict]:
        return self._fixtures.tear_down(next_test)

    # Configuration

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, parser: Any, args: list[str]) -> HookWrapper:
        hook_result = yield
        job = self._harness.job
        if hook_result.excinfo:
            self._collection_failure = _classify_conftest_error(hook_result.excinfo[1])
        elif job.has_script_arguments or job.is_script:
            groups = (*parser._groups, parser._anonymous)
            declared_names = {name for group in groups for option in group.options for name in option.names()}
            long_options = [argument for argument in job.arguments if argument.startswith("--")]
            self.pytest_arguments = [option for option in long_options if option.partition("=")[0] in declared_names]
            args += [argument for argument in self.pytest_arguments if argument not in args]

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: Any) -> HookWrapper:
        override_options(config)
        yield

    def pytest_sessionstart(self, session: Any) -> None:
        session.config.pluginmanager.register(self._narrower)
        # Every process would overwrite the project's record of the tests that failed last.
        for name in ("lfplugin", "nfplugin"):
            session.config.pluginmanager.set_blocked(name)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any, exitstatus: int) -> HookWrapper:
        if not self._collection_failure:
            session.config.option.tbstyle = "no"  # Each test's log has its traceback already.
        yield
        self.was_failed_by_hook = session.exitstatus not in (0, exitstatus)

    # Collection

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_collection(self, session: Any) -> HookWrapper:
        self._select_paths(session)
        # A file that fails at import has no listing, and the plugins must report it too.
        self._harness.add_reply_fields(self._describe_report_session())
        yield

    def _describe_report_session(self) -> dict[str, Any]:
        return {"report_session": self._recorder.describe_report_session(self.pytest_arguments, _OUTPUT_OPTIONS)}

    def _select_paths(self, session: Any) -> None:
        """Act as the job's shared fork servers, then make `session` collect the job's file."""
        harness = self._harness
        package_root = harness.job.import_paths[-1]
        if session.config.getoption("importmode") == "prepend" and sys.path[0] != package_root:
            sys.path.insert(0, package_root)  # pytest is about to, and the shared imports must find the same modules.
        harness.run_shared_fork_servers()
        # Paths in `addopts` would add other files, including those that the list comments out.
        session.config.args = [harness.job.file]
        if harness.job.role == "search":
            self._search.search_and_exit(session)

    @pytest.hookimpl(hookwrapper=True, optionalhook=True)
    def pytest_collect_directory(self, path: Any) -> HookWrapper:
        """Reuse the first node of each directory for a worker's later files, since it owns the conftest's fixtures."""
        hook_result = yield
        if not hook_result.excinfo and hook_result.get_result():
            hook_result.force_result(self._directory_nodes.setdefault(path, hook_result.get_result()))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collect_file(self) -> HookWrapper:
        hook_result = yield
        if self._harness.job.plugins_only and not hook_result.excinfo:
            hook_result.force_result([node for node in hook_result.get_result() if not is_test_module(node)])

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: Any) -> HookWrapper:
        if self._harness.job.role == "search":
            yield
            return
        if not self._file.module_node and is_test_module(collector) and self._is_job_file(str(collector.fspath)):
            self._intercept_module_collection(collector)
        with forbid_unittest_main(), self._narrower.hide_other_tests(collector):
            hook_result = yield
        if not hook_result.excinfo:
            failure = classify_collection_report(hook_result.get_result())
            if failure and (failure.outcome == "error" or not self._collection_failure):
                self._collection_failure = failure
            self._narrower.remove_other_nodes(collector, hook_result.get_result())

    def _intercept_module_collection(self, module_node: Any) -> None:
        """Insert steps between the import and the collection of `module_node`, where pytest catches errors."""
        file = self._file
        file.module_node = module_node
        collect = module_node.collect

        def import_and_collect() -> Any:
            module_node.collect = collect
            if file.module:  # It is a script, which is already executing.
                module_node.obj = file.module
            else:
                file.module = module_node.obj
                self._harness.mark_import_finished()
            resolve_lazy_imports(file.module)
            self._narrow_collection(file.module)
            with self._narrower.hide_other_tests(module_node):
                return list(collect())

        module_node.collect = import_and_collect

    def _narrow_collection(self, module: Any) -> None:
        """Limit the first collection, that of `module`, to the pending command's test, if the job allows it."""
        job = self._harness.job
        if job.narrows_collection and job.role == "test" and not self._collected_files:
            command = self._harness.get_command_for_current_suite_run()
            if command and not command.next_test:
                self._narrower.select_test(command, module)

    def _is_job_file(self, path: str) -> bool:
        return bool(_resolve_path(path) == _resolve_path(self._harness.job.file))

    def pytest_itemcollected(self, item: Any) -> None:
        self._file.collected_items[item] = item.nodeid

    def _has_collection_failed(self) -> bool:
        failure = self._collection_failure
        return failure is not None and (failure.outcome == "error" or not self._file.collected_items)

    def _get_case_name(self, item: Any) -> str:
        return get_item_name(item)

    def _rebuild_case_index(self) -> None:
        """Index the collected items of the current file by their names."""
        file = self._file
        file.cases = CaseIndex()
        # A hook that selects by position may deselect the only item of a narrowed collection, so all are kept.
        for item in dict.fromkeys([*file.collected_items, *file.selected_items]):
            name = self._get_case_name(item)
            file.cases.add_case(name, _create_case(item, name))

    def _collect_again(self, session: Any) -> None:
        """Collect all tests of the current module, which is imported already."""
        file = self._file
        self._narrower.clear_selection()
        other_items = [item for item in file.selected_items if file.module_node not in item.listchain()]
        file.collected_items.clear()
        # The node's own `collect` would register its fixtures a second time.
        nodes = PyCollector.collect(file.module_node)
        items = [item for node in nodes for item in session.genitems(node)]
        session.config.hook.pytest_collection_modifyitems(session=session, config=session.config, items=items)
        # Without node ids, no item is listed as narrowable. Its id may not exist until the main block has run.
        file.collected_items = dict.fromkeys(file.collected_items, "")
        file.selected_items = other_items + items
        if self._collection_failure and self._collection_failure.outcome == "error":
            self._harness.abort_job(self._collection_failure)
        self._collection_failure = None

    # Serving

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool:
        try:
            self._serve_session(session)
            self._has_finished_serving = True
        except BaseException as error:
            self._exception = error
        self._harness.release_fixtures(self)
        return True

    def _serve_session(self, session: Any) -> None:
        """Collect and serve each file that the commands name."""
        for _ in self._harness.iterate_files():
            path = self._harness.job.file
            if path not in self._collected_files:
                if self._collected_files:
                    self._file = _CollectedFile()
                    session.config.args = [path]
                    session.perform_collect()
                self._collected_files[path] = self._file
                if self._collection_failure and self._has_collection_failed():
                    if not self._harness.report_skipped_file(self._collection_failure):
                        return
                    self._collection_failure = None
                    continue
                self._collection_failure = None
                self._file.selected_items = list(session.items)
                self._rebuild_case_index()
            self._file = self._collected_files[path]
            call_with_absl_flags(partial(self._serve_file, session))

    def _serve_file(self, session: Any) -> None:
        reject_unexecuted_test_bodies()
        if self._narrower.has_selection:
            self._harness.serve_tests(self._file.cases, self._build_listing, self, only_one=True)
            if not self._harness.wait_for_command():
                return
            self._collect_again(session)
            self._rebuild_case_index()
        self._harness.serve_tests(self._file.cases, self._build_listing, self)
        if self._item_runner.item_count > 1:
            # The status for one test's failure would hide that of a hook which objects to what another test did.
            session.testsfailed = 0

    def _build_listing(self) -> dict[str, Any]:
        file = self._file
        # The other runnables are members of a script's suite.
        cases = {name: case for name, case in file.cases.by_name.items() if isinstance(case.runnable, pytest.Item)}
        names_by_item = {case.runnable: name for name, case in cases.items()}
        # pytest's order keeps together the tests that share a parameter of a scoped fixture.
        selected_names = dict.fromkeys(names_by_item[item] for item in file.selected_items)
        tests = dict.fromkeys([*selected_names, *file.cases.by_name], "")
        marks = {}
        timeouts = {}
        for item, name in names_by_item.items():
            tests[name] = get_template_name(getattr(item, "cls", None), item.name)
            marks[name] = sorted({mark.name for mark in item.iter_markers()})
            if timeout_seconds := get_declared_timeout(item):
                timeouts[name] = timeout_seconds
        imported_definitions = {}
        if file.module:
            imported_definitions = find_imported_definitions(file.module)
        return {
            "tests": tests,
            "deselected": [name for name in cases if name not in selected_names],
            "marks": marks,
            "timeouts": timeouts,
            **self._describe_report_session(),
            "places": self._find_case_positions(cases),
            "pytest": True,
            "homes": imported_definitions,
        }

    def _find_case_positions(self, cases: dict[str, Case]) -> dict[str, tuple[int, int]]:
        """Return the `Command.case_position` of each of `cases` that a collection can be narrowed to."""
        file = self._file
        case_counts = Counter(case.function_id for case in cases.values())
        next_indexes: Counter[str] = Counter()
        positions = {}
        for name, case in cases.items():
            item = case.runnable
            has_original_id = case.attribute.isidentifier() and file.collected_items.get(item) == item.nodeid
            if has_original_id and isinstance(item, pytest.Function) and file.module_node in item.listchain():
                positions[name] = next_indexes[case.function_id], case_counts[case.function_id]
            next_indexes[case.function_id] += 1
        return positions


def override_options(config: Any) -> None:
    """Replace the options of `config` that would run tests elsewhere, or select them."""
    for name, value in _OPTION_OVERRIDES.items():
        if name in config.option:
            setattr(config.option, name, value)
    config.option.pyargs = False


def _classify_conftest_error(error: BaseException) -> Verdict:
    verdict = classify_exception(error.__cause__ or error)
    if verdict.outcome == "skip":
        return verdict
    return Verdict("error", f"in a conftest.py: {verdict.message}")


def get_item_name(item: Any) -> str:
    """Return the part of `item`'s node id that follows its file."""
    return str(item.nodeid.partition("::")[2] or item.name)


def _create_case(item: Any, name: str) -> Case:
    if not isinstance(item, pytest.Function):
        return Case(item, name)
    parameters = None
    if hasattr(item, "callspec"):
        parameters = item.callspec.params
    return Case(item, name.partition("[")[0], item.cls or item.module, item.originalname, parameters)
