"""Reading the timeout that a test declares with `pytest.mark.timeout`."""

from __future__ import annotations

import math
from typing import Any

#: pytest-timeout enforces the exact limit. The driver then only stops what it cannot, such as a hang in native code.
_GRACE_SECONDS = 5


def get_declared_timeout(item: Any) -> float | None:
    """Return the seconds that the driver gives `item` because of its closest mark, or None if that sets no limit."""
    mark = item.get_closest_marker("timeout")
    if not mark:
        return None
    try:
        seconds = float(next(iter(mark.args), mark.kwargs.get("timeout", 0)))
    except (TypeError, ValueError):
        return None  # The mark has another meaning in this suite, or pytest-timeout rejects it.
    if not 0 < seconds < math.inf:
        return None
    plugin_manager = item.config.pluginmanager
    if plugin_manager.has_plugin("timeout") or plugin_manager.has_plugin("pytest_timeout"):
        return seconds + _GRACE_SECONDS
    return seconds
