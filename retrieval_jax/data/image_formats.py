"""The allowed image formats, and their detection from a file's first bytes."""

import importlib.util
import re
from typing import NamedTuple

SIGNATURE_BYTES = 32
IS_HEIC_AVAILABLE = bool(importlib.util.find_spec("pillow_heif"))


class ImageFormat(NamedTuple):
    """An image format and its decoders.

    Attributes:
      signature: a regular expression that matches the start of a file.
      pillow_class: the import path of Pillow's `ImageFile` subclass.
      vips_loader: the name of the libvips operation, or None if libvips is not used.
    """

    signature: bytes
    pillow_class: str
    vips_loader: str | None = None


# This is an allowlist: both libraries support more formats, and start other programs for some.
IMAGE_FORMATS = {
    "JPEG": ImageFormat(rb"\xff\xd8\xff", "PIL.JpegImagePlugin.JpegImageFile", "jpegload_buffer"),
    "PNG": ImageFormat(rb"\x89PNG\r\n", "PIL.PngImagePlugin.PngImageFile", "pngload_buffer"),
    "WebP": ImageFormat(rb"RIFF....WEBP", "PIL.WebPImagePlugin.WebPImageFile", "webpload_buffer"),
    "GIF": ImageFormat(rb"GIF8[79]a", "PIL.GifImagePlugin.GifImageFile", "gifload_buffer"),
    "TIFF": ImageFormat(
        rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin.TiffImageFile", "tiffload_buffer"
    ),
    "BMP": ImageFormat(rb"BM.{12}.\0\0\0", "PIL.BmpImagePlugin.BmpImageFile"),
    "PPM": ImageFormat(rb"P[1-6]\s+[\d#]", "PIL.PpmImagePlugin.PpmImageFile"),
    "AVIF": ImageFormat(rb"....ftyp(....)*avi[fs]", "PIL.AvifImagePlugin.AvifImageFile"),
    "HEIC": ImageFormat(rb"....ftyp(he[iv][cxms]|m[is]f1)", "pillow_heif.HeifImageFile"),
    "JPEG 2000": ImageFormat(
        rb"\0\0\0\x0cjP  |\xffO\xffQ", "PIL.Jpeg2KImagePlugin.Jpeg2KImageFile"
    ),
}
_SIGNATURE_PATTERNS = {
    name: re.compile(image_format.signature, re.DOTALL)
    for name, image_format in IMAGE_FORMATS.items()
}


def detect_image_format(data: bytes) -> str | None:
    """Returns the key in IMAGE_FORMATS whose signature matches `data`, or None."""
    prefix = data[:SIGNATURE_BYTES]
    for name, pattern in _SIGNATURE_PATTERNS.items():
        if pattern.match(prefix):
            return name
    return None
