"""Recording the warnings that a test issues, whatever its filters then do with them.

A framework reports a CPU fallback as a warning, which pytest captures and many suites ignore. Every warning, from
Python or from C, passes through the interpreter's filter loop. That loop reads the attribute `warnings.filters` and
calls `match` on each filter's message pattern. It is given an extra first filter that records the text and never
matches. Python code still gets the real list, so a test can inspect, pickle or replace it.
"""

from __future__ import annotations

import re
import sys
import threading
import warnings
from opcode import opname
from types import FrameType, ModuleType
from typing import Any, Callable

_MAX_WARNINGS_PER_TEST = 1000
_MAX_TEXT_LENGTH = 500
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_MENTIONS_CPU_FALLBACK = re.compile(r"fall\w* ?back.*\bcpu\b", re.IGNORECASE)
# These are bound now, since a test file may mock them.
_get_frame = sys._getframe
_catch_warnings = warnings.catch_warnings


class _Recorder:
    """Takes the role of a filter's message pattern."""

    def __init__(self) -> None:
        #: An ordered set.
        self.texts: dict[str, None] = {}
        self.has_seen_fallback = False

    def match(self, text: object) -> None:
        """Record `text`, and report that it does not match."""
        excerpt = str(text)[:_MAX_TEXT_LENGTH]
        if excerpt in self.texts:
            return
        if _MENTIONS_CPU_FALLBACK.search(excerpt):
            self.has_seen_fallback = True
            _repeat_native_warnings()
        elif len(self.texts) >= _MAX_WARNINGS_PER_TEST:
            return
        self.texts[excerpt] = None


class _ObservedFilters(list):  # type: ignore[type-arg]
    """The recording filter, followed by a copy of `real_filters`."""

    def __init__(self, real_filters: list[Any]) -> None:
        super().__init__([("default", _RECORDER, Warning, None, 0), *real_filters])
        self.real_filters = real_filters


class _FiltersAttribute:
    """A descriptor for the attribute `name`, a list of filters that is stored or that `getter` returns."""

    def __init__(self, name: str, getter: Callable[[Any], Any] | None = None) -> None:
        self._name = name
        self._getter = getter

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        if self._getter:
            real_filters = self._getter(instance)
        elif self._name in vars(instance):
            real_filters = vars(instance)[self._name]
        else:
            raise AttributeError(self._name)
        if not isinstance(real_filters, list) or _is_loading_attribute(_get_frame().f_back, self._name):
            return real_filters
        # The filter loop only borrows the list, and another thread's warning may release the interpreter's reference.
        _THREAD_STATE.filters = _ObservedFilters(real_filters)
        return _THREAD_STATE.filters

    def __set__(self, instance: Any, value: Any) -> None:
        # `getattr(warnings, "filters")`, with which a mock saves the list, cannot be told from the filter loop.
        vars(instance)[self._name] = getattr(value, "real_filters", value)

    def __delete__(self, instance: Any) -> None:
        del vars(instance)[self._name]


class _ObservedModule(ModuleType):
    """The class of the `warnings` module once it is observed."""

    filters = _FiltersAttribute("filters")


def observe_warnings() -> None:
    """Start recording every warning of this process."""
    warnings.__class__ = _ObservedModule
    # With this flag, which free-threaded builds set, the filter loop reads the filters of the current context.
    if getattr(sys.flags, "context_aware_warnings", False):
        implementation = sys.modules["_py_warnings"]
        implementation._Context._filters = _FiltersAttribute("_filters")
        implementation._GlobalContext._filters = _FiltersAttribute("_filters", lambda _: warnings.filters)


def reset_warnings() -> None:
    """Forget the recorded warnings, and let the next test issue those that earlier tests have issued."""
    _RECORDER.texts = {}
    with _catch_warnings():
        pass  # This invalidates each module's registry of the warnings that it has shown.
    if _RECORDER.has_seen_fallback:
        _repeat_native_warnings()


def get_warning_texts() -> list[str]:
    """Return the distinct texts of the warnings since `reset_warnings`."""
    return list(_RECORDER.texts)


def _is_loading_attribute(frame: FrameType | None, name: str) -> bool:
    """Return True if `frame` is reading the attribute `name`, as opposed to calling something that warns."""
    if frame is None or name not in frame.f_code.co_names:
        return False
    return opname[frame.f_code.co_code[frame.f_lasti]] in _ATTRIBUTE_LOADS


def _repeat_native_warnings() -> None:
    """Make PyTorch's `TORCH_WARN_ONCE` warn every time, so that one fallback does not hide the next.

    A test can observe this setting, so it is changed only in a process that has had a fallback.
    """
    set_warn_always = getattr(sys.modules.get("torch"), "set_warn_always", None)
    if set_warn_always:
        set_warn_always(True)


_RECORDER = _Recorder()
_THREAD_STATE = threading.local()
