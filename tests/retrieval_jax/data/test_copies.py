import io
import math
from unittest import mock

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageFont

from retrieval_jax.data.copies import descriptor_index, grouping
from retrieval_jax.data.decode_errors import DecodeErrorTracker
from retrieval_jax.data.readers.in_memory import InMemorySource
from tests.examples import encode_image, make_test_image

ANIMATION_FORMATS = ["GIF", "PNG", "WEBP", "TIFF"]


def find_groups(files, decode_errors=None):
    """Returns the sorted ids of each group that has more than one image."""
    decode_errors = decode_errors or DecodeErrorTracker("files", math.inf)
    numbers = grouping.group_copies(InMemorySource.from_bytes(files), decode_errors)
    groups = [
        sorted(image_id for image_id in numbers if numbers[image_id] == number)
        for number in set(numbers.values())
    ]
    return sorted(group for group in groups if len(group) > 1)


def add_text(image, text, color="black", font_size=20):
    image = image.copy()
    ImageDraw.Draw(image).text((20, 60), text, fill=color, font=ImageFont.load_default(font_size))
    return image


def make_receipt(amount, color="black", size=(200, 160)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).rectangle((0, 0, size[0], 30), fill=(20, 70, 160))
    return add_text(image, f"Paid to Bakery\n{amount} EUR", color)


def make_shirt(color, logo_color=None):
    image = Image.new("RGB", (160, 160), "white")
    draw = ImageDraw.Draw(image)
    draw.polygon([(10, 50), (50, 20), (110, 20), (150, 50), (115, 150), (45, 150)], fill=color)
    draw.ellipse((90, 50, 102, 62), fill=logo_color or color)
    return image


def encode_small_copy(image, scale=0.7):
    size = (round(scale * image.width), round(scale * image.height))
    return encode_image(image.resize(size), "JPEG", quality=75)


def encode_animation(frames, image_format):
    return encode_image(frames[0], image_format, save_all=True, append_images=frames[1:])


def test_all_orientations_are_grouped_also_after_resizing_and_compression():
    image = make_test_image(192, 128)
    files = {"original": encode_image(image)}
    for index, orientation in enumerate(Image.Transpose):
        oriented_image = image.transpose(orientation)
        files[orientation.name] = encode_image(oriented_image)
        files[f"{orientation.name} resized"] = encode_small_copy(oriented_image, 0.4 + index / 8)
    other_file = encode_image(make_test_image(192, 128, seed=1))
    assert find_groups(files | {"other": other_file}) == [sorted(files)]


def test_stretched_blurred_and_color_quantized_copies_are_grouped():
    image = make_test_image(192, 128)
    files = {
        "original": encode_image(image),
        "stretched": encode_image(image.resize((112, 112))),
        "upscaled thumbnail": encode_image(image.resize((128, 85)).resize((190, 127))),
        "quantized": encode_image(image, "GIF"),
    }
    for name in list(files)[1:]:
        assert find_groups({"a": files["original"], "b": files[name]}) == [["a", "b"]], name


def test_a_small_copy_of_a_textured_image_is_found_among_smooth_images():
    rng = np.random.default_rng(0)
    texture = Image.fromarray(rng.integers(0, 256, (128, 128), np.uint8)).convert("RGB")
    image = Image.blend(make_test_image(128, 128), texture, 0.7)
    files = {f"{seed}": encode_image(make_test_image(seed=seed)) for seed in range(1, 30)}
    files |= {"a": encode_image(image), "a copy": encode_small_copy(image, 0.3)}
    assert find_groups(files) == [["a", "a copy"]]


DIFFERENT_PRODUCTS = {
    "digit of a receipt": (make_receipt("12.43"), make_receipt("12.48")),
    "digit of a pack": [
        add_text(make_test_image(192, 128), f"{volume} ml", "white") for volume in (500, 600)
    ],
    "navy and black": (make_shirt((16, 18, 36)), make_shirt((20, 20, 20))),
    "equal luma": (make_shirt((200, 60, 60)), make_shirt((40, 140, 60))),
    "logo of equal luma": (make_shirt("gray", (200, 60, 60)), make_shirt("gray", (40, 140, 60))),
    "text of equal luma": (make_receipt("1", (200, 60, 60)), make_receipt("1", (40, 140, 60))),
}


@pytest.mark.parametrize("difference", DIFFERENT_PRODUCTS)
def test_different_products_are_grouped_only_with_their_own_copies(difference):
    first, second = DIFFERENT_PRODUCTS[difference]
    files = {
        "a": encode_image(first),
        "a copy": encode_small_copy(first),
        "b": encode_image(second),
        "b copy": encode_small_copy(second.transpose(Image.Transpose.ROTATE_90)),
    }
    assert find_groups(files) == [["a", "a copy"], ["b", "b copy"]]
    assert find_groups({name: files[name] for name in ("a", "b copy")}) == []


def test_a_faint_digit_separates_lossless_files():
    files = {amount: encode_image(make_receipt(amount, (225, 225, 225))) for amount in ("3", "8")}
    assert find_groups(files) == []


def test_a_digit_separates_images_above_the_compared_size():
    first, second = (make_receipt(amount, size=(2400, 2000)) for amount in ("3", "8"))
    files = {
        "a": encode_image(first, "JPEG"),
        "a copy": encode_small_copy(first, 0.5),
        "b": encode_image(second, "JPEG"),
    }
    assert find_groups(files) == [["a", "a copy"]]


def test_a_thumbnail_that_matches_two_products_does_not_merge_them():
    first, second = DIFFERENT_PRODUCTS["digit of a receipt"]
    files = {"a": encode_image(first), "b": encode_image(second)}
    thumbnail = encode_image(first.resize((25, 20)))
    for name, data in files.items():
        assert find_groups({name: data, "thumbnail": thumbnail}) == [[name, "thumbnail"]]
    assert find_groups(files | {"thumbnail": thumbnail}) in ([], [["a", "thumbnail"]])


def test_a_sequence_of_similar_colors_is_not_one_group():
    files = {f"{level}": encode_image(make_shirt((level,) * 3)) for level in range(20, 60, 2)}
    for group in find_groups(files):
        assert int(group[-1]) - int(group[0]) <= 8


@pytest.mark.parametrize("image_format", ANIMATION_FORMATS)
def test_every_frame_is_compared(image_format):
    frames = [make_receipt(amount) for amount in ("1.00", "2.00", "3.00")]
    copied_frames = [frame.transpose(Image.Transpose.ROTATE_270) for frame in frames]
    files = {
        "animation": encode_animation(frames, image_format),
        "copy": encode_animation([frame.resize((120, 150)) for frame in copied_frames], "PNG"),
        "other last frame": encode_animation([*frames[:2], make_receipt("8.00")], image_format),
        "other order": encode_animation([frames[0], frames[2], frames[1]], image_format),
        "shorter": encode_animation(frames[:2], image_format),
        "still": encode_image(frames[0], image_format),
    }
    assert find_groups(files) == [["animation", "copy"]]


def test_white_logos_on_a_transparent_background_are_compared_by_their_alpha():
    background = Image.new("RGBA", (120, 120), (255, 255, 255, 0))
    first, second = (add_text(background, text, "white") for text in ("ACME", "OTHER"))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = {
        "a": encode_image(first),
        "a copy": encode_image(first.resize((90, 90)), exif=exif),
        "b": encode_image(second),
    }
    assert find_groups(files) == [["a", "a copy"]]


def test_a_corrupt_later_frame_makes_a_file_unreadable():
    animation = encode_animation([make_test_image(seed=seed) for seed in range(3)], "PNG")
    truncated = animation[:-2000]
    Image.open(io.BytesIO(truncated)).load()
    decode_errors = DecodeErrorTracker("files", math.inf)
    assert find_groups({"whole": animation, "truncated": truncated}, decode_errors) == []
    assert list(decode_errors.reasons) == ["truncated"]


def test_screenshots_of_one_layout_take_a_linear_number_of_comparisons(monkeypatch):
    monkeypatch.setattr(descriptor_index, "_BUFFER_SIZE", 16)
    receipts = [make_receipt(f"{number:03}") for number in range(60)]
    files = {f"{number}": encode_image(receipt) for number, receipt in enumerate(receipts)}
    files |= {f"{number} copy": encode_small_copy(receipts[number]) for number in (7, 31, 59)}
    with mock.patch.object(grouping, "compute_mismatch", wraps=grouping.compute_mismatch) as spy:
        assert find_groups(files) == [["31", "31 copy"], ["59", "59 copy"], ["7", "7 copy"]]
    assert spy.call_count <= 3 * len(files)


def test_identical_files_are_grouped_without_a_comparison():
    files = dict.fromkeys(map(str, range(50)), encode_image(make_test_image()))
    with mock.patch.object(grouping, "compute_mismatch") as spy:
        assert find_groups(files) == [sorted(files)]
    spy.assert_not_called()


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (300, 2)])
def test_degenerate_sizes_are_compared(size):
    image = Image.new("RGB", size, "red")
    files = {
        "a": encode_image(image),
        "a copy": encode_image(image, "BMP"),
        "b": encode_image(Image.new("RGB", size, "blue")),
    }
    assert find_groups(files) == [["a", "a copy"]]
