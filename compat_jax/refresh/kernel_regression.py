"""Fits a kernel adapter: Gaussian-process regression from old vectors to new ones."""

import numpy as np

from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.encoders.adapter import EmbeddingAdapter, Projection, compute_gaussian_kernel

NOISE_VARIANCE = 0.02
MAX_INDUCING_POINTS = 2048
_MAX_PRINCIPAL_AXES = 256
_WHITENING_EXPONENT = 0.4  # 1 would give every axis the same variance.
_KERNEL_JITTER = 1e-4
_PAIRS_PER_CHUNK = 4096


def fit_projection(old_vectors: np.ndarray) -> Projection:
    """Fits a projection onto the partly whitened principal axes of `old_vectors` [N, D]."""
    vectors = l2_normalize(old_vectors)
    # The exact mean would center a single vector to zero, which has no direction.
    center = vectors.sum(axis=0) / (len(vectors) + 1)
    scatter = (vectors - center).T @ (vectors - center)
    eigenvalues, eigenvectors = np.linalg.eigh(scatter.astype(np.float64))
    largest_first = slice(None, -_MAX_PRINCIPAL_AXES - 1, -1)
    variances = eigenvalues[largest_first]
    regularized_variances = variances.clip(0) + 1e-2 * variances.mean() + 1e-12
    scales = regularized_variances ** (-_WHITENING_EXPONENT / 2)
    axes = eigenvectors[:, largest_first] * scales / scales[0]
    return Projection(center, axes.astype(np.float32))


def fit_kernel_adapter(
    old_vectors: np.ndarray,
    new_vectors: np.ndarray,
    projection: Projection,
    linear_matrix: np.ndarray | None,
    rng: np.random.Generator,
) -> EmbeddingAdapter:
    """Fits an adapter from `old_vectors` [N, D] to `new_vectors` [N, E].

    The regression is exact up to `MAX_INDUCING_POINTS` pairs. With more, it uses a random subset as
    inducing points, which bounds the adapter's size and its cost per item.

    Args:
      linear_matrix: [D, E] of a linear adapter from training. The kernel then fits its residual.
    """
    features = projection.compute_features(old_vectors)
    targets = l2_normalize(new_vectors)
    if linear_matrix is not None:
        targets -= l2_normalize(old_vectors) @ linear_matrix
    mean = targets.mean(axis=0)
    points = features[rng.permutation(len(features))[:MAX_INDUCING_POINTS]]

    prior = compute_gaussian_kernel(points, points) + _KERNEL_JITTER * np.eye(len(points))
    gram = NOISE_VARIANCE * prior
    moments = np.zeros((len(points), targets.shape[1]))
    for start in range(0, len(features), _PAIRS_PER_CHUNK):
        chunk = slice(start, start + _PAIRS_PER_CHUNK)
        similarities = compute_gaussian_kernel(features[chunk], points).astype(np.float64)
        gram += similarities.T @ similarities
        moments += similarities.T @ (targets[chunk] - mean)
    weights = np.linalg.solve(gram, moments).astype(np.float32)
    return EmbeddingAdapter.from_kernel_regression(
        projection, inducing_points=points, weights=weights, mean=mean, matrix=linear_matrix
    )
