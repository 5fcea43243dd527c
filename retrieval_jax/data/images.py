"""The image decoder and resizer that training, packing, embedding and serving all use.

Pillow decodes most files, because its overhead per file is a tenth of that of libvips. libvips
decodes those that Pillow reads incorrectly, with too much memory or not at all: 16-bit TIFFs, large
images, and files with unusual metadata.
"""

import contextlib
import importlib
import importlib.util
import io
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from retrieval_jax.data.color import convert_to_srgb, flatten_alpha, scale_gray16_to_8_bits
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.image_formats import IMAGE_FORMATS, detect_image_format
from retrieval_jax.data.preprocessing import Preprocessing

MAX_PIXELS = 250_000_000  # Phones have sensors of 200 million pixels.
_LARGE_PIXEL_COUNT = 2**22  # A larger image is downscaled during decoding, if `min_side` allows.
# An encoder needs a short side of a few hundred pixels, so an image with this one is downscaled.
_MIN_DOWNSCALED_SIDE = 2048
_PREVIEW_JPEG_QUALITY = 85
_TIFF_PHOTOMETRIC_YCBCR = 6
_FULL_SIZE_KEY = "full_size"
_VIPS_ICC_FIELD = "icc-profile-data"
_TRANSPOSES_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# cykooz.resizer has no wheel for Linux on Arm.
_HAS_SIMD_RESIZER = bool(importlib.util.find_spec("cykooz_resizer"))
if _HAS_SIMD_RESIZER:
    import cykooz_resizer as simd

    _SIMD_FILTERS = {
        "bilinear": simd.ResizeAlg.convolution(simd.FilterType.bilinear),
        "bicubic": simd.ResizeAlg.convolution(simd.FilterType.catmull_rom),
    }


class _DecodedImage(NamedTuple):
    """Opaque pixels in the file's color space, and the metadata that must be applied to them."""

    image: Image.Image
    exif_orientation: Any
    icc_profile: bytes | None
    full_size: tuple[int, int]  # Before any downscaling or rotation.


def decode_image(
    data: bytes, min_side: int | None = None, apply_icc_profile: bool = True
) -> Image.Image:
    """Decodes the first frame to upright 8-bit sRGB, with transparency composited onto white.

    Args:
      data: the contents of an image file.
      min_side: if given, a JPEG or a large image may be downscaled during decoding, which is much
        faster, as long as both sides keep at least this many pixels.
      apply_icc_profile: if False, an embedded color profile is ignored.

    Raises:
      ImageDecodeError: the file is corrupt, unsupported, or has more than MAX_PIXELS pixels.
    """
    format_name = detect_image_format(data)
    if not format_name:
        raise ImageDecodeError("not an image in a known format")
    error_messages = []
    for decoder in (_decode_with_pillow, _decode_with_vips):
        try:
            decoded = decoder(format_name, data, min_side)
            if decoded:
                return _apply_metadata(decoded, apply_icc_profile)
        except (MemoryError, ImageDecodeError):
            raise
        except Exception as error:  # The decoders raise many exception types on corrupt files.
            error_messages.append(" ".join(str(error).split()) or type(error).__name__)
    raise ImageDecodeError(error_messages[0])


def get_full_size(image: Image.Image) -> tuple[int, int]:
    """Returns the width and height that a result of `decode_image` has without downscaling."""
    width, height = image.info[_FULL_SIZE_KEY]
    return width, height


def resize_image(
    image: Image.Image,
    width: int,
    height: int,
    crop_fraction: float | None = None,
    interpolation: str = "bilinear",
) -> np.ndarray:
    """Resizes an RGB image to uint8 [height, width, 3], with the same antialiasing as Pillow.

    With `crop_fraction`, it first takes a center crop that has the target's aspect ratio, and that
    fraction of the largest size that fits in the image.
    """
    crop_width = float(image.width)
    crop_height = float(image.height)
    if crop_fraction:
        aspect_ratio = width / height
        crop_width = crop_fraction * min(image.width, image.height * aspect_ratio)
        crop_height = crop_fraction * min(image.height, image.width / aspect_ratio)
    left = (image.width - crop_width) / 2
    top = (image.height - crop_height) / 2
    if not _HAS_SIMD_RESIZER:
        box = (left, top, left + crop_width, top + crop_height)
        resampling = Image.Resampling[interpolation.upper()]
        return np.asarray(image.resize((width, height), resampling, box))
    source = simd.ImageData(image.width, image.height, simd.PixelType.U8x3, image.tobytes())
    target = simd.ImageData(width, height, simd.PixelType.U8x3)
    crop_box = simd.CropBox(left, top, crop_width, crop_height) if crop_fraction else None
    options = simd.ResizeOptions(_SIMD_FILTERS[interpolation], use_alpha=False, crop_box=crop_box)
    simd.Resizer().resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, 3)


def preprocess_image(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """Crops and resizes an image to uint8 [height, width, 3], in one of `preprocessing.shapes`."""
    height, width = preprocessing.select_shape(image.width, image.height)
    return resize_image(
        image, width, height, preprocessing.crop_fraction, preprocessing.interpolation
    )


def encode_preview(data: bytes, max_side: int) -> bytes:
    """Converts an image file to an uncropped JPEG file of at most `max_side` pixels per side."""
    image = decode_image(data, max_side)
    image.thumbnail((max_side, max_side))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_PREVIEW_JPEG_QUALITY)
    return buffer.getvalue()


def estimate_decoding_cost(data: bytes) -> tuple[bool, int]:
    """Estimates the memory that decoding takes, from the file's header.

    Returns:
      is_large: whether decoding may take more than a few tens of megabytes.
      pixel_count: the size of the decoded image, or 0 if it is downscaled during decoding.
    """
    format_name = detect_image_format(data)
    if format_name is None:
        return False, 0
    try:
        image = open_with_pillow(format_name, data)
    except Exception:  # libvips may still decode it.
        return True, 0
    pixel_count = image.width * image.height
    has_large_sides = min(image.size) >= _MIN_DOWNSCALED_SIDE
    max_pixel_count = _LARGE_PIXEL_COUNT
    if format_name == "JPEG" and not image.info.get("progressive") and has_large_sides:
        max_pixel_count *= 16  # A baseline JPEG is downscaled one scanline at a time.
    supports_downscaling = format_name == "JPEG" or _is_vips_required(format_name, image)
    is_downscaled = supports_downscaling and has_large_sides
    return pixel_count > max_pixel_count, 0 if is_downscaled else pixel_count


def _apply_metadata(decoded: _DecodedImage, apply_icc_profile: bool) -> Image.Image:
    image = convert_to_srgb(decoded.image, decoded.icc_profile if apply_icc_profile else None)
    if decoded.exif_orientation in _TRANSPOSES_BY_EXIF_ORIENTATION:
        image = image.transpose(_TRANSPOSES_BY_EXIF_ORIENTATION[decoded.exif_orientation])
    swaps_axes = decoded.exif_orientation in (5, 6, 7, 8)
    image.info[_FULL_SIZE_KEY] = decoded.full_size[::-1] if swaps_axes else decoded.full_size
    return image


def open_with_pillow(format_name: str, data: bytes) -> Any:
    """Parses the header of a file whose format is `format_name`, and decodes no pixels."""
    # `Image.open` would apply a pixel limit that can be configured only for the whole process.
    module_name, _, class_name = IMAGE_FORMATS[format_name].pillow_class.rpartition(".")
    image_class = getattr(importlib.import_module(module_name), class_name)
    return image_class(io.BytesIO(data))


def _decode_with_pillow(
    format_name: str, data: bytes, min_side: int | None
) -> _DecodedImage | None:
    """Returns None for a file that libvips must decode."""
    image = open_with_pillow(format_name, data)
    check_pixel_count(image.width, image.height)
    full_size = image.size
    if format_name == "JPEG":
        image.draft(None, (min_side, min_side) if min_side else None)
    elif _is_vips_required(format_name, image):
        return None
    image.decodermaxblock = len(data)  # A single read is faster than several.
    image.load()
    icc_profile = image.info.get("icc_profile")
    exif_orientation = None
    with contextlib.suppress(Exception):  # Unreadable EXIF data does not invalidate the pixels.
        exif_orientation = image.getexif().get(ExifTags.Base.Orientation)
    if image.mode.startswith("I"):
        image = scale_gray16_to_8_bits(image)
    return _DecodedImage(flatten_alpha(image), exif_orientation, icc_profile, full_size)


def _is_vips_required(format_name: str, image: Any) -> bool:
    """Returns whether an opened file should be decoded by libvips instead of Pillow."""
    if not IMAGE_FORMATS[format_name].vips_loader:
        return False
    if image.format == "TIFF":
        tags = {ExifTags.TAGS.get(tag): value for tag, value in image.tag_v2.items()}
        if not set(tags.get("BitsPerSample", [1])) <= {1, 8}:
            return True
        if set(tags.get("SampleFormat", [1])) != {1}:  # 1 means unsigned integers.
            return True
        # The libvips wheel does not have these codecs, and it treats YCbCr as RGB.
        if image.info["compression"] in ("lzma", "zstd"):
            return False
        if tags.get("PhotometricInterpretation") == _TIFF_PHOTOMETRIC_YCBCR:
            return False
    return bool(image.width * image.height > _LARGE_PIXEL_COUNT)


def _decode_with_vips(format_name: str, data: bytes, min_side: int | None) -> _DecodedImage | None:
    """Decodes as a stream, so that memory is proportional to the size of the result.

    Returns None for a format that libvips is not used for.
    """
    loader_name = IMAGE_FORMATS[format_name].vips_loader
    if not loader_name:
        return None
    import pyvips

    original = getattr(pyvips.Image, loader_name)(data, access="sequential", fail_on="error")
    try:
        check_pixel_count(original.width, original.height)
        pipeline = _convert_vips_to_8_bits(original)
        if min_side:
            factor = _compute_downscale_factor(original.width, original.height, min_side)
            pipeline = pipeline.shrink(factor, factor)
        mode = "CMYK" if original.interpretation == "cmyk" else "RGB"
        pixels = pipeline.write_to_memory()
        exif_orientation = _get_vips_field(original, "orientation")
        icc_profile = _get_vips_field(original, _VIPS_ICC_FIELD)
        image = Image.frombytes(mode, (pipeline.width, pipeline.height), pixels)
        if original.bands < 3 and icc_profile:  # A grayscale profile applies only to mode L.
            image = image.convert("L")
        return _DecodedImage(
            image, exif_orientation, icc_profile, (original.width, original.height)
        )
    finally:
        # The operation cache would retain the file, and all pixels of an interlaced one.
        cache_size = pyvips.cache_get_max()
        pyvips.cache_set_max(0)
        pyvips.cache_set_max(cache_size)


def _convert_vips_to_8_bits(image: Any) -> Any:
    """Converts a libvips image to opaque 8-bit RGB. A CMYK image stays CMYK."""
    if image.format not in ("uchar", "ushort") and image.interpretation != "labs":
        raise ImageDecodeError(
            "its 32-bit or signed values have no defined range; save it with 8 or 16 bits"
        )
    if image.interpretation == "cmyk":  # `colourspace` would assume an ICC profile.
        return image[:4].cast("uchar", shift=True)
    image = image.colourspace("srgb")
    if image.bands > 4:
        image = image[:4]
    return image.flatten(background=255) if image.hasalpha() else image


def _compute_downscale_factor(width: int, height: int, min_side: int) -> int:
    target_factor = math.ceil(math.sqrt(width * height / _LARGE_PIXEL_COUNT))
    max_factor = min(width, height) // min_side
    return max(1, min(target_factor, max_factor))


def _get_vips_field(image: Any, name: str) -> Any:
    return image.get(name) if image.get_typeof(name) else None


def check_pixel_count(width: int, height: int) -> None:
    """Raises ImageDecodeError if an image has more than MAX_PIXELS pixels."""
    if width * height > MAX_PIXELS:
        raise ImageDecodeError(f"it has more than {MAX_PIXELS:,} pixels")
