"""Inspecting an imported test module for its tests, and for where they were defined."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import types
import unittest
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, Iterator, Sequence

from .unittest_suites import SuiteMember

#: The attributes of a module or class that only pytest gives a meaning.
_PYTEST_ATTRIBUTES = frozenset(
    ["pytestmark", "pytest_plugins", "pytest_generate_tests"]
    + [f"{phase}_{scope}" for phase in ("setup", "teardown") for scope in ("module", "class", "method")]
)


def resolve_lazy_imports(module: ModuleType) -> None:
    """Load each `lazy import` of `module`, which may be a test class. One that fails raises again where it is used."""
    namespace = vars(module)
    for name, value in list(namespace.items()):
        if type(value) is getattr(types, "LazyImportType", None):
            with contextlib.suppress(ImportError):
                namespace[name] = getattr(module, name)


def find_test_methods(module: ModuleType) -> Iterator[tuple[str, Any, str]]:
    """Yield the id, class and method name of each test that unittest finds in the classes of `module`."""
    if getattr(module, "__test__", True) is False:
        return
    loader = unittest.TestLoader()
    for class_name, test_class in _find_concrete_classes(module):
        if not issubclass(test_class, unittest.TestCase) or test_class is unittest.FunctionTestCase:
            continue
        method_names = [name for name in loader.getTestCaseNames(test_class) if _may_be_test(getattr(test_class, name))]
        if not method_names and hasattr(test_class, "runTest"):
            method_names = ["runTest"]
        for method_name in method_names:
            yield f"{class_name}::{method_name}", test_class, method_name


def find_pytest_style_tests(module: ModuleType, is_script: bool) -> Iterator[str]:
    """Yield the id of each test of `module` that only pytest can run. `is_script` is as in `Job`."""
    for name, value in list(vars(module).items()):
        if not name.startswith("test") or (is_script and _is_imported_helper(module, value)):
            continue
        function = value
        if isinstance(value, partial):
            function = value.func
        if (inspect.isfunction(function) or hasattr(value, "__wrapped__")) and _may_be_test(value):
            yield name
    for class_name, test_class in _find_concrete_classes(module):
        is_collected = class_name.startswith("Test") or getattr(test_class, "__test__", False) is True
        if is_collected and not issubclass(test_class, unittest.TestCase) and test_class.__init__ is object.__init__:
            for name in dir(test_class):
                if name.startswith(("test", "Test")) and callable(getattr(test_class, name)):
                    yield f"{class_name}::{name}"


def has_pytest_features(module: ModuleType) -> bool:
    """Return True if `module` or one of its test case classes has pytest's marks, fixtures or hooks."""
    owners: set[Any] = {module}
    for _, test_class in _find_concrete_classes(module):
        if issubclass(test_class, unittest.TestCase):
            owners.update(test_class.__mro__)
    for namespace in map(vars, owners):
        if not _PYTEST_ATTRIBUTES.isdisjoint(namespace):
            return True
        for value in namespace.values():
            if "Fixture" in type(value).__name__:
                return True
            if inspect.isfunction(value) and vars(value).keys() & {"pytestmark", "_pytestfixturefunction"}:
                return True
    return False


def get_template_name(test_class: Any, method_name: str) -> str:
    """Return the name of the method from which a decorator, such as absl's `parameters`, generated `method_name`.

    Return an empty string if `method_name` of `test_class` was not generated.
    """
    method: Any = getattr(test_class, method_name, None)
    original_name = str(getattr(inspect.unwrap(method), "__name__", method_name))
    if (
        original_name != method_name
        and method_name.startswith(original_name)
        and not hasattr(test_class, original_name)
    ):
        return original_name
    return ""


def find_imported_definitions(module: ModuleType) -> dict[str, tuple[str, str]]:
    """Return the defining file and the original name of each class and function that `module` imports, by alias."""
    definitions = {}
    for alias, value in list(vars(module).items()):
        if issubclass(type(value), (type, FunctionType)):
            name = value.__name__
            namespace = getattr(sys.modules.get(value.__module__), "__dict__", {})
            if namespace is not vars(module) and namespace.get(name) is value and namespace.get("__file__"):
                definitions[alias] = os.path.realpath(namespace["__file__"]), name
    return definitions


def find_suite_class_origins(members: Sequence[SuiteMember]) -> dict[str, tuple[str, str]]:
    """Return as `find_imported_definitions` does, for the classes of `members`. A script need not import them."""
    definitions = {}
    for test_class in {type(member.case) for member in members}:
        path = getattr(sys.modules.get(test_class.__module__), "__file__", None)
        if path and test_class.__module__ != "__main__":
            definitions[test_class.__name__] = os.path.realpath(path), test_class.__name__
    return definitions


def is_parametrized_instance(case: unittest.TestCase) -> bool:
    """Return True if `case` was given more than its method's name. Objects that each instance creates are ignored."""
    try:
        attributes = vars(case)
        defaults = vars(type(case)(case._testMethodName))
        other_defaults = vars(type(case)(case._testMethodName))
        if attributes.keys() != defaults.keys():
            return True
        constant_names = (name for name in defaults if defaults[name] == other_defaults[name])
        return any(attributes[name] != defaults[name] for name in constant_names)
    except Exception:  # Its class requires parameters, or they are arrays.
        return True


def _may_be_test(value: Any) -> bool:
    return bool(getattr(value, "__test__", True))


def _find_concrete_classes(module: ModuleType) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(module).items()):
        if issubclass(type(value), type) and _may_be_test(value) and not inspect.isabstract(value):
            yield name, value


def _is_imported_helper(module: ModuleType, value: Any) -> bool:
    """Return True for a function like Paddle's `test_with_pir_api`, whose argument pytest would take for a fixture."""
    if not inspect.isfunction(value) or value.__module__ == module.__name__ or hasattr(value, "pytestmark"):
        return False
    return value.__code__.co_argcount > len(value.__defaults__ or ())
