"""Color augmentation inside the train step, for a whole batch.

Internally an image is float32 [3, H, W], because a last axis of 3 would waste a TPU's vector
lanes. As in Pillow, it holds integers from 0 to 255 after each operation.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from moco_jax.augment.colors import BLUR_KERNEL_SIZE, CONTRAST, HUE, NO_OP, SATURATION, ColorParams

_HUE_LEVELS_PER_SECTOR = 255 / 6


def augment_batch_colors(batch: dict[str, Array]) -> Array:
    """Augments uint8 `pixels` [B, 2, H, W, 3] by the batch's `ColorParams` fields [B, 2, ...]."""
    params = ColorParams._make(batch[name] for name in ColorParams._fields)
    return jax.vmap(jax.vmap(augment_colors))(batch["pixels"], params)


def augment_colors(pixels: Array, params: ColorParams) -> Array:
    """Augments one image: [H, W, 3] -> float32 [H, W, 3]."""
    image = jnp.moveaxis(pixels, -1, 0).astype(jnp.float32)
    image = _apply_jitter(image, params.jitter_order, params.jitter_amounts)
    image = jnp.where(params.grayscale, _compute_luma(image), image)
    image = _convolve_axis(image, params.blur_kernel, axis=2)
    image = _convolve_axis(image, params.blur_kernel, axis=1)
    image = jnp.round(image)
    image = jnp.where(params.solarize, jnp.minimum(image, 255 - image), image)
    return jnp.moveaxis(image, 0, -1)


def _apply_jitter(image: Array, operations: Array, amounts: Array) -> Array:
    # Under `vmap`, every branch of a conditional runs. So all images take the same path: the
    # blends that precede the hue shift, the hue shift, and the blends that follow it.
    is_hue = operations == HUE
    is_hue_or_later = jnp.cumsum(is_hue) > 0
    operations_before_hue = jnp.where(is_hue_or_later, NO_OP, operations)[:-1]
    image = _apply_blends(image, operations_before_hue, amounts)
    image = jnp.where(is_hue.any(), _shift_hue(image, amounts[HUE]), image)
    operations_after_hue = jnp.where(is_hue_or_later & ~is_hue, operations, NO_OP)[1:]
    return _apply_blends(image, operations_after_hue, amounts)


def _compute_luma(image: Array) -> Array:
    red, green, blue = image
    return jnp.round(0.299 * red + 0.587 * green + 0.114 * blue)


def _apply_blends(image: Array, operations: Array, amounts: Array) -> Array:
    """Blends with black (brightness), the mean luma (contrast) or the luma (saturation)."""
    for operation in operations:
        luma = _compute_luma(image)
        mean_luma = jnp.floor(luma.mean() + 0.5)
        base = jnp.select([operation == CONTRAST, operation == SATURATION], [mean_luma, luma])
        factor = jnp.where(operation == NO_OP, 1.0, amounts[operation])
        image = jnp.floor(jnp.clip(base + factor * (image - base), 0, 255))
    return image


def _shift_hue(image: Array, shift: Array) -> Array:
    """Converts to 8-bit HSV, adds `shift` (a fraction of the hue circle), and converts back."""
    red, green, blue = image
    value = image.max(axis=0)
    chroma = value - image.min(axis=0)
    divisor = jnp.maximum(chroma, 1)
    sector = jnp.select(
        [red == value, green == value],
        [(green - blue) / divisor, 2 + (blue - red) / divisor],
        4 + (red - green) / divisor,
    )
    # The 1e-4 keeps an integer quotient from rounding to just below that integer.
    hue = jnp.floor(sector % 6 * _HUE_LEVELS_PER_SECTOR + 1e-4)
    saturation = jnp.floor(255 * chroma / jnp.maximum(value, 1) + 1e-4) / 255
    sector = (hue + jnp.trunc(255 * shift)) % 256 / _HUE_LEVELS_PER_SECTOR
    phase = (jnp.array([5.0, 3.0, 1.0])[:, None, None] + sector) % 6
    return jnp.round(value * (1 - saturation * jnp.clip(jnp.minimum(phase, 4 - phase), 0, 1)))


def _convolve_axis(image: Array, kernel: Array, axis: int) -> Array:
    """Sums shifted slices, which is faster than a convolution with one kernel per image."""
    radius = BLUR_KERNEL_SIZE // 2
    length = image.shape[axis]
    padding = [(radius, radius) if i == axis else (0, 0) for i in range(3)]
    padded = jnp.pad(image, padding, mode="edge")
    result = jnp.zeros(())
    for offset in range(BLUR_KERNEL_SIZE):
        result += kernel[offset] * lax.slice_in_dim(padded, offset, offset + length, axis=axis)
    return result
