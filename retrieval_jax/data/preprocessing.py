"""The input size, crop and normalization of an encoder, which are stored with its weights."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

_ASPECT_RATIOS = (9 / 16, 3 / 4, 1, 4 / 3, 16 / 9)


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes an encoder's input. By default: a center crop, resized to a square.

    The field names are stored in checkpoints and hashed into encoder fingerprints.

    Attributes:
      size: the side of the square input, in pixels.
      crop_fraction: the side of the center crop, relative to the image's short side. If None, the
        whole image is resized without preserving its aspect ratio.
      mean: the mean of each channel, for pixels in [0, 1].
      std: the standard deviation of each channel, for pixels in [0, 1].
      interpolation: "bilinear" or "bicubic".
      shape_step: if not 0, the input is the one of `shapes` that is closest to the image's aspect
        ratio. Their sides are multiples of this step.
      fixed_shape: if given, the height and width that replace the square; `size` is the larger.
    """

    size: int
    crop_fraction: float | None
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    shape_step: int = 0
    fixed_shape: tuple[int, ...] | None = None
    applies_icc_profile: ClassVar[bool] = True

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Preprocessing":
        arguments: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields.items()
        }
        return cls(**arguments)

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        if self.fixed_shape is None:
            del fields["fixed_shape"]
        return fields

    @property
    def min_side(self) -> int:
        """Twice the needed size, at which the scaling in `decode_image` has no visible effect."""
        return round(2 * self.size / (self.crop_fraction or 1))

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The possible (height, width) of an input. None has more than `size` ** 2 pixels."""
        if self.fixed_shape:
            return [(self.fixed_shape[0], self.fixed_shape[1])]
        if not self.shape_step:
            return [(self.size, self.size)]
        steps_per_side = self.size // self.shape_step
        shapes = []
        for aspect_ratio in _ASPECT_RATIOS:
            short_to_long_ratio = min(aspect_ratio, 1 / aspect_ratio)
            short_side_steps = max(1, round(steps_per_side * math.sqrt(short_to_long_ratio)))
            short_side = self.shape_step * short_side_steps
            long_side = self.shape_step * (steps_per_side**2 // short_side_steps)
            shapes.append((short_side, long_side) if aspect_ratio >= 1 else (long_side, short_side))
        return shapes

    def select_shape(self, width: int, height: int) -> tuple[int, int]:
        """Returns the one of `shapes` whose aspect ratio is closest to `width` / `height`."""
        return min(
            self.shapes, key=lambda shape: abs(math.log(shape[1] / shape[0] * height / width))
        )

    def normalize_pixels(self, pixels: Any) -> Any:
        """Converts NumPy or JAX `pixels` [..., 3] in [0, 255] to float32 network input."""
        mean = 255 * np.array(self.mean, np.float32)
        std = 255 * np.array(self.std, np.float32)
        return (pixels.astype(np.float32) - mean) / std
