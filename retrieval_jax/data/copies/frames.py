"""Decodes everything that an image file shows: each frame or page, and its transparency."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from retrieval_jax.data.color import convert_to_srgb, flatten_alpha, scale_gray16_to_8_bits
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.image_formats import detect_image_format
from retrieval_jax.data.images import check_pixel_count, decode_image, open_with_pillow


class Frame(NamedTuple):
    """One frame of an animation, one page of a document, or a still image.

    Attributes:
      image: upright sRGB pixels, with transparency composited onto white.
      alpha: the alpha channel in mode L, or None if the frame is opaque.
    """

    image: Image.Image
    alpha: Image.Image | None


class ImageHeader(NamedTuple):
    """The size of the first frame and the number of frames. Both are 0 if they are unknown."""

    pixel_count: int
    frame_count: int


def read_header(data: bytes) -> ImageHeader:
    """Parses the header of the image file `data`, without decoding pixels."""
    file = _open_file(data)
    try:
        return ImageHeader(file.width * file.height, getattr(file, "n_frames", 1))
    except Exception:  # `file` is None, or the header of a later frame is corrupt.
        return ImageHeader(0, 0)


def iterate_frames(data: bytes, min_side: int, include_alpha: bool) -> Iterator[Frame]:
    """Yields the frames of the image file `data`, and holds only one in memory.

    Args:
      data: the contents of an image file.
      min_side: a still image may be downscaled during decoding, as in `decode_image`.
      include_alpha: if False, `alpha` is None, which saves a second decoding of a still image.

    Raises:
      ImageDecodeError: a frame is corrupt, unsupported or too large.
    """
    file = _open_file(data)
    try:
        frame_count = getattr(file, "n_frames", 1)
        for frame_index in range(frame_count):
            if frame_count == 1:
                image = decode_image(data, min_side)
            else:
                file.seek(frame_index)
                image = _decode_current_frame(file)
            has_alpha = include_alpha and file is not None and file.has_transparency_data
            yield Frame(image, _decode_alpha(file) if has_alpha else None)
    except (MemoryError, ImageDecodeError):
        raise
    except Exception as error:  # The decoders raise many exception types on corrupt files.
        raise ImageDecodeError(f"one of its frames cannot be decoded: {error}") from error


def _open_file(data: bytes) -> Any:
    """Returns Pillow's file object, or None if Pillow cannot parse the header."""
    format_name = detect_image_format(data)
    try:
        return open_with_pillow(format_name, data) if format_name else None
    except Exception:  # libvips may still decode the first frame.
        return None


def _decode_current_frame(file: Any) -> Image.Image:
    check_pixel_count(file.width, file.height)
    if file.mode in ("I", "F"):  # Conversion would clip them, and make different pages equal.
        raise ImageDecodeError(
            "its 32-bit or signed values have no defined range; save it with 8 or 16 bits"
        )
    image = _load_upright(file)
    if image.mode.startswith("I"):
        image = scale_gray16_to_8_bits(image)
    return convert_to_srgb(flatten_alpha(image), file.info.get("icc_profile"))


def _decode_alpha(file: Any) -> Image.Image | None:
    alpha = _load_upright(file).convert("RGBA").getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha


def _load_upright(file: Any) -> Image.Image:
    """Returns a copy of the current frame, with its EXIF orientation applied."""
    image: Image.Image = file.copy()
    with contextlib.suppress(Exception):  # Unreadable EXIF data does not invalidate the pixels.
        ImageOps.exif_transpose(image, in_place=True)
    return image
