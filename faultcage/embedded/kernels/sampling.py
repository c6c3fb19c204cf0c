"""Random distributions. Each transforms the output of `draw(sample_count)`, which is uniform on [0, 1)."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from faultcage.embedded.kernels.registry import (
    KERNELS,
    Array,
    ArrayModule,
    check_condition,
    register_kernel,
    to_accumulator_type,
)

DrawFunction: TypeAlias = Callable[[int], Array]


def _sample_uniform(draw: DrawFunction, shape: Sequence[int]) -> Array:
    return draw(math.prod(shape)).reshape(shape)


def _sample_normal(
    xp: ArrayModule, draw: DrawFunction, shape: Sequence[int], mean: float = 0, standard_deviation: float = 1
) -> Array:
    check_condition(standard_deviation > 0, "standard deviation must be strictly positive")
    sample_count = math.prod(shape)
    uniform_pairs = _sample_uniform(draw, ((sample_count + 1) // 2, 2))
    angle, radius = 2 * math.pi * uniform_pairs[:, 0], xp.sqrt(-2 * xp.log1p(-uniform_pairs[:, 1]))
    normal = xp.stack([radius * xp.cos(angle), radius * xp.sin(angle)], axis=1)
    return normal.ravel()[:sample_count].reshape(shape) * standard_deviation + mean


@register_kernel("random")
def _sample_integers(xp: ArrayModule, x: Array, draw: DrawFunction, *bounds: int) -> Array:
    random_integers = (_sample_uniform(draw, x.shape) * 2.0**32).astype("int64")
    if not bounds:
        modulus_by_dtype = {"uint8": 2**8, "int8": 2**7, "int16": 2**15, "int32": 2**31, "float32": 2**24 + 1}
        return random_integers % modulus_by_dtype.get(x.dtype.name, 2**32)
    low, high = (1, *bounds)[-2:]
    check_condition(high >= low, "upper bound must be larger than lower bound")
    return random_integers % (high + 1 - low) + low


@register_kernel("bernoulli")
def _sample_bernoulli(xp: ArrayModule, x: Array, draw: DrawFunction, probability: float) -> Array:
    check_condition(0 <= probability <= 1, f"the probability must be >= 0 and <= 1, got {probability}")
    return _sample_uniform(draw, x.shape) < probability


@register_kernel("geometric")
def _sample_geometric(xp: ArrayModule, x: Array, draw: DrawFunction, probability: float, is_cuda: bool) -> Array:
    check_condition(0 < probability < 1, f"the probability must be > 0 and < 1, got {probability}")
    attempt_counts = xp.log1p(-_sample_uniform(draw, x.shape)) / math.log(probability) + 1
    # cutorch leaves the count unrounded, where Torch7 rounds it down.
    if is_cuda:
        return attempt_counts
    return xp.floor(attempt_counts)


@register_kernel("multinomial")
def _sample_multinomial(
    xp: ArrayModule, draw: DrawFunction, weights: Array, sample_count: int, with_replacement: bool
) -> Array:
    check_condition(weights.size and weights.ndim <= 2, "the probabilities must be a vector or a matrix")
    check_condition(sample_count > 0, "cannot sample n_sample <= 0 samples")
    rows = to_accumulator_type(weights).reshape(-1, weights.shape[-1])
    check_condition((rows >= 0).all(), "invalid multinomial distribution (a probability is negative or NaN)")
    required_category_count = sample_count
    if with_replacement:
        required_category_count = 1
    category_counts = (rows > 0).sum(axis=1)
    check_condition((category_counts >= required_category_count).all(), "too few categories can be sampled")
    if with_replacement:
        cumulative_weights = xp.cumsum(rows, axis=1)
        categories = xp.stack(
            [xp.searchsorted(row / row[-1], draw(sample_count), side="right") for row in cumulative_weights]
        )
    else:
        # Sorting exponential variates, with each category's weight as its rate, gives the order of successive
        # weighted draws.
        exponential_variates = -xp.log1p(-_sample_uniform(draw, rows.shape)) / rows
        categories = xp.argsort(exponential_variates, axis=1)[:, :sample_count]
    return categories.reshape(*weights.shape[:-1], sample_count) + 1


KERNELS.update(
    rand=lambda xp, draw, shape: _sample_uniform(draw, shape),
    randn=_sample_normal,
    randperm=lambda xp, draw, sample_count: xp.argsort(draw(sample_count)) + 1,
    uniform=lambda xp, x, draw, low, high: _sample_uniform(draw, x.shape) * (high - low) + low,
    normal=lambda xp, x, draw, mean, standard_deviation: _sample_normal(xp, draw, x.shape, mean, standard_deviation),
    logNormal=lambda xp, x, draw, mean, standard_deviation: xp.exp(
        _sample_normal(xp, draw, x.shape, mean, standard_deviation)
    ),
    exponential=lambda xp, x, draw, rate: -xp.log1p(-_sample_uniform(draw, x.shape)) / rate,
    cauchy=lambda xp, x, draw, median, scale: median + scale * xp.tan(math.pi * (_sample_uniform(draw, x.shape) - 0.5)),
)
