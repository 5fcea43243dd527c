"""Combines augmentation, the MoCo update and the monitor into a `Task` for the training loop."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from moco_jax.augment.device import augment_batch_colors
from moco_jax.augment.views import TwoViewTransform
from moco_jax.monitor import bank
from moco_jax.monitor.step_metrics import compute_step_metrics
from moco_jax.settings import MocoSettings
from moco_jax.step import make_moco
from retrieval_jax.base.mesh import Devices
from retrieval_jax.encoders.encoder import get_feature_dimension
from retrieval_jax.training.model_init import ModelInit
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import Metrics, TrainState
from retrieval_jax.training.task import Task


def make_task(
    settings: MocoSettings,
    model_init: ModelInit,
    schedule: Schedule,
    devices: Devices,
    chunk_size: int | None = None,
    bank_slot_count: int = 2,
) -> Task:
    """Builds the pre-training task.

    Args:
      settings: The parsed config.
      model_init: The backbone's architecture, preprocessing and pretrained weights.
      schedule: The batch size, the length of the run and the learning rate.
      devices: The devices that run the step.
      chunk_size: The images per device that pass through the backbone at once. None is all.
      bank_slot_count: The batches that the kNN monitor's memory bank holds.
    """
    architecture = model_init.architecture
    image_size = model_init.preprocessing.size
    moco = make_moco(
        settings, architecture, model_init.preprocessing, schedule, devices, chunk_size
    )
    # With an accelerator, host cores are the bottleneck. On a CPU, OpenCV is faster than XLA.
    transform = TwoViewTransform(
        image_size, settings.augment, augment_colors_on_host=devices.platform == "cpu"
    )

    def init_state(key: Array, pretrained_arrays: Mapping[str, Any]) -> TrainState:
        state = moco.init_state(key, pretrained_arrays)
        if settings.monitor.enabled:
            state.extra[bank.STATE_KEY] = bank.create_bank(
                batch_size=schedule.batch_size,
                slot_count=bank_slot_count,
                dimension=get_feature_dimension(architecture, image_size),
            )
        return state

    def train_step(state: TrainState, batch: dict[str, Array]) -> tuple[TrainState, Metrics]:
        views = batch["pixels"]
        if not transform.augment_colors_on_host:
            views, _ = moco.chunker.map_batch(_augment_chunk, batch)
        new_state, metrics, outputs = moco.train_step(state, views)

        chance_loss = moco.objective.chance(schedule.batch_size)
        if chance_loss:
            metrics["chance_loss"] = jnp.float32(2 * chance_loss)  # The loss has two directions.
        if settings.monitor.enabled:
            metrics |= compute_step_metrics(outputs)
            new_bank = bank.insert_batch(
                state.extra[bank.STATE_KEY], state.step, outputs.features[:, 0], batch["names"]
            )
            new_state = new_state._replace(extra=new_state.extra | {bank.STATE_KEY: new_bank})
        return new_state, metrics

    return Task(
        model_init=model_init,
        make_example=transform,
        example_bytes=2 * image_size**2 * 3,
        init_state=init_state,
        train_step=train_step,
        make_preview=dataclasses.replace(transform, augment_colors_on_host=True),
    )


def _augment_chunk(chunk: dict[str, Array]) -> tuple[Array, tuple[()]]:
    """Returns the color-augmented views, and no statistics for `BatchChunker` to average."""
    return augment_batch_colors(chunk).astype(jnp.uint8), ()
