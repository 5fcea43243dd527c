"""RandAugment with DeiT's settings: two operations, each applied with a probability of 0.5."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from retrieval_jax.data.augmentation import SingleViewTransform
from retrieval_jax.data.records import Record

_FILL_COLOR = (124, 116, 104)  # The ImageNet mean.
_BICUBIC = Image.Resampling.BICUBIC
_MAX_MAGNITUDE = 10
_MAGNITUDE_STD = 0.5
# The indices of the coefficients of Pillow's affine transform.
_SHEAR_X, _TRANSLATE_X, _SHEAR_Y, _TRANSLATE_Y = 1, 2, 3, 5
Operation = Callable[[Image.Image, float], Image.Image]  # The float is a strength in [-1, 1].


def _make_affine_operation(coefficient_index: int, max_value: float) -> Operation:
    """Returns a shear, or a translation whose `max_value` is a fraction of the image's side."""

    def transform_image(image: Image.Image, strength: float) -> Image.Image:
        coefficients = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
        coefficients[coefficient_index] = strength * max_value
        if coefficient_index in (_TRANSLATE_X, _TRANSLATE_Y):
            coefficients[coefficient_index] *= image.width
        return image.transform(
            image.size, Image.Transform.AFFINE, coefficients, _BICUBIC, fillcolor=_FILL_COLOR
        )

    return transform_image


def _make_enhance_operation(enhancer_class: type) -> Operation:
    return lambda image, strength: enhancer_class(image).enhance(1 + 0.9 * strength)


def _apply_solarize_add(image: Image.Image, strength: float) -> Image.Image:
    offset = int(110 * abs(strength))
    return image.point(lambda value: value + offset if value < 128 else value)


# Operations are sampled by index, so their order is part of the random stream.
OPERATIONS: tuple[Operation, ...] = (
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    lambda image, _: ImageOps.invert(image),
    lambda image, strength: image.rotate(30 * strength, _BICUBIC, fillcolor=_FILL_COLOR),
    lambda image, strength: ImageOps.posterize(image, max(1, 4 - int(4 * abs(strength)))),
    lambda image, strength: ImageOps.solarize(image, 256 - int(256 * abs(strength))),
    _apply_solarize_add,
    _make_enhance_operation(ImageEnhance.Color),
    _make_enhance_operation(ImageEnhance.Contrast),
    _make_enhance_operation(ImageEnhance.Brightness),
    _make_enhance_operation(ImageEnhance.Sharpness),
    _make_affine_operation(_SHEAR_X, 0.3),
    _make_affine_operation(_SHEAR_Y, 0.3),
    _make_affine_operation(_TRANSLATE_X, 0.45),
    _make_affine_operation(_TRANSLATE_Y, 0.45),
)


@dataclass(frozen=True)
class RandAugment:
    """Applies random operations to the output of `crop_transform`. `magnitude` is in [0, 10]."""

    crop_transform: SingleViewTransform
    magnitude: float

    def __call__(self, record: Record, rng: np.random.Generator) -> dict[str, np.ndarray]:
        image = Image.fromarray(self.crop_transform(record, rng)["pixels"])
        operation_count = rng.binomial(2, 0.5)
        for index in rng.integers(len(OPERATIONS), size=operation_count):
            magnitude = np.clip(rng.normal(self.magnitude, _MAGNITUDE_STD), 0, _MAX_MAGNITUDE)
            sign = rng.choice((-1, 1))
            image = OPERATIONS[index](image, float(magnitude / _MAX_MAGNITUDE * sign))
        return {"pixels": np.asarray(image)}
