"""Geometric augmentation: random resized crop, affine warp and horizontal flip."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from retrieval_jax.data.images import decode_image, preprocess_image, resize_image
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.data.records import Record

cv2.setNumThreads(0)  # For all augmentation: the input pipeline is already parallel across images.

Box = tuple[int, int, int, int]  # left, top, right, bottom

_MAX_ASPECT_RATIO = 4 / 3
_MAX_CROP_ATTEMPTS = 10


@dataclass(frozen=True)
class SingleViewTransform:
    """Converts a record to one augmented view: {"pixels": uint8 [size, size, 3]}.

    Attributes:
      preprocessing: gives the size and interpolation.
      min_area: the minimum area of the random crop, as a fraction of the image. With 1, the view is
        cropped as it is for embedding.
      flip: whether to flip horizontally with probability 0.5.
      warp: the maximum magnitude of each element of the affine perturbation.
    """

    preprocessing: Preprocessing
    min_area: float = 1.0
    flip: bool = False
    warp: float = 0.0

    def __call__(self, record: Record, rng: np.random.Generator) -> dict[str, np.ndarray]:
        if self.min_area < 1:
            size = self.preprocessing.size
            image = decode_image(record.data, compute_min_side(size, self.min_area))
            crop = image.crop(sample_crop_box(rng, image.width, image.height, self.min_area))
            pixels = resize_image(crop, size, size, interpolation=self.preprocessing.interpolation)
        else:
            image = decode_image(record.data, self.preprocessing.min_side)
            pixels = preprocess_image(image, self.preprocessing)
        if self.warp:
            pixels = apply_affine_warp(pixels, rng.uniform(-self.warp, self.warp, (2, 3)))
        if self.flip and rng.random() < 0.5:
            pixels = cv2.flip(pixels, 1)
        return {"pixels": pixels}


def apply_affine_warp(pixels: np.ndarray, perturbation: np.ndarray) -> np.ndarray:
    """Warps a square image by identity + `perturbation` [2, 3], in coordinates from -1 to 1."""
    center = (len(pixels) - 1) / 2
    linear_perturbation = perturbation[:, :2]
    translation = center * (perturbation[:, 2] - linear_perturbation.sum(axis=1))
    matrix = np.column_stack([np.eye(2) + linear_perturbation, translation])
    return cv2.warpAffine(pixels, matrix, pixels.shape[:2], borderMode=cv2.BORDER_REPLICATE)


def sample_crop_box(rng: np.random.Generator, width: int, height: int, min_area: float) -> Box:
    """Samples a box with uniform area and log-uniform aspect ratio, as RandomResizedCrop does.

    Like torchvision, it falls back to a center crop if no sampled box fits in the image.
    """
    for _ in range(_MAX_CROP_ATTEMPTS):
        area_sample, aspect_sample, left_sample, top_sample = rng.random(4).tolist()
        area = width * height * (min_area + (1 - min_area) * area_sample)
        aspect_ratio = _MAX_ASPECT_RATIO ** (2 * aspect_sample - 1)
        crop_width = round(math.sqrt(area * aspect_ratio))
        crop_height = round(math.sqrt(area / aspect_ratio))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            left = int(left_sample * (width - crop_width + 1))
            top = int(top_sample * (height - crop_height + 1))
            return left, top, left + crop_width, top + crop_height
    crop_width = min(width, round(height * _MAX_ASPECT_RATIO))
    crop_height = min(height, round(width * _MAX_ASPECT_RATIO))
    left = (width - crop_width) // 2
    top = (height - crop_height) // 2
    return left, top, left + crop_width, top + crop_height


def compute_min_side(size: int, min_area: float) -> int:
    """Returns the short side at which every sampled crop is at least `size` pixels per side."""
    return math.ceil(size * math.sqrt(_MAX_ASPECT_RATIO / min_area))
