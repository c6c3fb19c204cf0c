"""Reductions, scans and sorting. A reduction covers all elements, or one `axis`, which is kept with size 1."""

from typing import Any

from faultcage.embedded.kernels.registry import (
    KERNELS,
    Array,
    ArrayModule,
    Kernel,
    check_condition,
    register_kernel,
    reshape_exactly,
    to_accumulator_type,
)


def _create_reduction_kernel(method_name: str) -> Kernel:
    def reduce_array(xp: ArrayModule, x: Array, axis: int | None = None) -> Array:
        check_condition(x.size or method_name in ("sum", "prod"), "empty tensor")
        if method_name not in ("all", "any"):
            x = to_accumulator_type(x)
        return getattr(x, method_name)(axis=axis, keepdims=axis is not None)

    return reduce_array


def _create_extremum_kernel(method_name: str) -> Kernel:
    def find_extremum(xp: ArrayModule, x: Array, axis: int | None = None) -> Any:
        check_condition(x.size, "tensor must have one dimension")
        if axis is None:
            return getattr(x, method_name)()
        values = getattr(x, method_name)(axis=axis, keepdims=True)
        indices = getattr(x, "arg" + method_name)(axis=axis, keepdims=True)
        return values, indices + 1

    return find_extremum


@register_kernel("var")
def _compute_variance(xp: ArrayModule, x: Array, *options: Any) -> Array:
    """Return the variance of `x`. `options` is `(biased,)` or `(axis, biased)`."""
    axis, biased = (None, *options)[-2:]
    check_condition(x.size, "empty tensor")
    deviations = to_accumulator_type(x) - to_accumulator_type(x).mean(axis=axis, keepdims=True)
    degrees_of_freedom = x.size
    if axis is not None:
        degrees_of_freedom = x.shape[axis]
    if not biased:
        degrees_of_freedom -= 1
    return (deviations * deviations).sum(axis=axis, keepdims=axis is not None) / degrees_of_freedom


@register_kernel("norm")
def _compute_norm(xp: ArrayModule, x: Array, p: float, axis: Any = None) -> Array:
    def sum_terms(terms: Array) -> Array:
        return terms.sum(axis=axis, keepdims=axis is not None)

    # The 0-, 1- and 2-norms avoid pow, which a GPU does not round correctly: the norm of {3, 4} must be 5.
    magnitudes = xp.abs(to_accumulator_type(x))
    if p == 0:
        return sum_terms(magnitudes != 0)
    if p == 1:
        return sum_terms(magnitudes)
    if p == 2:
        return xp.sqrt(sum_terms(magnitudes * magnitudes))
    return sum_terms(magnitudes**p) ** (1 / p)


@register_kernel("renorm")
def _clip_slice_norms(xp: ArrayModule, x: Array, p: float, axis: int, max_norm: float) -> Array:
    check_condition(p > 0, "non-positive-norm not supported")
    check_condition(x.ndim > 1, "need at least 2 dimensions")
    norms = _compute_norm(xp, x, p, tuple(other_axis for other_axis in range(x.ndim) if other_axis != axis))
    return xp.where(norms > max_norm, x * (max_norm / (norms + 1e-7)), x)


@register_kernel("sort")
def _sort_along_axis(
    xp: ArrayModule, x: Array, axis: int, descending: bool, count: int | None = None
) -> tuple[Array, Array]:
    """Return the first `count` values of `x` sorted along `axis`, and their 1-based indices."""
    indices = xp.argsort(x, axis=axis)
    if descending:
        indices = xp.flip(indices, axis)
    leading_slices = (slice(None),) * axis
    indices = indices[(*leading_slices, slice(count))]
    return xp.take_along_axis(x, indices, axis), indices + 1


@register_kernel("topk")
def _select_top_k(
    xp: ArrayModule, x: Array, count: int, axis: int, largest: bool, _sorted: bool
) -> tuple[Array, Array]:
    check_condition(0 < count <= x.shape[axis], "k not in range for dimension")
    return _sort_along_axis(xp, x, axis, largest, count)


KERNELS.update(
    {name: _create_reduction_kernel(name) for name in ("sum", "prod", "mean", "all", "any")},
    max=_create_extremum_kernel("max"),
    min=_create_extremum_kernel("min"),
    std=lambda xp, *args: xp.sqrt(_compute_variance(xp, *args)),
    dist=lambda xp, x, y, p: _compute_norm(xp, x - reshape_exactly(y, x.shape), p),
    dot=lambda xp, x, y: (to_accumulator_type(x) * reshape_exactly(y, x.shape)).sum(),
    equal=lambda xp, x, y: xp.array_equal(x, y),
    trace=lambda xp, x: to_accumulator_type(x.diagonal()).sum(),
    cumsum=lambda xp, x, axis: xp.cumsum(to_accumulator_type(x), axis=axis),
    cumprod=lambda xp, x, axis: xp.cumprod(to_accumulator_type(x), axis=axis),
)
