"""The length of a run, and its learning rate schedule."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from retrieval_jax.base.errors import UserError
from retrieval_jax.config.settings import TrainSettings

_INVERSE_TIME_DECAY_RATE = 1e-5  # Keras's `decay`, as the landmark paper sets it.
_BASE_BATCH_SIZE = 256  # Of the linear scaling rule.


@dataclass(frozen=True)
class Schedule:
    """The global batch size, step count and learning rate of a run."""

    batch_size: int
    total_steps: int
    warmup_steps: float
    peak_learning_rate: float
    decay: str = "cosine"

    @classmethod
    def from_settings(
        cls, settings: TrainSettings, image_count: int, device_count: int = 1
    ) -> "Schedule":
        """Resolves epochs to steps. If `total_steps` is set, the warm-up keeps its fraction.

        Raises:
          UserError: the batch is larger than the data, or not a multiple of `device_count`.
        """
        optimizer = settings.optimizer
        batch_size = _resolve_batch_size(settings, image_count, device_count)
        steps_per_epoch = image_count // batch_size
        total_steps = settings.total_steps or math.ceil(settings.epochs * steps_per_epoch)
        warmup_steps: float | None = optimizer.warmup_steps
        if warmup_steps is None:
            warmup_steps = total_steps * optimizer.warmup_epochs / settings.epochs
        scaled_learning_rate = optimizer.base_learning_rate * batch_size / _BASE_BATCH_SIZE
        peak_learning_rate = optimizer.learning_rate or scaled_learning_rate
        return cls(batch_size, total_steps, warmup_steps, peak_learning_rate, optimizer.decay)

    def compute_learning_rate(self, step: Array) -> Array:
        """Returns the learning rate: a linear warm-up from 0 to the peak, then the decay."""
        warmup_factor = step / (self.warmup_steps or 1)
        steps_since_warmup = step - self.warmup_steps
        if self.decay == "cosine":
            decay_steps = (self.total_steps - self.warmup_steps) or 1
            decay_factor = compute_cosine_decay(steps_since_warmup / decay_steps)
        elif self.decay == "inverse_time":
            decay_factor = 1 / (1 + _INVERSE_TIME_DECAY_RATE * steps_since_warmup)
        else:  # "thirds"
            decay_factor = 0.1 ** jnp.floor(3.0 * step / self.total_steps)
        is_warmup = step < self.warmup_steps
        return self.peak_learning_rate * jnp.where(is_warmup, warmup_factor, decay_factor)


def compute_cosine_decay(progress: Array) -> Array:
    """Returns half a cosine period, from 1 at `progress` 0 to 0 at `progress` 1."""
    return (1 + jnp.cos(jnp.pi * progress)) / 2


def _resolve_batch_size(settings: TrainSettings, image_count: int, device_count: int) -> int:
    batch_size = settings.batch_size
    if settings.shrink_batch_to_data and 2 <= image_count < batch_size:
        # A multiple of 8 can be sharded over up to eight devices.
        batch_size = image_count // 8 * 8 if image_count >= 8 else image_count
    if batch_size > image_count:
        raise UserError(
            f"batch_size {batch_size} is more than the {image_count} images in "
            f"{settings.data.source}; lower --config.batch_size, or add images."
        )
    if batch_size % device_count:
        raise UserError(
            f"batch_size {batch_size} does not divide over {device_count} devices; try "
            f"--config.batch_size={max(1, batch_size // device_count) * device_count}."
        )
    return batch_size
