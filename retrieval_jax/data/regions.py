"""Rectangular regions of images, for searching by a part of a query."""

import io
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from retrieval_jax.base.errors import BadRequestError
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.images import decode_image, get_full_size
from retrieval_jax.data.records import Record, Source
from retrieval_jax.data.subsets import Subset

_MAX_COORDINATE = 2**31
_MIN_DECODED_SIDE = 2048  # A larger image is downscaled before it is cropped, to bound the memory.


class Region(NamedTuple):
    """A rectangle, in pixels of the image as it is displayed. The origin is at the top left."""

    x: int
    y: int
    width: int
    height: int


RegionLike = str | Sequence[float]


def parse_region(region: RegionLike) -> Region:
    """Converts the text "X,Y,WIDTH,HEIGHT", or a sequence of those numbers, to whole pixels."""
    try:
        values = region.split(",") if isinstance(region, str) else region
        parsed = Region(*(round(float(value)) for value in values))
    except (TypeError, ValueError, OverflowError):
        parsed = None
    if parsed is None or min(parsed.width, parsed.height) < 2:
        raise BadRequestError(
            "region must be X,Y,WIDTH,HEIGHT in pixels, with a width and height of at least 2, got "
            f"{region!r:.100}."
        )
    if max(map(abs, parsed)) > _MAX_COORDINATE:
        raise BadRequestError(f"region is larger than any image, got {region!r:.100}.")
    return parsed


def crop_image_file(data: bytes, region: Region) -> bytes:
    """Returns the part of `region` that lies in an image file, as a BMP file.

    Raises:
      ImageDecodeError: the image cannot be decoded, or no part of `region` is in it.
    """
    image = decode_image(data, _MIN_DECODED_SIDE)
    width, height = get_full_size(image)
    left = max(region.x, 0)
    top = max(region.y, 0)
    right = min(region.x + region.width, width)
    bottom = min(region.y + region.height, height)
    if left >= right or top >= bottom:
        raise ImageDecodeError(
            f"the region {','.join(map(str, region))} is outside the image, which has {width} x "
            f"{height} pixels"
        )
    scale = min(image.width / width, image.height / height)
    box = (
        math.floor(scale * left),
        math.floor(scale * top),
        math.ceil(scale * right),
        math.ceil(scale * bottom),
    )
    buffer = io.BytesIO()
    image.crop(box).save(buffer, "BMP")
    return buffer.getvalue()


class CroppedSource(Subset):
    """The same `region` of each image of `parent`. Its fingerprint includes the region."""

    def __init__(self, parent: Source, region: Region):
        super().__init__(parent, np.arange(len(parent)))
        self._region = region

    def __getitem__(self, index: int) -> Record:
        record = super().__getitem__(index)
        return record._replace(data=crop_image_file(record.data, self._region))

    def get_fingerprint_inputs(self) -> Iterable[object]:
        return self._parent.fingerprint, tuple(self._region)
