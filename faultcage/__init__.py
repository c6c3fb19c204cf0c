"""A test driver for GPU kernel suites. `run`, `load` and `load_operators` each return a DataFrame."""

# Every supervisor and embedded test imports this package, so all of its imports are lazy, even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from faultcage.api import load, load_operators, run
    from faultcage.util.errors import SetupError

__all__ = ["SetupError", "load", "load_operators", "run"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from faultcage import api

    return getattr(api, name)
