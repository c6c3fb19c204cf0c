"""Making pytest's short tracebacks cheap. For each failure, it would copy and parse every file in the traceback."""

from __future__ import annotations

from typing import Any

from _pytest._code import code


def speed_up_short_tracebacks() -> None:
    """Replace the two parts of pytest's formatting whose cost grows with the size of a source file."""
    vars(code)["getstatementrange_ast"] = _get_line_range
    code_class: Any = code.Code
    if not isinstance(code_class.fullsource, _CachedSource):
        code_class.fullsource = _CachedSource(code_class.fullsource)


def _get_line_range(lineno: int, source: Any, assertion: bool = False, astnode: Any = None) -> tuple[Any, int, int]:
    """Return line `lineno` of `source` as the range of its statement, since a short traceback shows only that line."""
    return astnode, lineno, lineno + 1


class _CachedSource:
    """Wraps the property `fullsource` of pytest's `Code`, to read each module's file once."""

    def __init__(self, original_property: property) -> None:
        self._original_property = original_property
        self._sources_by_path: dict[str, Any] = {}

    def __get__(self, code_wrapper: Any, owner: type) -> Any:
        if code_wrapper is None:
            return self
        path = code_wrapper.raw.co_filename
        if not path.endswith(".py"):  # Generated code may reuse a name such as `<string>`.
            return self._original_property.__get__(code_wrapper)
        if path not in self._sources_by_path:
            self._sources_by_path[path] = self._original_property.__get__(code_wrapper)
        return self._sources_by_path[path]
