"""Kernels that work element by element."""

from typing import Any

from faultcage.embedded.kernels.registry import (
    KERNELS,
    Array,
    ArrayModule,
    Kernel,
    reshape_exactly,
    to_accumulator_type,
)


def _divide_elements(xp: ArrayModule, x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return x / y
    # C's integer division rounds towards zero.
    quotient = x // y
    was_rounded_away_from_zero = (quotient < 0) & (quotient * y != x)
    return quotient + was_rounded_away_from_zero


def _add_scaled_quotient(xp: ArrayModule, x: Array, scale: float, y: Array, z: Array) -> Array:
    if y.dtype.kind != "f":
        y = to_accumulator_type(y)
    return x + _divide_elements(xp, scale * y, z)


def _raise_to_power(xp: ArrayModule, x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return xp.power(x, y)
    # A GPU's floating pow may give 2.999... for 3, so integer types use integer arithmetic.
    # A negative exponent gives 0, except for the bases 1 and -1, whose reciprocals are integers.
    x, y = to_accumulator_type(x), to_accumulator_type(y)
    return xp.where((y < 0) & (xp.abs(x) != 1), 0, xp.power(x, xp.abs(y)))


def _round_half_away_from_zero(xp: ArrayModule, x: Array) -> Array:
    truncated = xp.trunc(x)
    return xp.where(xp.abs(x - truncated) >= 0.5, truncated + xp.sign(x), truncated)


def _wrap_array_function(function_name: str) -> Kernel:
    return lambda xp, *args: getattr(xp, function_name)(*args)


def _create_pointwise_kernel(formula: Kernel) -> Kernel:
    """Return a kernel that reshapes every array argument like the first one, and then applies `formula`."""

    def apply_formula(xp: ArrayModule, *args: Any) -> Array:
        shape = next(argument.shape for argument in args if hasattr(argument, "shape"))
        operands = list(args)
        for index, operand in enumerate(operands):
            if hasattr(operand, "shape"):
                operands[index] = reshape_exactly(operand, shape)
        return formula(xp, *operands)

    return apply_formula


# Torch7 functions that have the same name in NumPy.
_SHARED_FUNCTION_NAMES = "abs ceil cos cosh exp floor log log1p sin sinh sqrt tan tanh trunc"
_FORMULAS: dict[str, Kernel] = {
    **{name: _wrap_array_function(name) for name in _SHARED_FUNCTION_NAMES.split()},
    **{name: _wrap_array_function("arc" + name[1:]) for name in ("acos", "asin", "atan", "atan2")},
    "lt": _wrap_array_function("less"),
    "le": _wrap_array_function("less_equal"),
    "gt": _wrap_array_function("greater"),
    "ge": _wrap_array_function("greater_equal"),
    "eq": _wrap_array_function("equal"),
    "ne": _wrap_array_function("not_equal"),
    "neg": _wrap_array_function("negative"),
    "pow": _wrap_array_function("power"),
    "mul": _wrap_array_function("multiply"),
    "cmul": _wrap_array_function("multiply"),
    "div": _divide_elements,
    "cdiv": _divide_elements,
    "round": _round_half_away_from_zero,
    "add": lambda xp, x, scale, y=1: x + scale * y,
    "csub": lambda xp, x, scale, y=1: x - scale * y,
    "addcmul": lambda xp, x, scale, y, z: x + scale * y * z,
    "addcdiv": _add_scaled_quotient,
    "cpow": _raise_to_power,
    "cinv": lambda xp, x: 1 / x,
    "rsqrt": lambda xp, x: 1 / xp.sqrt(x),
    "sigmoid": lambda xp, x: 1 / (1 + xp.exp(-x)),
    "frac": lambda xp, x: x - xp.trunc(x),
    "sign": lambda xp, x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "lerp": lambda xp, x, y, weight: x + weight * (y - x),
    "clamp": lambda xp, x, low, high: xp.where(x < low, low, xp.where(x > high, high, x)),
    "cmax": lambda xp, x, y: xp.where(x > y, x, y),
    "cmin": lambda xp, x, y: xp.where(x < y, x, y),
}
KERNELS.update({name: _create_pointwise_kernel(formula) for name, formula in _FORMULAS.items()})
