"""The garbage collector in a fork, where what the parent loaded is frozen so that it is not copied for nothing.

A fork ends through the interpreter's whole shutdown, with nothing frozen, so every destructor runs as it does cold.
"""

from __future__ import annotations

import atexit
import functools
import gc
import sys
from gc import collect, disable, isenabled, unfreeze
from typing import Any, Callable


def install_unfreeze_hooks() -> None:
    """Unfreeze at exit and on demand. Call it before any other exit handler is registered, so that it runs last."""
    atexit.register(_unfreeze_for_shutdown)
    for name in ("collect", "get_objects", "get_referrers"):
        setattr(gc, name, _add_unfreeze(getattr(gc, name)))


def _unfreeze_for_shutdown() -> None:
    # Shutdown begins with a search for the garbage that the test left, and this one costs less. The later searches,
    # which find whatever the modules held, are made even when the collector is disabled.
    if isenabled():
        collect()
        disable()
    unfreeze()


def _add_unfreeze(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper of the `gc` `function` that includes the frozen objects, unless pytest itself calls it."""

    @functools.wraps(function)
    def unfreeze_and_call(*arguments: Any, **keywords: Any) -> Any:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("_pytest."):
            unfreeze()
        return function(*arguments, **keywords)

    return unfreeze_and_call
