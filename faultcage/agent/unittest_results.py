"""Turning the calls that unittest makes on a result object into verdicts."""

from __future__ import annotations

import contextlib
import unittest
from typing import Any, Callable, Iterator

from .verdicts import Verdict, classify_exception, create_teardown_verdict, log_exception

_MISSING = object()


def observe_result(result: Any, run: Callable[[Any], object], on_failure: Callable[[Verdict], None]) -> ResultObserver:
    """Call `run(result)`, and return an observer with a verdict for each outcome that it added to `result`.

    Failures go to `on_failure` as they occur, and never reach `result`.
    """
    # Buffered output would be lost in a crash, and progress output would not show failures.
    vars(result).update(buffer=False, dots=False, showAll=False, shouldStop=False)
    observer = ResultObserver(result, on_failure)
    with observer.shadow_methods():
        try:
            run(result)
        except BaseException as error:
            result._testRunEntered = False
            observer.record_exception(None, error)
    return observer


class ResultObserver:
    def __init__(self, result: Any, on_failure: Callable[[Verdict], None]) -> None:
        self.verdicts: list[Verdict] = []
        #: The exceptions that were raised outside any test case, as in `setUpClass`.
        self.fixture_errors: list[BaseException] = []
        self._result = result
        self._on_failure = on_failure
        self._initial_test_count = getattr(result, "testsRun", 0)
        self._original_methods: dict[str, Any] = {}

    @contextlib.contextmanager
    def shadow_methods(self) -> Iterator[None]:
        """Shadow the result's `add...` methods with those of this object."""
        attributes = vars(self._result)
        shadowed = {name: attributes.get(name, _MISSING) for name in vars(type(self)) if name.startswith("add")}
        for name in shadowed:
            self._original_methods[name] = getattr(self._result, name, lambda *_: None)
            attributes[name] = getattr(self, name)
        try:
            yield
        finally:
            for name, value in shadowed.items():
                attributes[name] = value
                if value is _MISSING:
                    del attributes[name]

    def record_exception(self, test: Any, error: BaseException, is_failure: bool = False, prefix: str = "") -> None:
        """Record `error`. `test` is a test case, unittest's placeholder for a fixture, or None."""
        outcome, message = classify_exception(error)[:2]
        log_exception(error)
        fixture_name = ""
        if is_failure:
            outcome = "fail"
        elif not isinstance(test, unittest.TestCase):
            outcome = "error"
            self.fixture_errors.append(error)
            if test:
                fixture_name = str(test).partition(" ")[0]
                prefix = f"{fixture_name}: "
        if fixture_name.startswith("tearDown"):
            verdict = create_teardown_verdict(prefix + message)
        else:
            has_started = getattr(self._result, "testsRun", 0) > self._initial_test_count
            verdict = Verdict(outcome, prefix + message, unreached=not has_started)
        self.verdicts.append(verdict)
        self._on_failure(verdict)

    def addSuccess(self, test: Any) -> None:
        self.verdicts.append(Verdict("pass"))
        self._original_methods["addSuccess"](test)

    def addError(self, test: Any, err: Any) -> None:
        self.record_exception(test, err[1])

    def addFailure(self, test: Any, err: Any) -> None:
        self.record_exception(test, err[1], is_failure=True)

    def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
        if err:
            is_failure = issubclass(err[0], test.failureException)
            self.record_exception(test, err[1], is_failure, f"{subtest._subDescription()} ")
        else:
            self.verdicts.append(Verdict("pass"))
            self._original_methods["addSubTest"](test, subtest, err)

    def addSkip(self, test: Any, reason: str) -> None:
        if isinstance(test, unittest.TestCase) and not hasattr(test, "test_case"):
            # The whole test is skipped, whatever its earlier subtests did.
            self.verdicts = [verdict for verdict in self.verdicts if verdict.outcome != "pass"]
        self.verdicts.append(Verdict("skip", str(reason)))
        self._original_methods["addSkip"](test, reason)

    def addExpectedFailure(self, test: Any, err: Any) -> None:
        log_exception(err[1])
        self.verdicts.append(Verdict("xfail", classify_exception(err[1]).message))
        self._original_methods["addExpectedFailure"](test, err)

    def addUnexpectedSuccess(self, test: Any) -> None:
        self.verdicts.append(Verdict("xpass", "it passed, though it is marked as an expected failure"))
