"""Trains the stages in order, each in its own workdir inside that of the run."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from landmark_jax.activation_cache import ActivationCache
from landmark_jax.cleaning import mark_clean_labels
from landmark_jax.labels import LabeledImages
from landmark_jax.model_selection import ModelSelector
from landmark_jax.pseudo_labels import is_unlabeled, mine_pseudo_labels
from landmark_jax.settings import (
    PARENT_WEIGHTS_INPUT,
    RESULT_SUFFIX,
    STAGE_IMAGES_INPUT,
    TRAINING_IMAGES_INPUT,
    LandmarkSettings,
    StageSettings,
)
from landmark_jax.stage_planner import StagePlanner, embed_images
from landmark_jax.step import AuxiliaryLoss
from landmark_jax.validation import split_validation_set
from retrieval_jax.base import hosts
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.mesh import Devices
from retrieval_jax.base.paths import to_path
from retrieval_jax.base.workdirs import (
    STAGES_DIRECTORY,
    find_checkpoint,
    find_latest_checkpoint,
    list_stage_directories,
)
from retrieval_jax.checkpoints.reader import read_meta
from retrieval_jax.checkpoints.schema import ENCODER_ITEM
from retrieval_jax.checkpoints.writer import CheckpointWriter
from retrieval_jax.encoders.checkpoints import describe_encoder
from retrieval_jax.encoders.encoder import Encoder
from retrieval_jax.encoders.loading import load_trained_encoder
from retrieval_jax.training.logs import (
    START_STAGE,
    MetricsLog,
    is_evaluation_metric,
    read_metrics,
    stage_table,
)
from retrieval_jax.training.loop import run_training
from retrieval_jax.training.model_init import load_trainable_encoder
from retrieval_jax.training.retrieval_evaluation import EVAL_PREFIX, open_evaluation
from retrieval_jax.training.run import describe_run, open_training_data
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.workdir import acquire_workdir

# Refits the embedding layer, if the config has no stage that trains only that layer.
_DEFAULT_REFIT_STAGE = StageSettings(
    blocks=0, epochs=10, min_steps=300, max_steps=3000, batch_size=128
)
_log = logging.getLogger(__name__)


class StagedTrainer:
    """A run of several stages. The constructor validates all of them before any is trained.

    Attributes:
      source: all images of `data.source`.
      training_images: the selected images that are not held out.
      input_fingerprints: the fingerprints that must match on resume, by their stored keys.
    """

    def __init__(self, settings: LandmarkSettings, workdir: Path):
        settings = _restore_input_keys(settings, workdir)
        self.settings = settings  # An override of `select_images` may read it.
        self.workdir = workdir
        self.devices = Devices.from_runtime(settings.shard_weights)
        self.source = open_training_data(settings, workdir)
        evaluate_encoder = open_evaluation(settings)
        activation_cache = None
        if settings.mine_labels and settings.init and is_unlabeled(self.source):
            activation_cache = _make_activation_cache(settings)
            embed_source = functools.partial(
                embed_images, self.source, settings.init, settings, activation_cache
            )
            labeled_images = mine_pseudo_labels(self.source, embed_source, workdir)
        else:
            labeled_images = LabeledImages.from_source(self.source, settings.data.clean)
        self._all_images = self.select_images(labeled_images)
        self._keep_best = bool(
            settings.keep_best and settings.init and settings.validation.per_class
        )
        self.training_images, validation_set = split_validation_set(
            self._all_images, settings, hold_out_classes=self._keep_best
        )
        self.settings = _resolve_image_size(settings).filter_stages(len(self.training_images))
        self.input_fingerprints = {TRAINING_IMAGES_INPUT: self._all_images.fingerprint}
        self._validate_stages()
        self._check_stored_stages()
        self._planner = StagePlanner(
            settings=self.settings,
            devices=self.devices,
            validation_set=validation_set,
            evaluate_encoder=evaluate_encoder,
            activation_cache=activation_cache or _make_activation_cache(self.settings),
        )

    def select_images(self, images: LabeledImages) -> LabeledImages:
        """Returns the images that this run uses. A subclass may override it."""
        return images

    def make_auxiliary_loss(self, images: LabeledImages, stage: StageSettings) -> AuxiliaryLoss:
        """Returns the terms that are added to a stage's loss. A subclass may override it."""
        return AuxiliaryLoss()

    def train_stages(self) -> Encoder:
        """Trains or resumes every stage, and returns the resulting encoder."""
        settings = self.settings
        description = describe_run(settings, self.source, self.input_fingerprints)
        with acquire_workdir(self.workdir, description, type(settings)):
            if settings.init:
                self._evaluate_init(settings.init)
            images = self.training_images
            for name, stage in sorted(settings.stages.items()):
                initial_model = self._get_initial_model(name)
                if stage.find_clean and initial_model:
                    # Each search starts from the given clean list, not from an earlier result.
                    images = images.copy_clean_mask(self._all_images)
                    images = self._clean_labels(images, initial_model, name)
                self._train_stage(settings, name, initial_model, images)
            if self._keep_best and settings.init:
                self._write_best_model(settings.init)
        return load_trained_encoder(self.workdir)

    def _validate_stages(self) -> None:
        for name, stage in self.settings.stages.items():
            images = self.training_images
            if not stage.find_clean:  # Otherwise its subset is not known yet.
                images = images.select_for_stage(stage)
            stage_settings = self.settings.resolve_stage(name)
            Schedule.from_settings(stage_settings, len(images), self.devices.mesh.size)
            if stage.find_clean and not self._get_initial_model(name):
                raise UserError(f"stages.{name}.find_clean needs a trained encoder; set init.")

    def _check_stored_stages(self) -> None:
        for directory in list_stage_directories(self.workdir):
            is_configured = directory.name.removesuffix(RESULT_SUFFIX) in self.settings.stages
            if not is_configured and find_latest_checkpoint(directory):
                raise UserError(
                    f"{self.workdir} holds the stage {directory.name}, which is missing from "
                    "config.stages; add it again, or choose another --workdir."
                )

    def _evaluate_init(self, init: str) -> None:
        """Logs the metrics of the unmodified `init` in the run's workdir, as the baseline."""
        rows = hosts.run_on_primary_host(lambda: read_metrics(self.workdir))
        # A resumed run's `init` may have been deleted, and only `keep_best` needs it.
        if not self._keep_best and find_latest_checkpoint(self.workdir):
            return
        logged_keys = [key for row in rows if row.get("stage") == START_STAGE for key in row]
        has_eval_metrics = any(key.startswith(f"{EVAL_PREFIX}/") for key in logged_keys)
        if logged_keys and (has_eval_metrics or not self._planner.evaluate_encoder):
            return

        encoder = load_trainable_encoder(init)
        first_name = min(self.settings.stages)
        image_size = self.settings.resolve_stage(first_name).model.image_size
        is_frozen = self.settings.stages[first_name].blocks is not None
        if is_frozen and image_size == encoder.preprocessing.size:  # This fills the cache.
            _log.info("Embedding all %d images once with %s.", len(self._all_images), init)
            self._planner.embed_images(self._all_images.source, init)
        metrics = hosts.gather_json(self._planner.compute_retrieval_metrics(encoder))[0]
        _write_initial_metrics(self.workdir, {"stage": START_STAGE} | metrics)

    def _clean_labels(self, images: LabeledImages, model: str, stage_name: str) -> LabeledImages:
        compute_embeddings = functools.partial(self._planner.embed_images, images.source, model)
        return mark_clean_labels(images, compute_embeddings, self._get_stage_workdir(stage_name))

    def _train_stage(
        self,
        settings: LandmarkSettings,
        name: str,
        initial_model: str | None,
        images: LabeledImages,
    ) -> None:
        stage = settings.stages[name]
        stage_images = images.select_for_stage(stage)
        inputs = self.input_fingerprints | {STAGE_IMAGES_INPUT: stage_images.fingerprint}
        if initial_model and initial_model != settings.init:
            parent_checkpoint = find_checkpoint(to_path(initial_model))
            inputs[PARENT_WEIGHTS_INPUT] = read_meta(parent_checkpoint)["fingerprint"]
        description = describe_run(settings.drop_stages_after(name), self.source, inputs)
        run = self._planner.build_run(
            settings,
            name,
            workdir=self._get_stage_workdir(name),
            initial_model=initial_model,
            images=stage_images,
            auxiliary_loss=self.make_auxiliary_loss(stage_images, stage),
            description=description | {"stage": name},
        )
        run_training(run)

    def _write_best_model(self, init: str) -> None:
        """Writes the best model as an additional stage, as a workdir's model is its last stage."""
        result_name = max(self.settings.stages) + RESULT_SUFFIX
        summaries = hosts.run_on_primary_host(lambda: stage_table(self.workdir))
        summaries = [row for row in summaries if not row["stage"].endswith(RESULT_SUFFIX)]
        validation_set = self._planner.validation_set
        selector = ModelSelector(
            seen_image_count=len(validation_set.seen_class_images),
            unseen_image_count=len(validation_set.unseen_class_images),
            unseen_class_count=len(validation_set.unseen_class_images.class_names),
        )
        baseline = summaries[0]
        best = selector.select_best(summaries)
        if best is not baseline:
            self._refit_embedding_layer(result_name, best["stage"])
        elif not find_latest_checkpoint(self._get_stage_workdir(result_name)):
            self._save_init_as_stage(result_name, init, baseline)
        _log.warning("%s", selector.format_decision(baseline, best))

    def _save_init_as_stage(self, name: str, init: str, summary: Mapping[str, Any]) -> None:
        encoder = load_trainable_encoder(init)
        workdir = self._get_stage_workdir(name)
        metrics = {key: value for key, value in summary.items() if is_evaluation_metric(key)}
        _write_initial_metrics(workdir, metrics)
        meta = {
            **describe_encoder(encoder),
            **describe_run(self.settings, self.source, self.input_fingerprints),
            "stage": name,
            "examples": 0,
            "broken_images": {},
        }
        with closing(CheckpointWriter(workdir, max_to_keep=1)) as writer:
            writer.save_checkpoint(0, {ENCODER_ITEM: encoder.weights}, meta)

    def _refit_embedding_layer(self, result_name: str, best_name: str) -> None:
        """Fits the best stage's embedding layer to all images, including the held-out ones.

        If that stage trained only this layer, it is repeated. Otherwise its result is fine-tuned.
        """
        stages = self.settings.stages
        best_stage = stages[best_name]
        best_model = str(self._get_stage_workdir(best_name))
        if best_stage.blocks == 0:
            refit_stage = dataclasses.replace(best_stage, find_clean=False)
            initial_model = self._get_initial_model(best_name)
        else:
            head_stages = (stage for stage in stages.values() if stage.blocks == 0)
            refit_stage = dataclasses.replace(
                next(head_stages, _DEFAULT_REFIT_STAGE),
                find_clean=False,
                carry="all",
                subset=best_stage.subset,
                noisy_weight=best_stage.noisy_weight,
                image_size=best_stage.image_size,
                size_factor=best_stage.size_factor,
            )
            initial_model = best_model
        images = self._all_images
        if any(stage.find_clean for name, stage in stages.items() if name <= best_name):
            images = self._clean_labels(images, best_model, result_name)
        settings = dataclasses.replace(self.settings, stages=stages | {result_name: refit_stage})
        self._train_stage(settings, result_name, initial_model, images)

    def _get_stage_workdir(self, name: str) -> Path:
        return self.workdir / STAGES_DIRECTORY / name

    def _get_initial_model(self, name: str) -> str | None:
        """Returns the workdir of the stage's parent or, for a stage without one, `init`."""
        parent_name = self.settings.get_parent_stage(name)
        return str(self._get_stage_workdir(parent_name)) if parent_name else self.settings.init


def _restore_input_keys(settings: LandmarkSettings, workdir: Path) -> LandmarkSettings:
    """Keeps `mine_labels` and `whole_images` off in a run that was started without them.

    Presets set these keys, and a run from an earlier release must still resume with its preset.
    """
    checkpoint = find_latest_checkpoint(workdir)
    if not checkpoint:
        return settings
    stored_config = read_meta(checkpoint)["config"]
    return dataclasses.replace(
        settings,
        mine_labels=settings.mine_labels and stored_config.get("mine_labels", False),
        whole_images=settings.whole_images and stored_config.get("whole_images", False),
    )


def _resolve_image_size(settings: LandmarkSettings) -> LandmarkSettings:
    """Returns the settings with `init`'s image size and crop, unless `model.image_size` is set."""
    if settings.model.image_size or not settings.init:
        return settings
    preprocessing = load_trainable_encoder(settings.init).preprocessing
    crop_fraction = None if settings.whole_images else preprocessing.crop_fraction
    model = dataclasses.replace(
        settings.model, image_size=preprocessing.size, crop_fraction=crop_fraction
    )
    return dataclasses.replace(settings, model=model)


def _make_activation_cache(settings: LandmarkSettings) -> ActivationCache | None:
    block_counts = [stage.blocks for stage in settings.stages.values() if stage.blocks is not None]
    return ActivationCache(max(block_counts), settings.precision) if block_counts else None


def _write_initial_metrics(workdir: Path, metrics: Mapping[str, Any]) -> None:
    """Replaces the workdir's metrics log with a single row at step 0."""
    is_primary_host = hosts.get_host_index() == 0
    metrics_log = MetricsLog(workdir, rows=[], first_step=0, is_primary_host=is_primary_host)
    with closing(metrics_log):
        metrics_log.write_metrics(0, metrics)
