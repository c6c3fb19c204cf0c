"""Keeping unittest's class and module fixtures set up from one test to the next, as a suite does."""

from __future__ import annotations

import unittest
from functools import partial
from typing import Any, Callable, NamedTuple

from .seeds import GeneratorStates, RandomSeeder
from .unittest_results import observe_result
from .verdicts import FAILURE_OUTCOMES, Verdict, create_teardown_verdict, log_exception


class _SetUpResult(NamedTuple):
    """What the set-up of a module or class has done. It applies to each test of that module or class."""

    #: The failure or the skip. Empty if the set-up succeeded.
    verdicts: list[Verdict]
    errors: list[BaseException]
    generator_changes: GeneratorStates


class UnittestFixtures:
    """Calls the fixture handlers of `unittest.TestSuite`, with a result object of its own for their state."""

    def __init__(self, seeder: RandomSeeder, on_failure: Callable[[Verdict], None]) -> None:
        self._seeder = seeder
        self._on_failure = on_failure
        self._suite: Any = unittest.TestSuite()
        self._result: Any = unittest.TestResult()
        #: The class of the previous test.
        self._test_class: Any = None
        #: None while no module, or no class, is set up.
        self._module_set_up: _SetUpResult | None = None
        self._class_set_up: _SetUpResult | None = None

    def run_case(self, case: Any, run: Callable[[Any], object], result: Any, next_class: Any) -> list[Verdict]:
        """Call `run(result)`, which runs a suite of only `case`, with the fixtures of `case` set up.

        Afterwards, tear down those that a test of `next_class` does not need.
        """

        def run_without_fixtures(result: Any) -> None:
            # A nested suite that stays in the previous test's class sets up and tears down nothing.
            vars(result).update(_testRunEntered=True, _previousTestClass=case.__class__, _moduleSetUpFailed=False)
            try:
                run(result)
            finally:
                vars(result).update(_testRunEntered=False, _previousTestClass=None)

        verdicts = self._set_up(case) or observe_result(result, run_without_fixtures, self._on_failure).verdicts
        return verdicts + self.tear_down(next_class)

    def tear_down(self, next_class: Any) -> list[Verdict]:
        """Tear down the fixtures that a test of `next_class`, or None, does not need. Return the failures."""
        verdicts = []
        if self._class_set_up and next_class is not self._test_class:
            self._result._previousTestClass = self._test_class
            if not self._class_set_up.verdicts:
                verdicts += self._call_teardown_handler(partial(self._suite._tearDownPreviousClass, None))
            elif getattr(self._test_class, "_classSetupFailed", False):
                self._test_class._classSetupFailed = False  # A subclass would inherit it.
            self._class_set_up = None
        if self._module_set_up and (next_class is None or next_class.__module__ != self._test_class.__module__):
            self._result._previousTestClass = self._test_class
            if not self._module_set_up.verdicts:
                verdicts += self._call_teardown_handler(self._suite._handleModuleTearDown)
            self._module_set_up = None
        return verdicts

    def _set_up(self, case: Any) -> list[Verdict]:
        """Set up the module and the class of `case`. Return the verdicts that they give it, if it cannot run."""
        self._test_class = case.__class__
        vars(self._result).update(_previousTestClass=None, _moduleSetUpFailed=False)
        self._module_set_up = self._enter_scope(self._module_set_up, partial(self._suite._handleModuleFixture, case))
        if self._module_set_up.verdicts:
            return self._module_set_up.verdicts
        self._class_set_up = self._enter_scope(self._class_set_up, partial(self._suite._handleClassSetUp, case))
        return self._class_set_up.verdicts

    def _enter_scope(self, earlier_result: _SetUpResult | None, set_up: Callable[[Any], object]) -> _SetUpResult:
        """Call the handler `set_up`, or if the scope has an `earlier_result`, repeat its effects on a test."""
        if earlier_result:
            self._seeder.replay_changes(earlier_result.generator_changes)
            for error in earlier_result.errors:
                log_exception(error)
            return earlier_result
        with self._seeder.record_changes() as generator_changes:
            observer = observe_result(self._result, set_up, self._on_failure)
        return _SetUpResult(observer.verdicts, observer.fixture_errors, generator_changes)

    def _call_teardown_handler(self, handler: Callable[[Any], object]) -> list[Verdict]:
        verdicts = observe_result(self._result, handler, self._on_failure).verdicts
        return [create_teardown_verdict(verdict.message) for verdict in verdicts if verdict.outcome in FAILURE_OUTCOMES]
