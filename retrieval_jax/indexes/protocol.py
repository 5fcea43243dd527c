"""The interface of every index. It works on arrays, and has no ids, images or encoders."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

TARGET_RECALL = 0.95


class Neighbors(NamedTuple):
    """The results of Q queries, best first.

    Attributes:
      rows: integers [Q, k].
      scores: float32 [Q, k].
    """

    rows: np.ndarray
    scores: np.ndarray

    @classmethod
    def create_empty(cls, query_count: int) -> "Neighbors":
        """Returns zero results for each query."""
        return cls.allocate_arrays(query_count, k=0)

    @classmethod
    def allocate_arrays(cls, query_count: int, k: int) -> "Neighbors":
        """Returns uninitialized arrays for the caller to fill."""
        return cls(np.empty((query_count, k), np.int32), np.empty((query_count, k), np.float32))

    @classmethod
    def merge_top_k(cls, results: Sequence["Neighbors"], k: int) -> "Neighbors":
        """Merges several results for the same queries. Ties go to the earlier result."""
        rows = np.hstack([result.rows for result in results])
        scores = np.hstack([result.scores for result in results])
        order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        return cls(
            rows=np.take_along_axis(rows, order, axis=1),
            scores=np.take_along_axis(scores, order, axis=1),
        )


@dataclass(frozen=True)
class Tuning:
    """The search parameters of an approximate index for k = 100, and their measured recall.

    The field names are keys of the gallery header.

    Attributes:
      leaves: the number of k-means partitions.
      leaves_to_search: the number of partitions that a query scans.
      candidates: the number of results that are re-scored.
      recall: recall@100 against exact search.
      method: the library that built the index.
    """

    leaves: int
    leaves_to_search: int
    candidates: int
    recall: float = 0.0
    method: str = "scann"


class SearchableIndex(Protocol):
    """Vectors that are addressed by row and ranked by dot product."""

    def find_neighbors(self, queries: np.ndarray, k: int) -> Neighbors:
        """Returns the top `k` rows for each query, or all rows if there are fewer."""

    def get_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Returns the vectors of indexed `rows`, which may be quantized or padded with zeros."""


class Index(SearchableIndex, Protocol):
    """A mutable index. Searches may run concurrently, but not during `apply_changes`."""

    def __len__(self) -> int: ...

    def apply_changes(
        self, deleted_rows: np.ndarray, rows: np.ndarray, vectors: np.ndarray
    ) -> None:
        """Removes those of `deleted_rows` that are indexed, and upserts `vectors` at `rows`."""


def ensure_capacity(array: np.ndarray, size: int, fill_value: object) -> np.ndarray:
    """Returns `array`, or a copy that is extended with `fill_value` to at least `size` entries.

    The copy has an eighth more than `size`, so that reallocations are rare.
    """
    if size <= len(array):
        return array
    padding_length = size + size // 8 - len(array)
    padding = np.full((padding_length, *array.shape[1:]), fill_value, array.dtype)
    return np.concatenate([array, padding])


def split_rows(array: np.ndarray, chunk_size: int) -> list[np.ndarray]:
    """Splits `array` into views of at most `chunk_size` rows. An empty array gives one view."""
    return np.split(array, range(chunk_size, len(array), chunk_size))
