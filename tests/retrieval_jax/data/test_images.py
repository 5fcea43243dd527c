"""Decoding: orientation, color modes, metadata, corrupt files and memory limits."""

import io
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
import pyvips
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

import retrieval_jax as rj
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.images import decode_image, preprocess_image
from retrieval_jax.data.preprocessing import Preprocessing
from tests.examples import compute_absolute_difference, encode_image, make_test_image, run_python

# How a camera stores the pixels of an upright image, by EXIF orientation.
SENSOR_TRANSFORMS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}
INVALID_EXIF = b"Exif\0\0not a TIFF header"
TRUNCATED_PUBLIC_FILE = "pillow-formats/ultrahdr.jpg"  # It ends where its pixel data would begin.


def encode_with_orientation(image, orientation, image_format, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored_image = Image.fromarray(SENSOR_TRANSFORMS[orientation](np.asarray(image)))
    return encode_image(stored_image, image_format, exif=exif.tobytes(), **options)


def encode_gray_tiff(pixel_data, bits, photometric, size):
    tags = {
        ExifTags.Base.ImageWidth: size[0],
        ExifTags.Base.ImageLength: size[1],
        ExifTags.Base.BitsPerSample: bits,
        ExifTags.Base.Compression: 1,
        ExifTags.Base.PhotometricInterpretation: photometric,
        ExifTags.Base.StripOffsets: 8,
        ExifTags.Base.StripByteCounts: len(pixel_data),
    }
    header = b"II*\0" + struct.pack("<I", 8 + len(pixel_data))
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return header + pixel_data + struct.pack("<H", len(tags)) + entries + bytes(4)


def encode_constant_png(width, height, bit_depth, color_type, row):
    """Encodes a huge image in milliseconds, by repeating one independently compressed row."""

    def encode_chunk(name, data):
        checksum = zlib.crc32(name + data)
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", checksum)

    scanline = b"\0" + row  # Filter type 0.
    compressor = zlib.compressobj(wbits=-15)
    block = compressor.compress(scanline) + compressor.flush(zlib.Z_FULL_FLUSH)
    adler32 = 1
    for _ in range(height):
        adler32 = zlib.adler32(scanline, adler32)
    stream = b"\x78\x01" + block * height + compressor.flush() + struct.pack(">I", adler32)
    header = struct.pack(">IIBB3x", width, height, bit_depth, color_type)
    chunks = [
        encode_chunk(b"IHDR", header),
        encode_chunk(b"IDAT", stream),
        encode_chunk(b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def make_large_png_text():
    info = PngImagePlugin.PngInfo()
    info.add_text("workflow", "x" * 5_000_000, zip=True)
    return info


def decode_with_reference_libraries(path):
    """Uses Pillow's high-level conversions, and OpenCV for 16 bits."""
    image = Image.open(path)
    if image.mode.startswith("I"):
        pixels = cv2.imread(path, cv2.IMREAD_ANYDEPTH)
        is_transparent = pixels == image.info.get("transparency")
        image = Image.fromarray(np.where(is_transparent, 255, pixels // 256).astype(np.uint8))
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if profile and not image.has_transparency_data:
        image = image.convert("RGB") if image.mode == "P" else image
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


@pytest.fixture(scope="module")
def public_directory(extract_dataset):
    return extract_dataset("formats")


@pytest.mark.parametrize("orientation", SENSOR_TRANSFORMS)
@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_every_exif_orientation_is_applied(orientation, image_format):
    expected = make_test_image()
    decoded = decode_image(encode_with_orientation(expected, orientation, image_format))
    assert compute_absolute_difference(decoded, expected).max() == 0


@pytest.mark.parametrize("compression", ["tiff_lzw", "zstd"])
def test_the_orientation_of_a_large_tiff_is_applied(compression, monkeypatch):
    monkeypatch.setattr("retrieval_jax.data.images._LARGE_PIXEL_COUNT", 100)
    expected = make_test_image()
    decoded = decode_image(encode_with_orientation(expected, 6, "TIFF", compression=compression))
    assert compute_absolute_difference(decoded, expected).max() == 0


def test_the_orientation_of_a_heic_image_is_applied():
    pillow_heif.register_heif_opener()  # Only encoding needs it.
    expected = make_test_image()
    decoded = decode_image(encode_with_orientation(expected, 6, "HEIF", quality=95))
    assert compute_absolute_difference(decoded, expected).mean() < 10


def test_a_malformed_exif_tag_does_not_prevent_applying_the_orientation():
    orientation_tag = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    ascii_resolution_tag = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    header = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2)
    exif = header + orientation_tag + ascii_resolution_tag + bytes(4)
    assert decode_image(encode_image(make_test_image(96, 64), "JPEG", exif=exif)).size == (64, 96)


@pytest.mark.parametrize(
    ("image_format", "metadata"),
    [
        ("PNG", {"exif": INVALID_EXIF}),
        ("WEBP", {"exif": INVALID_EXIF}),
        ("JPEG", {"exif": INVALID_EXIF}),
        ("PNG", {"icc_profile": bytes(3_000_000)}),
        ("PNG", {"pnginfo": make_large_png_text()}),
    ],
)
def test_invalid_or_large_metadata_changes_no_pixel(image_format, metadata):
    expected = decode_image(encode_image(make_test_image(), image_format))
    decoded = decode_image(encode_image(make_test_image(), image_format, **metadata))
    assert compute_absolute_difference(decoded, expected).max() == 0


@pytest.mark.parametrize(
    ("image", "image_format", "expected_rgb"),
    [
        (Image.new("L", (8, 8), 77), "PNG", (77, 77, 77)),
        (Image.new("I;16", (8, 8), 0x8040), "PNG", (128, 128, 128)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGBA", (8, 8), (9, 9, 9, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 0, 255, 128)), "PNG", (127, 127, 255)),
        (Image.new("LA", (8, 8), (0, 255)), "PNG", (0, 0, 0)),
        (Image.new("RGB", (8, 8), (0, 200, 0)).quantize(), "GIF", (0, 200, 0)),
    ],
)
def test_other_color_modes_are_converted_to_rgb_on_white(image, image_format, expected_rgb):
    pixels = np.asarray(decode_image(encode_image(image, image_format)))
    assert pixels.shape == (8, 8, 3)
    assert compute_absolute_difference(pixels, expected_rgb).max() <= 1


@pytest.mark.parametrize(
    ("interpretation", "pixel", "expected_rgb"),
    [
        ("rgb16", [0, 0, 0xFFFF, 0x8080], (127, 127, 255)),
        ("cmyk", [0, 0xFFFF, 0xFFFF, 0], (255, 0, 0)),
    ],
)
def test_16_bit_color_tiffs_are_converted_to_rgb_on_white(interpretation, pixel, expected_rgb):
    pixels = np.full((8, 8, 4), pixel, np.uint16)
    data = pyvips.Image.new_from_array(pixels, interpretation=interpretation).tiffsave_buffer()
    assert compute_absolute_difference(decode_image(data), expected_rgb).max() <= 1


@pytest.mark.parametrize("photometric", [0, 1], ids=["white_is_zero", "black_is_zero"])
def test_a_16_bit_grayscale_tiff_is_scaled_to_8_bits(photometric):
    image = make_test_image().convert("L")
    pixels = 257 * np.asarray(image).astype("<u2")
    if photometric == 0:
        pixels = ~pixels
    decoded = decode_image(encode_gray_tiff(pixels.tobytes(), 16, photometric, image.size))
    assert compute_absolute_difference(decoded, image.convert("RGB")).max() == 0


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"<html>", id="text"),
        pytest.param(encode_image(make_test_image(), "JPEG")[:900], id="truncated_jpeg"),
        pytest.param(encode_image(make_test_image())[:900], id="truncated_png"),
        pytest.param(encode_image(make_test_image(), "EPS"), id="postscript"),
        pytest.param(encode_gray_tiff(b"\xff" * 96, 12, 1, (8, 8)), id="12_bit_tiff"),
        pytest.param(
            pyvips.Image.new_from_array(np.full((8, 8), -5, np.int8)).tiffsave_buffer(),
            id="signed_tiff",
        ),
    ],
)
def test_a_corrupt_or_unsupported_file_raises(data):
    with pytest.raises(ImageDecodeError):
        decode_image(data)


@pytest.mark.parametrize("mode", ["F", "I"])
def test_32_bit_pixels_raise(mode):
    with pytest.raises(ImageDecodeError, match="no defined range"):
        decode_image(encode_image(Image.new(mode, (8, 8), 1), "TIFF"))


def test_a_large_jpeg_is_downscaled_during_decoding_but_not_below_min_side():
    data = encode_image(make_test_image(1600, 1200), "JPEG")
    assert decode_image(data, min_side=290).size == (400, 300)
    preprocessing = Preprocessing(64, 0.875)
    expected = decode_image(data).resize((64, 64), Image.BILINEAR, box=(275, 75, 1325, 1125))
    pixels = preprocess_image(decode_image(data, preprocessing.min_side), preprocessing)
    assert compute_absolute_difference(pixels, expected).mean() < 1


def test_public_files_of_every_format_decode_to_upright_rgb(public_directory):
    source = rj.open_source(public_directory)
    data_by_id = {record.id: record.data for record in source}
    with pytest.raises(ImageDecodeError, match="truncated"):
        decode_image(data_by_id.pop(TRUNCATED_PUBLIC_FILE))
    images = {image_id: decode_image(data) for image_id, data in data_by_id.items()}
    assert len(images) > 200
    assert {image.mode for image in images.values()} == {"RGB"}
    upright = images["exif-orientation/Landscape_1.jpg"]
    for orientation in range(2, 9):
        image = images[f"exif-orientation/Landscape_{orientation}.jpg"]
        assert compute_absolute_difference(image, upright).mean() < 5
    assert len(np.unique(np.asarray(images["pngsuite/basn0g16.png"]))) > 200


def test_every_public_file_has_the_embedding_of_its_reference_decoding(
    public_directory, trained_workdir, tmp_path
):
    embedder = rj.Embedder(trained_workdir, precision="float32")
    embeddings = rj.embed(public_directory, embedder)
    assert list(embeddings.broken) == [TRUNCATED_PUBLIC_FILE]
    for index, image_id in enumerate(embeddings.ids):
        reference_image = decode_with_reference_libraries(public_directory / image_id)
        reference_image.save(tmp_path / f"{index:03d}.bmp")
    similarities = np.vecdot(embeddings.vectors, rj.embed(tmp_path, embedder).vectors)
    assert similarities.min() > 0.999, embeddings.ids[similarities.argmin()]


def test_too_many_pixels_are_rejected_from_the_header_within_a_memory_limit(tmp_path):
    path = tmp_path / "huge.png"
    path.write_bytes(
        encode_constant_png(16_000, 16_000, bit_depth=1, color_type=0, row=bytes(2000))
    )
    code = f"""
import pathlib, resource
from retrieval_jax.data.images import ImageDecodeError, decode_image
page_count = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
limit = page_count * resource.getpagesize() + 2**26
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    decode_image(pathlib.Path("{path}").read_bytes())
except ImageDecodeError as error:
    print(error)
"""
    assert "more than 250,000,000 pixels" in run_python("-c", code)


def test_a_large_transparent_png_is_decoded_in_less_memory_than_its_pixels(tmp_path):
    path = tmp_path / "large.png"
    row = bytes([200, 30, 30, 128]) * 8660
    path.write_bytes(encode_constant_png(8660, 5773, bit_depth=8, color_type=6, row=row))  # 200 MB.
    code = f"""
import pathlib, re, pyvips
from retrieval_jax.data.images import decode_image
def get_peak_kilobytes():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
initial_peak = get_peak_kilobytes()
image = decode_image(pathlib.Path("{path}").read_bytes(), 512)
print((get_peak_kilobytes() - initial_peak) // 1024, min(image.size), *image.getpixel((9, 9)))
"""
    megabytes, short_side, *rgb = map(int, run_python("-c", code).split())
    assert megabytes < 150
    assert short_side >= 512
    assert compute_absolute_difference(rgb, (227, 142, 142)).max() <= 1


def test_the_libvips_cache_is_emptied_after_decoding_and_stays_enabled():
    decode_image(encode_image(Image.new("L", (2100, 2100))), 100)
    assert pyvips.cache_get_size() == 0
    assert pyvips.cache_get_max() > 0
