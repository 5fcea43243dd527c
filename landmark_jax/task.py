"""Builds the `Task` of one stage."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from landmark_jax.classifier import CosineClassifier, compute_class_margins
from landmark_jax.head_init import copy_matching_centers
from landmark_jax.labels import LabeledImages
from landmark_jax.settings import LandmarkSettings, StageSettings
from landmark_jax.step import LandmarkModel
from retrieval_jax.checkpoints.reader import ClassifierWeights
from retrieval_jax.checkpoints.schema import CENTERS_PARAM
from retrieval_jax.data.augmentation import SingleViewTransform
from retrieval_jax.encoders.encoder import get_feature_dimension
from retrieval_jax.encoders.split_points import get_split_activation_shape
from retrieval_jax.training.model_init import ModelInit
from retrieval_jax.training.task import Task


def make_task(
    settings: LandmarkSettings,
    stage: StageSettings,
    images: LabeledImages,
    model_init: ModelInit,
    model: LandmarkModel,
    initial_classifier: ClassifierWeights | None = None,
    activations: np.ndarray | None = None,
) -> Task:
    """Builds the task that trains `model` on `images`.

    Args:
      settings: the settings, resolved for this stage.
      stage: the stage's keys.
      images: its training images.
      model_init: its initial encoder.
      model: its train step.
      initial_classifier: the centers that the classes with the same labels start from.
      activations: each image's cached activations. If they are given, no image is read.
    """
    auxiliary_loss = model.auxiliary_loss
    pretrained_arrays = dict(model_init.pretrained_arrays)
    for name, array in auxiliary_loss.constants.items():
        pretrained_arrays[f"extra/{name}"] = array
    if initial_classifier:
        pretrained_arrays[f"params/classifier/{CENTERS_PARAM}"] = _initialize_centers(
            initial_classifier, images.class_names, model.classifier, settings.seed
        )

    columns = {
        "label": images.classes,
        "weight": images.compute_loss_weights(stage),
        "margin": compute_class_margins(images.class_sizes, settings.classifier)[images.classes],
        **auxiliary_loss.columns,
    }
    if activations is not None:
        columns["activations"] = activations
        transform = None
    elif model.trainable_block_count is not None:
        # No augmentation, so that the result does not depend on whether activations are cached.
        transform = SingleViewTransform(model_init.preprocessing)
    else:
        augment = dataclasses.asdict(settings.augment)
        transform = SingleViewTransform(model_init.preprocessing, **augment)
    return Task(
        model_init=dataclasses.replace(model_init, pretrained_arrays=pretrained_arrays),
        make_example=transform,
        make_preview=transform,
        example_bytes=3 * model_init.preprocessing.size**2,
        init_state=model.init_state,
        train_step=model.train_step,
        columns=columns,
        classes=images.class_names,
        compatible_with=auxiliary_loss.compatible_with,
    )


def ensure_embedding_layer(model_init: ModelInit) -> ModelInit:
    """Adds an embedding layer with the dimension of the features, if the encoder has none."""
    architecture = model_init.architecture
    if architecture.get("embedding"):
        return model_init
    dimension = get_feature_dimension(architecture, model_init.preprocessing.size)
    return dataclasses.replace(model_init, architecture=architecture | {"embedding": dimension})


def count_trainable_blocks(
    stage: StageSettings, model_init: ModelInit, is_pretrained: bool
) -> int | None:
    """Returns how many final blocks of the backbone are trained, or None for the whole backbone.

    A randomly initialized backbone is never frozen. One that cannot be split is frozen entirely.
    """
    if stage.blocks is None or not is_pretrained:
        return None
    split_shape = get_split_activation_shape(
        model_init.architecture, model_init.preprocessing.size, stage.blocks
    )
    return stage.blocks if split_shape else 0


def _initialize_centers(
    source: ClassifierWeights, class_names: Sequence[str], classifier: CosineClassifier, seed: int
) -> np.ndarray:
    """Returns the centers of `source` for the labels that it has, and random ones for the rest."""
    noise = np.random.default_rng(seed).standard_normal(classifier.centers_shape, np.float32)
    centers = classifier.init_stddev * noise
    copy_matching_centers(source, centers, class_names)
    return centers
