"""Executing a test file as `python FILE ARGS` does, and taking over wherever it passes tests to a runner.

Each such call is a *suite run*. The harness serves commands inside the call, which then returns as if all of its tests
had passed. Their failures have been reported already, so any failure of the script afterwards is the script's own.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import traceback
import unittest
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Iterator, Protocol, Sequence

from .identity import Case, CaseIndex
from .interception import Interceptor
from .unittest_suites import SuiteRun
from .verdicts import Verdict, classify_exception, log_exception

if TYPE_CHECKING:
    from .harness import Harness

#: The global through which the script signals that its definitions are complete and its main block begins.
_MAIN_BLOCK_HOOK = "__faultcage_enter_main_block__"
_MAX_SUITE_RUNS = 100_000


class ScriptLoader(Protocol):
    """The part of serving a script that depends on whether unittest or pytest collects its tests."""

    #: The entry's arguments that were meant for pytest, and that `unittest.main` would reject.
    pytest_arguments: Sequence[str]

    def rewrite_tree(self, tree: ast.Module, source: bytes) -> None:
        """Modify `tree`, the syntax tree of `source`, before it is compiled."""

    def serve_suite(self, module: ModuleType, suite_run: SuiteRun) -> None:
        """Serve the tests of `suite_run`, which the script `module` has passed to unittest."""

    def serve_module(self, module: ModuleType) -> None:
        """Serve every test that `module` defines."""


class _DirectCallRunner:
    """The `TestRunner` for a test function that the script calls itself."""

    def __init__(self) -> None:
        #: What the call returns to the script. Scripts that check a test's return value expect True of a success.
        self.return_value: Any = True

    def run_test(self, call_test: Callable[[], Any], next_test: Any) -> Verdict:
        try:
            self.return_value = call_test()
        except BaseException as error:
            log_exception(error)
            return classify_exception(error)
        return Verdict("pass")

    def tear_down(self, next_test: Any) -> list[Verdict]:
        return []


class Script:
    def __init__(self, harness: Harness, loader: ScriptLoader) -> None:
        self._harness, self._loader = harness, loader
        self._module = ModuleType("__main__")
        self._interceptor = Interceptor(self._is_intercepting)
        self._is_serving = False
        self._entered_main_block = False
        self._called_runner = False

    def execute_file(self) -> None:
        """Execute the job's file, serve its suite runs, and report how it ended."""
        code = self._compile_file()
        self._install_module()
        self._interceptor.intercept_unittest(self._handle_unittest_run)
        self._interceptor.intercept_pytest(self._handle_pytest_main)
        self._interceptor.intercept_attribute(unittest.TestProgram, "parseArgs", self._handle_parse_args)
        exit_wrapper = self._interceptor.intercept_attribute(os, "_exit", self._handle_immediate_exit)
        exit_wrapper.__module__ = "os"  # pickle looks it up there
        failure = None
        try:
            self._harness.execute_module(code, vars(self._module))
        except BaseException as error:
            if not (self._entered_main_block or self._harness.suite_run_index):
                raise
            failure = self._handle_exception(error)
        if not self._called_runner:
            self._harness.mark_default_suite_run()
            self._serve_suite_run(lambda: self._loader.serve_module(self._module))
        self._is_serving = True  # Nothing is intercepted during shutdown.
        self._harness.finish_script(failure)

    def _compile_file(self) -> Any:
        path = self._harness.job.file
        source = SourceFileLoader("__main__", path).get_data(path)
        tree = ast.parse(source, path)
        self._loader.rewrite_tree(tree, source)
        _insert_main_block_hook(tree)
        return compile(tree, path, "exec", dont_inherit=True)

    def _install_module(self) -> None:
        """Make the script's module `__main__`. One with relative imports is set up as by `python -m`."""
        job, namespace = self._harness.job, vars(self._module)
        loader = SourceFileLoader("__main__", job.file)
        namespace.update(__file__=job.file, __loader__=loader, __builtins__=sys.modules["builtins"])
        namespace[_MAIN_BLOCK_HOOK] = self._enter_main_block
        package = job.module.rpartition(".")[0]
        if package:
            importlib.import_module(package)
            spec = importlib.util.spec_from_file_location(job.module, job.file)
            namespace.update(__package__=package, __spec__=spec, __loader__=spec and spec.loader)
        sys.modules["__main__"] = self._module
        if "__mp_main__" in sys.modules:  # multiprocessing creates this alias when it is imported
            sys.modules["__mp_main__"] = self._module

    def _enter_main_block(self) -> None:
        del vars(self._module)[_MAIN_BLOCK_HOOK]
        self._entered_main_block = True
        self._harness.mark_import_finished()
        self._interceptor.intercept_test_functions(self._module, self._handle_direct_call)

    def _handle_exception(self, error: BaseException) -> Verdict | None:
        """Return the failure that `error`, which ended the script, stands for. Return None for exit status 0."""
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return None
        has_exit_code = isinstance(error, SystemExit) and isinstance(error.code, int)
        outcome, message = classify_exception(error)[:2]
        if isinstance(error, SystemExit) and has_exit_code:
            failure = Verdict("error", f"the main block exited with status {error.code:d}")
        elif outcome == "skip" and not self._harness.suite_run_index:
            raise error
        else:
            traceback.print_exc()
            failure = Verdict("error", f"in the main block: {message}")
        if not self._harness.suite_run_index:
            self._harness.abort_job(failure, reason_in_output=has_exit_code)
        if outcome == "fail":
            return failure._replace(outcome="fail")
        return failure

    def _is_intercepting(self) -> bool:
        """Return False inside a test, which may run suites of its own, and in a process that the script forked."""
        return not self._is_serving and self._harness.is_own_process()

    @contextlib.contextmanager
    def _suspend_interception(self) -> Iterator[None]:
        self._is_serving = True
        try:
            yield
        finally:
            self._is_serving = False

    def _serve_suite_run(self, serve: Callable[[], None]) -> None:
        """Call `serve` if a command concerns the current suite run, then advance to the next suite run."""
        harness = self._harness
        if harness.suite_run_index >= _MAX_SUITE_RUNS:
            harness.abort_job(Verdict("error", f"the main block starts more than {_MAX_SUITE_RUNS:,} suite runs"))
        if harness.is_suite_run_requested():
            with self._suspend_interception():
                self._interceptor.restore_test_functions()
                serve()
            if self._continues_with_tests():
                self._interceptor.intercept_test_functions(self._module, self._handle_direct_call)
        harness.suite_run_index += 1

    def _continues_with_tests(self) -> bool:
        """Return False if discovery saw no further suite run, since intercepting a large file again is slow."""
        return self._harness.is_listing() or self._harness.suite_run_index + 1 < self._harness.listed_suite_run_count

    def _handle_parse_args(self, parse_args: Callable[..., None], program: Any, argv: list[str]) -> None:
        parse_args(program, [argument for argument in argv if argument not in self._loader.pytest_arguments])

    def _handle_unittest_run(self, run: Callable[..., Any], test: Any, result: Any = None, debug: bool = False) -> Any:
        self._called_runner = True
        if result is None or debug:
            result = unittest.TestResult()
        suite_run = SuiteRun(test, result, run, self._harness)
        self._serve_suite_run(lambda: self._loader.serve_suite(self._module, suite_run))
        suite_run.finalize_result()
        return result

    def _handle_pytest_main(self, main: Callable[..., Any], args: Any = None, plugins: Any = None) -> Any:
        from .pytest_scripts import serve_pytest_main

        self._called_runner = True
        exit_code = sys.modules["pytest"].ExitCode.OK

        def serve_session() -> None:
            nonlocal exit_code
            exit_code = serve_pytest_main(self._harness, main, args, plugins)

        self._serve_suite_run(serve_session)
        return exit_code

    def _handle_direct_call(self, test_name: str, test: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Treat a direct call of `test` as a suite run of one test, so that it runs in no other test's process."""
        cases = CaseIndex()
        cases.add_case(test_name, Case(functools.partial(test, *arguments, **keywords), test_name))
        runner = _DirectCallRunner()
        self._serve_suite_run(lambda: self._harness.serve_tests(cases, lambda: {"tests": {test_name: ""}}, runner))
        return runner.return_value

    def _handle_immediate_exit(self, exit_process: Callable[[int], None], status: int) -> None:
        """Report the script's end before `os._exit`, which scripts call to avoid a slow or hanging shutdown."""
        try:
            if self._called_runner:
                self._harness.finish_script(self._handle_exception(SystemExit(status)))
        except SystemExit:
            status = 1
        exit_process(status)


def _insert_main_block_hook(tree: ast.Module) -> None:
    """Insert a call of the hook before the last top-level statement that compares with "__main__", or at the end."""
    index = len(tree.body)
    for statement_index, statement in enumerate(tree.body):
        if isinstance(statement, ast.If) and _mentions_main(statement.test):
            index = statement_index
    call = ast.Expr(ast.Call(ast.Name(_MAIN_BLOCK_HOOK, ast.Load()), [], []))
    tree.body.insert(index, ast.fix_missing_locations(call))


def _mentions_main(condition: ast.expr) -> bool:
    return any(isinstance(node, ast.Constant) and node.value == "__main__" for node in ast.walk(condition))
