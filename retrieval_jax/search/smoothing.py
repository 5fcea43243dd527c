"""Smooths the vectors of a shortlist over their nearest-neighbor graph."""

import numpy as np

from retrieval_jax.base.vectors import l2_normalize

_GRAPH_DEGREE = 10


def compute_smoothed_cosines(vectors: np.ndarray) -> np.ndarray:
    """Returns the cosines [N - 1] between the first unit vector [N, D] and the others, smoothed.

    Smoothing subtracts the mean, and adds to each vector its nearest neighbors. A neighbor's
    weight is its cosine, and decays quickly once it is further away than the nearest neighbor of
    either vector. So an item with one true match is not averaged with nine false ones.
    """
    vector_count = len(vectors)
    # The mean is shrunk toward zero, since a few vectors estimate it poorly.
    mean = vectors.sum(axis=0) / (vector_count + _GRAPH_DEGREE)
    centered = l2_normalize(vectors - mean)
    cosines = centered @ centered.T
    terms, weights = _build_smoothing_graph(cosines)

    # Smoothed vector i is sum(weights[i] * centered[terms[i]]), so all the dot products between
    # smoothed vectors follow from `cosines`.
    first_products = weights[0] @ cosines[terms[0]]
    first_term_products = first_products[terms]
    products_with_first = np.vecdot(weights, first_term_products)
    term_cosines = cosines.take(vector_count * terms[:, :, None] + terms[:, None])
    row_weights = weights[:, None]
    weighted_cosines = np.vecdot(term_cosines, row_weights)
    squared_norms = np.vecdot(weights, weighted_cosines).clip(1e-12)
    smoothed_cosines = products_with_first / np.sqrt(squared_norms * squared_norms[0])
    return np.asarray(smoothed_cosines)[1:].clip(-1, 1)


def _build_smoothing_graph(cosines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices and weights [N, 1 + degree] of each vector itself and its neighbors."""
    vector_count = len(cosines)
    distances = np.maximum(1 - cosines, 1e-6)
    np.fill_diagonal(distances, np.inf)
    neighbors = _find_smallest_columns(distances, min(_GRAPH_DEGREE, vector_count - 1))
    neighbor_distances = np.take_along_axis(distances, neighbors, axis=1)
    local_scales = neighbor_distances.min(axis=1)
    decay = (np.sqrt(local_scales[:, None] * local_scales[neighbors]) / neighbor_distances) ** 4
    weights = np.maximum(1 - neighbor_distances, 0) * decay
    return (
        np.column_stack([np.arange(vector_count), neighbors]),
        np.column_stack([np.ones(vector_count, np.float32), weights]),
    )


def _find_smallest_columns(distances: np.ndarray, k: int) -> np.ndarray:
    """Returns the columns of each row's k smallest values.

    Without ties, this takes a third of the time of `np.argpartition`.
    """
    thresholds = np.partition(distances, k - 1)[:, k - 1 : k]
    flat_indices = np.flatnonzero(distances <= thresholds)
    has_ties = len(flat_indices) > k * len(distances)
    if has_ties:
        return np.argpartition(distances, k - 1)[:, :k]
    return flat_indices.reshape(-1, k) % len(distances)
