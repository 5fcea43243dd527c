"""The transform from an image file to two views."""

import re

import jax
import numpy as np
import pytest
from PIL import Image

from moco_jax.augment import device
from moco_jax.augment.colors import IDENTITY_KERNEL
from moco_jax.augment.views import TwoViewTransform
from moco_jax.settings import AugmentSettings
from retrieval_jax.data.records import Record
from tests.examples import compute_absolute_difference, encode_image, make_test_image

IMAGE = make_test_image()


def make_batch(batch_size, image=IMAGE, augment_colors_on_host=False, **settings):
    transform = TwoViewTransform(24, AugmentSettings(**settings), augment_colors_on_host)
    record = Record("", None, encode_image(image))
    examples = [transform(record, np.random.default_rng(seed)) for seed in range(batch_size)]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *examples)


def test_host_and_device_produce_the_same_views_from_uint8():
    host_batch = make_batch(32, augment_colors_on_host=True)
    device_batch = make_batch(32)
    assert host_batch["pixels"].dtype == device_batch["pixels"].dtype == np.uint8
    device_views = jax.jit(device.augment_batch_colors)(device_batch)
    error = compute_absolute_difference(device_views, host_batch["pixels"])
    assert error.mean(axis=(2, 3, 4)).max() < 2
    assert compute_absolute_difference(device_batch["pixels"], host_batch["pixels"]).mean() > 10


def test_device_augmentation_has_one_hsv_conversion_and_no_loop(monkeypatch):
    original_shift_hue = device._shift_hue
    calls = []

    def record_call(image, shift):
        calls.append(shift)
        return original_shift_hue(image, shift)

    monkeypatch.setattr(device, "_shift_hue", record_call)
    jaxpr = jax.make_jaxpr(device.augment_batch_colors)(make_batch(1))
    assert len(calls) == 1
    assert not re.search("scan|while", str(jaxpr))


def test_first_view_is_always_blurred_and_only_the_second_is_solarized():
    batch = make_batch(600)
    is_blurred = (batch["blur_kernel"] != IDENTITY_KERNEL).any(axis=2)
    assert is_blurred.mean(axis=0) == pytest.approx([1, 0.1], abs=0.04)
    assert batch["solarize"].mean(axis=0) == pytest.approx([0, 0.2], abs=0.04)
    assert (make_batch(20, blur=False)["blur_kernel"] == IDENTITY_KERNEL).all()


@pytest.mark.parametrize(("flip", "expected_fraction"), [(True, 0.5), (False, 0.0)])
def test_half_of_the_views_are_flipped_unless_flip_is_off(flip, expected_fraction):
    horizontal_gradient = Image.linear_gradient("L").transpose(Image.Transpose.TRANSPOSE)
    pixels = make_batch(200, horizontal_gradient, flip=flip)["pixels"]
    is_flipped = pixels[:, :, 0, 0, 0] > pixels[:, :, 0, -1, 0]
    assert is_flipped.mean() == pytest.approx(expected_fraction, abs=0.07)
