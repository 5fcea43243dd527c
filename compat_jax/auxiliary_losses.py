"""Builds each compatibility loss as an auxiliary loss of landmark training."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from compat_jax import losses
from compat_jax.old_model import OldModel
from compat_jax.settings import CompatSettings
from landmark_jax.classifier import CosineClassifier
from landmark_jax.labels import LabeledImages
from landmark_jax.settings import ClassifierSettings
from landmark_jax.step import AuxiliaryLoss, Batch
from retrieval_jax.base.mesh import Devices
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.encoders.encoder import Encoder
from retrieval_jax.encoders.loading import load_classifier
from retrieval_jax.ops.numerics import Numerics

# From the constants, the new classifier's centers, the new embeddings and the batch.
_LossFunction = Callable[[Any, Array, Array, Batch], Array]

# Checkpoints store the array under this name, and it is sharded by class because of it.
_CENTERS_KEY = "centres"


@dataclasses.dataclass
class CompatibilityLossBuilder:
    """Builds the configured loss for one stage, with the arrays that it needs from the old model.

    Attributes:
      images: the stage's training images.
      has_pixels: whether batches have pixels. A stage that trains on cached activations has none.
    """

    settings: CompatSettings
    old_model: OldModel
    images: LabeledImages
    devices: Devices
    has_pixels: bool = True

    def build_loss(self) -> AuxiliaryLoss:
        if self.settings.compat.loss == "bct":
            return self._build_bct_loss()
        if self.settings.compat.loss == "lce":
            return self._build_lce_loss()
        return self._build_pairwise_loss()

    def _build_pairwise_loss(self) -> AuxiliaryLoss:
        """Builds the RACT or the contrastive loss.

        A trainable old encoder embeds each augmented image in the step. Any other old model
        contributes one precomputed vector per image.
        """
        compat = self.settings.compat

        def compute_loss(old_weights: Any, _: Array, new: Array, batch: Batch) -> Array:
            if "old" in batch:
                old = batch["old"]
            else:
                old = self._embed_with_old_encoder(old_weights, batch["pixels"])
            if compat.loss == "contrastive":
                return losses.compute_contrastive_loss(
                    new, old, batch["label"], compat.temperature, compat.negatives
                )
            return losses.compute_ract_loss(
                new,
                old,
                batch["label"],
                compat.temperature,
                compat.negatives,
                compat.gradient_through_negatives,
            )

        if self.old_model.is_trainable and self.has_pixels:
            encoder = cast(Encoder, self.old_model.model)
            if not encoder.preprocessing.shape_step:
                return self._wrap_loss(compute_loss, constants=encoder.weights, columns={})
        return self._wrap_loss(compute_loss, constants={}, columns={"old": self._old_vectors})

    def _build_bct_loss(self) -> AuxiliaryLoss:
        """Builds the BCT loss: the old classifier's loss on the new embeddings."""
        centers, scale = self._load_old_centers()
        classifier, padded_centers = self._create_frozen_classifier(centers, scale)

        def compute_loss(constants: Any, _: Array, new: Array, batch: Batch) -> Array:
            margin = jnp.zeros(())
            example_losses, _, _ = classifier(constants[_CENTERS_KEY], new, batch["label"], margin)
            return example_losses.mean()

        return self._wrap_loss(compute_loss, constants={_CENTERS_KEY: padded_centers}, columns={})

    def _build_lce_loss(self) -> AuxiliaryLoss:
        classes = self.images.classes
        old_cosines = np.einsum("nd,nd->n", self._old_vectors, self._class_means[classes, 0])
        is_decoded = self._old_vectors.any(axis=1)
        class_boundaries = np.ones(len(self.images.class_names), np.float32)
        np.minimum.at(class_boundaries, classes[is_decoded], old_cosines[is_decoded])
        classifier, padded_centers = self._create_frozen_classifier(self._class_means, scale=None)

        def compute_loss(constants: Any, new_centers: Array, new: Array, batch: Batch) -> Array:
            old_centers = constants[_CENTERS_KEY]
            is_target = jnp.arange(len(new_centers)) == batch["label"][:, None]
            cosines = jnp.sum(classifier.compute_cosines(old_centers, new), axis=1, where=is_target)
            return losses.compute_lce_loss(new_centers, old_centers, cosines, batch["boundary"])

        return self._wrap_loss(
            compute_loss,
            constants={_CENTERS_KEY: padded_centers},
            columns={"boundary": class_boundaries[classes]},
        )

    def _wrap_loss(
        self,
        compute_loss: _LossFunction,
        constants: Mapping[str, Any],
        columns: Mapping[str, np.ndarray],
    ) -> AuxiliaryLoss:
        weight = self.settings.compat.weight

        def compute_terms(
            device_constants: Any, centers: Array, embeddings: Array, batch: Batch
        ) -> dict[str, Array]:
            loss = compute_loss(device_constants, centers, embeddings, batch)
            return {"compatibility_loss": weight * loss}

        compatible_with = (self.old_model.identity.fingerprint,)
        return AuxiliaryLoss(compute_terms, constants, columns, compatible_with)

    def _embed_with_old_encoder(self, weights: Any, pixels: Array) -> Array:
        encoder = cast(Encoder, self.old_model.model)
        size = encoder.preprocessing.size
        if pixels.shape[1] != size:
            shape = (len(pixels), size, size, 3)
            pixels = jax.image.resize(pixels.astype(jnp.float32), shape, "bilinear")
        numerics = Numerics.from_precision(self.settings.precision, self.devices.platform)
        return encoder.get_embed_function(numerics)(weights, pixels)

    def _load_old_centers(self) -> tuple[np.ndarray, float | None]:
        """Returns the old classifier's centers [C, K, D] in the new class order, and its scale.

        A class that the old classifier does not have gets its mean old vector as its center. The
        classes that only the old classifier has come last.
        """
        model = self.old_model.model
        old_classifier = None if model is None else load_classifier(model)
        if old_classifier is None:
            return self._class_means, None
        unused_rows = {label: row for row, label in enumerate(old_classifier.labels)}
        rows = np.array([unused_rows.pop(name, -1) for name in self.images.class_names])
        centers = old_classifier.centers[[*rows, *unused_rows.values()]]
        unseen_classes = np.flatnonzero(rows < 0)
        if len(unseen_classes):
            centers[unseen_classes] = self._class_means[unseen_classes]
        return centers, old_classifier.scale

    def _create_frozen_classifier(
        self, centers: np.ndarray, scale: float | None
    ) -> tuple[CosineClassifier, np.ndarray]:
        """Returns a classifier for `centers` [C, K, D], and those padded to its shape."""
        class_count, centers_per_class, dimension = centers.shape
        settings = ClassifierSettings(scale=scale, centres=centers_per_class)
        classifier = CosineClassifier(settings, class_count, dimension, self.devices.mesh)
        padding_count = classifier.centers_shape[0] - class_count
        return classifier, np.pad(centers, ((0, padding_count), (0, 0), (0, 0)))

    @functools.cached_property
    def _old_vectors(self) -> np.ndarray:
        """Each image's normalized old vector [N, D], or zeros if the image is corrupt."""
        source = self.images.source
        embeddings = self.old_model.embed_images(source)
        vectors = np.zeros((len(source), embeddings.vectors.shape[1]), np.float32)
        vectors[source.find_rows(embeddings.ids)] = l2_normalize(embeddings.vectors)
        return vectors

    @functools.cached_property
    def _class_means(self) -> np.ndarray:
        """Each class's normalized mean old vector [C, 1, D]."""
        sums = np.zeros((len(self.images.class_names), self._old_vectors.shape[1]), np.float32)
        np.add.at(sums, self.images.classes, self._old_vectors)
        return l2_normalize(sums)[:, None]
