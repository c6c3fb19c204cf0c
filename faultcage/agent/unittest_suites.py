"""Running one test of a unittest suite, through the suite classes and the result object that came with it."""

from __future__ import annotations

import copy
import io
import sys
import unittest
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple

from .unittest_fixtures import UnittestFixtures
from .unittest_results import observe_result
from .verdicts import FAILURE_OUTCOMES, Verdict, combine_verdicts

if TYPE_CHECKING:
    from .harness import Harness

_STANDARD_SUITE_CLASSES = (unittest.BaseTestSuite, unittest.TestSuite)
#: A suite class that overrides one of these may acquire and release resources around the fixtures of its tests.
_SUITE_METHODS = (
    *("__call__", "run", "_handleModuleFixture", "_handleClassSetUp"),
    *("_tearDownPreviousClass", "_handleModuleTearDown"),
)


class SuiteMember(NamedTuple):
    case: Any
    #: The nested suites of non-standard classes that contain `case`, outermost first. They may set it up.
    custom_suites: tuple[Any, ...] = ()


def flatten_suite(suite: Any, custom_suites: tuple[Any, ...] = ()) -> Iterator[SuiteMember]:
    """Yield the test cases of `suite`, which is nested in `custom_suites`."""
    for test in suite:
        if type(test) in _STANDARD_SUITE_CLASSES:
            yield from flatten_suite(test, custom_suites)
        elif isinstance(test, unittest.BaseTestSuite):
            yield from flatten_suite(test, (*custom_suites, test))
        else:
            yield SuiteMember(test, custom_suites)


class SuiteRun:
    """An intercepted call `run(test, result)`, where `test` is a suite or a test case."""

    def __init__(self, test: Any, result: Any, run: Callable[[Any, Any], Any], harness: Harness) -> None:
        self._test = test
        self._result = result
        self._run = run
        self._on_failure = harness.report_interim_failure
        self._fixtures = UnittestFixtures(harness.seeder, self._on_failure)
        self._is_suite = isinstance(test, unittest.BaseTestSuite)
        self.members = [SuiteMember(test)]
        if self._is_suite:
            self.members = list(flatten_suite(test))
        #: How many tests the suite run stands for, in all processes together.
        self.test_count = len(self.members)
        self._initial_test_count = getattr(result, "testsRun", 0)
        #: The attributes of the test case that ran last, and a copy of them from before it ran.
        self._saved_attributes: tuple[dict[str, Any], dict[str, Any]] = {}, {}

    def run_test(self, member: SuiteMember, next_test: Any) -> Verdict:
        """Run `member` alone in copies of its suites. See `TestRunner`."""
        self._reset_previous_case(member.case)
        test = member.case
        if self._is_suite:
            for suite in reversed((self._test, *member.custom_suites)):
                test = _replace_suite_contents(suite, test)
        run = partial(self._run, test)
        if self._get_shared_class(member):
            verdicts = self._fixtures.run_case(member.case, run, self._result, self._get_shared_class(next_test))
        else:
            vars(self._result).update(_previousTestClass=None, _moduleSetUpFailed=False)
            verdicts = observe_result(self._result, run, self._on_failure).verdicts
        return combine_verdicts(verdicts)

    def tear_down(self, next_test: Any) -> list[Verdict]:
        """See `TestRunner`."""
        return self._fixtures.tear_down(self._get_shared_class(next_test))

    def _get_shared_class(self, member: Any) -> Any:
        """Return the class of `member` if it is a `SuiteMember` whose fixtures can outlive the call of its suites."""
        if not isinstance(member, SuiteMember):
            return None
        for suite in (self._test, *member.custom_suites):
            for name in _SUITE_METHODS:
                if getattr(type(suite), name, None) is not getattr(unittest.TestSuite, name):
                    return None
        return member.case.__class__

    def report_member(self, member: SuiteMember, run_test: Callable[[], Verdict]) -> Verdict:
        """Call `run_test`, which runs `member` under pytest, between the result object's own callbacks."""
        verdicts = []

        def run_between_callbacks(result: Any) -> None:
            result.startTest(member.case)
            verdicts.append(run_test())
            result.addSuccess(member.case)
            result.stopTest(member.case)

        observed = observe_result(self._result, run_between_callbacks, self._on_failure).verdicts
        verdicts += [verdict for verdict in observed if verdict.outcome in FAILURE_OUTCOMES]
        return combine_verdicts(verdicts)

    def finalize_result(self) -> None:
        """Count the tests that other processes run too, since a runner fails if it has run none."""
        self._result.testsRun = self._initial_test_count + self.test_count
        stream: Any = getattr(self._result, "stream", None)
        if getattr(stream, "stream", None) in (sys.stdout, sys.stderr) and self._result.wasSuccessful():
            # The runner's summary would count other processes' tests, and end a failed test's log with "OK".
            stream.stream = io.StringIO()

    def _reset_previous_case(self, case: Any) -> None:
        """Release what the previous test stored on its instance, such as device memory, and save `case`'s state."""
        attributes, saved_attributes = self._saved_attributes
        attributes.clear()
        attributes.update(saved_attributes)
        attributes = getattr(case, "__dict__", {})
        self._saved_attributes = attributes, dict(attributes)


def _replace_suite_contents(suite: Any, test: Any) -> Any:
    """Return a copy of `suite` that contains only `test`."""
    if type(suite).__iter__ is not unittest.BaseTestSuite.__iter__:
        return unittest.TestSuite([test])
    suite_copy = copy.copy(suite)
    suite_copy._tests = [test]
    return suite_copy
