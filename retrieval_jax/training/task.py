"""The interface between a trainer and the training loop, and the initial train state."""

import functools
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from retrieval_jax.base import hosts
from retrieval_jax.base.mesh import Devices, make_batch_sharding
from retrieval_jax.base.workdirs import find_checkpoint
from retrieval_jax.checkpoints.reader import read_arrays
from retrieval_jax.checkpoints.schema import ENCODER_ITEM
from retrieval_jax.data.records import Record
from retrieval_jax.data.stream import ExampleTransform
from retrieval_jax.encoders.encoder import Encoder
from retrieval_jax.training.model_init import ModelInit
from retrieval_jax.training.state import (
    TrainState,
    TrainStep,
    infer_shardings,
    join_state,
    split_state,
)


@dataclass(frozen=True)
class Task:
    """The trainer-specific part of a run.

    Attributes:
      model_init: the encoder at step 0.
      make_example: maps a record to an example. It may run in a worker process, so it must be
        picklable. None if the step needs only `columns`.
      example_bytes: the approximate size of one example.
      init_state: returns the state at step 0, given a random key and the pretrained arrays.
      train_step: a pure update. Its metrics are scalars, and include "loss".
      columns: arrays with one row per training image, which is added to that image's examples.
      classes: the label of each row of the classifier, if there is one.
      compatible_with: fingerprints of the encoders whose vectors the trained one may search.
      repeats: how many times each image appears in its batch.
      make_preview: like `make_example`, but its `pixels` have all augmentations applied.
    """

    model_init: ModelInit
    make_example: ExampleTransform | None
    example_bytes: int
    init_state: Callable[[jax.Array, Mapping[str, Any]], TrainState]
    train_step: TrainStep
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    classes: Sequence[str] = ()
    compatible_with: tuple[str, ...] = ()
    repeats: int = 1
    make_preview: ExampleTransform | None = None

    def extract_encoder(self, state: TrainState) -> Encoder:
        """Copies the encoder in `state` to host memory."""
        weights = hosts.fetch_to_host(split_state(state)[ENCODER_ITEM])
        model_init = self.model_init
        return Encoder(
            model_init.architecture, model_init.preprocessing, weights, self.compatible_with
        )


def get_state_shapes(task: Task, devices: Devices) -> TrainState:
    """Returns the shape, dtype and sharding of each array of the train state."""
    shapes = jax.eval_shape(task.init_state, jax.random.key(0), task.model_init.pretrained_arrays)
    shardings = infer_shardings(shapes, devices)
    return jax.tree.map(lambda shape, sharding: shape.update(sharding=sharding), shapes, shardings)


def initialize_state(task: Task, seed: int, devices: Devices) -> TrainState:
    """Returns the state at step 0, initialized directly into its shardings."""

    def put_on_devices(array: Any, sharding: Any) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    host_arrays = task.model_init.pretrained_arrays
    device_arrays = jax.tree.map(put_on_devices, host_arrays, infer_shardings(host_arrays, devices))
    state_shardings = infer_shardings(get_state_shapes(task, devices), devices)
    init_state = jax.jit(task.init_state, out_shardings=state_shardings)
    return init_state(jax.random.key(seed), device_arrays)


def restore_state(task: Task, workdir: Path, devices: Devices) -> TrainState:
    """Reads the workdir's latest checkpoint onto `devices`."""
    checkpoint = find_checkpoint(workdir)
    abstract_state = get_state_shapes(task, devices)
    arrays_by_item = {
        item: read_arrays(checkpoint, item, targets)
        for item, targets in split_state(abstract_state).items()
    }
    return join_state(abstract_state, arrays_by_item)


@functools.cache
def make_synthetic_record(seed: int = 0) -> Record:
    """Returns a JPEG with the resolution and file size of a typical ImageNet image."""
    rng = np.random.default_rng(seed)
    coarse_image = Image.fromarray(rng.integers(256, size=(40, 50, 3), dtype=np.uint8))
    smooth_pixels = np.asarray(coarse_image.resize((500, 375)))
    noise = rng.normal(0, 12, (375, 500, 1))
    pixels = (smooth_pixels + noise).clip(0, 255).astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=90)
    return Record("", None, buffer.getvalue())


def get_batch_shapes(task: Task, batch_size: int, devices: Devices) -> dict[str, Any]:
    """Returns the shape, dtype and sharding of each array in a global batch."""
    example = {name: column[0] for name, column in task.columns.items()}
    if task.make_example:
        example |= task.make_example(make_synthetic_record(), np.random.default_rng(0))
    sharding = make_batch_sharding(devices.mesh)
    shapes = {}
    for name, array in example.items():
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        shapes[name] = jax.ShapeDtypeStruct((batch_size, *array.shape), dtype, sharding=sharding)
    return shapes
