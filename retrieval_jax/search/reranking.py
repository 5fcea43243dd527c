"""Re-ranks the candidates of one query, by smoothing and by the evidence of verification."""

from collections.abc import Mapping

import numpy as np

from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.indexes.protocol import SearchableIndex
from retrieval_jax.search.evidence import augment_by_verified_neighbors
from retrieval_jax.search.smoothing import compute_smoothed_cosines
from retrieval_jax.verification.graph import FeatureStore

SHORTLIST_SIZE = 400
_TIE_MARGIN = 1e-4


def compute_reranked_scores(
    query: np.ndarray,
    shortlist: np.ndarray,
    rows: np.ndarray,
    evidence: Mapping[int, float] | None,
    index: SearchableIndex,
    store: FeatureStore | None,
) -> np.ndarray:
    """Returns a score in [-1, 1] for each of `rows`, which does not depend on the other rows.

    Args:
      query: [D].
      shortlist: the rows of `index` that are nearest to it, best first.
      rows: the rows to score. They need not be in the shortlist.
      evidence: the result of `propagate_evidence`, or None if verification is not possible.
      index: has the vectors.
      store: has the verified graph.
    """
    nearest_row = shortlist[0]
    if evidence and store is not None:
        shortlist = np.union1d(shortlist, list(evidence))
        shortlist_vectors = augment_by_verified_neighbors(shortlist, store, index)
    else:
        shortlist_vectors = index.get_vectors(shortlist)
    other_rows = np.setdiff1d(rows, shortlist)
    all_rows = np.concatenate([shortlist, other_rows])
    vectors = l2_normalize(np.vstack([query, shortlist_vectors, index.get_vectors(other_rows)]))
    cosines = vectors[1:] @ vectors[0]
    shortlist_cosines, other_cosines = np.split(cosines, [len(shortlist)])

    shortlist_scores = compute_smoothed_cosines(vectors[: 1 + len(shortlist)])
    # Smoothing says nothing about the other rows, so they follow in the order of their cosines.
    other_scores = shortlist_scores.min() + np.minimum(other_cosines - shortlist_cosines.min(), 0)
    scores = np.concatenate([shortlist_scores, other_scores]).clip(-1, 1)
    if evidence is not None:
        similarities = (scores + cosines) / 2
        max_similarity = similarities[: len(shortlist)].max()
        # Smoothing improves the ranking as a whole, but often displaces a correct first match.
        similarities[all_rows == nearest_row] = min(max_similarity + _TIE_MARGIN, 1)
        scores = (similarities + [evidence.get(row, 0) for row in all_rows.tolist()]) / 2

    sort_order = np.argsort(all_rows)
    positions = sort_order[np.searchsorted(all_rows, rows, sorter=sort_order)]
    return scores[positions].astype(np.float32)
