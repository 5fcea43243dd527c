"""The parameters of one view's color augmentation, which the host or a device can apply."""

import math
from typing import Any, NamedTuple

import numpy as np

BRIGHTNESS, CONTRAST, SATURATION, HUE, NO_OP = range(5)
BLUR_KERNEL_SIZE = 13  # Sufficient for a sigma of 2.
IDENTITY_KERNEL = np.eye(BLUR_KERNEL_SIZE, dtype=np.float32)[BLUR_KERNEL_SIZE // 2]
_JITTER_RANGES = ((0.6, 1.4), (0.6, 1.4), (0.8, 1.2), (-0.1, 0.1))  # Indexed by operation.
_JITTER_PROBABILITY = 0.8
_GRAYSCALE_PROBABILITY = 0.2


class ColorParams(NamedTuple):
    """Color jitter, then grayscale conversion, then Gaussian blur, then solarization.

    Attributes:
      jitter_order: [4], the jitter operations in the order in which they run.
      jitter_amounts: [4], the factors of brightness, contrast and saturation, and the hue shift
        as a fraction of the hue circle.
      grayscale: Whether to convert to grayscale.
      blur_kernel: [BLUR_KERNEL_SIZE], applied along both axes.
      solarize: Whether to solarize.
    """

    jitter_order: Any
    jitter_amounts: Any
    grayscale: Any
    blur_kernel: Any
    solarize: Any


def sample_color_params(
    rng: np.random.Generator, blur_probability: float, solarize_probability: float
) -> ColorParams:
    """Samples the color augmentation of one view, with a single call to `rng`."""
    uniforms = rng.random(13).tolist()
    jitter_sample, grayscale_sample, blur_sample, sigma_sample, solarize_sample = uniforms[:5]
    amount_samples = uniforms[5:9]
    sort_keys = uniforms[9:]

    jitter_order = [NO_OP] * 4
    if jitter_sample < _JITTER_PROBABILITY:
        jitter_order = sorted(range(4), key=sort_keys.__getitem__)
    jitter_amounts = [
        low + sample * (high - low)
        for sample, (low, high) in zip(amount_samples, _JITTER_RANGES, strict=True)
    ]
    blur_kernel = IDENTITY_KERNEL
    if blur_sample < blur_probability:
        blur_kernel = compute_blur_kernel(sigma=0.1 + 1.9 * sigma_sample)
    return ColorParams(
        jitter_order=jitter_order,
        jitter_amounts=jitter_amounts,
        grayscale=grayscale_sample < _GRAYSCALE_PROBABILITY,
        blur_kernel=blur_kernel,
        solarize=solarize_sample < solarize_probability,
    )


def compute_blur_kernel(sigma: float) -> np.ndarray:
    """Computes the kernel of Pillow's Gaussian blur, for `sigma` up to 2.

    Pillow applies a box filter with fractional end weights three times. This is their convolution.
    """
    variance = sigma**2 / 3
    radius = math.floor((math.sqrt(12 * variance + 1) - 1) / 2)
    box_width = 2 * radius + 1
    end_weight = (
        box_width * (radius * (radius + 1) - 3 * variance) / (6 * (variance - (radius + 1) ** 2))
    )
    padding = [0.0] * (1 - radius)
    box = np.array([*padding, end_weight, *[1.0] * box_width, end_weight, *padding], np.float32)
    kernel = np.convolve(np.convolve(box, box), box)
    kernel += kernel[::-1]  # OpenCV is twice as fast with a bitwise symmetric kernel.
    # A weight this small changes a pixel by at most a quarter of a level.
    kernel[kernel < 1e-3 * kernel.sum()] = 0
    return kernel / kernel.sum()
