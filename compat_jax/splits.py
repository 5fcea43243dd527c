"""Splits one labeled dataset between an old and a new model, for upgrade experiments."""

import numpy as np

from compat_jax.settings import SplitSettings
from retrieval_jax.data.subsets import sample_ranks_within_groups


def split_images(classes: np.ndarray, settings: SplitSettings) -> tuple[np.ndarray, np.ndarray]:
    """Returns the masks [N] of the old and of the new model's training images.

    The old model gets the fraction `old_share` of the classes for `open_class`, and of each class's
    images otherwise. The new model gets all images for `expansion`, and the rest otherwise.

    Args:
      classes: each image's class index [N], counted from 0.
    """
    rng = np.random.default_rng(settings.seed)
    class_sizes = np.bincount(classes)
    if settings.kind == "open_class":
        old_class_count = int(settings.old_share * len(class_sizes))
        old_mask = rng.permutation(len(class_sizes))[classes] < old_class_count
        return old_mask, ~old_mask
    old_class_sizes = np.maximum(1, (settings.old_share * class_sizes).astype(int))
    old_mask = sample_ranks_within_groups(classes, rng) < old_class_sizes[classes]
    if settings.kind == "expansion":
        return old_mask, np.ones_like(old_mask)
    is_only_image = class_sizes[classes] == 1  # Both models need it to know its class.
    return old_mask, ~old_mask | is_only_image
