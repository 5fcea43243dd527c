"""Random erasing, Mixup and CutMix on a batch of square images [B, H, W, 3], inside the step."""

import math

import jax
import jax.numpy as jnp
from jax import Array, random

_MIN_ERASED_AREA = 0.02  # As a fraction of the image.
_MAX_ERASED_AREA = 1 / 3
_MAX_LOG_ASPECT_RATIO = math.log(1 / 0.3)


def erase_random_boxes(key: Array, images: Array, probability: float) -> Array:
    """Replaces a random box of each image by Gaussian noise, with the given probability."""
    if not probability:
        return images
    box_key, noise_key = random.split(key)
    image_size = images.shape[1]
    uniforms = random.uniform(box_key, (5, len(images)))
    erase_samples, area_samples, aspect_samples = uniforms[:3]
    position_samples = uniforms[3:]

    aspect_ratios = jnp.exp((2 * aspect_samples - 1) * _MAX_LOG_ASPECT_RATIO)
    areas = _MIN_ERASED_AREA + area_samples * (_MAX_ERASED_AREA - _MIN_ERASED_AREA)
    box_sizes = image_size * jnp.sqrt(areas * jnp.stack([aspect_ratios, 1 / aspect_ratios]))
    starts = position_samples * (image_size - box_sizes)
    ends = starts + jnp.where(erase_samples < probability, box_sizes, 0)
    masks = _make_box_masks(starts, ends, image_size)
    return jnp.where(masks, random.normal(noise_key, images.shape), images)


def mix_image_pairs(
    key: Array, images: Array, targets: Array, mixup_alpha: float, cutmix_alpha: float
) -> tuple[Array, Array]:
    """Applies Mixup or CutMix to `images` and `targets` [B, C]. An alpha of 0 disables a method.

    If both are enabled, each has a probability of 0.5. Image 2i is mixed with image 2i + 1, which
    is on the same device.
    """
    if not (mixup_alpha or cutmix_alpha):
        return images, targets
    if mixup_alpha and cutmix_alpha:
        cutmix_probability = 0.5
    elif cutmix_alpha:
        cutmix_probability = 1.0
    else:
        cutmix_probability = 0.0
    method_key, fraction_key, position_key = random.split(key, 3)
    use_cutmix = random.bernoulli(method_key, cutmix_probability)
    alpha = jnp.where(use_cutmix, cutmix_alpha, mixup_alpha)
    partner_fraction = random.beta(fraction_key, alpha, alpha)

    image_size = images.shape[1]
    center = image_size * random.uniform(position_key, (2, 1))
    half_box_size = image_size * jnp.sqrt(partner_fraction) / 2
    box_mask = _make_box_masks(center - half_box_size, center + half_box_size, image_size)
    partner_weights = jnp.where(use_cutmix, box_mask, partner_fraction)
    return _blend_pairs(images, partner_weights), _blend_pairs(targets, partner_weights.mean())


def _blend_pairs(x: Array, partner_weights: Array) -> Array:
    partners = jax.lax.rev(x.reshape(-1, 2, *x.shape[1:]), [1]).reshape(x.shape)
    return x + partner_weights * (partners - x)


def _make_box_masks(starts: Array, ends: Array, image_size: int) -> Array:
    """Converts box corners [2, N] to boolean masks [N, image_size, image_size, 1]."""
    pixel_centers = jnp.arange(image_size) + 0.5
    is_inside = (starts[..., None] <= pixel_centers) & (pixel_centers < ends[..., None])
    row_masks, column_masks = is_inside
    return (row_masks[:, :, None] & column_masks[:, None])[..., None]
