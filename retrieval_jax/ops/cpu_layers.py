"""CPU implementations of SiLU, max pooling and batch-norm moments.

XLA's CPU backend fuses no elementwise operation into a matmul, and a fusion has only one output.
These implementations therefore minimize the number of passes over memory.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from retrieval_jax.ops.cpu_convolutions import Padding, pad_spatial_axes, sum_terms
from retrieval_jax.ops.reference import BATCH_NORM_AXES, insert_barrier, promote_to_float32

# The number of products that are added elementwise before the reduction. With fewer, the partial
# sums take more bytes than the terms; more run no faster.
_MIN_UNROLL_FACTOR = 4
_MAX_UNROLL_FACTOR = 8


@jax.custom_vjp
def compute_silu(x: Array) -> Array:
    """Computes x * sigmoid(x)."""
    # Without the barrier, XLA recomputes the operations that produce `x` for each consumer.
    return insert_barrier(_compute_float32_silu(x)).astype(x.dtype)


def _compute_float32_silu(x: Array) -> Array:
    half = promote_to_float32(x) / 2
    return half + half * jnp.tanh(half)


def _compute_silu_forward(x: Array) -> tuple[Array, Array]:
    return _compute_float32_silu(x).astype(x.dtype), x


def _compute_silu_backward(x: Array, gradient: Array) -> tuple[Array]:
    # The sign differs from the forward pass, or XLA would store that result to reuse it here.
    tanh = jnp.tanh(-promote_to_float32(x) / 2)
    input_gradient = gradient * (1 - tanh) * (2 + x * (1 + tanh)) / 4
    return (insert_barrier(input_gradient.astype(x.dtype)),)


compute_silu.defvjp(_compute_silu_forward, _compute_silu_backward)


def compute_max_pool(x: Array) -> Array:
    """Pools [B, H, W, C] over 3 x 3 windows at stride 2, one axis at a time.

    Among equal values, the first receives the gradient.
    """
    for axis in (2, 1):
        x = pad_spatial_axes(x, _make_axis_padding(axis, 0, x.shape[axis] % 2), -np.inf)
        pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        even, odd = jnp.unstack(pairs, axis=axis + 1)  # The gradient of two slices is slower.
        x = pad_spatial_axes(odd, _make_axis_padding(axis, 1, -1), -np.inf)  # The preceding values.
        for candidate in (even, odd):
            x = jnp.where(x >= candidate, x, candidate)
    return x


def _make_axis_padding(axis: int, before: int, after: int) -> Padding:
    """Returns a padding of only the rows (`axis` 1) or only the columns (`axis` 2)."""
    return ((before, after), (0, 0)) if axis == 1 else ((0, 0), (before, after))


def compute_moments(a: Array, b: Array | None) -> tuple[Array, Array]:
    """Computes the same as `reference.compute_moments`."""
    # Each reduction reads its own alias of `a`, or XLA would store a float32 copy for both.
    alias, a, b = lax.optimization_barrier((a, a, b))
    products = jnp.square(promote_to_float32(a)) if b is None else _compute_product_terms(a, b)
    mean = promote_to_float32(alias).mean(BATCH_NORM_AXES, keepdims=True)
    return mean, products.mean(BATCH_NORM_AXES, keepdims=True)


def _compute_product_terms(a: Array, b: Array) -> Array:
    """Returns an array whose mean over axis 2 is that of `a * b`.

    XLA has fast reduction kernels only for sums and sums of squares, so groups of products are
    averaged elementwise first where the length of the axis allows it.
    """
    group_size = max(size for size in range(1, _MAX_UNROLL_FACTOR + 1) if a.shape[2] % size == 0)
    if group_size < _MIN_UNROLL_FACTOR:
        return promote_to_float32(a) * promote_to_float32(b)
    a_slices = [lax.slice_in_dim(a, start, None, group_size, axis=2) for start in range(group_size)]
    b_slices = [lax.slice_in_dim(b, start, None, group_size, axis=2) for start in range(group_size)]
    products = (
        promote_to_float32(a_slice) * promote_to_float32(b_slice)
        for a_slice, b_slice in zip(a_slices, b_slices, strict=True)
    )
    return insert_barrier(sum_terms(products) / group_size)
