"""Add the rounding errors that a GPU may have to NumPy's results.

STANDIN_ULPS is the error, in units in the last place and away from zero, up to each function's bound. The default
is -1, with which pow(3, 1) truncates to 2.
"""

import os

import numpy as np

#: The maximum error in ULPs that the CUDA C++ Programming Guide allows, for float and for double.
#: Division and sqrt are correctly rounded.
ULP_BOUNDS = {
    **dict.fromkeys(("log", "log1p"), (1, 1)),
    **dict.fromkeys(("exp", "cosh", "tanh"), (2, 1)),
    **dict.fromkeys(("sin", "cos", "arcsin", "arccos", "arctan"), (2, 2)),
    **dict.fromkeys(("arctan2", "sinh"), (3, 2)),
    **dict.fromkeys(("tan", "power", "__pow__"), (4, 2)),
    "inv": (1, 1),  # cuSOLVER states no bound
}
#: A GPU accumulates in a different order, which changes a result that had to be rounded.
ACCUMULATIONS = ("sum", "prod", "mean", "cumsum", "cumprod", "matmul")


def add_rounding_error(function, name):
    """Wrap the NumPy `function` so that its result has the rounding error that a GPU may have for `name`."""
    if name not in ULP_BOUNDS and name not in ACCUMULATIONS:
        return function

    def call_with_error(*args, **options):
        result = function(*args, **options)
        if result.dtype not in (np.float32, np.float64):
            return result
        if name in ACCUMULATIONS:
            was_rounded = result != function(*(arg.astype(np.longdouble) for arg in args), **options)
            return np.where(was_rounded, _shift_by_ulps(result, 1), result)
        float_bound, double_bound = ULP_BOUNDS[name]
        if result.dtype == np.float64:
            return _shift_by_ulps(result, double_bound)
        return _shift_by_ulps(result, float_bound)

    return call_with_error


def _shift_by_ulps(values, max_ulps):
    ulps = max(-max_ulps, min(max_ulps, int(os.environ.get("STANDIN_ULPS", "-1"))))
    shifted = (np.asarray(values).view(f"int{8 * values.itemsize}") + ulps).view(values.dtype)
    return np.where(np.isfinite(values) & np.isfinite(shifted) & (values != 0), shifted, values)
