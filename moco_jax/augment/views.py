"""The transform from one image file to its two augmented views."""

import zlib
from dataclasses import dataclass

import cv2
import numpy as np

from moco_jax.augment.colors import ColorParams, sample_color_params
from moco_jax.augment.host import augment_colors
from moco_jax.settings import AugmentSettings
from retrieval_jax.data.augmentation import compute_min_side, sample_crop_box
from retrieval_jax.data.images import decode_image, resize_image
from retrieval_jax.data.records import Record

_VIEW_PROBABILITIES = ((1.0, 0.0), (0.1, 0.2))  # Of blur and of solarization, for each view.
_COLOR_PARAM_DTYPES = ColorParams(
    jitter_order=np.int32,
    jitter_amounts=np.float32,
    grayscale=np.bool_,
    blur_kernel=np.float32,
    solarize=np.bool_,
)


@dataclass(frozen=True)
class TwoViewTransform:
    """Turns a record into a training example with two views of its image.

    Attributes:
      image_size: The side of each view, in pixels.
      settings: The config section `augment`.
      augment_colors_on_host: If False, the views are only cropped and flipped, and the example
        also has the fields of `ColorParams`, for a device to apply. The random values are the same
        in both cases.
    """

    image_size: int
    settings: AugmentSettings
    augment_colors_on_host: bool

    def __call__(self, record: Record, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns the example.

        `pixels` is uint8 [2, image_size, image_size, 3]. `names` is int32 [2], for the kNN
        monitor: a hash of the image's id and one of its label, or -1 for no label.
        """
        min_area = self.settings.min_area
        image = decode_image(record.data, min_side=compute_min_side(self.image_size, min_area))
        views = []
        color_params = []
        for blur_probability, solarize_probability in _VIEW_PROBABILITIES:
            crop_box = sample_crop_box(rng, image.width, image.height, min_area)
            view = resize_image(image.crop(crop_box), self.image_size, self.image_size)
            # The paper flips last, but a flip commutes with every color operation.
            if self.settings.flip and rng.random() < 0.5:
                view = cv2.flip(view, 1)
            views.append(view)
            if not self.settings.blur:
                blur_probability = 0.0
            color_params.append(sample_color_params(rng, blur_probability, solarize_probability))

        name_hashes = np.array([_hash_name(record.id), _hash_name(record.label)], np.int32)
        if self.augment_colors_on_host:
            views = list(map(augment_colors, views, color_params))
            return {"pixels": np.array(views), "names": name_hashes}
        return {
            "pixels": np.array(views),
            "names": name_hashes,
            **_stack_color_params(color_params),
        }


def _hash_name(name: str | None) -> int:
    """Returns a non-negative int32, or -1 if `name` is missing or empty."""
    return zlib.crc32(name.encode()) >> 1 if name else -1


def _stack_color_params(params_by_view: list[ColorParams]) -> dict[str, np.ndarray]:
    """Returns each field as an array [view_count, ...]."""
    return {
        name: np.array([getattr(params, name) for params in params_by_view], dtype)
        for name, dtype in zip(ColorParams._fields, _COLOR_PARAM_DTYPES, strict=True)
    }
