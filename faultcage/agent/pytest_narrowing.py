"""Collecting one test of a large file, at a cost that does not grow with the number of other tests."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from types import FunctionType
from typing import Any, Iterator, Sequence

import pytest

from .identity import CaseIndex
from .protocol import Command
from .pytest_reports import HookWrapper


class CollectionNarrower:
    """A plugin that hides all tests but one. If that is not the case that discovery saw, its siblings are collected."""

    def __init__(self) -> None:
        #: The name to collect from each module or class that contains the test, by the id of that container.
        self._selected_names: dict[int, str] = {}
        #: Each module or class, with the attributes that have been removed from it.
        self._removed_attributes: list[tuple[Any, dict[str, Any]]] = []
        self._function_name = ""
        self._parameter_id = ""
        self._identity: dict[str, list[int]] = {}
        self._case_index = 0
        self._case_count = 0
        self._matcher = CaseIndex()

    @property
    def has_selection(self) -> bool:
        return bool(self._selected_names)

    def clear_selection(self) -> None:
        self._selected_names = {}

    def select_test(self, command: Command, module: Any) -> None:
        """Select the test of `command`, if `module` has the function that discovery saw."""
        if not (command.test and command.case_position):
            return
        self._identity = command.test.identity or {}
        self._case_index, self._case_count = command.case_position
        function_id, _, parameter_suffix = command.test.test_id.partition("[")
        self._parameter_id = parameter_suffix[:-1]
        *class_names, function_name = function_id.split("::")
        self._function_name = function_name
        container = module
        selected_names = {}
        for class_name in class_names:
            selected_names[id(container)] = class_name
            container = getattr(container, class_name, None)
        selected_names[id(container)] = function_name
        if hasattr(container, function_name) and self._matcher.is_same_function(
            container, function_name, self._identity
        ):
            self._selected_names = selected_names

    @contextlib.contextmanager
    def hide_other_tests(self, collector: Any) -> Iterator[None]:
        """Temporarily remove the other tests of `collector`, since pytest spends time on every name."""
        if self._selected_names:
            container = vars(collector).get("_obj") or getattr(collector, "cls", None)
            if selected_name := self._selected_names.get(id(container)):
                self._remove_other_tests(container, selected_name)
        try:
            yield
        finally:
            self._restore_attributes()

    def remove_other_nodes(self, collector: Any, report: Any) -> None:
        """Remove from the `report` of `collector` the nodes that do not lead to the selected test."""
        if name := self._selected_names.get(id(vars(collector).get("_obj"))):
            report.result[:] = [node for node in report.result if getattr(node, "originalname", node.name) == name]

    def _remove_other_tests(self, container: Any, selected_name: str) -> None:
        owners = [container]
        if isinstance(container, type):
            owners = list(container.__mro__)
        for owner in owners:
            tests = {name: value for name, value in vars(owner).items() if _is_test(name, value)}
            tests.pop(selected_name, None)
            self._removed_attributes.append((owner, tests))
            for name in tests:
                delattr(owner, name)

    def _restore_attributes(self) -> None:
        while self._removed_attributes:
            owner, attributes = self._removed_attributes.pop()
            for name, value in attributes.items():
                setattr(owner, name, value)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: Any) -> HookWrapper:
        self._restore_attributes()  # The user's hooks may need them.
        if not self._selected_names or metafunc.definition.name != self._function_name or self._case_count < 2:
            yield
            return
        parametrizer = _SingleCaseParametrizer(metafunc, self._case_index, self._case_count)
        metafunc.parametrize = parametrizer.parametrize
        yield
        del metafunc.parametrize
        # Before pytest 8, direct parameters are in `funcargs` at this point.
        parameters = [{**getattr(call, "funcargs", {}), **call.params} for call in metafunc._calls]
        if len(parameters) == 1 and self._matcher.has_same_parameters(parameters[0], self._identity):
            object.__setattr__(metafunc._calls[0], "_idlist", [self._parameter_id])
        else:
            parametrizer.generate_all_cases()


class _SingleCaseParametrizer:
    """Replaces `metafunc.parametrize`, to generate only case `case_index` of `case_count`."""

    def __init__(self, metafunc: Any, case_index: int, case_count: int) -> None:
        self._metafunc = metafunc
        self._original_parametrize = metafunc.parametrize
        self._case_index = case_index
        #: The cases are the product of the calls' values, and the last call's vary fastest. This is the number of
        #: consecutive cases that have the same value for each call so far.
        self._stride = case_count
        self._calls: list[tuple[Any, Any, Sequence[Any], dict[str, Any]]] = []

    def parametrize(self, argnames: Any, argvalues: Any, *arguments: Any, **keywords: Any) -> None:
        if not isinstance(argvalues, Collection):
            argvalues = list(argvalues)
        self._calls.append((argnames, argvalues, arguments, keywords))
        value_count = max(len(argvalues), 1)
        self._stride = max(self._stride // value_count, 1)
        value_index = self._case_index // self._stride % value_count
        options = dict(zip(("indirect", "ids", "scope"), arguments), **keywords)
        options = {name: options[name] for name in ("indirect", "scope") if name in options}
        earlier_names = {name for call in self._metafunc._calls[:1] for name in call.indices}
        self._original_parametrize(argnames, list(argvalues)[value_index : value_index + 1], **options)
        indices = self._metafunc._calls[0].indices
        indices.update(dict.fromkeys(indices.keys() - earlier_names, value_index))

    def generate_all_cases(self) -> None:
        """Discard the single case, and repeat the calls with all their values."""
        self._metafunc._calls = []
        for argnames, argvalues, arguments, keywords in self._calls:
            self._original_parametrize(argnames, argvalues, *arguments, **keywords)


def _is_test(name: str, value: Any) -> bool:
    if type(value) is FunctionType:
        return name.startswith("test") and not hasattr(value, "_pytestfixturefunction")
    return type(value) is type and name.startswith("Test")
