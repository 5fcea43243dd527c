"""Landmark training's stages with a compatibility loss, followed by a fit of the linear adapter."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from compat_jax.auxiliary_losses import CompatibilityLossBuilder
from compat_jax.embedding_pair import align_embeddings
from compat_jax.linear_adapter import fit_linear_adapter, read_linear_adapter, write_linear_adapter
from compat_jax.migrations import has_run_from_random_weights
from compat_jax.old_model import OldModel
from compat_jax.settings import OLD_MODEL_INPUT, CompatSettings
from compat_jax.splits import split_images
from landmark_jax.labels import LabeledImages
from landmark_jax.settings import StageSettings, ValidationSettings
from landmark_jax.stages import StagedTrainer
from landmark_jax.step import AuxiliaryLoss
from retrieval_jax.base import hosts
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.workdirs import find_checkpoint
from retrieval_jax.data.subsets import Subset
from retrieval_jax.encoders.embedder import embed
from retrieval_jax.encoders.encoder import Encoder
from retrieval_jax.training.retrieval_evaluation import get_embedding_options

_ADAPTER_IMAGES_PER_DIMENSION = 50
_DEFAULT_HELD_OUT_PER_CLASS = 3
_log = logging.getLogger(__name__)


class CompatTrainer(StagedTrainer):
    """Trains a successor to `settings.old_model`, or a first generation if that is None."""

    settings: CompatSettings

    def __init__(self, settings: CompatSettings, workdir: Path):
        self._embed_options = get_embedding_options(settings)
        self._old_model: OldModel | None = None
        if settings.old_model is None:
            _log.info("old_model is not set, so this trains a first generation.")
        else:
            self._old_model = OldModel(settings.old_model, **self._embed_options)
            if self._old_model.is_trainable and _should_init_from_old_model(settings, workdir):
                settings = _init_from_old_model(settings)
        super().__init__(settings, workdir)
        if self._old_model is None:
            self.input_fingerprints[OLD_MODEL_INPUT] = ""
        else:
            self._old_dimension = self._old_model.infer_dimension(self.training_images.source)
            _check_head_width(settings, self._old_dimension)
            self.input_fingerprints[OLD_MODEL_INPUT] = self._old_model.fingerprint

    def select_images(self, images: LabeledImages) -> LabeledImages:
        if not self.settings.split.kind:
            return images
        old_mask, new_mask = split_images(images.classes, self.settings.split)
        return images.select_images(new_mask if self.settings.old_model else old_mask)

    def make_auxiliary_loss(self, images: LabeledImages, stage: StageSettings) -> AuxiliaryLoss:
        if self._old_model is None or self.settings.compat.loss == "none":
            return AuxiliaryLoss()
        builder = CompatibilityLossBuilder(
            self.settings, self._old_model, images, self.devices, has_pixels=stage.blocks is None
        )
        return builder.build_loss()

    def train_stages(self) -> Encoder:
        encoder = super().train_stages()
        if self._old_model is not None and self._needs_adapter(self._old_model, encoder):
            self._fit_adapter(self._old_model, encoder)
        return encoder

    def _needs_adapter(self, old_model: OldModel, encoder: Encoder) -> bool:
        if not self.settings.compat.bridge or encoder.identity == old_model.identity:
            return False
        return hosts.run_on_primary_host(
            lambda: read_linear_adapter(old_model.identity, encoder) is None
        )

    def _fit_adapter(self, old_model: OldModel, encoder: Encoder) -> None:
        """Fits the linear adapter on a sample of the training images, and stores it."""
        rows = np.random.default_rng(self.settings.seed).permutation(self.training_images.rows)
        sample = Subset(self.source, rows[: _ADAPTER_IMAGES_PER_DIMENSION * self._old_dimension])
        old_embeddings = old_model.embed_images(sample)
        new_embeddings = embed(sample, encoder, **self._embed_options)
        pair = align_embeddings(old_embeddings, new_embeddings)
        matrix, cosine = fit_linear_adapter(pair.old.vectors, pair.new.vectors)
        checkpoint = find_checkpoint(self.workdir)
        hosts.run_on_primary_host(
            lambda: write_linear_adapter(checkpoint, matrix, old_model.identity, cosine)
        )
        _log.info("The bridge predicts new vectors with a held-out cosine of %.3f.", cosine)


def _should_init_from_old_model(settings: CompatSettings, workdir: Path) -> bool:
    if not settings.compat.from_old or settings.init:
        return False
    return not has_run_from_random_weights(workdir)


def _init_from_old_model(settings: CompatSettings) -> CompatSettings:
    """Returns settings that start from the old model, and keep it unless it is outperformed."""
    validation = ValidationSettings(
        per_class=settings.validation.per_class or _DEFAULT_HELD_OUT_PER_CLASS,
        every_epochs=settings.validation.every_epochs,
    )
    return dataclasses.replace(
        settings, init=settings.old_model, keep_best=True, validation=validation
    )


def _check_head_width(settings: CompatSettings, old_dimension: int) -> None:
    """Raises UserError if a compatibility loss would compare vectors of different dimensions."""
    inherits_old_head = settings.head.width is None and settings.init == settings.old_model
    if settings.compat.loss == "none" or inherits_old_head or settings.head.width == old_dimension:
        return
    raise UserError(
        f"old_model has {old_dimension} dimensions and head.width is {settings.head.width}. A "
        "compatibility loss needs them to be equal; set head.width, or set compat.loss to none and "
        "rely on the bridge."
    )
