"""Initializes the embedding layer and the class centers in closed form, from backbone features."""

from collections.abc import Sequence

import numpy as np

from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.checkpoints.reader import ClassifierWeights

_SHRINKAGE = 4  # A direction with 12 times the mean within-class variance is scaled by 1/2.
_SUBCENTER_NOISE_STDDEV = 0.01


def compute_class_means(vectors: np.ndarray, classes: np.ndarray, class_count: int) -> np.ndarray:
    """Returns float32 [class_count, D], with zeros for a class that has no vector."""
    sums = np.zeros((class_count, vectors.shape[1]), np.float32)
    np.add.at(sums, classes, vectors)
    class_sizes = np.bincount(classes, minlength=class_count)
    return sums / np.maximum(class_sizes, 1).astype(np.float32)[:, None]


def fit_whitening(
    features: np.ndarray, classes: np.ndarray, dimension: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fits a linear layer that centers `features` [N, D] and attenuates within-class variance.

    It is the identity along directions without such variance, which preserves what separates
    unseen classes. If `dimension` is less than D, it keeps the principal components.

    Returns:
      kernel: float32 [D, dimension].
      bias: float32 [dimension].
    """
    residuals = features - compute_class_means(features, classes, classes.max() + 1)[classes]
    variances, eigenvectors = np.linalg.eigh(residuals.T.astype(np.float64) @ residuals)
    relative_variances = variances.clip(0) / max(variances.mean(), 1e-30)
    kernel = eigenvectors / np.sqrt(1 + relative_variances / _SHRINKAGE) @ eigenvectors.T
    if dimension < len(kernel):
        _, components = np.linalg.eigh(np.cov(features @ kernel, rowvar=False))
        kernel = kernel @ components[:, ::-1][:, :dimension]  # `eigh` sorts ascending.
    kernel = np.pad(kernel, ((0, 0), (0, dimension - kernel.shape[1])))
    bias = -features.mean(axis=0) @ kernel
    return kernel.astype(np.float32), bias.astype(np.float32)


def fit_centers(
    embeddings: np.ndarray, classes: np.ndarray, class_count: int, subcenter_count: int, seed: int
) -> np.ndarray:
    """Returns float32 [C, K, D]: each class's mean direction, for each of its sub-centers."""
    directions = l2_normalize(compute_class_means(l2_normalize(embeddings), classes, class_count))
    centers = directions[:, None]
    if subcenter_count > 1:  # Identical sub-centers would get identical gradients.
        shape = (class_count, subcenter_count, directions.shape[1])
        centers = centers + np.random.default_rng(seed).normal(0, _SUBCENTER_NOISE_STDDEV, shape)
    return centers.astype(np.float32)


def copy_matching_centers(
    source: ClassifierWeights, centers: np.ndarray, class_names: Sequence[str]
) -> None:
    """Overwrites the rows of `centers` whose label is in `source`, if their shapes match."""
    if source.centers.shape[1:] != centers.shape[1:]:
        return
    _, rows, source_rows = np.intersect1d(class_names, source.labels, return_indices=True)
    centers[rows] = source.centers[source_rows]
