"""Summarizes an image file in about 4 KB, from which its possible copies are selected."""

import functools
import hashlib
import math
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from scipy import sparse

from retrieval_jax.data.copies.frames import iterate_frames, read_header
from retrieval_jax.data.images import resize_image
from retrieval_jax.data.near_duplicates import make_thumbnail

# The eight rotations and reflections. None is the identity.
ORIENTATIONS = (None, *Image.Transpose)
COARSE_DIMENSION = 128
FINE_DIMENSION = 512
_DECODED_SIDE = 512  # A large JPEG is decoded at about this size, which is several times faster.
_SKETCHED_SIDE = 128
_LOW_FREQUENCY_SIGMA = 3
_LOW_FREQUENCY_WEIGHT = 0.1
# The RMS difference between the thumbnails of copies is at most OFFSET + SLOPE * contrast levels.
_RMS_TOLERANCE_OFFSET = 3.0
_RMS_TOLERANCE_SLOPE = 0.08
_CHANNEL_WEIGHTS = np.array([1, 0.25, 0.25], np.float32)  # Codecs preserve chroma less accurately.


class Signature(NamedTuple):
    """The summary of one image file.

    Attributes:
      digest: the SHA-256 hash of the file.
      pixel_count: the size of its first frame, or 0 if that is unknown.
      frame_count: the number of its frames, or 0 if that is unknown.
      thumbnail: its first frame as uint8 [16, 16, 3] in YCbCr.
      coarse_descriptor: float32 [COARSE_DIMENSION], from the thumbnail. It changes little even in
        a very small copy. Both descriptors are the same in all `ORIENTATIONS`.
      fine_descriptor: float32 [FINE_DIMENSION], from the details of all frames. It distinguishes
        images whose thumbnails are equal, such as screenshots of one layout.
    """

    digest: bytes
    pixel_count: int
    frame_count: int
    thumbnail: np.ndarray
    coarse_descriptor: np.ndarray
    fine_descriptor: np.ndarray


def compute_signature(data: bytes) -> Signature:
    """Decodes every frame of the image file `data`, and summarizes them.

    Raises:
      ImageDecodeError: a frame is corrupt, unsupported or too large.
    """
    images = (
        resize_image(frame.image, _SKETCHED_SIDE, _SKETCHED_SIDE)
        for frame in iterate_frames(data, _DECODED_SIDE, include_alpha=False)
    )
    first_image = next(images)
    thumbnail = make_thumbnail(Image.fromarray(first_image))
    fine_descriptor = _compute_sketch(_extract_details(first_image), FINE_DIMENSION)
    for image in images:
        fine_descriptor += _compute_sketch(_extract_details(image), FINE_DIMENSION)
    header = read_header(data)
    return Signature(
        digest=hashlib.sha256(data).digest(),
        pixel_count=header.pixel_count,
        frame_count=header.frame_count,
        thumbnail=thumbnail,
        coarse_descriptor=_compute_sketch(thumbnail * _CHANNEL_WEIGHTS, COARSE_DIMENSION),
        fine_descriptor=fine_descriptor,
    )


def find_matching_orientations(first: Signature, second: Signature) -> list[Image.Transpose | None]:
    """Returns the orientations in which `second` may be a copy of `first`, the most likely first.

    The list is usually empty. A nearly symmetric image matches in several orientations.
    """
    if first.frame_count != second.frame_count or not first.frame_count:
        return []
    thumbnails = _stack_orientations(second.thumbnail)
    differences = (thumbnails - first.thumbnail.astype(np.float32)) * _CHANNEL_WEIGHTS
    distances = np.sqrt(np.square(differences).sum(axis=-1).mean(axis=(1, 2)))
    tolerance = _RMS_TOLERANCE_OFFSET + _RMS_TOLERANCE_SLOPE * first.thumbnail[..., 0].std()
    # The correct orientation has the smallest distance, except for rounding and compression noise.
    tolerance = min(tolerance, 1.25 * distances.min() + 0.25)
    ranking = np.argsort(distances, kind="stable")
    return [ORIENTATIONS[index] for index in ranking if distances[index] <= tolerance]


def apply_orientation(image: Image.Image, orientation: Image.Transpose | None) -> Image.Image:
    """Rotates or mirrors `image` by one of `ORIENTATIONS`."""
    return image if orientation is None else image.transpose(orientation)


def _extract_details(pixels: np.ndarray) -> np.ndarray:
    """Converts RGB `pixels` to float32 YCrCb in which everything but fine luma is attenuated.

    Compression shifts the level of flat regions, which would otherwise outweigh a changed word.
    """
    channels = cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb).astype(np.float32) - 128
    low_frequencies = cv2.GaussianBlur(channels, (0, 0), _LOW_FREQUENCY_SIGMA)
    details = _LOW_FREQUENCY_WEIGHT * low_frequencies
    details[..., 0] += channels[..., 0] - low_frequencies[..., 0]
    return details


def _compute_sketch(values: np.ndarray, dimension: int) -> np.ndarray:
    """Returns float32 [dimension]: a count sketch of `values` [S, S, 3] in all eight orientations.

    A rotation or reflection of the image permutes each bucket's eight sums, so the sorted sums are
    invariant. Sorting cannot increase the distance between two sketches.
    """
    sums = _make_sketch_matrix(values.shape, dimension) @ values.ravel()
    return np.sort(sums.reshape(-1, len(ORIENTATIONS)), axis=1).ravel()


@functools.cache
def _make_sketch_matrix(shape: tuple[int, ...], dimension: int) -> sparse.csr_array:
    """Returns the matrix that adds each value, with a random sign, to a bucket per orientation."""
    rng = np.random.default_rng(0)
    signs = _stack_orientations(rng.choice(np.array([-1, 1], np.float32), shape))
    buckets = _stack_orientations(rng.integers(dimension // len(ORIENTATIONS), size=shape))
    orientation_indices, columns = np.indices((len(ORIENTATIONS), math.prod(shape)), np.int32)
    rows = buckets.ravel().astype(np.int32) * len(ORIENTATIONS) + orientation_indices.ravel()
    return sparse.csr_array((signs.ravel(), (rows, columns.ravel())), (dimension, math.prod(shape)))


def _stack_orientations(pixels: np.ndarray) -> np.ndarray:
    """Returns [8, S, S, C] for `pixels` [S, S, C], in the order of `ORIENTATIONS`."""
    side = len(pixels)
    return pixels.reshape(side * side, -1).take(_make_permutations(side), axis=0)


@functools.cache
def _make_permutations(side: int) -> np.ndarray:
    """Returns [8, side, side]: for each orientation, the flat index of each pixel's origin."""
    indices = Image.fromarray(np.arange(side * side, dtype=np.int32).reshape(side, side))
    return np.stack([apply_orientation(indices, orientation) for orientation in ORIENTATIONS])
