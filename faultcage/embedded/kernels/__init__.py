"""Every computation on tensors, written against the API that NumPy and CuPy share.

A kernel takes the array module `xp` and then the arguments declared in lua/signatures.lua, with 0-based dimensions and
1-based indices. It modifies no argument. It returns an array, a pair of values and indices, or a 0-d array for a Lua
number; the caller converts that to the result's type and stores it.

On a GPU only arithmetic and sqrt are rounded correctly. Never truncate, or compare for equality, what pow, exp, log or
a trigonometric function returns.
"""

from faultcage.embedded.kernels import indexing, linear, pointwise, reductions, sampling, shaping  # noqa: F401
from faultcage.embedded.kernels.registry import KERNELS, Array, ArrayModule, TorchError

__all__ = ["KERNELS", "Array", "ArrayModule", "TorchError"]
