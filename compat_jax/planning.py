"""Traces compatible training without its data, for `retrieval-jax plan`."""

import dataclasses

import numpy as np

from compat_jax.auxiliary_losses import CompatibilityLossBuilder
from compat_jax.old_model import OldModel
from compat_jax.settings import CompatSettings
from landmark_jax import planning
from landmark_jax.labels import LabeledImages
from landmark_jax.step import AuxiliaryLoss
from retrieval_jax.base.mesh import Devices
from retrieval_jax.encoders.encoder import Encoder, get_weight_shapes
from retrieval_jax.planning.steps import DataSize, PlannedStep
from retrieval_jax.training.model_init import ModelInit


def plan_steps(settings: CompatSettings, devices: Devices, size: DataSize) -> list[PlannedStep]:
    """Plans each stage's step.

    Any compatibility loss is estimated as RACT against an old model of the same architecture.
    """
    ract_objective = dataclasses.replace(settings.compat, loss="ract")
    ract_settings = dataclasses.replace(settings, compat=ract_objective)

    def make_auxiliary_loss(
        model_init: ModelInit, images: LabeledImages, devices: Devices
    ) -> AuxiliaryLoss:
        if settings.compat.loss == "none":
            return AuxiliaryLoss()
        shapes = get_weight_shapes(model_init.architecture, model_init.preprocessing.size)
        weights = {name: np.zeros(array.shape, array.dtype) for name, array in shapes.items()}
        old_model = OldModel(Encoder(model_init.architecture, model_init.preprocessing, weights))
        return CompatibilityLossBuilder(ract_settings, old_model, images, devices).build_loss()

    return planning.plan_steps(settings, devices, size, make_auxiliary_loss)
