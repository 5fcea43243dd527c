"""CPU implementations of convolutions and their gradients.

bfloat16 arrays go to oneDNN, which XLA calls only for forward convolutions. Without oneDNN, XLA's
grouped convolution is 30 to 100 times slower than a sum of shifted products, and its gradients
spend most of their time in transposes and on the zeros between strides.

Images are [B, H, W, C]. A dense kernel is [k, k, C, D], and a depthwise kernel is [k, k, C].
A tap is one spatial position of a kernel.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from retrieval_jax.ops.reference import insert_barrier, promote_to_float32

Padding = tuple[tuple[int, int], ...]  # (before, after) for the rows, then for the columns.
DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")
# With fewer input channels, one matmul for all taps is faster than one matmul per tap.
_MIN_CHANNELS_PER_MATMUL = 64


# The helpers are jitted so that their many terms are traced once per shape, not once per layer.
@functools.partial(jax.jit, static_argnums=(2, 3))
def _apply_kernel(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """Convolves `x` with a dense or depthwise kernel."""
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=(stride, stride),
        padding=padding,
        dimension_numbers=DIMENSION_NUMBERS,
    )
    if kernel.ndim == 4:
        return convolve(x, kernel)
    if x.dtype == jnp.bfloat16:  # In bfloat16, XLA would expand it to a dense convolution.
        output = convolve(
            promote_to_float32(x),
            promote_to_float32(kernel)[:, :, None],
            feature_group_count=x.shape[3],
        )
        return output.astype(x.dtype)
    taps = kernel.reshape(-1, kernel.shape[2])
    tap_inputs = _iterate_tap_inputs(pad_spatial_axes(x, padding), kernel.shape[:2], stride)
    return sum_terms(tap_input * taps[index] for index, tap_input in enumerate(tap_inputs))


def _compute_forward(x: Array, kernel: Array, stride: int, padding: Padding) -> tuple:
    return _apply_kernel(x, kernel, stride, padding), (x, kernel)


def _compute_backward(
    stride: int, padding: Padding, residuals: tuple, gradient: Array
) -> tuple[Array, Array]:
    x, kernel = residuals
    gradient = insert_barrier(gradient)
    input_gradient = _compute_input_gradient(gradient, kernel, stride, padding, x.shape[1:3])
    if kernel.ndim == 3:
        kernel_gradient = _compute_depthwise_gradient(gradient, x, stride, padding, len(kernel))
    else:
        kernel_gradient = _compute_dense_gradient(gradient, x, stride, padding, len(kernel))
    return input_gradient, insert_barrier(kernel_gradient.astype(kernel.dtype))


compute_convolution = jax.custom_vjp(_apply_kernel, nondiff_argnums=(2, 3))
compute_convolution.defvjp(_compute_forward, _compute_backward)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _compute_input_gradient(
    gradient: Array, kernel: Array, stride: int, padding: Padding, input_shape: tuple[int, int]
) -> Array:
    """Computes the gradient of the input as a stride-1 convolution for each phase.

    The input is divided into cells of stride x stride pixels, and a phase is a position in a cell.
    """
    cell_counts = [math.ceil(length / stride) for length in input_shape]
    tap_indices = []
    axis_paddings = []
    for axis in range(2):
        offsets, indices = _find_contributing_taps(len(kernel), stride, padding[axis][0])
        tap_indices.append(indices)
        padding_after = cell_counts[axis] + int(offsets[-1]) - gradient.shape[1 + axis]
        axis_paddings.append((-int(offsets[0]), padding_after))
    gradient_padding = tuple(axis_paddings)

    if stride == 1:
        flipped_kernel = kernel[::-1, ::-1]
        if kernel.ndim == 4:
            flipped_kernel = flipped_kernel.mT
        return _apply_kernel(gradient, insert_barrier(flipped_kernel), 1, gradient_padding)

    padded_kernel = jnp.pad(kernel, [(0, 1)] * 2 + [(0, 0)] * (kernel.ndim - 2))
    row_taps, column_taps = tap_indices
    # [row offset, column offset, row phase, column phase, channels...]
    phase_kernels = padded_kernel[row_taps[:, None, :, None], column_taps[None, :, None, :]]
    window_shape = phase_kernels.shape[:2]
    if kernel.ndim == 4:
        merged_kernel = jnp.moveaxis(phase_kernels, -1, 2)
        merged_kernel = merged_kernel.reshape(*window_shape, kernel.shape[3], -1)
        phases = _apply_kernel(gradient, merged_kernel, 1, gradient_padding)
        phases = phases.reshape(-1, *cell_counts, *phase_kernels.shape[2:5]).swapaxes(2, 3)
    else:
        taps = promote_to_float32(phase_kernels).reshape(-1, stride, 1, *phase_kernels.shape[3:])
        padded_gradient = pad_spatial_axes(promote_to_float32(gradient), gradient_padding)
        products = (
            tap_input[:, :, None, :, None] * taps[index]
            for index, tap_input in enumerate(_iterate_tap_inputs(padded_gradient, window_shape, 1))
        )
        phases = sum_terms(products).astype(gradient.dtype)
    uncropped = phases.reshape(len(gradient), stride * cell_counts[0], stride * cell_counts[1], -1)
    return uncropped[:, : input_shape[0], : input_shape[1]]


def _find_contributing_taps(
    kernel_size: int, stride: int, padding_before: int
) -> tuple[np.ndarray, np.ndarray]:
    """Finds the taps that connect the outputs to the inputs of one cell, along one axis.

    Input `stride * cell + phase` contributes to output `cell + offset` through the tap
    `phase + padding_before - stride * offset`.

    Returns:
      offsets: [offset count], ascending.
      tap_indices: [offset count, stride]; `kernel_size` where no tap connects the two.
    """
    min_offset = -((kernel_size - 1 - padding_before) // stride)
    max_offset = (stride - 1 + padding_before) // stride
    offsets = np.arange(min_offset, max_offset + 1)
    taps = np.arange(stride) + padding_before - stride * offsets[:, None]
    return offsets, np.where((taps >= 0) & (taps < kernel_size), taps, kernel_size)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _compute_dense_gradient(
    gradient: Array, x: Array, stride: int, padding: Padding, kernel_size: int
) -> Array:
    """Computes the gradient of a dense kernel."""
    if kernel_size > 1 and stride == 1:
        return _compute_unstrided_gradient(gradient, x, padding, kernel_size)
    kernel_shape = (kernel_size, kernel_size, x.shape[3], gradient.shape[3])
    has_few_channels = kernel_size > 1 and x.shape[3] < _MIN_CHANNELS_PER_MATMUL
    if has_few_channels and x.dtype == jnp.bfloat16:
        convolve = functools.partial(_apply_kernel, x, stride=stride, padding=padding)
        _, pullback = jax.vjp(convolve, jnp.zeros(kernel_shape, x.dtype))
        return pullback(gradient)[0]
    padded_input = insert_barrier(pad_spatial_axes(x, padding))
    tap_inputs = list(_iterate_tap_inputs(padded_input, kernel_shape[:2], stride))
    if has_few_channels:
        tap_inputs = [jnp.concatenate(tap_inputs, axis=3)]
    tap_gradients = [_sum_outer_products(tap_input, gradient) for tap_input in tap_inputs]
    return jnp.concatenate(tap_gradients).reshape(kernel_shape)


def _compute_unstrided_gradient(
    gradient: Array, x: Array, padding: Padding, kernel_size: int
) -> Array:
    """Computes all taps in one matmul, of `x` shifted by columns and `gradient` shifted by rows."""
    (top, bottom), column_padding = padding
    padded_input = pad_spatial_axes(x, ((0, 0), column_padding))
    row_padding = (kernel_size - 1 - top, kernel_size - 1 - bottom)
    padded_gradient = pad_spatial_axes(gradient, (row_padding, (0, 0)))
    shifted_inputs = list(_iterate_tap_inputs(padded_input, (1, kernel_size), 1))
    shifted_gradients = list(_iterate_tap_inputs(padded_gradient, (kernel_size, 1), 1))
    products = _sum_outer_products(
        insert_barrier(jnp.concatenate(shifted_inputs, axis=3)),
        insert_barrier(jnp.concatenate(shifted_gradients[::-1], axis=3)),
    )
    return jnp.einsum("jcid->ijcd", products.reshape(kernel_size, x.shape[3], kernel_size, -1))


def _sum_outer_products(x: Array, y: Array) -> Array:
    """Contracts all leading axes: [..., C], [..., D] -> [C, D]."""
    return x.reshape(-1, x.shape[-1]).T @ y.reshape(-1, y.shape[-1])


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _compute_depthwise_gradient(
    gradient: Array, x: Array, stride: int, padding: Padding, kernel_size: int
) -> Array:
    """Computes the gradient of a depthwise kernel.

    XLA's reduction is slow, so the output columns are added elementwise before it.
    """
    batch_size, row_count, column_count, channel_count = gradient.shape
    padded_input = insert_barrier(pad_spatial_axes(x, padding))

    def compute_term(kernel_row: int, column: int) -> Array:
        row_limit = kernel_row + (row_count - 1) * stride + 1
        window = lax.slice(
            padded_input,
            start_indices=(0, kernel_row, stride * column, 0),
            limit_indices=(batch_size, row_limit, stride * column + kernel_size, channel_count),
            strides=(1, stride, 1, 1),
        )
        window = promote_to_float32(window)
        return window * promote_to_float32(lax.slice_in_dim(gradient, column, column + 1, axis=2))

    row_gradients = []
    for kernel_row in range(kernel_size):
        column_sum = sum_terms(compute_term(kernel_row, column) for column in range(column_count))
        row_gradients.append(insert_barrier(column_sum).sum((0, 1)))
    return jnp.stack(row_gradients)


def _iterate_tap_inputs(
    padded_input: Array, window_shape: tuple[int, ...], stride: int
) -> Iterator[Array]:
    """Yields the slice of the input that each tap multiplies, in row-major order."""
    batch_size, height, width, channel_count = padded_input.shape
    window_height, window_width = window_shape
    for row, column in itertools.product(range(window_height), range(window_width)):
        row_limit = row + height - window_height + 1
        column_limit = column + width - window_width + 1
        yield lax.slice(
            padded_input,
            start_indices=(0, row, column, 0),
            limit_indices=(batch_size, row_limit, column_limit, channel_count),
            strides=(1, stride, stride, 1),
        )


def pad_spatial_axes(x: Array, padding: Padding, value: float = 0) -> Array:
    """Pads the rows and columns of [B, H, W, C] with `value`. A negative padding crops."""
    spatial_config = [(before, after, 0) for before, after in padding]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0), *spatial_config, (0, 0, 0)])


def sum_terms(terms: Iterable[Array]) -> Array:
    """Adds arrays of equal shape elementwise."""
    return functools.reduce(lax.add, terms)
