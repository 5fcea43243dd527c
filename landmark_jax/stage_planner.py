"""Builds the `Run` of one stage: its trainable layers, its initialization and its evaluators."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from landmark_jax import head_init
from landmark_jax.activation_cache import ActivationCache, can_cache_activations
from landmark_jax.labels import LabeledImages
from landmark_jax.settings import RESULT_SUFFIX, LandmarkSettings, StageSettings
from landmark_jax.step import AuxiliaryLoss, LandmarkModel, make_landmark_model
from landmark_jax.task import count_trainable_blocks, ensure_embedding_layer, make_task
from landmark_jax.validation import (
    CLASSIFICATION_PREFIX,
    RETRIEVAL_PREFIX,
    ValidationSet,
    has_plateaued,
)
from retrieval_jax.base.mesh import Devices
from retrieval_jax.base.workdirs import find_latest_checkpoint
from retrieval_jax.checkpoints.reader import ClassifierWeights, read_meta
from retrieval_jax.checkpoints.schema import CENTERS_PARAM
from retrieval_jax.data.decode_errors import DecodeErrorTracker
from retrieval_jax.data.records import Source
from retrieval_jax.encoders.embedder import Embedder, embed
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.encoders.encoder import Encoder
from retrieval_jax.encoders.loading import load_classifier
from retrieval_jax.models.architectures import EMBEDDING_LAYER
from retrieval_jax.training.evaluators import Evaluator
from retrieval_jax.training.model_init import ModelInit, load_trainable_encoder, remove_head
from retrieval_jax.training.retrieval_evaluation import EVAL_PREFIX, EvaluateEncoder
from retrieval_jax.training.run import Run
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import TrainState
from retrieval_jax.training.task import Task

_HEAD_KERNEL = f"params/encoder/{EMBEDDING_LAYER}/kernel"
_HEAD_BIAS = f"params/encoder/{EMBEDDING_LAYER}/bias"
_MAX_WHITENING_IMAGES = 100_000
_IMAGES_PER_CENTER = 10


@dataclass
class StagePlanner:
    """Builds stages from the resources that all stages of a run share.

    Attributes:
      evaluate_encoder: the evaluation of `eval.*`, if those keys are set.
      activation_cache: None unless a stage sets `blocks`.
    """

    settings: LandmarkSettings
    devices: Devices
    validation_set: ValidationSet
    evaluate_encoder: EvaluateEncoder | None
    activation_cache: ActivationCache | None

    def make_embedder(self, encoder: Encoder) -> Embedder:
        return _make_embedder(encoder, self.settings, self.activation_cache)

    def embed_images(self, source: Source, model: str) -> Embeddings:
        return embed_images(source, model, self.settings, self.activation_cache)

    def compute_retrieval_metrics(self, encoder: Encoder) -> dict[str, float]:
        """Returns the retrieval metrics that each stage logs at its end, under the same keys."""
        embedder = self.make_embedder(encoder)
        held_out_metrics = self.validation_set.evaluate_retrieval(embedder)
        metrics = {f"{RETRIEVAL_PREFIX}/{key}": value for key, value in held_out_metrics.items()}
        if self.evaluate_encoder:
            for key, value in self.evaluate_encoder(embedder).items():
                metrics[f"{EVAL_PREFIX}/{key}"] = value
        return metrics

    def build_run(
        self,
        run_settings: LandmarkSettings,
        name: str,
        workdir: Path,
        initial_model: str | None,
        images: LabeledImages,
        auxiliary_loss: AuxiliaryLoss,
        description: dict[str, Any],
    ) -> Run:
        """Builds the run of the stage `name`.

        Args:
          run_settings: the settings of the whole run.
          name: a key of its `stages`.
          workdir: the stage's workdir.
          initial_model: the parent stage's workdir or `init`. None initializes randomly.
          images: the stage's training images.
          auxiliary_loss: additional loss terms.
          description: the stage's `describe_run`.
        """
        settings = run_settings.resolve_stage(name, len(images), len(images.class_names))
        stage = settings.stages[name]
        model_init = ModelInit.from_workdir_or_init(
            workdir,
            settings.model,
            initial_model,
            head=settings.head.architecture,
            keep_head=stage.carry != "backbone",
        )
        model_init = ensure_embedding_layer(model_init)
        schedule = Schedule.from_settings(settings, len(images), self.devices.mesh.size)
        block_count = count_trainable_blocks(stage, model_init, is_pretrained=bool(initial_model))

        activations = None
        if block_count is not None and _should_cache_activations(
            workdir, model_init, schedule, block_count, len(images)
        ):
            encoder = _load_frozen_encoder(workdir, model_init)
            images, activations = self._compute_activations(encoder, block_count, images)
            # Corrupt images were dropped, so the batch may have to shrink.
            reduced_schedule = Schedule.from_settings(settings, len(images), self.devices.mesh.size)
            schedule = dataclasses.replace(schedule, batch_size=reduced_schedule.batch_size)

        classifier = None
        if initial_model and model_init.pretrained_arrays:  # A resumed stage has no such arrays.
            if stage.carry == "all":
                classifier = load_classifier(initial_model)
            if settings.head.fitted:
                model_init, classifier = self._fit_head(model_init, images, classifier)

        model = make_landmark_model(
            settings,
            model_init.architecture,
            model_init.preprocessing,
            class_count=len(images.class_names),
            schedule=schedule,
            devices=self.devices,
            auxiliary_loss=auxiliary_loss,
            trainable_block_count=block_count,
        )
        task = make_task(settings, stage, images, model_init, model, classifier, activations)
        return Run(
            settings=settings,
            workdir=workdir,
            source=images.source,
            devices=self.devices,
            schedule=schedule,
            task=task,
            evaluators=self._make_evaluators(name, stage, images, task, model),
            description=description,
        )

    def _compute_activations(
        self, encoder: Encoder, split: int, images: LabeledImages
    ) -> tuple[LabeledImages, np.ndarray]:
        """Returns the images that can be decoded, and their activations at `split`."""
        source = images.source
        decode_errors = DecodeErrorTracker(
            source.name, len(source), self.settings.data.max_broken_share
        )
        cache = self.activation_cache or ActivationCache(0, self.settings.precision)
        decoded_rows, activations = cache.compute_activations(encoder, split, source, decode_errors)
        return images.select_images(np.isin(np.arange(len(images)), decoded_rows)), activations

    def _fit_head(
        self, model_init: ModelInit, images: LabeledImages, classifier: ClassifierWeights | None
    ) -> tuple[ModelInit, ClassifierWeights | None]:
        """Initializes a new embedding layer by whitening, and new centers as class means."""
        arrays = dict(model_init.pretrained_arrays)
        is_new_layer = _HEAD_KERNEL not in arrays
        known_labels = set(classifier.labels if classifier else ())
        if not is_new_layer and known_labels.issuperset(images.class_names):
            return model_init, classifier

        images_per_class = _IMAGES_PER_CENTER
        if is_new_layer:
            images_per_class = max(2, _MAX_WHITENING_IMAGES // len(images.class_names))
        sample, features = self._compute_activations(
            _extract_backbone(model_init), split=0, images=images.sample_per_class(images_per_class)
        )
        if is_new_layer:
            dimension = model_init.architecture["embedding"]
            kernel, bias = head_init.fit_whitening(features, sample.classes, dimension)
            arrays[_HEAD_KERNEL] = kernel
            arrays[_HEAD_BIAS] = bias
        centers = head_init.fit_centers(
            embeddings=features @ arrays[_HEAD_KERNEL] + arrays[_HEAD_BIAS],
            classes=sample.classes,
            class_count=len(sample.class_names),
            subcenter_count=self.settings.classifier.centres,
            seed=self.settings.seed,
        )
        if classifier and not is_new_layer:  # Old centers are invalid in a new layer's space.
            head_init.copy_matching_centers(classifier, centers, sample.class_names)
        fitted_init = dataclasses.replace(model_init, pretrained_arrays=arrays)
        return fitted_init, ClassifierWeights(sample.class_names, centers, scale=0.0)

    def _make_evaluators(
        self,
        name: str,
        stage: StageSettings,
        images: LabeledImages,
        task: Task,
        model: LandmarkModel,
    ) -> list[Evaluator]:
        validation_set = self.validation_set
        validation_images = validation_set.select_classes(images.class_names)

        def make_state_embedder(state: TrainState) -> Embedder:
            return self.make_embedder(task.extract_encoder(state))

        def evaluate_classification(state: TrainState) -> dict[str, float]:
            return validation_set.evaluate_classification(
                validation_images,
                make_state_embedder(state),
                model.classifier,
                centers=state.params["classifier"][CENTERS_PARAM],
                class_names=images.class_names,
            )

        def evaluate_retrieval(state: TrainState) -> dict[str, float]:
            return validation_set.evaluate_retrieval(make_state_embedder(state))

        evaluators = []
        if not name.endswith(RESULT_SUFFIX):  # That stage also trains on the held-out images.
            if len(validation_images) and (stage.patience or stage.blocks is None):
                steps_per_epoch = len(images) // model.schedule.batch_size
                evaluator = Evaluator(
                    CLASSIFICATION_PREFIX,
                    evaluate_classification,
                    every_steps=math.ceil(self.settings.validation.every_epochs * steps_per_epoch),
                    should_stop=functools.partial(has_plateaued, patience=stage.patience),
                )
                evaluators.append(evaluator)
            if not validation_set.is_empty:
                evaluators.append(Evaluator(RETRIEVAL_PREFIX, evaluate_retrieval))
        evaluate_encoder = self.evaluate_encoder
        if evaluate_encoder:
            evaluator = Evaluator(
                EVAL_PREFIX,
                lambda state: evaluate_encoder(make_state_embedder(state)),
                every_steps=self.settings.eval.every_steps,
            )
            evaluators.append(evaluator)
        return evaluators


def embed_images(
    source: Source, model: str, settings: LandmarkSettings, cache: ActivationCache | None
) -> Embeddings:
    """Embeds `source` as the run's stages see it, which fills `cache` for them."""
    embedder = _make_embedder(load_trainable_encoder(model), settings, cache)
    if settings.whole_images:
        embedder = embedder.disable_cropping()
    return embed(source, embedder, max_broken_share=settings.data.max_broken_share)


def _make_embedder(
    encoder: Encoder, settings: LandmarkSettings, cache: ActivationCache | None
) -> Embedder:
    return cache.make_embedder(encoder) if cache else Embedder(encoder, settings.precision)


def _should_cache_activations(
    workdir: Path, model_init: ModelInit, schedule: Schedule, split: int, image_count: int
) -> bool:
    """Returns whether the stage has steps left, and its activations fit in memory."""
    checkpoint = find_latest_checkpoint(workdir)
    if checkpoint and read_meta(checkpoint)["step"] >= schedule.total_steps:
        return False
    image_size = model_init.preprocessing.size
    return can_cache_activations(model_init.architecture, image_size, split, image_count)


def _load_frozen_encoder(workdir: Path, model_init: ModelInit) -> Encoder:
    """Returns an encoder with the stage's frozen weights, whether the stage is new or resumed."""
    if find_latest_checkpoint(workdir):
        return load_trainable_encoder(workdir)
    return _extract_backbone(model_init)


def _extract_backbone(model_init: ModelInit) -> Encoder:
    """Returns the pretrained encoder without its embedding layer."""
    weights = {
        name.replace("/encoder/", "/", 1): array
        for name, array in model_init.pretrained_arrays.items()
        if name not in (_HEAD_KERNEL, _HEAD_BIAS)
    }
    return Encoder(remove_head(model_init.architecture), model_init.preprocessing, weights)
