"""The local features of an image: SIFT keypoints with compressed descriptors."""

import struct
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from retrieval_jax.base.lazy import LazyModule
from retrieval_jax.data.images import decode_image, get_full_size
from retrieval_jax.verification.descriptors import (
    CODE_BYTES,
    decode_descriptors,
    encode_descriptors,
)

EXTRACTOR_NAME = "sift-48x4"  # Galleries store it, to identify the format of their features.
MAX_KEYPOINTS = 532  # The features of two images then fit in one 32 KiB page of SQLite.
_LONG_SIDE = 512
_MIN_DECODED_SIDE = 384
_MAX_DETECTED_KEYPOINTS = 1500
_CONTRAST_THRESHOLD = 0.02
_STEPS_PER_PIXEL = 64
_STEPS_PER_OCTAVE = 24
_STEPS_PER_TURN = 256
_THUMBNAIL_SIDE = 8
# The image file's width and height, and an RGB thumbnail.
_HEADER = struct.Struct(f"<II{3 * _THUMBNAIL_SIDE**2}s")
_KEYPOINT_DTYPE = np.dtype(
    [("x", "<u2"), ("y", "<u2"), ("log_size", "u1"), ("angle", "u1"), ("code", "u1", CODE_BYTES)]
)
_cv2: Any = LazyModule("cv2")  # A search without verification does not wait for this import.

FeatureBlob = bytes  # The stored form of `LocalFeatures`.


class LocalFeatures(NamedTuple):
    """The N keypoints of an image. A point in the plane is the complex number x + iy.

    Attributes:
      full_size: the width and height of the image file.
      thumbnail: the flattened RGB values of the image at 8 x 8 pixels.
      points: [N], the positions in the image after it is resized by `scale`, to a fixed long side.
      frames: [N], each keypoint's size times exp(i * its angle).
      descriptors: unit vectors [N, D].
    """

    full_size: tuple[int, int]
    thumbnail: np.ndarray
    points: np.ndarray
    frames: np.ndarray
    descriptors: np.ndarray

    @classmethod
    def from_blob(cls, blob: FeatureBlob) -> "LocalFeatures":
        width, height, thumbnail = _HEADER.unpack_from(blob)
        keypoints = np.frombuffer(blob, _KEYPOINT_DTYPE, offset=_HEADER.size)
        points = np.empty(len(keypoints), np.complex64)
        points.real = keypoints["x"]
        points.imag = keypoints["y"]
        frames = _SIZES.take(keypoints["log_size"]) * _ROTATIONS.take(keypoints["angle"])
        descriptors = decode_descriptors(keypoints["code"])
        return cls(
            full_size=(width, height),
            thumbnail=np.frombuffer(thumbnail, np.uint8),
            points=points / _STEPS_PER_PIXEL,
            frames=frames,
            descriptors=descriptors,
        )

    @property
    def scale(self) -> float:
        return _LONG_SIDE / max(self.full_size)


_SIZES = np.exp2(np.arange(256, dtype=np.float32) / _STEPS_PER_OCTAVE)
_ROTATIONS = np.exp(2j * np.pi * np.arange(256) / _STEPS_PER_TURN).astype(np.complex64)


def extract_features(data: bytes) -> FeatureBlob:
    """Computes the local features of an image file. A blank image has no keypoints.

    Raises:
      ImageDecodeError: the file cannot be decoded.
    """
    image = decode_image(data, _MIN_DECODED_SIDE)
    full_size = get_full_size(image)
    scale = min(1, _LONG_SIDE / max(full_size))  # Upscaling would only take longer.
    width, height = (max(1, round(scale * side)) for side in full_size)
    pixels = np.asarray(image.convert("L").resize((width, height), Image.Resampling.BICUBIC))
    detector = _cv2.SIFT_create(_MAX_DETECTED_KEYPOINTS, contrastThreshold=_CONTRAST_THRESHOLD)
    keypoints, descriptors = detector.detectAndCompute(pixels, None)
    thumbnail = image.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BOX)
    header = _HEADER.pack(*full_size, thumbnail.tobytes())
    if not keypoints:
        return header
    attributes = np.array(
        [(*point.pt, point.size, point.angle, point.response) for point in keypoints]
    )
    return header + _pack_keypoints(full_size, attributes, descriptors)


def _pack_keypoints(
    full_size: tuple[int, int], attributes: np.ndarray, descriptors: np.ndarray
) -> bytes:
    """Selects the best of N keypoints, and serializes them.

    Args:
      full_size: the width and height of the image file.
      attributes: [N, 5], each keypoint's x, y, size, angle in degrees and detector response.
      descriptors: [N, 128].
    """
    # Large keypoints are preferred, because they are also detected in smaller or blurrier views.
    strengths = attributes[:, 2] * attributes[:, 4]
    selected = np.argsort(-strengths, kind="stable")[:MAX_KEYPOINTS]
    x, y, sizes, angles, _ = attributes[selected].T
    upscaling = max(1, _LONG_SIDE / max(full_size))
    keypoints = np.empty(len(selected), _KEYPOINT_DTYPE)
    keypoints["x"] = np.rint(_STEPS_PER_PIXEL * upscaling * x)
    keypoints["y"] = np.rint(_STEPS_PER_PIXEL * upscaling * y)
    keypoints["log_size"] = np.rint(_STEPS_PER_OCTAVE * np.log2(upscaling * sizes)).clip(0, 255)
    keypoints["angle"] = np.rint(_STEPS_PER_TURN / 360 * angles) % _STEPS_PER_TURN
    keypoints["code"] = encode_descriptors(descriptors[selected])
    return keypoints.tobytes()
