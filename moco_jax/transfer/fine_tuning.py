"""End-to-end fine-tuning with DeiT's recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from moco_jax.transfer.classification import ClassifierTrainer, init_classifier_variables
from moco_jax.transfer.mixing import erase_random_boxes, mix_image_pairs
from moco_jax.transfer.randaugment import RandAugment
from moco_jax.transfer.settings import FinetuneSettings
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.mesh import Devices
from retrieval_jax.data.augmentation import SingleViewTransform
from retrieval_jax.encoders.encoder import get_feature_dimension
from retrieval_jax.models.factory import build_network
from retrieval_jax.models.layers import Mode
from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.planning.steps import DataSize, PlannedStep
from retrieval_jax.training.model_init import ModelInit
from retrieval_jax.training.optimizers import make_optimizer
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import Metrics, TrainState
from retrieval_jax.training.task import Task


class FineTuningTrainer(ClassifierTrainer[FinetuneSettings]):
    """Trains the encoder together with one linear classifier."""

    def make_task(
        self, model_init: ModelInit, schedule: Schedule, devices: Devices, class_count: int
    ) -> Task:
        self._check_settings(model_init, schedule)
        settings = self.settings
        augment = settings.augment
        if augment.randaugment:  # DeiT resizes bicubically. The transfer recipes do not.
            bicubic = dataclasses.replace(model_init.preprocessing, interpolation="bicubic")
            model_init = dataclasses.replace(model_init, preprocessing=bicubic)
        preprocessing = model_init.preprocessing
        network = build_network(model_init.architecture)
        numerics = Numerics.from_devices(settings.precision, devices)
        mode = Mode(numerics, train=True, remat=settings.model.remat, drop_path=settings.drop_path)
        optimizer = make_optimizer(settings.optimizer, schedule.compute_learning_rate)
        dimension = get_feature_dimension(model_init.architecture, preprocessing.size)

        def init_state(key: Array, pretrained_arrays: Mapping[str, Any]) -> TrainState:
            kernel = 0.02 * jax.random.truncated_normal(key, -2, 2, (1, dimension, class_count))
            params, batch_stats = init_classifier_variables(
                model_init, key, pretrained_arrays, kernel
            )
            return TrainState(jnp.int32(0), params, batch_stats, optimizer.init(params), {})

        def compute_loss(
            params: Any, batch_stats: Any, images: Array, targets: Array, drop_path_key: Array
        ) -> tuple[Array, Any]:
            variables = {"params": params["encoder"], "batch_stats": batch_stats["encoder"]}
            result: Any = network.apply(
                variables, images, mode, rngs={"drop_path": drop_path_key}, mutable="batch_stats"
            )
            features, new_variables = result
            logits = features @ params["head"]["kernel"][0] + params["head"]["bias"]
            loss = optax.softmax_cross_entropy(logits, targets).mean()
            return loss, {"encoder": new_variables.get("batch_stats", {})}

        def train_step(state: TrainState, batch: dict[str, Array]) -> tuple[TrainState, Metrics]:
            step_key = jax.random.fold_in(jax.random.key(settings.seed), state.step)
            erase_key, mix_key, drop_path_key = jax.random.split(step_key, 3)
            images = preprocessing.normalize_pixels(batch["pixels"])
            images = erase_random_boxes(erase_key, images, augment.erase)
            targets = jax.nn.one_hot(batch["label"], class_count)
            targets = optax.smooth_labels(targets, settings.label_smoothing)
            images, targets = mix_image_pairs(
                mix_key, images, targets, mixup_alpha=augment.mixup, cutmix_alpha=augment.cutmix
            )

            (loss, batch_stats), gradients = jax.value_and_grad(compute_loss, has_aux=True)(
                state.params, state.batch_stats, images, targets, drop_path_key
            )
            updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
            params = optax.apply_updates(state.params, updates)
            metrics = {"loss": loss, "learning_rate": schedule.compute_learning_rate(state.step)}
            return TrainState(state.step + 1, params, batch_stats, optimizer_state, {}), metrics

        transform: Any = SingleViewTransform(preprocessing, augment.min_area, augment.flip)
        if augment.randaugment:
            transform = RandAugment(transform, magnitude=augment.randaugment)
        return Task(
            model_init=model_init,
            make_example=transform,
            example_bytes=3 * preprocessing.size**2,
            init_state=init_state,
            train_step=train_step,
            repeats=augment.repeats,
            make_preview=transform,
        )

    def summarize_accuracies(
        self, top1: np.ndarray, top5: np.ndarray, schedule: Schedule
    ) -> dict[str, float]:
        return {"top1": float(top1[0]), "top5": float(top5[0])}

    def _check_settings(self, model_init: ModelInit, schedule: Schedule) -> None:
        settings = self.settings
        family = model_init.architecture["family"]
        if settings.drop_path and family != "vit":
            raise UserError(
                f"drop_path is {settings.drop_path}, but only a ViT supports it; "
                f"set it to 0 for this {family} backbone."
            )
        if schedule.batch_size % 2 and (settings.augment.mixup or settings.augment.cutmix):
            raise UserError(
                "batch_size must be even, because Mixup and CutMix pair the images; "
                f"got {schedule.batch_size}."
            )


def plan_steps(settings: FinetuneSettings, devices: Devices, size: DataSize) -> list[PlannedStep]:
    """Builds the abstract train step, for `retrieval-jax plan`."""
    return [FineTuningTrainer(settings).plan_step(devices, size)]
