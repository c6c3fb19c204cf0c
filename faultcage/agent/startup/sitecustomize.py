"""The first module on the PYTHONPATH of a test. It connects each Python process in the test to `agent/ranks.py`.

Any interpreter may run this file, and most never start a child, so it imports nothing until one does.
"""

import os
import sys

_STARTUP_DIRECTORY = os.path.dirname(__file__)
_PROCESS_MODULES = ("subprocess", "multiprocessing")


def _start_watching():
    # type: () -> None
    if "_faultcage" not in sys.modules:
        package = sys.modules["_faultcage"] = type(sys)("_faultcage")
        package.__path__ = [os.path.dirname(_STARTUP_DIRECTORY)]
    __import__("_faultcage.ranks").ranks.watch_descendant_process()


class _FirstUseFinder:
    """Starts watching just before one of `_PROCESS_MODULES` is imported."""

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> Any
        if name not in _PROCESS_MODULES:
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        _start_watching()
        return __import__("importlib.util").util.find_spec(name)


def _install_hooks():
    # type: () -> None
    # The supervisor asks for stacks with SIGURG, which a process without a handler ignores.
    __import__("faulthandler").register(__import__("_signal").SIGURG, 2)
    is_rank = any(name in os.environ for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"))
    if is_rank or any(name in sys.modules for name in _PROCESS_MODULES):
        _start_watching()
    else:
        sys.meta_path.insert(0, _FirstUseFinder())


def _run_shadowed_module():
    # type: () -> None
    """Run the user's own sitecustomize, if there is one."""
    sys.path[:] = [directory for directory in sys.path if directory != _STARTUP_DIRECTORY]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

# A harness, which has the channel, installs its own hooks.
if sys.version_info >= (3, 8) and "FAULTCAGE_CHANNEL" not in os.environ:
    _install_hooks()
_run_shadowed_module()
