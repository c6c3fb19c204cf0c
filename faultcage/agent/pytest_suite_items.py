"""Running a test through its unittest suite, inside pytest's hooks and autouse fixtures."""

from __future__ import annotations

import warnings
from typing import Any, Callable

import pytest

from .verdicts import FAILURE_OUTCOMES, Verdict, combine_verdicts

#: The prefixes of the fixtures through which pytest calls what the suite calls too.
_CLASS_FIXTURE_PREFIXES = ("_unittest_setUpClass_fixture", "_UnitTestCase__pytest_class_setup")
_MODULE_FIXTURE_PREFIXES = ("_xunit_setup_module_fixture", "_Module__pytest_setup_module")


def are_warnings_errors() -> bool:
    """Return True if the first warning filter turns every warning into an exception, as `-W error` does."""
    return ("error", None, Warning, None, 0) in warnings.filters[:1]


def run_suite_as_item(
    item: Any, case: Any, run_suite: Callable[[], Verdict], run_item: Callable[[], Verdict]
) -> Verdict:
    """Call `run_item`, which runs `item` under pytest, with `run_suite` as its body. That runs the instance `case`."""
    suite_verdicts = []
    warnings_are_errors = are_warnings_errors()

    def run_body() -> None:
        item.startTest(case)
        if warnings_are_errors:
            warnings.simplefilter("error")  # pytest has put its own filters first.
        verdict = run_suite()
        suite_verdicts.append(verdict)
        if verdict.outcome in FAILURE_OUTCOMES:
            pytest.fail(verdict.message, pytrace=False)
        if verdict.outcome == "xfail":
            pytest.xfail(verdict.message)
        if verdict.outcome == "skip":
            pytest.skip(verdict.message)

    duplicate_prefixes: tuple[str, ...] = _CLASS_FIXTURE_PREFIXES
    if hasattr(item.module, "setUpModule") or hasattr(item.module, "tearDownModule"):
        duplicate_prefixes += _MODULE_FIXTURE_PREFIXES
    item.fixturenames[:] = [name for name in item.fixturenames if not name.startswith(duplicate_prefixes)]
    item._instance = case  # The fixtures of its class must receive the instance that runs.
    item.runtest = run_body
    item_verdict = run_item()
    # The suite's verdict is more exact, and `python FILE` fails even if a pytest mark expects the failure.
    suite_failures = [verdict for verdict in suite_verdicts if verdict.outcome in FAILURE_OUTCOMES]
    if suite_failures and item_verdict.outcome != "timeout":
        return combine_verdicts(suite_failures)
    return item_verdict
