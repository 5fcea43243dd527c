"""Reference operations for every platform, with custom backward passes.

Each computes in float32 and saves only residuals of its input's dtype. Automatic differentiation
would save the float32 intermediates, at two to four times the memory.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

MomentsFunction = Callable[[Array, Array | None], tuple[Array, Array]]
BATCH_NORM_AXES = (0, 2)  # Batch and positions, in [B, views, N, C].


def promote_to_float32(x: Array) -> Array:
    """Casts `x` to float32, unless its dtype is already more precise."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def insert_barrier(x: Array) -> Array:
    """Makes XLA materialize `x` instead of recomputing it in each fusion that reads it."""
    return lax.optimization_barrier(x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def compute_attention(q: Array, k: Array, v: Array, precision: lax.Precision | None) -> Array:
    """Computes softmax(q @ k.mT) @ v for arrays [..., T, D]. `q` must already be scaled."""
    output, _ = _compute_attention_forward(q, k, v, precision)
    return output


def _compute_attention_forward(
    q: Array, k: Array, v: Array, precision: lax.Precision | None
) -> tuple:
    matmul = functools.partial(jnp.matmul, precision=precision)
    weights = jax.nn.softmax(promote_to_float32(matmul(q, k.mT))).astype(v.dtype)
    output = matmul(weights, v)
    return output, (q, k, v, weights, output)


def _compute_attention_backward(
    precision: lax.Precision | None, residuals: tuple, gradient: Array
) -> tuple:
    q, k, v, weights, output = residuals
    matmul = functools.partial(jnp.matmul, precision=precision)
    # The softmax gradient's sum over keys equals this shorter sum over channels.
    weighted_mean = jnp.sum(promote_to_float32(gradient) * output, axis=-1, keepdims=True)
    score_gradient = (weights * (matmul(gradient, v.mT) - weighted_mean)).astype(q.dtype)
    return matmul(score_gradient, k), matmul(score_gradient.mT, q), matmul(weights.mT, gradient)


compute_attention.defvjp(_compute_attention_forward, _compute_attention_backward)


def compute_moments(a: Array, b: Array | None) -> tuple[Array, Array]:
    """Computes the float32 means of `a` and of `a * b`, or of `a * a` if `b` is None.

    [B, views, N, C] -> [1, views, 1, C].
    """
    values = promote_to_float32(a)
    products = promote_to_float32(a) * promote_to_float32(a if b is None else b)
    mean = values.mean(BATCH_NORM_AXES, keepdims=True)
    return mean, products.mean(BATCH_NORM_AXES, keepdims=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def compute_batch_norm(
    x: Array, scale: Array, bias: Array, epsilon: float, moments_function: MomentsFunction
) -> tuple[Array, Array, Array]:
    """Normalizes [B, views, N, C] over B and N.

    Returns:
      The output, the mean and the biased variance. No gradient flows through the last two.
    """
    outputs, _ = _compute_batch_norm_forward(x, scale, bias, epsilon, moments_function)
    return outputs


def _compute_batch_norm_forward(
    x: Array, scale: Array, bias: Array, epsilon: float, moments_function: MomentsFunction
) -> tuple:
    mean, mean_square = moments_function(x, None)
    if x.dtype == jnp.bfloat16:  # For such inputs, the one-pass formula in float32 is precise.
        variance = jnp.maximum(mean_square - mean**2, 0)
    else:
        variance = jnp.square(x - mean).mean(BATCH_NORM_AXES, keepdims=True)
    inverse_std = lax.rsqrt(variance + epsilon)
    gain = scale * inverse_std
    y = (x * gain + (bias - mean * gain)).astype(x.dtype)
    return (y, mean, variance), (x, mean, inverse_std, gain)


def _compute_batch_norm_backward(
    _epsilon: float, moments_function: MomentsFunction, residuals: tuple, gradients: tuple
) -> tuple:
    x, mean, inverse_std, gain = residuals
    gradient = gradients[0]
    mean_gradient, mean_product = moments_function(gradient, x)
    mean_scale_gradient = (mean_product - mean * mean_gradient) * inverse_std
    slope = gain * inverse_std * mean_scale_gradient
    input_gradient = gradient * gain - x * slope + (mean * slope - gain * mean_gradient)
    input_gradient = input_gradient.astype(x.dtype)
    sample_count = math.prod(x.shape[axis] for axis in BATCH_NORM_AXES)
    scale_gradient = sample_count * mean_scale_gradient.sum((0, 1, 2))
    bias_gradient = sample_count * mean_gradient.sum((0, 1, 2))
    return input_gradient, scale_gradient, bias_gradient


compute_batch_norm.defvjp(_compute_batch_norm_forward, _compute_batch_norm_backward)
