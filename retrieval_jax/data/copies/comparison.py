"""Decides whether two images differ by more than resizing and lossy compression explain.

Resampling and compression leave small errors along all edges, whereas other content, such as one
changed digit, leaves a large error in a few tiles. So the tile that differs most decides, and its
tolerance depends on its contrast and on the error in the other tiles.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from retrieval_jax.data.images import resize_image

_TILE_SIDE = 4
_BLUR_SIGMA = 1.0
_MAX_LAPLACIAN_WEIGHT = 1.0
_MIN_TEXTURED_CONTRAST = 16
_NOISE_QUANTILE = 0.75
_NOISE_MULTIPLIER = 5
_NOISELESS_TOLERANCE = 3
_MAX_PALETTE_SIZE = 256
_COLOR_SAMPLE_SIDE = 128
_MIN_QUANTIZED_COLOR_CELLS = 40  # Of the 16 x 16 x 16 cells of the RGB cube.
_QUANTIZED_NOISE_FACTOR = 2.5


class _Band(NamedTuple):
    """Some channels at one resolution, and the tolerance for their error, in 8-bit levels.

    Attributes:
      channels: a slice of the Y, Cr and Cb planes.
      downscale_factor: the factor by which each side is reduced.
      min_tolerance: the tolerance of a flat tile if the images have little noise.
      max_tolerance: the tolerance of a flat tile if they have much noise.
      doubling_contrast: the contrast at which a tile's tolerance is twice that of a flat tile.
    """

    channels: slice
    downscale_factor: int
    min_tolerance: float
    max_tolerance: float
    doubling_contrast: float


_LUMA = slice(0, 1)
_CHROMA = slice(1, 3)
# The fine bands detect other text, and the coarse bands a slightly different color of a region.
_BANDS = (
    _Band(_LUMA, downscale_factor=1, min_tolerance=7, max_tolerance=18, doubling_contrast=64),
    _Band(_LUMA, downscale_factor=4, min_tolerance=3.5, max_tolerance=6, doubling_contrast=32),
    _Band(_CHROMA, downscale_factor=2, min_tolerance=8, max_tolerance=16, doubling_contrast=64),
    _Band(_CHROMA, downscale_factor=8, min_tolerance=3, max_tolerance=5, doubling_contrast=32),
)


def compute_mismatch(first: Image.Image, second: Image.Image) -> float:
    """Compares two images at the smaller width and height of the two.

    Args:
      first: an RGB image.
      second: an RGB image in the same orientation.

    Returns:
      The largest ratio of a tile's error to its tolerance, which is at most 1 for copies. The
      comparison stops at the first band that exceeds 1.
    """
    size = (min(first.width, second.width), min(first.height, second.height))
    first_planes = _convert_to_planes(first, size)
    second_planes = _convert_to_planes(second, size)
    is_quantized = _is_color_quantized(first) or _is_color_quantized(second)
    noise_factor = _QUANTIZED_NOISE_FACTOR if is_quantized else 1
    mismatch = 0.0
    for band in _BANDS:
        first_pixels = _filter_band(first_planes, band)
        second_pixels = _filter_band(second_planes, band)
        mismatch = max(mismatch, _compare_band(band, first_pixels, second_pixels, noise_factor))
        if mismatch > 1:
            break
    return mismatch


def _compare_band(band: _Band, first: np.ndarray, second: np.ndarray, noise_factor: float) -> float:
    """Returns the largest ratio of a tile's error to its tolerance, for two filtered images."""
    if band.downscale_factor == 1:
        second = _match_sharpness(second, first)
    errors = _compute_tile_errors(first, second)
    contrasts = np.minimum(_compute_tile_contrasts(first), _compute_tile_contrasts(second))
    normalized_errors = errors / (1 + contrasts / np.float32(band.doubling_contrast))
    # Flat tiles have no error even after heavy compression, so they would hide the noise.
    is_textured = contrasts >= min(_MIN_TEXTURED_CONTRAST, contrasts.max() // 2)
    noise = np.quantile(normalized_errors[is_textured], _NOISE_QUANTILE)
    tolerance = np.clip(
        noise_factor * _NOISE_MULTIPLIER * noise,
        band.min_tolerance,
        noise_factor * band.max_tolerance,
    )
    if noise == 0 and band.downscale_factor == 1:  # Neither resizing nor compression is so exact.
        tolerance = _NOISELESS_TOLERANCE
    return float(normalized_errors.max() / tolerance)


def _match_sharpness(pixels: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Blurs or sharpens `pixels` to fit `reference`, because resampling filters differ in blur.

    To first order, a blur adds a multiple of the Laplacian. Least squares gives the multiple.
    """
    laplacian = cv2.Laplacian(cv2.addWeighted(pixels, 0.5, reference, 0.5, 0), cv2.CV_32F)
    difference = cv2.subtract(reference, pixels, dtype=cv2.CV_32F)
    weight = np.vdot(laplacian, difference) / max(np.vdot(laplacian, laplacian), 1)
    weight = float(np.clip(weight, -_MAX_LAPLACIAN_WEIGHT, _MAX_LAPLACIAN_WEIGHT))
    return cv2.addWeighted(pixels, 1, laplacian, weight, 0, dtype=cv2.CV_8U)


def _is_color_quantized(image: Image.Image) -> bool:
    """Returns whether `image` has a wide gamut in a palette, as a photo that was saved as GIF has.

    Quantization leaves large errors in rare colors. A palette represents a narrow gamut accurately.
    """
    sample = image.resize((_COLOR_SAMPLE_SIDE, _COLOR_SAMPLE_SIDE), Image.Resampling.NEAREST)
    histogram = sample.getcolors(_MAX_PALETTE_SIZE)
    if histogram is None:
        return False
    color_cells = np.array([color for _, color in histogram]) // 16
    has_wide_gamut = len(np.unique(color_cells, axis=0)) >= _MIN_QUANTIZED_COLOR_CELLS
    return has_wide_gamut and image.getcolors(_MAX_PALETTE_SIZE) is not None


def _convert_to_planes(image: Image.Image, size: tuple[int, int]) -> list[np.ndarray]:
    """Returns the Y, Cr and Cb planes of `image` at `size`, which is (width, height)."""
    if image.size == size:
        pixels = np.asarray(image)
    else:
        pixels = resize_image(image, *size, interpolation="bicubic")
    return list(cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)))


def _filter_band(planes: list[np.ndarray], band: _Band) -> np.ndarray:
    """Downscales and blurs the band's channels, which removes most of the compression noise."""
    pixels = cv2.merge(planes[band.channels])
    height, width = pixels.shape[:2]
    size = (math.ceil(width / band.downscale_factor), math.ceil(height / band.downscale_factor))
    pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(pixels, (5, 5), _BLUR_SIGMA, borderType=cv2.BORDER_REFLECT)


def _compute_tile_errors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the largest absolute difference in each tile."""
    window = np.ones((_TILE_SIDE + 1, _TILE_SIDE + 1), np.uint8)
    return _sample_tile_centers(cv2.dilate(cv2.absdiff(first, second), window))


def _compute_tile_contrasts(pixels: np.ndarray) -> np.ndarray:
    """Returns the range of the values in each tile and a margin around it."""
    window = np.ones((2 * _TILE_SIDE + 1, 2 * _TILE_SIDE + 1), np.uint8)
    return _sample_tile_centers(cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, window))


def _sample_tile_centers(pixels: np.ndarray) -> np.ndarray:
    """Returns the maximum over the channels at the center of each tile."""
    height, width = pixels.shape[:2]
    # The last row and column are centers too, so that the tiles cover every pixel.
    rows = np.r_[0:height:_TILE_SIDE, height - 1]
    columns = np.r_[0:width:_TILE_SIDE, width - 1]
    centers = pixels.take(rows, axis=0).take(columns, axis=1)
    return np.asarray(centers if centers.ndim == 2 else np.maximum(*cv2.split(centers)))
