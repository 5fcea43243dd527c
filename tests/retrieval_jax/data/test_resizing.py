"""Resizing, center crops and random crops."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from retrieval_jax.data.augmentation import compute_min_side, sample_crop_box
from retrieval_jax.data.images import preprocess_image, resize_image
from retrieval_jax.data.preprocessing import Preprocessing
from tests.examples import compute_absolute_difference, make_test_image


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(1, 300), st.integers(1, 300), st.integers(1, 128))
def test_a_resized_random_crop_is_within_one_level_of_pillow(seed, width, height, size):
    left, top, right, bottom = sample_crop_box(np.random.default_rng(seed), width, height, 0.08)
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height
    crop = make_test_image(width, height, seed).crop((left, top, right, bottom))
    expected = crop.resize((size, size), Image.BILINEAR)
    assert compute_absolute_difference(resize_image(crop, size, size), expected).max() <= 1


def test_bicubic_resizing_is_within_one_level_of_pillow():
    image = make_test_image(90, 90)
    pixels = resize_image(image, 50, 50, interpolation="bicubic")
    assert compute_absolute_difference(pixels, image.resize((50, 50), Image.BICUBIC)).max() <= 1


def test_the_pillow_fallback_matches_the_simd_resizer(monkeypatch):
    image = make_test_image()
    preprocessing = Preprocessing(40, 0.875, interpolation="bicubic")
    expected = preprocess_image(image, preprocessing)
    monkeypatch.setattr("retrieval_jax.data.images._HAS_SIMD_RESIZER", False)
    assert compute_absolute_difference(preprocess_image(image, preprocessing), expected).max() <= 1


def test_preprocessing_takes_a_center_crop():
    image = make_test_image(120, 80)
    pixels = preprocess_image(image, Preprocessing(60, crop_fraction=0.75))
    assert compute_absolute_difference(pixels, image.crop((30, 10, 90, 70))).max() == 0


def test_preprocessing_without_a_crop_fraction_resizes_the_whole_image():
    image = make_test_image(120, 80)
    pixels = preprocess_image(image, Preprocessing(60, crop_fraction=None))
    assert compute_absolute_difference(pixels, image.resize((60, 60), Image.BILINEAR)).max() <= 1


def test_random_crops_cover_the_allowed_areas_and_aspect_ratios():
    rng = np.random.default_rng(0)
    side = compute_min_side(100, min_area=0.2)
    boxes = np.array([sample_crop_box(rng, side, side, min_area=0.2) for _ in range(4000)])
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    areas = widths * heights / side**2
    assert np.quantile(areas, [0, 1]) == pytest.approx([0.2, 1], abs=0.02)
    assert np.quantile(widths / heights, [0, 0.5, 1]) == pytest.approx([0.75, 1, 1.33], abs=0.02)
    assert min(widths.min(), heights.min()) >= 100


def test_a_random_crop_falls_back_to_the_center_if_no_box_fits():
    assert sample_crop_box(np.random.default_rng(0), 3000, 30, 0.5) == (1480, 0, 1520, 30)
