"""Color augmentation on the host, with OpenCV."""

import cv2
import numpy as np

from moco_jax.augment.colors import NO_OP, ColorParams

_TRUNCATION_OFFSET = -0.499  # Pillow truncates where OpenCV rounds.


def augment_colors(image: np.ndarray, params: ColorParams) -> np.ndarray:
    """Augments one image: uint8 [H, W, 3] -> uint8 [H, W, 3]."""
    for operation in params.jitter_order:
        if operation != NO_OP:
            image = _JITTER_FUNCTIONS[operation](image, params.jitter_amounts[operation])
    if params.grayscale:
        image = _compute_luma(image)  # The remaining operations then process only one channel.
    kernel = params.blur_kernel[params.blur_kernel > 0]
    if len(kernel) > 1:
        image = cv2.sepFilter2D(image, -1, kernel, kernel, borderType=cv2.BORDER_REPLICATE)
    if params.solarize:
        image = np.minimum(image, ~image)
    return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if params.grayscale else image


def _compute_luma(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _adjust_brightness(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=factor, beta=_TRUNCATION_OFFSET)


def _adjust_contrast(image: np.ndarray, factor: float) -> np.ndarray:
    mean_luma = int(cv2.mean(_compute_luma(image))[0] + 0.5)
    return cv2.addWeighted(image, factor, image, 0, (1 - factor) * mean_luma + _TRUNCATION_OFFSET)


def _adjust_saturation(image: np.ndarray, factor: float) -> np.ndarray:
    gray_image = cv2.cvtColor(_compute_luma(image), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(image, factor, gray_image, 1 - factor, _TRUNCATION_OFFSET)


def _shift_hue(image: np.ndarray, shift: float) -> np.ndarray:
    """Adds `shift`, a fraction of the hue circle, to the hue."""
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    row_offsets = np.zeros(hsv.shape[1:], np.uint8)
    # OpenCV rounds a hue to 256 levels and Pillow truncates it to 255, which is 1 lower on average.
    row_offsets[:, 0] = (int(255 * shift) - 1) % 256
    hsv += row_offsets  # Adding contiguous rows is much faster than a strided add to one channel.
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


# Indexed by the operation codes of `colors`.
_JITTER_FUNCTIONS = (_adjust_brightness, _adjust_contrast, _adjust_saturation, _shift_hue)
