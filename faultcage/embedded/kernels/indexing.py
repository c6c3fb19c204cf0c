"""Kernels that take indices and masks."""

import operator
from typing import Any

from faultcage.embedded.kernels.registry import (
    KERNELS,
    Array,
    ArrayModule,
    check_condition,
    register_kernel,
    reshape_exactly,
)


def _to_zero_based(index: Array, size: int) -> Array:
    # NumPy would take index 0 for the last element, and CuPy wraps any index around.
    check_condition(((index >= 1) & (index <= size)).all(), "index out of range")
    return index - 1


def _build_slice_subscript(x: Array, axis: int, index: Array, source: Array = None) -> tuple[Any, ...]:
    """Return the subscript for the slices of `x` at `index` along `axis`. `source` must have one slice per index."""
    check_condition(index.ndim == 1, "index is supposed to be a vector")
    if source is not None:
        check_condition(
            source.ndim > axis and source.shape[axis] == index.size, "there must be one index per source slice"
        )
    return (*[slice(None)] * axis, _to_zero_based(index, x.shape[axis]))


def _build_element_subscript(xp: ArrayModule, x: Array, axis: int, index: Array) -> tuple[Array, ...]:
    """Return the subscript that selects one element of `x` along `axis` for each element of `index`."""
    other_axes = [other_axis for other_axis in range(x.ndim) if other_axis != axis]
    check_condition(
        index.ndim == x.ndim and all(index.shape[other_axis] == x.shape[other_axis] for other_axis in other_axes),
        "inconsistent tensor size",
    )
    grid = list(xp.ix_(*map(xp.arange, index.shape)))
    grid[axis] = _to_zero_based(index, x.shape[axis])
    return tuple(grid)


def _get_selection_shape(x: Array, axis: int, index: Array) -> tuple[int, ...]:
    return (*x.shape[:axis], index.size, *x.shape[axis + 1 :])


def _copy_and_assign(x: Array, subscript: Any, values: Any) -> Array:
    result = x.copy()
    result[subscript] = values
    return result


@register_kernel("indexCopy")
def _copy_indexed_slices(xp: ArrayModule, x: Array, axis: int, index: Array, source: Array) -> Array:
    subscript = _build_slice_subscript(x, axis, index, source)
    # A GPU writes in no fixed order, so every duplicate of an index gets the slice that a CPU would write last.
    last_source_indices = xp.zeros(x.shape[axis], dtype="int32")
    xp.maximum.at(last_source_indices, subscript[-1], xp.arange(index.size, dtype="int32"))
    source_slices = xp.take(source, last_source_indices[subscript[-1]], axis)
    return _copy_and_assign(x, subscript, reshape_exactly(source_slices, _get_selection_shape(x, axis, index)))


@register_kernel("indexAdd")
def _add_indexed_slices(xp: ArrayModule, x: Array, axis: int, index: Array, source: Array) -> Array:
    # A GPU has no atomic addition for narrow integers; unsigned 64-bit sums wrap to the same low bits.
    dtype = x.dtype
    if dtype.kind != "f":
        dtype = "uint64"
    result = x.astype(dtype, order="C")
    subscript = _build_slice_subscript(x, axis, index, source)
    addends = reshape_exactly(source, _get_selection_shape(x, axis, index)).astype(dtype)
    xp.add.at(result, subscript, addends)
    return result


@register_kernel("scatter")
def _scatter_elements(xp: ArrayModule, x: Array, axis: int, index: Array, source: Array) -> Array:
    check_condition(
        source.ndim == index.ndim and all(map(operator.ge, source.shape, index.shape)), "inconsistent tensor size"
    )
    return _copy_and_assign(x, _build_element_subscript(xp, x, axis, index), source[tuple(map(slice, index.shape))])


def _to_boolean_mask(x: Array, mask: Array) -> Array:
    check_condition((mask <= 1).all(), "mask tensor can take 0 and 1 values only")
    return reshape_exactly(mask, x.shape) != 0


@register_kernel("maskedCopy")
def _copy_masked_elements(xp: ArrayModule, x: Array, mask: Array, source: Array) -> Array:
    subscript = _to_boolean_mask(x, mask)
    selected_count = int(subscript.sum())
    check_condition(
        source.size >= selected_count, f"the source has {source.size} elements, but the mask selects {selected_count}"
    )
    return _copy_and_assign(x, subscript, source.ravel()[:selected_count])


KERNELS.update(
    index=lambda xp, x, axis, index: x[_build_slice_subscript(x, axis, index)],
    indexFill=lambda xp, x, axis, index, value: _copy_and_assign(x, _build_slice_subscript(x, axis, index), value),
    gather=lambda xp, x, axis, index: x[_build_element_subscript(xp, x, axis, index)],
    scatterFill=lambda xp, x, axis, index, value: _copy_and_assign(
        x, _build_element_subscript(xp, x, axis, index), value
    ),
    maskedSelect=lambda xp, x, mask: x[_to_boolean_mask(x, mask)],
    maskedFill=lambda xp, x, mask, value: _copy_and_assign(x, _to_boolean_mask(x, mask), value),
)
