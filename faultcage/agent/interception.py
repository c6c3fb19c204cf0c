"""Intercepting the calls through which a script passes its tests to unittest or pytest, or runs one directly."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import unittest
from types import FunctionType, ModuleType
from typing import Any, Callable, Iterator, NoReturn

from .import_hooks import call_after_import

#: Replaces an intercepted function. It receives the original function, followed by the arguments of the call.
Handler = Callable[..., Any]


class Interceptor:
    """Redirects calls to handlers while `is_enabled()` is true, and to the original functions otherwise."""

    def __init__(self, is_enabled: Callable[[], bool]) -> None:
        self._is_enabled = is_enabled
        #: The owner, attribute name, original and wrapper of each test function that is intercepted.
        self._test_functions: list[tuple[Any, str, Any, Any]] = []

    def intercept_attribute(self, owner: Any, attribute: str, handler: Handler) -> Any:
        """Redirect calls of `attribute` of `owner` to `handler`, and return the wrapper that does so."""
        original = vars(owner)[attribute]

        @functools.wraps(original)
        def dispatch_call(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if self._is_enabled():
                return handler(original, *arguments, **keywords)
            return original(*arguments, **keywords)

        setattr(owner, attribute, dispatch_call)
        return dispatch_call

    def intercept_unittest(self, handler: Handler) -> None:
        """Redirect the `run` methods in which every unittest runner ends, absltest's included, to `handler`."""
        for owner in (unittest.BaseTestSuite, unittest.TestSuite, unittest.TestCase):
            self.intercept_attribute(owner, "run", handler)

    def intercept_pytest(self, handler: Handler) -> None:
        """Redirect `pytest.main` and its aliases to `handler`, whenever pytest is imported."""

        def patch_pytest(pytest: Any) -> None:
            if hasattr(pytest, "cmdline"):
                main = self.intercept_attribute(pytest, "main", handler)
                pytest.cmdline.main = staticmethod(main)
                pytest.console_main = functools.partial(main, None)

        call_after_import("pytest", patch_pytest)

    def intercept_test_functions(self, module: ModuleType, handler: Handler) -> None:
        """Redirect direct calls of the tests of `module` to `handler`, whose first argument is the test's name."""
        for owner, attribute, test_name in _find_test_functions(module):
            original = vars(owner)[attribute]
            wrapper = self.intercept_attribute(owner, attribute, functools.partial(handler, test_name))
            self._test_functions.append((owner, attribute, original, wrapper))

    def restore_test_functions(self) -> None:
        """Undo `intercept_test_functions`, so that a test framework collects the original functions."""
        while self._test_functions:
            owner, attribute, original, wrapper = self._test_functions.pop()
            if vars(owner).get(attribute) is wrapper:
                setattr(owner, attribute, original)


def _find_test_functions(module: ModuleType) -> list[tuple[Any, str, str]]:
    """Return the owner, attribute name and test name of each test function and test method of `module`."""
    functions: list[tuple[Any, str, str]] = []
    for name, value in vars(module).items():
        if _is_test_function(name, value) and value.__module__ == module.__name__:
            functions.append((module, name, name))
    classes = {value: name for name, value in vars(module).items() if _is_test_class(name, value)}
    for owner, class_name in classes.items():
        for name, value in vars(owner).items():
            if _is_test_function(name, value):
                functions.append((owner, name, f"{class_name}::{name}"))
    return functions


def _is_test_class(name: str, value: Any) -> bool:
    return issubclass(type(value), type) and (name.startswith("Test") or issubclass(value, unittest.TestCase))


def _is_test_function(name: str, value: Any) -> bool:
    """Return True for a test whose body executes when it is called, unlike a coroutine's or a generator's."""
    if not name.startswith("test") or type(value) is not FunctionType or not getattr(value, "__test__", True):
        return False
    return not value.__code__.co_flags & (inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)


@contextlib.contextmanager
def forbid_unittest_main() -> Iterator[None]:
    """Make `unittest.main` raise during an import, which must start no test, since some may be hazards."""

    def refuse_to_run(_: object) -> NoReturn:
        raise RuntimeError('unittest.main() is called outside `if __name__ == "__main__":`')

    program_class: Any = unittest.TestProgram
    original = program_class.runTests
    program_class.runTests = refuse_to_run
    try:
        yield
    finally:
        if program_class.runTests is refuse_to_run:
            program_class.runTests = original


def reject_unexecuted_test_bodies() -> None:
    """Make unittest fail a test that only returns a coroutine or a generator. It would pass, though no code ran."""
    _check_test_method_results(unittest.TestCase, awaits_coroutines=False)
    if "unittest.async_case" in sys.modules:
        _check_test_method_results(unittest.IsolatedAsyncioTestCase, awaits_coroutines=True)


def _check_test_method_results(case_class: Any, awaits_coroutines: bool) -> None:
    call_test_method = case_class._callTestMethod
    if call_test_method.__module__ == __name__:
        return  # It was replaced for an earlier file.

    def call_checked_method(case: unittest.TestCase, method: Callable[[], object]) -> object:
        if awaits_coroutines and inspect.iscoroutinefunction(method):
            return call_test_method(case, method)
        return call_test_method(case, functools.partial(_call_and_check_result, method))

    case_class._callTestMethod = call_checked_method


def _call_and_check_result(method: Callable[[], object]) -> object:
    result = method()
    if inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(f"the test returned a {type(result).__name__}, which nothing ran")
    return result


def call_with_absl_flags(function: Callable[[], None]) -> None:
    """Call `function` inside `absl.app.run` if absltest is loaded, since its test cases need parsed flags."""
    absltest = sys.modules.get("absl.testing.absltest")
    if not absltest or absltest._is_in_app_main():
        function()
        return

    def call_function(_: object) -> NoReturn:
        os.makedirs(absltest.flags.FLAGS.test_tmpdir, exist_ok=True)
        function()
        raise _AbslMainFinished

    with contextlib.suppress(_AbslMainFinished):
        absltest.app.run(call_function, flags_parser=lambda argv: absltest.flags.FLAGS(argv, known_only=True))


class _AbslMainFinished(BaseException):
    """Leaves `absl.app.run`, which never returns."""
