"""Calling a function when a module has been imported, without importing that module."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from typing import Any, Callable


def call_after_import(module_name: str, callback: Callable[[Any], None]) -> None:
    """Call `callback` with the module `module_name` once it is loaded, or now if it already is."""
    if module_name in sys.modules:
        callback(sys.modules[module_name])
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.callbacks[module_name] = callback


class _NotifyingFinder:
    """A meta path finder that delegates to the other finders, and wraps the loader that they return."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[Any], None]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        loader: Any = spec and spec.loader
        if loader:
            exec_module = loader.exec_module

            def execute_and_notify(module: Any) -> None:
                loader.exec_module = exec_module
                exec_module(module)
                if module.__name__ == name:
                    self.callbacks[name](module)

            loader.exec_module = execute_and_notify
        return spec


_FINDER = _NotifyingFinder()
