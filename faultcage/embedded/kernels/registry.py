"""The kernel registry, and the helper functions that kernels share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

Array: TypeAlias = Any
ArrayModule: TypeAlias = Any
Kernel: TypeAlias = Callable[..., Any]
_KernelT = TypeVar("_KernelT", bound=Kernel)

KERNELS: dict[str, Kernel] = {}


class TorchError(Exception):
    """A misuse of the Torch7 API. Lua receives the message without the exception's class name."""


def check_condition(condition: object, message: str) -> None:
    """Raise `TorchError(message)` unless `condition` is true."""
    if not condition:
        raise TorchError(message)


def register_kernel(*names: str) -> Callable[[_KernelT], _KernelT]:
    """Return a decorator that adds a function to `KERNELS` under each of `names`."""

    def add_to_registry(function: _KernelT) -> _KernelT:
        KERNELS.update(dict.fromkeys(names, function))
        return function

    return add_to_registry


def reshape_exactly(x: Array, shape: Sequence[int]) -> Array:
    """Reshape `x` to `shape`, which must have the same element count.

    Torch7 pairs elements in order and never broadcasts, so only the element counts have to match.
    """
    if x.size != math.prod(shape):
        raise TorchError(
            f"inconsistent tensor size, expected {list(shape)} and {list(x.shape)} to have as many elements"
        )
    return x.reshape(shape)


def to_accumulator_type(x: Array) -> Array:
    """Convert `x` to the type in which Torch7 accumulates: float64 or int64."""
    if x.dtype.kind == "f":
        return x.astype("float64", copy=False)
    return x.astype("int64", copy=False)
