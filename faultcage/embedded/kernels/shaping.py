"""Kernels that create and rearrange tensors."""

from typing import Any

from faultcage.embedded.kernels.registry import (
    KERNELS,
    Array,
    ArrayModule,
    check_condition,
    register_kernel,
    reshape_exactly,
)


@register_kernel("fill", "zero")
def _fill_array(xp: ArrayModule, x: Array, value: float = 0) -> Array:
    return xp.broadcast_to(xp.full((), value, dtype=x.dtype), x.shape)


@register_kernel("range")
def _create_range(xp: ArrayModule, first: float, last: float, step: float) -> Array:
    check_condition(step != 0 and (last - first) / step >= 0, "the bounds and the step's sign are incoherent")
    return first + xp.arange(int((last - first) / step + 1), dtype="float64") * step


@register_kernel("linspace")
def _create_linspace(xp: ArrayModule, first: float, last: float, point_count: int) -> Array:
    check_condition(point_count > 1 or (point_count == 1 and first == last), "invalid number of points")
    return first + xp.arange(point_count, dtype="float64") * (last - first) / max(point_count - 1, 1)


@register_kernel("repeatTensor")
def _repeat_tensor(xp: ArrayModule, x: Array, repeat_counts: list[int]) -> Array:
    check_condition(len(repeat_counts) >= x.ndim, f"got {len(repeat_counts)} repeat counts for {x.ndim} dimensions")
    return xp.tile(x, tuple(repeat_counts))


@register_kernel("diag")
def _create_or_extract_diagonal(xp: ArrayModule, x: Array, offset: int) -> Array:
    check_condition(x.ndim <= 2, "matrix or a vector expected")
    return xp.diag(x, offset)


@register_kernel("cat")
def _concatenate_tensors(xp: ArrayModule, *args: Any) -> Array:
    """Concatenate tensors. `args` is two tensors or one list of them, and then a 1-based dimension (-1: the last)."""
    *tensors, dim = args
    if len(tensors) == 1:
        tensors = tensors[0]
    parts = [x for x in tensors if x.size] or tensors
    check_condition(dim >= 1 or dim == -1, f"invalid dimension {dim}")
    rank = max(dim, *(x.ndim for x in parts))
    if dim == -1:
        dim = rank
    padded_parts = [x.reshape(x.shape + (1,) * (rank - x.ndim)) for x in parts]
    return xp.concatenate(padded_parts, dim - 1)


def _create_identity(xp: ArrayModule, row_count: int, column_count: int) -> Array:
    if column_count <= 0:
        column_count = row_count
    return xp.eye(row_count, column_count)


KERNELS.update(
    copy=lambda xp, x, shape: reshape_exactly(x, shape),
    reshape=lambda xp, x, shape: reshape_exactly(x, shape),
    zeros=lambda xp, shape: xp.zeros(tuple(shape), dtype="int8"),
    ones=lambda xp, shape: xp.ones(tuple(shape), dtype="int8"),
    eye=_create_identity,
)
