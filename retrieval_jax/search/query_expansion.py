"""Alpha query expansion (Radenović, Tolias and Chum, arXiv 1711.02512)."""

import numpy as np

from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.indexes.protocol import SearchableIndex

ALPHA = 3


def expand_queries(
    queries: np.ndarray, nearest_rows: np.ndarray, index: SearchableIndex
) -> np.ndarray:
    """Adds to each query its neighbors, weighted by max(cosine, 0) ** ALPHA.

    Args:
      queries: [Q, D].
      nearest_rows: [Q, N], the rows of each query's neighbors in `index`.

    Returns:
      [Q, D], each with the norm of its original query.
    """
    directions = l2_normalize(queries)
    weighted_sums = directions.copy()
    for rows in nearest_rows.T:  # One rank at a time, since [Q, N, D] would be large.
        neighbors = l2_normalize(index.get_vectors(rows))
        cosines = np.sum(directions * neighbors, axis=1, keepdims=True)
        weighted_sums += np.maximum(cosines, 0) ** ALPHA * neighbors
    return l2_normalize(weighted_sums) * np.linalg.norm(queries, axis=1, keepdims=True)
