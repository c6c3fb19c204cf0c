"""Linear algebra."""

from faultcage.embedded.kernels.registry import KERNELS, Array, ArrayModule, Kernel, check_condition, register_kernel


def _multiply_matrices(xp: ArrayModule, x: Array, y: Array) -> Array:
    shapes_match = x.shape[:-2] == y.shape[:-2] and x.shape[-1] == y.shape[max(y.ndim - 2, 0)]
    check_condition(shapes_match, f"size mismatch, {list(x.shape)} times {list(y.shape)}")
    return xp.matmul(x, y)


def _compute_outer_product(xp: ArrayModule, x: Array, y: Array) -> Array:
    return xp.outer(x, y)


def _create_accumulating_kernel(multiply: Kernel) -> Kernel:
    """Return a kernel that computes `alpha * multiply(x, y) + beta * base`."""

    def multiply_and_add(xp: ArrayModule, beta: float, base: Array, alpha: float, x: Array, y: Array) -> Array:
        product = multiply(xp, x, y)
        check_condition(product.shape == base.shape, f"size mismatch, {list(base.shape)} plus {list(product.shape)}")
        # As in BLAS, a zero beta discards the base even where it is NaN.
        if beta == 0:
            return alpha * product
        return alpha * product + beta * base

    return multiply_and_add


@register_kernel("cross")
def _compute_cross_product(xp: ArrayModule, x: Array, y: Array, dim: int) -> Array:
    """Return the cross product along the 1-based `dim`, or along the first dimension of size 3 if `dim` is 0."""
    check_condition(x.shape == y.shape, "inconsistent tensor sizes")
    axes = [axis for axis, size in enumerate(x.shape) if size == 3 and dim in (0, axis + 1)]
    if dim == 0:
        check_condition(axes, "no dimension of size 3")
    else:
        check_condition(axes, f"dimension {dim} does not have size 3")
    return xp.cross(x, y, axis=axes[0])


KERNELS.update(
    dict.fromkeys(("mv", "mm", "bmm"), _multiply_matrices)
    | dict.fromkeys(("addmv", "addmm", "baddbmm"), _create_accumulating_kernel(_multiply_matrices)),
    ger=_compute_outer_product,
    addr=_create_accumulating_kernel(_compute_outer_product),
    addbmm=_create_accumulating_kernel(lambda xp, x, y: _multiply_matrices(xp, x, y).sum(axis=0)),
    inverse=lambda xp, x: xp.linalg.inv(x),
)
