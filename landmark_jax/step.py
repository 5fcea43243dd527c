"""The train step of the encoder and its cosine classifier."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import Array

from landmark_jax.classifier import CosineClassifier
from landmark_jax.settings import LandmarkSettings
from retrieval_jax.base.mesh import Devices
from retrieval_jax.checkpoints.schema import CENTERS_PARAM
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.split_points import get_weight_names_after_split
from retrieval_jax.models.architectures import Architecture
from retrieval_jax.models.factory import build_network
from retrieval_jax.models.layers import Mode
from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.training.optimizers import Mask, make_optimizer, stop_frozen_gradients
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import Metrics, TrainState, replace_arrays

# uint8 `pixels` [B, H, W, 3] or cached `activations`; and `label`, `weight` and `margin` [B].
Batch = Mapping[str, Array]


@dataclass(frozen=True)
class AuxiliaryLoss:
    """Additional loss terms, for a trainer that extends this one.

    Attributes:
      compute_terms: maps (constants, class centers, embeddings, batch) to scalar terms by name.
      constants: arrays that are stored on the devices, in `TrainState.extra`.
      columns: as in `Task`.
      compatible_with: as in `Task`.
    """

    compute_terms: Callable[[Any, Array, Array, Batch], Metrics] = lambda *_: {}
    constants: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    compatible_with: tuple[str, ...] = ()


@dataclass(frozen=True)
class LandmarkModel:
    """An encoder with a cosine classifier, and how they are optimized.

    If `trainable_block_count` is not None, only that many final blocks, the embedding layer and
    the class centers are trained.
    """

    encoder: nn.Module
    classifier: CosineClassifier
    preprocessing: Preprocessing
    mode: Mode
    schedule: Schedule
    optimizer: optax.GradientTransformation
    auxiliary_loss: AuxiliaryLoss
    trainable_block_count: int | None
    frozen_mask: Mask

    def train_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """Takes one gradient step on `compute_loss`."""
        compute_gradients = jax.grad(self.compute_loss, has_aux=True)
        gradients, (batch_stats, metrics) = compute_gradients(state.params, state, batch)
        updates, optimizer_state = self.optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        metrics["learning_rate"] = self.schedule.compute_learning_rate(state.step)
        new_state = TrainState(state.step + 1, params, batch_stats, optimizer_state, state.extra)
        return new_state, metrics

    def compute_loss(self, params: Any, state: TrainState, batch: Batch) -> tuple[Array, Any]:
        """Returns the weighted cosine softmax loss, with the new batch statistics and metrics."""
        params = stop_frozen_gradients(params, self.frozen_mask)
        centers = params["classifier"][CENTERS_PARAM]

        embeddings, encoder_stats = self._embed_batch(params, state.batch_stats, batch)
        output = self.classifier(centers, embeddings, batch["label"], batch["margin"])
        auxiliary_terms = self.auxiliary_loss.compute_terms(state.extra, centers, embeddings, batch)
        loss = jnp.mean(batch["weight"] * output.losses) + sum(auxiliary_terms.values())

        batch_stats = {"encoder": encoder_stats, "classifier": {"scale": output.scale}}
        metrics = {"loss": loss, "accuracy": output.is_correct.mean(), "scale": output.scale}
        return loss, (batch_stats, metrics | auxiliary_terms)

    def init_state(self, key: Array, pretrained_arrays: Mapping[str, Any]) -> TrainState:
        """Returns the state at step 0: random, except for `pretrained_arrays`."""
        encoder_key, centers_key = jax.random.split(key)
        images = jnp.zeros((1, self.preprocessing.size, self.preprocessing.size, 3))
        encoder_variables = self.encoder.init(encoder_key, images, Mode())
        noise = jax.random.normal(centers_key, self.classifier.centers_shape)
        random_variables = {
            "params": {
                "encoder": encoder_variables["params"],
                "classifier": {CENTERS_PARAM: self.classifier.init_stddev * noise},
            },
            "batch_stats": {
                "encoder": encoder_variables.get("batch_stats", {}),
                "classifier": {"scale": jnp.float32(self.classifier.scale)},
            },
            "extra": jax.tree.map(jnp.zeros_like, self.auxiliary_loss.constants),
        }
        variables = replace_arrays(random_variables, pretrained_arrays)
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            params=variables["params"],
            batch_stats=variables["batch_stats"],
            optimizer=self.optimizer.init(variables["params"]),
            extra=variables["extra"],
        )

    def _embed_batch(self, params: Any, batch_stats: Any, batch: Batch) -> tuple[Array, Any]:
        """Returns the embeddings [B, D], and the encoder's new batch statistics."""
        if "activations" in batch:
            inputs = batch["activations"]
            mode = dataclasses.replace(
                self.mode, blocks_after_split=self.trainable_block_count or 0, starts_at_split=True
            )
        else:
            inputs = self.preprocessing.normalize_pixels(batch["pixels"])
            mode = self.mode
        variables = {"params": params["encoder"], "batch_stats": batch_stats["encoder"]}
        result: Any = self.encoder.apply(variables, inputs, mode, mutable="batch_stats")
        embeddings, new_variables = result
        return embeddings, new_variables.get("batch_stats", {})


def make_landmark_model(
    settings: LandmarkSettings,
    architecture: Architecture,
    preprocessing: Preprocessing,
    class_count: int,
    schedule: Schedule,
    devices: Devices,
    auxiliary_loss: AuxiliaryLoss | None = None,
    trainable_block_count: int | None = None,
) -> LandmarkModel:
    """Builds the model of one stage. If `trainable_block_count` is None, nothing is frozen."""
    frozen_mask = _make_frozen_mask(architecture, preprocessing.size, trainable_block_count)
    update_batch_stats = trainable_block_count is None and not settings.frozen_norm
    numerics = Numerics.from_devices(settings.precision, devices)
    return LandmarkModel(
        encoder=build_network(architecture),
        classifier=CosineClassifier(
            settings.classifier, class_count, architecture["embedding"], devices.mesh
        ),
        preprocessing=preprocessing,
        mode=Mode(numerics, train=update_batch_stats, remat=settings.model.remat),
        schedule=schedule,
        optimizer=make_optimizer(settings.optimizer, schedule.compute_learning_rate, frozen_mask),
        auxiliary_loss=auxiliary_loss or AuxiliaryLoss(),
        trainable_block_count=trainable_block_count,
        frozen_mask=frozen_mask,
    )


def _make_frozen_mask(
    architecture: Architecture, image_size: int, trainable_block_count: int | None
) -> Mask:
    if trainable_block_count is None:
        return lambda params: jax.tree.map(lambda _: False, params)
    trainable_names = get_weight_names_after_split(architecture, image_size, trainable_block_count)

    def is_frozen(path: Any, _: Any) -> bool:
        component, *keys = (entry.key for entry in path)
        return component == "encoder" and "/".join(["params", *keys]) not in trainable_names

    return lambda params: jax.tree.map_with_path(is_frozen, params)
