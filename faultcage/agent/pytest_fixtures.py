"""Keeping pytest's class, module and session fixtures set up from one test to the next."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import Any, Iterator

import pytest

from .pytest_reports import HookWrapper
from .pytest_search import get_node_path
from .seeds import GeneratorStates, RandomSeeder
from .verdicts import FAILURE_OUTCOMES, Verdict, classify_exception, create_teardown_verdict, log_exception
from .worker import OtherFile


class _PlaceholderItem(pytest.Item):
    """A `nextitem` that keeps only its parent's fixtures set up."""

    def runtest(self) -> None:
        raise RuntimeError("a placeholder for the next test cannot run")


class ScopedFixtures:
    """A plugin that tracks the fixtures whose scope is wider than a function."""

    def __init__(self, seeder: RandomSeeder) -> None:
        self._seeder = seeder
        #: For each fixture: the index of its parameter, and how its last set-up changed the random generators.
        self._generator_changes: dict[Any, tuple[int, GeneratorStates]] = {}
        self._last_item: Any = None
        self._next_item: Any = None

    def prepare_item(self, item: Any, next_test: Any) -> Any:
        """Give `item` the random state that setting up all its fixtures would. Return `next_test` as a `nextitem`."""
        self._last_item = item
        self._next_item = self._resolve_next_item(next_test)
        if self._generator_changes:
            self._replay_generator_changes(item)
        return self._next_item

    def tear_down(self, next_test: Any) -> list[Verdict]:
        """See `TestRunner`."""
        if self._last_item is None:
            return []
        setup_state = self._last_item.session._setupstate
        next_item = self._resolve_next_item(next_test)
        try:
            if hasattr(setup_state, "_teardown_towards"):  # before pytest 7
                setup_state.teardown_exact(self._last_item, next_item)
            else:
                setup_state.teardown_exact(next_item)
        except BaseException as error:
            log_exception(error)
            verdict = classify_exception(error)
            if verdict.outcome in FAILURE_OUTCOMES:
                return [create_teardown_verdict(f"teardown: {verdict.message}")]
        return []

    def is_scope_teardown_error(self, error: BaseException, phase: str) -> bool:
        """Return True if `error`, from `phase` of the running item, came from the end of a class, module or session."""
        # A parametrized fixture is torn down in the set-up of the first item that needs another parameter.
        for leaf_error in _flatten_exception_group(error):
            scopes = set(_find_finishing_scopes(leaf_error))
            if scopes - {"function"}:
                return True
            if (
                phase == "teardown"
                and not scopes
                and getattr(self._next_item, "parent", None) is not self._last_item.parent
            ):
                return True  # It may be from a finalizer that was added to a collector.
        return False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> HookWrapper:
        if fixturedef.scope == "function":
            yield
            return
        with self._seeder.record_changes() as changes:
            yield
        if changes:
            self._generator_changes[fixturedef] = request.param_index, changes
        else:
            self._generator_changes.pop(fixturedef, None)

    def _replay_generator_changes(self, item: Any) -> None:
        definitions_by_name = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
        parameter_indexes = getattr(getattr(item, "callspec", None), "indices", {})
        for name in getattr(item, "fixturenames", ()):
            for definition in definitions_by_name.get(name, ()):
                parameter_index, changes = self._generator_changes.get(definition, (0, {}))
                if definition.cached_result is not None and parameter_index == parameter_indexes.get(name, 0):
                    self._seeder.replay_changes(changes)

    def _resolve_next_item(self, next_test: Any) -> Any:
        if next_test is self._last_item:
            return _PlaceholderItem.from_parent(next_test.parent, name="next_test")
        if not isinstance(next_test, OtherFile):
            return next_test
        directories = Path(next_test.path).parents
        common_ancestor = self._last_item.session
        for node in self._last_item.listchain():
            if Path(get_node_path(node)) in directories:
                common_ancestor = node
        return _PlaceholderItem.from_parent(common_ancestor, name="next_test")


def _flatten_exception_group(error: BaseException) -> Iterator[BaseException]:
    """Yield the exceptions in `error`. A group is included if the tear-down of a fixture raised it."""
    is_group = "ExceptionGroup" in type(error).__name__
    if not is_group or any(_find_finishing_scopes(error)):
        yield error
    else:
        for member in getattr(error, "exceptions", ()):
            yield from _flatten_exception_group(member)


def _find_finishing_scopes(error: BaseException) -> Iterator[str]:
    """Yield the scope of each fixture whose tear-down is in the traceback of `error`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "finish" and frame.f_globals.get("__name__") == "_pytest.fixtures":
            yield frame.f_locals["self"].scope
