"""Images are converted to sRGB, except for galleries that were built without that conversion."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

import compat_jax
import retrieval_jax as rj
from retrieval_jax.data.images import decode_image
from tests.examples import compute_absolute_difference, encode_image, make_test_image
from tests.legacy_galleries import downgrade_to_version_3

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The same profile with the red and blue primaries swapped, so a file's channels are BGR.
BGR_PROFILE = (
    SRGB_PROFILE.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
)


def encode_as_bgr(image, image_format="PNG"):
    bgr_image = Image.fromarray(np.asarray(image)[..., ::-1])
    return encode_image(bgr_image, image_format, icc_profile=BGR_PROFILE, lossless=True)


def make_linear_gray_profile():
    header = bytearray(SRGB_PROFILE[:128])
    header[16:20] = b"GRAY"
    tag = b"curv" + struct.pack(">4xIH2x", 1, 256)  # A gamma of 1.
    body = struct.pack(">I4sII", 1, b"kTRC", 144, len(tag)) + tag
    return struct.pack(">I", 128 + len(body)) + bytes(header[4:]) + body


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("large_pixel_count", [2**22, 1], ids=["pillow", "libvips"])
def test_an_image_is_converted_from_its_profile(image_format, large_pixel_count, monkeypatch):
    monkeypatch.setattr("retrieval_jax.data.images._LARGE_PIXEL_COUNT", large_pixel_count)
    expected = make_test_image()
    decoded = decode_image(encode_as_bgr(expected, image_format))
    assert compute_absolute_difference(decoded, expected).max() <= 1


def test_a_grayscale_profile_is_applied():
    data = encode_image(Image.new("L", (8, 8), 55), icc_profile=make_linear_gray_profile())
    assert decode_image(data).getpixel((0, 0)) == pytest.approx((128, 128, 128), abs=1)


@pytest.mark.parametrize(
    "profile",
    [SRGB_PROFILE, SRGB_PROFILE[:200], b"corrupt", make_linear_gray_profile()],
    ids=["srgb", "truncated", "corrupt", "grayscale"],
)
def test_an_srgb_unreadable_or_mismatched_profile_changes_no_pixel(profile):
    expected = make_test_image()
    decoded = decode_image(encode_image(expected, icc_profile=profile))
    assert compute_absolute_difference(decoded, expected).max() == 0


def test_a_legacy_gallery_ignores_profiles_until_it_is_refreshed(
    shapes_directory, trained_workdir, tmp_path
):
    gallery_path = tmp_path / "gallery"
    red_query = encode_as_bgr(Image.open(shapes_directory / "red/03.png"))

    def get_top_label(*model):
        return rj.Gallery(gallery_path).search(red_query, *model)[0][0].label

    rj.index(shapes_directory, gallery_path, trained_workdir)
    assert get_top_label() == "red"

    downgrade_to_version_3(gallery_path)
    assert get_top_label() == "blue"
    assert get_top_label(trained_workdir) == "blue"

    rj.Gallery(gallery_path).export(tmp_path / "items.parquet")
    reimported = rj.index(tmp_path / "items.parquet", tmp_path / "reimported", trained_workdir)
    assert reimported.search(red_query)[0][0].label == "blue"

    new_model = rj.multi_scale(rj.load_encoder(trained_workdir), [1, 2])
    compat_jax.run_refresh(gallery_path, new_model, force=True)
    compat_jax.finish(gallery_path)
    assert get_top_label() == "red"
