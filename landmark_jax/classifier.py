"""The cosine softmax classifier: AdaCos scales, CosFace and ArcFace margins, and sub-centers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh

from landmark_jax.settings import ClassifierSettings
from retrieval_jax.base.mesh import make_axis_sharding, make_replicated_sharding
from retrieval_jax.models.layers import l2_normalize

_MIN_ADACOS_CLASS_COUNT = 10  # The formula gives a scale of 0 for two classes.


def compute_fixed_adacos_scale(class_count: int) -> float:
    """Returns sqrt(2) * ln(C - 1), where C is at least 10."""
    return math.sqrt(2) * math.log(max(class_count, _MIN_ADACOS_CLASS_COUNT) - 1)


def compute_dynamic_adacos_scale(
    negative_cosines: Array, target_cosines: Array, initial_scale: float
) -> Array:
    """Returns the scale after one AdaCos update.

    Args:
      negative_cosines: [B, C], with -inf for each image's target class and for padding.
      target_cosines: [B].
      initial_scale: the scale before the update.
    """
    log_b_avg = jax.nn.logsumexp(initial_scale * negative_cosines) - math.log(len(target_cosines))
    median_angle = jnp.median(jnp.arccos(jnp.clip(target_cosines, -1, 1)))
    scale = log_b_avg / jnp.cos(jnp.minimum(jnp.pi / 4, median_angle))
    min_scale = compute_fixed_adacos_scale(_MIN_ADACOS_CLASS_COUNT)
    return lax.stop_gradient(jnp.maximum(scale, min_scale))


def apply_cosface_margin(cosine: Array, margin: Array) -> Array:
    """Returns cos(theta) - m."""
    return cosine - margin


def apply_arcface_margin(cosine: Array, margin: Array) -> Array:
    """Returns cos(theta + m), continued monotonically where theta + m exceeds pi."""
    sine = jnp.sqrt(jnp.maximum(1 - cosine**2, 1e-6))  # The lower bound keeps the gradient finite.
    rotated = cosine * jnp.cos(margin) - sine * jnp.sin(margin)
    return jnp.where(cosine > -jnp.cos(margin), rotated, cosine - 1 + jnp.cos(margin))


def compute_class_margins(class_sizes: np.ndarray, settings: ClassifierSettings) -> np.ndarray:
    """Returns float32 [C] margins that are linear in size ** -1/4.

    They range from `margin` for the smallest class to `min_margin` for the largest.
    """
    if settings.min_margin is None:
        return np.full(len(class_sizes), settings.margin, np.float32)
    rarity = class_sizes**-0.25
    if np.ptp(rarity):
        fraction = (rarity - rarity.min()) / np.ptp(rarity)
    else:
        fraction = np.full(len(class_sizes), 0.5)
    margins = settings.min_margin + fraction * (settings.margin - settings.min_margin)
    return margins.astype(np.float32)


_MARGIN_FUNCTIONS = {"cosface": apply_cosface_margin, "arcface": apply_arcface_margin}


class ClassifierOutput(NamedTuple):
    """The result of classifying a batch.

    Attributes:
      losses: [B], each image's cross-entropy.
      is_correct: bool [B], whether the target class has the largest cosine.
      scale: the scalar by which the cosines were multiplied.
    """

    losses: Array
    is_correct: Array
    scale: Array


@dataclass(frozen=True)
class CosineClassifier:
    """A classifier that is sharded by class: each device has its classes' centers and logits."""

    settings: ClassifierSettings
    class_count: int
    dimension: int
    mesh: Mesh | AbstractMesh

    @property
    def centers_shape(self) -> tuple[int, int, int]:
        """[C, K, D], where C is padded to a multiple of the device count."""
        padding = -self.class_count % self.mesh.size
        return self.class_count + padding, self.settings.centres, self.dimension

    @property
    def scale(self) -> float:
        return self.settings.scale or compute_fixed_adacos_scale(self.class_count)

    @property
    def init_stddev(self) -> float:
        """The standard deviation of the centers' Glorot initialization."""
        return math.sqrt(2 / (self.class_count + self.dimension))

    def compute_cosines(self, centers: Array, embeddings: Array) -> Array:
        """Maps [C, K, D] and [B, D] to [B, C]: the cosine to each class's nearest sub-center."""
        embeddings = lax.with_sharding_constraint(
            l2_normalize(embeddings), make_replicated_sharding(self.mesh)
        )
        flat_centers = centers.reshape(-1, self.dimension)
        # A TPU's default of one bfloat16 pass is too coarse once the cosines are scaled.
        dot_products = jnp.matmul(embeddings, flat_centers.T, precision=lax.Precision.HIGHEST)
        # Dividing the dot products by the norms is cheaper than normalizing the centers.
        squared_norms = jnp.sum(flat_centers * flat_centers, axis=1)
        cosines = dot_products * lax.rsqrt(jnp.maximum(squared_norms, 1e-24))
        cosines = lax.with_sharding_constraint(cosines, make_axis_sharding(self.mesh, 1))
        return cosines.reshape(len(embeddings), *centers.shape[:2]).max(axis=2)

    def __call__(
        self, centers: Array, embeddings: Array, labels: Array, margins: Array
    ) -> ClassifierOutput:
        """Classifies `embeddings` [B, D], given their `labels` [B] and `margins` [B] or []."""
        cosines = self.compute_cosines(centers, embeddings)
        class_indices = jnp.arange(len(centers))
        is_target = class_indices == labels[:, None]
        target_cosines = jnp.sum(cosines, axis=1, where=is_target)
        is_padding = class_indices >= self.class_count
        negative_cosines = jnp.where(is_target | is_padding, -jnp.inf, cosines)
        scale = jnp.float32(self.scale)
        if self.settings.dynamic_scale:
            scale = compute_dynamic_adacos_scale(
                lax.stop_gradient(negative_cosines), lax.stop_gradient(target_cosines), self.scale
            )
        apply_margin = _MARGIN_FUNCTIONS[self.settings.margin_kind]
        target_logits = scale * apply_margin(target_cosines, margins)
        losses = jax.nn.softplus(jax.nn.logsumexp(scale * negative_cosines, axis=1) - target_logits)
        is_correct = target_cosines > negative_cosines.max(axis=1)
        return ClassifierOutput(losses, is_correct, scale)
