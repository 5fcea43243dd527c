"""Turns verified matches into an expanded query, augmented vectors and a bonus for each row."""

import collections
import heapq
from collections.abc import Mapping
from typing import Any

import numpy as np

from retrieval_jax.base.lazy import LazyModule
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.indexes.protocol import SearchableIndex
from retrieval_jax.verification.graph import FeatureStore
from retrieval_jax.verification.verifier import MIN_SUPPORT, Verification

VERIFIED_SHORTLIST_SIZE = 100
_FULL_MATCH_SUPPORT = 16  # A match with this support has the evidence 1.
_FULL_EDGE_SUPPORT = 10  # An edge with this support passes on all evidence, apart from the decay.
_HOP_COUNT = 3
_HOP_DECAY = 0.5
_MAX_FRONTIER_SIZE = 400  # It bounds the work for a query into a dense part of the graph.
_sparse: Any = LazyModule("scipy.sparse")  # A plain search does not wait for this import.

Verifications = Mapping[int, Verification]  # By row.


def expand_by_verified_matches(
    query: np.ndarray, verifications: Verifications, index: SearchableIndex
) -> np.ndarray:
    """Returns the normalized sum of `query` [D] and its verified matches (Chum et al., 2007)."""
    weights = _compute_match_weights(verifications, _FULL_MATCH_SUPPORT)
    vectors = l2_normalize(index.get_vectors(np.array(list(weights))))
    weighted_sum = np.array(list(weights.values()), np.float32) @ vectors
    return l2_normalize(l2_normalize(query[None]) + weighted_sum)[0]


def propagate_evidence(verifications: Verifications, store: FeatureStore) -> dict[int, float]:
    """Returns a value in (0, 1] for each verified match, and for the rows within three hops.

    Two views of an object may be too different to verify, and yet be linked by views in between.
    """
    evidence = _compute_match_weights(verifications, _FULL_MATCH_SUPPORT)
    frontier = _compute_match_weights(verifications, _FULL_EDGE_SUPPORT)
    for _ in range(_HOP_COUNT):
        if not frontier:
            break
        totals: dict[int, float] = collections.defaultdict(float)
        for edge in store.read_edges(list(frontier)):
            weight = _compute_support_weight(edge.support, _FULL_EDGE_SUPPORT)
            totals[edge.other_row] += weight * frontier[edge.row]
        strongest_rows = heapq.nlargest(_MAX_FRONTIER_SIZE, sorted(totals), totals.__getitem__)
        frontier = {row: _HOP_DECAY * min(totals[row], 1) for row in strongest_rows}
        evidence |= {row: max(value, evidence.get(row, 0)) for row, value in frontier.items()}
    return evidence


def augment_by_verified_neighbors(
    rows: np.ndarray, store: FeatureStore, index: SearchableIndex
) -> np.ndarray:
    """Returns the unit vector of each of `rows` plus those of its neighbors in the verified graph.

    This is database-side augmentation (Turcot and Lowe, 2009), applied at query time.
    """
    vectors = l2_normalize(index.get_vectors(rows))
    edges = store.read_edges(rows.tolist())
    if not edges:
        return vectors
    positions = {row: position for position, row in enumerate(rows.tolist())}
    neighbor_rows, columns = np.unique([edge.other_row for edge in edges], return_inverse=True)
    weights = [_compute_support_weight(edge.support, _FULL_EDGE_SUPPORT) for edge in edges]
    coordinates = ([positions[edge.row] for edge in edges], columns)
    adjacency = _sparse.csr_array(
        (weights, coordinates), (len(rows), len(neighbor_rows)), np.float32
    )
    return np.asarray(vectors + adjacency @ l2_normalize(index.get_vectors(neighbor_rows)))


def _compute_match_weights(verifications: Verifications, full_support: float) -> dict[int, float]:
    """Weighs each match by its support, both absolutely and relative to the best match.

    The latter ranks a product above its sequel or variant, which shares a part of its artwork.
    """
    supports = {row: verification.support for row, verification in verifications.items()}
    max_support = max(supports.values(), default=1)
    return {
        row: _compute_support_weight(support, full_support) * support / max_support
        for row, support in supports.items()
    }


def _compute_support_weight(support: float, full_support: float) -> float:
    zero_support = MIN_SUPPORT - 1
    return min((support - zero_support) / (full_support - zero_support), 1)
