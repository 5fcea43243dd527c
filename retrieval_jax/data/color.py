"""Converts decoded images to opaque 8-bit sRGB."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

_MODES_BY_COLOR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def scale_gray16_to_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grayscale, which Pillow would clip. The transparent value becomes white."""
    pixels_16_bit = np.asarray(image)
    pixels = (pixels_16_bit >> 8).clip(0, 255).astype(np.uint8)
    pixels[pixels_16_bit == image.info.get("transparency", -1)] = 255
    return Image.fromarray(pixels)


def flatten_alpha(image: Image.Image) -> Image.Image:
    """Composites an image that has transparency onto white."""
    if not image.has_transparency_data:
        return image
    background = Image.new("RGBA", image.size, "white")
    opaque_image = Image.alpha_composite(background, image.convert("RGBA"))
    return opaque_image.convert("L") if image.mode in ("L", "LA") else opaque_image


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Returns `image` in mode RGB, transformed from `icc_profile` if that is valid for it."""
    transform = _build_srgb_transform(icc_profile, image.mode) if icc_profile else None
    if transform:
        return transform.apply(image.convert(transform.input_mode))
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns None for a profile that is unreadable, is not for images in `mode`, or is sRGB."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        profile_mode = _MODES_BY_COLOR_SPACE[profile.profile.xcolor_space]
        transform = ImageCms.buildTransform(
            profile, ImageCms.createProfile("sRGB"), profile_mode, "RGB"
        )
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
    expected_mode = mode if mode in ("L", "CMYK") else "RGB"
    # Most cameras embed an sRGB profile, whose transform would take as long as decoding does.
    if profile_mode != expected_mode or _is_identity_transform(transform, profile_mode):
        return None
    return transform


def _is_identity_transform(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    """Returns whether `transform` changes no color of a 6 x 6 x 6 grid by more than one level."""
    color_grid = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T * 51
    colors = Image.fromarray(color_grid).convert(mode)
    difference = np.asarray(transform.apply(colors), int) - np.asarray(colors.convert("RGB"))
    return bool(np.abs(difference).max() <= 1)
