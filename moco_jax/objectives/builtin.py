"""MoCo v3, and the three methods with which its paper compares it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from moco_jax.objectives import losses
from moco_jax.objectives.base import Objective
from moco_jax.objectives.heads import Prototypes
from moco_jax.settings import ObjectiveSettings
from retrieval_jax.base.user_code import UserClass, is_user_class_reference

_FROZEN_PROTOTYPES_FRACTION = 0.01  # SwAV freezes them for the first epoch of a hundred.


class MocoV3(Objective):
    """InfoNCE between the queries and the momentum encoder's keys."""

    def loss(self, q: Array, k: Array) -> Array:
        return losses.compute_ctr_loss(q, k, self.settings.tau)

    def chance(self, batch_size: int) -> float:
        return 2 * self.settings.tau * math.log(batch_size)


class Simclr(Objective):
    """NT-Xent between the two views, with neither a predictor nor a momentum encoder."""

    uses_momentum = False

    def loss(self, q: Array, k: Array) -> Array:
        return losses.compute_nt_xent(q, k, self.settings.tau) / 2

    def chance(self, batch_size: int) -> float:
        return math.log(2 * batch_size - 1) / 2

    def predictor(self) -> None:
        return None


class Byol(Objective):
    """Regression of the momentum encoder's keys, without negatives."""

    def loss(self, q: Array, k: Array) -> Array:
        return losses.compute_byol_loss(q, k)

    def chance(self, batch_size: int) -> float:
        return 2.0

    def projector(self) -> nn.Module:
        return self.head(3 if self.is_vit else 2)

    def predictor(self) -> nn.Module | None:
        return self.head(2) if self.settings.predictor else None


class Swav(Objective):
    """Prediction of the other view's assignment to learned prototypes."""

    uses_momentum = False

    def loss(self, q: Array, k: Array) -> Array:
        return losses.compute_swav_loss(q, k, self.settings.tau) / 2

    def chance(self, batch_size: int) -> float:
        return math.log(self.settings.prototypes) / 2

    def projector(self) -> nn.Module:
        return self.head(3 if self.is_vit else 2)

    def predictor(self) -> nn.Module:
        return Prototypes(self.settings.prototypes)

    def held(self, params: Any, progress: Array) -> Any:
        def freeze_weight(weight: Array) -> Array:
            is_frozen = progress < _FROZEN_PROTOTYPES_FRACTION
            return jnp.where(is_frozen, jax.lax.stop_gradient(weight), weight)

        return params | {"predictor": jax.tree.map(freeze_weight, params["predictor"])}


_OBJECTIVE_CLASSES = {"moco": MocoV3, "simclr": Simclr, "byol": Byol, "swav": Swav}


def make_objective(settings: ObjectiveSettings, is_vit: bool) -> Objective:
    """Creates the built-in or user-defined objective that `settings.objective` names."""
    if is_user_class_reference(settings.objective):
        objective_class = UserClass.from_reference(settings.objective).load_class(Objective)
    else:
        objective_class = _OBJECTIVE_CLASSES[settings.objective]
    return objective_class(settings, is_vit)
