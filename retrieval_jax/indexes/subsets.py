"""Filtered search. It returns k results whenever the subset has k rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from retrieval_jax.indexes.protocol import Index, Neighbors, split_rows

_MIN_FETCH_COUNT = 128
# Scanning this many rows costs about as much as fetching one more result from an index.
_SCANNED_ROWS_PER_RESULT = 16
_SCORES_PER_BATCH = 2**22
_ROWS_PER_BLOCK = 512  # Their vectors fit in the CPU cache, and FAISS starts no threads for them.


class RowSubset(NamedTuple):
    """One set of rows in two representations.

    Attributes:
      mask: a boolean for each row of the index.
      rows: the rows at which `mask` is true, sorted ascending.
    """

    mask: np.ndarray
    rows: np.ndarray

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> "RowSubset":
        return cls(mask, np.flatnonzero(mask).astype(np.int32))


def search_subset(index: Index, subset: RowSubset, queries: np.ndarray, k: int) -> Neighbors:
    """Returns the top `k` rows of `subset` for each query.

    It over-fetches from the index and filters the results. Queries with fewer than `k` results are
    repeated with a larger fetch count, until a brute-force scan of the subset is cheaper.
    """
    k = min(k, len(subset.rows))
    if not k:
        return Neighbors.create_empty(len(queries))
    result = Neighbors.allocate_arrays(len(queries), k)
    estimated_fetch_count = max(_MIN_FETCH_COUNT, 3 * k * len(index) // len(subset.rows))
    fetch_count = 1 << (estimated_fetch_count - 1).bit_length()
    pending = np.arange(len(queries))
    while len(pending) and fetch_count * _SCANNED_ROWS_PER_RESULT < len(subset.rows):
        incomplete = []
        for batch in split_rows(pending, max(1, _SCORES_PER_BATCH // fetch_count)):
            rows, scores = index.find_neighbors(queries[batch], fetch_count)
            # An approximate index has its lowest recall among its last results, so only the first
            # half is used.
            reliable_rows = rows[:, : fetch_count // 2]
            is_in_subset = subset.mask[reliable_rows]
            top_columns = np.argsort(~is_in_subset, axis=1, kind="stable")[:, :k]
            result.rows[batch] = np.take_along_axis(rows, top_columns, axis=1)
            result.scores[batch] = np.take_along_axis(scores, top_columns, axis=1)
            incomplete.append(batch[is_in_subset.sum(axis=1) < k])
        pending = np.concatenate(incomplete)
        fetch_count *= 8
    if len(pending):
        scanned = _scan_rows(index, subset.rows, queries[pending], k)
        result.rows[pending] = scanned.rows
        result.scores[pending] = scanned.scores
    return result


def scan_chunks(
    chunks: list[np.ndarray],
    compute_scores: Callable[[np.ndarray], np.ndarray],
    query_count: int,
    k: int,
) -> Neighbors:
    """Returns the top `k` rows of all `chunks`, with one chunk's scores in memory at a time.

    Args:
      chunks: arrays of rows.
      compute_scores: maps a chunk to its scores, [query_count, len(chunk)].
      query_count: the number of queries.
      k: the maximum number of results per query.
    """
    result = Neighbors.create_empty(query_count)
    for chunk in chunks:
        scores = compute_scores(chunk)
        partitioned_columns = np.argpartition(-scores, min(k, len(chunk)) - 1)
        top_columns = np.sort(partitioned_columns[:, :k])
        chunk_result = Neighbors(chunk[top_columns], np.take_along_axis(scores, top_columns, 1))
        result = Neighbors.merge_top_k([result, chunk_result], k)
    return result


def _scan_rows(index: Index, rows: np.ndarray, queries: np.ndarray, k: int) -> Neighbors:
    """Scores every query against every one of `rows`, and returns the top `k`."""
    dimension = queries.shape[1]

    def compute_scores(chunk: np.ndarray) -> np.ndarray:
        blocks = split_rows(chunk, _ROWS_PER_BLOCK)
        return np.hstack([queries @ index.get_vectors(b)[:, :dimension].T for b in blocks])

    chunks = split_rows(rows, max(_ROWS_PER_BLOCK, _SCORES_PER_BATCH // len(queries)))
    return scan_chunks(chunks, compute_scores, len(queries), k)
