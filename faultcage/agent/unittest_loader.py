"""Finding and running unittest and absltest cases without pytest, under the ids that pytest gives them."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import sys
import unittest
import warnings
from collections import Counter, defaultdict
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple, Sequence

from .identity import Case, CaseIndex
from .interception import call_with_absl_flags, forbid_unittest_main, reject_unexecuted_test_bodies
from .module_inspection import (
    find_imported_definitions,
    find_pytest_style_tests,
    find_suite_class_origins,
    find_test_methods,
    get_template_name,
    has_pytest_features,
    is_parametrized_instance,
    resolve_lazy_imports,
)
from .script import Script
from .unittest_fixtures import UnittestFixtures
from .unittest_suites import SuiteMember, SuiteRun, flatten_suite
from .verdicts import Verdict, classify_exception, combine_verdicts, log_exception

if TYPE_CHECKING:
    from .harness import Harness


def serve_file(harness: Harness, has_pytest: bool) -> None:
    """Execute or import the job's file, and serve its tests. `has_pytest` says whether pytest is installed."""
    loader = _UnittestLoader(harness, has_pytest)
    if harness.job.is_script:
        Script(harness, loader).execute_file()
        return
    with forbid_unittest_main():
        module = _import_job_file(harness)
    loader.serve_module(module)


class _CaseFactory(NamedTuple):
    """A test case that is instantiated only when it runs."""

    test_class: type
    create_case: Callable[[], unittest.TestCase]


class _CaseRunner:
    """The `TestRunner` for a `_CaseFactory`."""

    def __init__(self, harness: Harness) -> None:
        self._fixtures = UnittestFixtures(harness.seeder, harness.report_interim_failure)

    def run_test(self, factory: _CaseFactory, next_test: Any) -> Verdict:
        try:
            case = factory.create_case()
        except BaseException as error:
            log_exception(error)
            return Verdict("error", classify_exception(error).message, unreached=True)
        suite = unittest.TestSuite([case])
        next_class = getattr(next_test, "test_class", None)
        return combine_verdicts(self._fixtures.run_case(case, suite.run, unittest.TestResult(), next_class))

    def tear_down(self, next_test: Any) -> list[Verdict]:
        return self._fixtures.tear_down(getattr(next_test, "test_class", None))


class _UnittestLoader:
    pytest_arguments: Sequence[str] = ()

    def __init__(self, harness: Harness, has_pytest: bool) -> None:
        self._harness = harness
        self._has_pytest = has_pytest

    def rewrite_tree(self, tree: ast.Module, source: bytes) -> None:
        """Leave `tree` as it is."""

    def serve_module(self, module: ModuleType) -> None:
        resolve_lazy_imports(module)
        reject_unexecuted_test_bodies()

        def serve_cases() -> None:
            cases = CaseIndex()
            for case in _find_cases(module):
                cases.add_case(case.function_id, case)
            with warnings.catch_warnings():
                if not sys.warnoptions:
                    warnings.simplefilter("default")  # as unittest's own runner does
                build_listing = partial(self._build_listing, module, cases)
                self._harness.serve_tests(cases, build_listing, _CaseRunner(self._harness))

        call_with_absl_flags(serve_cases)

    def serve_suite(self, module: ModuleType, suite_run: SuiteRun) -> None:
        reject_unexecuted_test_bodies()
        cases = name_suite_members(module, suite_run.members)
        self._harness.serve_tests(cases, partial(self._build_suite_listing, module, cases, suite_run), suite_run)

    def _build_listing(self, module: ModuleType, cases: CaseIndex) -> dict[str, Any]:
        pytest_style_ids = list(find_pytest_style_tests(module, self._harness.job.is_script))
        if self._has_pytest and (pytest_style_ids or has_pytest_features(module)):
            return {"needs_pytest": True}
        tests = {name: get_template_name(case.owner, case.attribute) for name, case in cases.by_name.items()}
        tests.update(dict.fromkeys(pytest_style_ids, ""))
        imported_definitions = find_imported_definitions(module)
        return {"tests": tests, "unrunnable": pytest_style_ids, "pytest": False, "homes": imported_definitions}

    def _build_suite_listing(self, module: ModuleType, cases: CaseIndex, suite_run: SuiteRun) -> dict[str, Any]:
        """List `cases`, and as deselected, the tests of `module` that `suite_run` omits."""
        listing = self._build_listing(module, cases)
        if "tests" not in listing:
            return listing
        defined_cases = CaseIndex()
        for name, test_class, method_name in find_test_methods(module):
            defined_cases.add_case(name, Case(None, name, test_class, method_name))
        omitted_names = []
        for name, case in defined_cases.by_name.items():
            if name not in cases.by_name:
                omitted_names.append(name)
                listing["tests"][name] = get_template_name(case.owner, case.attribute)
        listing.update(deselected=omitted_names, omitted=omitted_names)
        listing["homes"].update(find_suite_class_origins(suite_run.members))
        return listing


def name_suite_members(module: ModuleType, members: Sequence[SuiteMember]) -> CaseIndex:
    """Name each of `members` as pytest names it in `module`. A further instance of a test has its index as a suffix."""
    class_names = defaultdict(list)
    for name, value in list(vars(module).items()):
        if issubclass(type(value), type):
            class_names[value].append(name)
    suite_name = "suite"
    if hasattr(module, "load_tests"):
        suite_name = "load_tests"
    keys = [(type(member.case), getattr(member.case, "_testMethodName", "")) for member in members]
    instance_counts = Counter(keys)
    named_counts: Counter[tuple[type, str]] = Counter()
    cases = CaseIndex()
    for index, (member, key) in enumerate(zip(members, keys)):
        test_class, method_name = key
        aliases = class_names.get(test_class) or [test_class.__name__]
        if not method_name or test_class.__module__ in ("doctest", "unittest.case"):
            description = test_class.__name__
            if hasattr(member.case, "id"):
                description = member.case.id()
            name = f"{suite_name}::{index}-{description}"
            cases.add_case(name, Case(member, name, member.case, "__dict__"))
        elif named_counts[key] >= len(aliases) or (instance_counts[key] > 1 and is_parametrized_instance(member.case)):
            name = f"{aliases[0]}::{method_name}[{index}]"
            cases.add_case(name, Case(member, name, member.case, "__dict__"))
        else:
            name = f"{aliases[named_counts[key]]}::{method_name}"
            named_counts[key] += 1
            cases.add_case(name, Case(member, name, test_class, method_name))
    return cases


def _import_job_file(harness: Harness) -> ModuleType:
    """Import the file of `harness.job` under its module name, unless it is imported already."""
    module_name = harness.job.module
    path = harness.job.file
    if package := module_name.rpartition(".")[0]:
        importlib.import_module(package)
    if getattr(sys.modules.get(module_name), "__file__", None) == path:
        return sys.modules[module_name]
    loader = SourceFileLoader(module_name, path)
    spec = importlib.util.spec_from_file_location(module_name, path, loader=loader)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(module_name, module)
    harness.execute_module(loader.get_code(module_name), vars(module))
    return module


def _find_cases(module: ModuleType) -> Iterator[Case]:
    """Yield the test methods of `module`, and the cases that its `load_tests` adds, such as doctests."""
    method_ids = {}
    for name, test_class, method_name in find_test_methods(module):
        method_ids[test_class, method_name] = name
        yield Case(_CaseFactory(test_class, partial(test_class, method_name)), name, test_class, method_name)
    if not hasattr(module, "load_tests"):
        return
    for index, (case, _) in enumerate(flatten_suite(unittest.TestLoader().loadTestsFromModule(module))):
        method_id = method_ids.get((type(case), case._testMethodName))
        if not method_id:
            name = f"load_tests::{index}-{case.id()}"
        elif is_parametrized_instance(case):
            name = f"{method_id}[{index}]"
        else:
            continue
        yield Case(_CaseFactory(case.__class__, partial(lambda instance: instance, case)), name, case, "__dict__")
