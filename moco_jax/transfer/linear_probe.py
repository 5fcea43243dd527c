"""The linear probe, which trains one classifier per learning rate in a single run."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from moco_jax.transfer.classification import ClassifierTrainer, init_classifier_variables
from moco_jax.transfer.settings import ProbeSettings
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.mesh import Devices
from retrieval_jax.data.augmentation import SingleViewTransform
from retrieval_jax.data.records import Source
from retrieval_jax.data.subsets import Subset
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.encoders.encoder import Encoder, get_feature_dimension, resize_encoder
from retrieval_jax.encoders.loading import load_encoder
from retrieval_jax.models.factory import build_network
from retrieval_jax.models.layers import Mode
from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.planning.steps import DataSize, PlannedStep
from retrieval_jax.training.model_init import ModelInit
from retrieval_jax.training.optimizers import make_optimizer
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import Metrics, TrainState
from retrieval_jax.training.task import Task


@dataclasses.dataclass
class LinearProbeTrainer(ClassifierTrainer[ProbeSettings]):
    """Trains `settings.rates` classifiers on a frozen encoder."""

    _feature_cache: dict[Source, Embeddings] = dataclasses.field(default_factory=dict)

    @property
    def learning_rate_factors(self) -> np.ndarray:
        """[K], each classifier's learning rate relative to the schedule's, centered on 1."""
        exponents = np.arange(self.settings.rates) - self.settings.rates // 2
        return self.settings.rate_ratio**exponents

    def train_classifier(self, workdir: Path) -> dict[str, Any]:
        if not self.settings.init:
            raise UserError("init is not set; name the encoder to probe with --config.init=MODEL.")
        return super().train_classifier(workdir)

    def make_task(
        self, model_init: ModelInit, schedule: Schedule, devices: Devices, class_count: int
    ) -> Task:
        settings = self.settings
        preprocessing = model_init.preprocessing
        network = build_network(model_init.architecture)
        mode = Mode(Numerics.from_devices(settings.precision, devices))
        optimizer = make_optimizer(settings.optimizer, schedule.compute_learning_rate)
        dimension = get_feature_dimension(model_init.architecture, preprocessing.size)

        def init_state(key: Array, pretrained_arrays: Mapping[str, Any]) -> TrainState:
            kernel = 0.01 * jax.random.normal(key, (settings.rates, dimension, class_count))
            params, batch_stats = init_classifier_variables(
                model_init, key, pretrained_arrays, kernel
            )
            return TrainState(jnp.int32(0), params, batch_stats, optimizer.init(params["head"]), {})

        def compute_features(state: TrainState, batch: dict[str, Array]) -> Any:
            if "features" in batch:
                return batch["features"]
            variables = {
                "params": state.params["encoder"],
                "batch_stats": state.batch_stats["encoder"],
            }
            return network.apply(variables, preprocessing.normalize_pixels(batch["pixels"]), mode)

        def apply_update(weight: Array, update: Array) -> Array:
            return weight + (update.T * self.learning_rate_factors).T  # Axis 0 is the classifier.

        def train_step(state: TrainState, batch: dict[str, Array]) -> tuple[TrainState, Metrics]:
            features = compute_features(state, batch)
            head = state.params["head"]
            compute_gradients = jax.grad(_compute_probe_loss, has_aux=True)
            gradients, min_loss = compute_gradients(head, features, batch["label"])
            updates, optimizer_state = optimizer.update(gradients, state.optimizer, head)
            params = state.params | {"head": jax.tree.map(apply_update, head, updates)}
            new_state = TrainState(state.step + 1, params, state.batch_stats, optimizer_state, {})
            return new_state, {"loss": min_loss}

        transform = SingleViewTransform(
            preprocessing, settings.augment.min_area, settings.augment.flip
        )
        return Task(
            model_init=model_init,
            make_example=transform,
            example_bytes=3 * preprocessing.size**2,
            init_state=init_state,
            train_step=train_step,
            make_preview=transform,
        )

    def attach_data(self, task: Task, source: Source, labels: np.ndarray) -> tuple[Task, Source]:
        """Adds the labels and, without augmentation, precomputed features instead of images."""
        if self.settings.augment.flip or self.settings.augment.min_area < 1:
            return super().attach_data(task, source, labels)
        preprocessing = task.model_init.preprocessing
        initial_encoder: Any = load_encoder(self.settings.init or "")
        weights = resize_encoder(initial_encoder, preprocessing.size).weights
        encoder = Encoder(task.model_init.architecture, preprocessing, weights)
        features = self.extract_features(source, encoder)
        rows = source.find_rows(features.ids)
        columns = {"features": features.vectors, "label": labels[rows]}
        task = dataclasses.replace(task, make_example=None, columns=columns, make_preview=None)
        return task, Subset(source, rows)

    def extract_features(self, source: Source, encoder: Encoder) -> Embeddings:
        if source not in self._feature_cache:  # The encoder is frozen, so they stay valid.
            self._feature_cache[source] = super().extract_features(source, encoder)
        return self._feature_cache[source]

    def summarize_accuracies(
        self, top1: np.ndarray, top5: np.ndarray, schedule: Schedule
    ) -> dict[str, float]:
        learning_rates = schedule.peak_learning_rate * self.learning_rate_factors
        best_index = top1.argmax()
        metrics = {
            "top1": float(top1[best_index]),
            "top5": float(top5[best_index]),
            "learning_rate": float(learning_rates[best_index]),
        }
        for learning_rate, accuracy in zip(learning_rates, top1, strict=True):
            metrics[f"top1_at_{learning_rate:.3g}"] = float(accuracy)
        return metrics


def _compute_probe_loss(head: Any, features: Array, labels: Array) -> tuple[Array, Array]:
    """Returns the sum and the minimum of the K classifiers' cross-entropies on features [B, D]."""
    logits = jnp.matmul(features, head["kernel"], precision="highest") + head["bias"][:, None]
    targets = jax.nn.one_hot(labels, logits.shape[-1])
    losses = optax.softmax_cross_entropy(logits, targets[None]).mean(axis=1)
    return losses.sum(), losses.min()


def plan_steps(settings: ProbeSettings, devices: Devices, size: DataSize) -> list[PlannedStep]:
    """Builds the abstract train step, for `retrieval-jax plan`."""
    return [LinearProbeTrainer(settings).plan_step(devices, size)]
