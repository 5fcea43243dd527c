"""Compares each color operation, on the host and on a device, with Pillow."""

import collections
import functools

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from moco_jax.augment import device, host
from moco_jax.augment.colors import (
    BRIGHTNESS,
    CONTRAST,
    HUE,
    IDENTITY_KERNEL,
    NO_OP,
    SATURATION,
    ColorParams,
    compute_blur_kernel,
    sample_color_params,
)
from tests.examples import compute_absolute_difference, make_test_image

IMAGE = make_test_image()
IDENTITY_PARAMS = ColorParams(
    jitter_order=[NO_OP] * 4,
    jitter_amounts=[1.0, 1.0, 1.0, 0.0],
    grayscale=False,
    blur_kernel=IDENTITY_KERNEL,
    solarize=False,
)
JITTED_AUGMENT_COLORS = jax.jit(device.augment_colors)


def augment_on_host(image, params):
    return host.augment_colors(np.asarray(image), params)


def augment_on_device(image, params):
    return JITTED_AUGMENT_COLORS(np.asarray(image), ColorParams._make(map(np.asarray, params)))


for_each_implementation = pytest.mark.parametrize(
    "augment_colors", [augment_on_host, augment_on_device], ids=["host", "device"]
)


def shift_hue_with_pillow(image, shift):
    hue, saturation, value = image.convert("HSV").split()
    hue = hue.point(lambda level: (level + int(255 * shift)) % 256)
    return Image.merge("HSV", [hue, saturation, value]).convert("RGB")


def enhance_with_pillow(enhancer_class, image, factor):
    """Truncates, as Pillow did when the paper's code was written. Pillow 13.1 rounds."""
    base = np.asarray(enhancer_class(image).degenerate, np.float32)
    blended = base + np.float32(factor) * (np.asarray(image, np.float32) - base)
    return Image.fromarray(blended.clip(0, 255).astype(np.uint8))


PILLOW_JITTER_FUNCTIONS = {
    BRIGHTNESS: functools.partial(enhance_with_pillow, ImageEnhance.Brightness),
    CONTRAST: functools.partial(enhance_with_pillow, ImageEnhance.Contrast),
    SATURATION: functools.partial(enhance_with_pillow, ImageEnhance.Color),
    HUE: shift_hue_with_pillow,
}


def make_jitter_params(operation, amount):
    return IDENTITY_PARAMS._replace(
        jitter_order=[operation, NO_OP, NO_OP, NO_OP], jitter_amounts=[amount] * 4
    )


@for_each_implementation
def test_identity_params_preserve_every_pixel(augment_colors):
    np.testing.assert_array_equal(augment_colors(IMAGE, IDENTITY_PARAMS), IMAGE)


@for_each_implementation
@pytest.mark.parametrize(
    "operation", [BRIGHTNESS, CONTRAST, SATURATION], ids=["brightness", "contrast", "saturation"]
)
@pytest.mark.parametrize("factor", [0.613, 0.937, 1.171, 1.389])
def test_blend_is_within_one_level_of_pillow(augment_colors, operation, factor):
    actual = augment_colors(IMAGE, make_jitter_params(operation, factor))
    error = compute_absolute_difference(actual, PILLOW_JITTER_FUNCTIONS[operation](IMAGE, factor))
    assert error.max() <= 1
    assert error.mean() < 0.02


@for_each_implementation
@pytest.mark.parametrize("shift", [-0.1, -0.033, 0.0, 0.052, 0.1])
def test_hue_shift_is_within_one_hue_level_of_pillow(augment_colors, shift):
    actual = augment_colors(IMAGE, make_jitter_params(HUE, shift))
    error = compute_absolute_difference(actual, shift_hue_with_pillow(IMAGE, shift))
    assert error.max() <= 7  # One hue level changes a channel of a saturated pixel by 6 levels.
    assert error.mean() < 0.4


@for_each_implementation
def test_grayscale_is_within_one_level_of_pillow(augment_colors):
    actual = augment_colors(IMAGE, IDENTITY_PARAMS._replace(grayscale=True))
    error = compute_absolute_difference(actual, IMAGE.convert("L").convert("RGB"))
    assert error.max() <= 1
    assert error.mean() < 0.02


@for_each_implementation
def test_solarization_equals_pillow(augment_colors):
    actual = augment_colors(IMAGE, IDENTITY_PARAMS._replace(solarize=True))
    np.testing.assert_array_equal(actual, ImageOps.solarize(IMAGE))


@for_each_implementation
@pytest.mark.parametrize("sigma", [0.1, 0.5, 1.0, 1.41, 1.42, 2.0])
def test_blur_is_within_the_rounding_error_of_pillow(augment_colors, sigma):
    actual = augment_colors(IMAGE, IDENTITY_PARAMS._replace(blur_kernel=compute_blur_kernel(sigma)))
    error = compute_absolute_difference(actual, IMAGE.filter(ImageFilter.GaussianBlur(sigma)))
    assert error[3:-3, 3:-3].max() <= 2
    assert error.max() <= 8  # Pillow replicates the border again in each of its three passes.
    assert error.mean() < 0.7  # It also rounds six times, which can darken by half a level.


@for_each_implementation
def test_operations_run_in_the_sampled_order(augment_colors):
    rng = np.random.default_rng(0)
    for seed in range(30):
        params = sample_color_params(rng, blur_probability=0, solarize_probability=0.3)
        params = params._replace(blur_kernel=compute_blur_kernel(1.2))
        image = make_test_image(seed=seed)
        expected = image
        for operation in params.jitter_order:
            if operation != NO_OP:
                amount = params.jitter_amounts[operation]
                expected = PILLOW_JITTER_FUNCTIONS[operation](expected, amount)
        if params.grayscale:
            expected = expected.convert("L").convert("RGB")
        expected = expected.filter(ImageFilter.GaussianBlur(1.2))
        if params.solarize:
            expected = ImageOps.solarize(expected)
        assert compute_absolute_difference(augment_colors(image, params), expected).mean() < 1.2


def test_sampled_params_have_the_published_probabilities_and_ranges():
    rng = np.random.default_rng(0)
    samples = [
        sample_color_params(rng, blur_probability=0.1, solarize_probability=0.3)
        for _ in range(8000)
    ]
    order_counts = collections.Counter(tuple(params.jitter_order) for params in samples)
    assert order_counts.pop((NO_OP,) * 4) / len(samples) == pytest.approx(0.2, abs=0.02)
    assert len(order_counts) == 24
    assert min(order_counts.values()) > 0.7 * max(order_counts.values())
    is_applied = [
        (params.grayscale, params.blur_kernel is not IDENTITY_KERNEL, params.solarize)
        for params in samples
    ]
    assert np.mean(is_applied, axis=0) == pytest.approx([0.2, 0.1, 0.3], abs=0.02)
    amounts = np.array([params.jitter_amounts for params in samples])
    assert amounts.min(axis=0) == pytest.approx([0.6, 0.6, 0.8, -0.1], abs=1e-3)
    assert amounts.max(axis=0) == pytest.approx([1.4, 1.4, 1.2, 0.1], abs=1e-3)
