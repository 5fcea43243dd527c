"""Loss, accuracy and retrieval metrics on the images that are held out from training."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from clu.metrics import Average

from landmark_jax.classifier import ClassifierOutput, CosineClassifier
from landmark_jax.labels import LabeledImages
from landmark_jax.settings import LandmarkSettings
from retrieval_jax.base import hosts
from retrieval_jax.encoders.embedder import Embedder, embed
from retrieval_jax.evaluation.evaluate import evaluate

# Stored: the prefixes of these metrics' keys in metrics.jsonl.
CLASSIFICATION_PREFIX = "validation"
RETRIEVAL_PREFIX = "held_out"

_BATCH_SIZE = 256
_GALLERY_IMAGES_PER_CLASS = 10
_IMAGES_PER_UNSEEN_CLASS = 30


@dataclass(frozen=True)
class ValidationSet:
    """The held-out data of a run.

    Attributes:
      seen_class_images: held-out images of the training classes. They query `gallery`.
      gallery: a sample of the training images.
      unseen_class_images: the images of the held-out classes. They query each other.
      max_corrupt_fraction: the fraction of these images that may fail to decode.
    """

    seen_class_images: LabeledImages
    gallery: LabeledImages
    unseen_class_images: LabeledImages
    max_corrupt_fraction: float

    @property
    def is_empty(self) -> bool:
        return not len(self.seen_class_images) and not len(self.unseen_class_images)

    def select_classes(self, class_names: Sequence[str]) -> LabeledImages:
        """Returns those of `seen_class_images` whose label is in `class_names`."""
        images = self.seen_class_images
        return images.select_images(np.isin(images.class_names, class_names)[images.classes])

    def evaluate_retrieval(self, embedder: Embedder) -> dict[str, float]:
        """Returns mAP@100 on the seen classes and on the unseen ones, where they have images."""
        metrics = {}
        if len(self.seen_class_images):
            results = evaluate(
                self.gallery.source,
                self.seen_class_images.source,
                embedder,
                max_broken_share=self.max_corrupt_fraction,
            )
            metrics["map@100"] = results["map@100"]
        if len(self.unseen_class_images):
            source = self.unseen_class_images.source
            embedder = embedder.disable_cropping()  # As `evaluate` does with images.
            embeddings = embed(source, embedder, max_broken_share=self.max_corrupt_fraction)
            metrics["new_class_map@100"] = evaluate(embeddings, embeddings)["map@100"]
        return metrics

    def evaluate_classification(
        self,
        images: LabeledImages,
        embedder: Embedder,
        classifier: CosineClassifier,
        centers: jax.Array,
        class_names: Sequence[str],
    ) -> dict[str, float]:
        """Returns the accuracy, and the loss without weights or margin.

        `class_names` has the label of each row of `centers`.
        """
        embeddings = embed(images.source, embedder, max_broken_share=self.max_corrupt_fraction)
        class_indices = {name: index for index, name in enumerate(class_names)}
        labels = np.array([class_indices[label or ""] for label in embeddings.labels], np.int32)
        loss = Average.empty()
        accuracy = Average.empty()
        for start in range(0, len(labels), _BATCH_SIZE):
            # The last batch wraps around and is masked, so that only one shape is compiled.
            positions = np.arange(start, start + _BATCH_SIZE)
            valid_mask = positions < len(labels)
            rows = positions % len(labels)
            output = _classify_batch(classifier, centers, embeddings.vectors[rows], labels[rows])
            output = hosts.fetch_to_host(output)
            loss = loss.merge(Average.from_model_output(output.losses, valid_mask))
            is_correct = output.is_correct.astype(np.float32)
            accuracy = accuracy.merge(Average.from_model_output(is_correct, valid_mask))
        return {"loss": float(loss.compute()), "accuracy": float(accuracy.compute())}


def split_validation_set(
    images: LabeledImages, settings: LandmarkSettings, hold_out_classes: bool
) -> tuple[LabeledImages, ValidationSet]:
    """Returns the training images and the validation set, whose queries are disjoint from them."""
    if hold_out_classes:
        seen_images, unseen_images = images.hold_out_classes(settings.seed)
    else:
        seen_images = images
        unseen_images = images.select_images(np.zeros(len(images), bool))
    training_images, held_out_images = seen_images.hold_out_images(
        settings.validation.per_class, settings.seed
    )
    trusted_images = training_images.select_images(training_images.trusted_mask)
    validation_set = ValidationSet(
        seen_class_images=held_out_images,
        gallery=trusted_images.sample_per_class(_GALLERY_IMAGES_PER_CLASS),
        unseen_class_images=unseen_images.sample_per_class(_IMAGES_PER_UNSEEN_CLASS),
        max_corrupt_fraction=settings.data.max_broken_share,
    )
    return training_images, validation_set


def has_plateaued(history: Sequence[Mapping[str, float]], patience: int | None) -> bool:
    """Returns whether none of the last `patience` validations reached a new minimum loss."""
    if not patience or not history:
        return False
    best_index = int(np.argmin([metrics["loss"] for metrics in history]))
    return len(history) - 1 - best_index >= patience


@functools.partial(jax.jit, static_argnums=0)
def _classify_batch(
    classifier: CosineClassifier, centers: Any, embeddings: Any, labels: Any
) -> ClassifierOutput:
    zero_margin: Any = np.float32(0)
    return classifier(centers, embeddings, labels, zero_margin)
