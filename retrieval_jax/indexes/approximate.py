"""The base class of the ScaNN and FAISS indexes.

Both partition the vectors by k-means, scan 4-bit product-quantization codes, and re-score the
candidates. The search parameters are tuned against exact search until they reach a target recall.
"""

import abc
import dataclasses
import math
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.indexes.exact import ExactIndex
from retrieval_jax.indexes.protocol import (
    TARGET_RECALL,
    Neighbors,
    Tuning,
    ensure_capacity,
    split_rows,
)

MIN_VECTORS = 256  # Training the codebooks needs this many.
RECALL_K = 100
_TUNING_QUERY_COUNT = 1000
_TRAINING_SAMPLE_SIZE = 200_000  # It is clipped to between 100 and 300 vectors per leaf.
_MAX_LEAF_SIZE = 600  # A smaller index has sqrt(N) leaves.
_MIN_SCANNED_CODES = 1000  # Scanning fewer saves no time, and only lowers recall.
_EXACT_SEARCH_CHUNK_ROWS = 131_072  # This bounds memory, as exact search copies its vectors.
# The fraction of the allowed misses that is reserved for sampling error and later changes.
_RECALL_MARGIN = 0.3
# The cost of re-scoring one dimension of a candidate, in the time to scan one byte of codes.
_INT8_RESCORING_COST = 4
_FLOAT32_RESCORING_COST = 10
_TUNING_SPLIT = slice(0, None, 2)
_VALIDATION_SPLIT = slice(1, None, 2)


class _SearchBudget(NamedTuple):
    leaves: int
    candidates: int


class ApproximateIndex(abc.ABC):
    """An `Index` that wraps a library's searcher, and maps the searcher's positions to rows."""

    method: ClassVar[str]

    def __init__(self, searcher: Any, tuning: Tuning, rows: np.ndarray):
        self.tuning = tuning
        self._searcher = searcher
        self._size = len(rows)
        self._row_by_position = rows.astype(np.intp)
        self._position_by_row = np.full(rows.max() + 1, -1, np.int32)
        self._position_by_row[rows] = np.arange(len(rows))

    @classmethod
    def from_vectors(
        cls,
        vectors: np.ndarray,
        target_recall: float = TARGET_RECALL,
        queries: np.ndarray | None = None,
        queries_are_indexed: bool = False,
        compact: bool = False,
        dimensions_per_code: int = 2,
    ) -> Self:
        """Builds an index, tunes it on half of a query sample, and measures recall on the rest.

        Args:
          vectors: float32 [N, dimension]. They get the rows 0 to N - 1.
          target_recall: the recall@100 against exact search to tune for.
          queries: representative queries. By default they are sampled from `vectors`.
          queries_are_indexed: whether `queries` were derived from `vectors`.
          compact: whether to re-score candidates with 8-bit copies of their vectors.
          dimensions_per_code: the number of dimensions that each 4-bit code quantizes.
        """
        vector_count = len(vectors)
        check_vector_count(vector_count)
        leaves = round(max(math.sqrt(vector_count), vector_count / _MAX_LEAF_SIZE))
        sample_size = int(np.clip(_TRAINING_SAMPLE_SIZE, 100 * leaves, 300 * leaves))
        training_rows = np.sort(np.random.default_rng(0).permutation(vector_count)[:sample_size])
        searcher = cls._build_searcher(vectors, training_rows, leaves, compact, dimensions_per_code)
        min_scanned_fraction = min(1, max(0.01, _MIN_SCANNED_CODES / vector_count))
        initial_tuning = Tuning(
            leaves=leaves,
            leaves_to_search=math.ceil(leaves * min_scanned_fraction),
            candidates=2 * RECALL_K,
            method=cls.method,
        )
        index = cls(searcher, initial_tuning, rows=np.arange(vector_count))

        if queries is None or len(queries) < 2:
            queries = vectors
        sample_indices = np.random.default_rng(0).permutation(len(queries))[:_TUNING_QUERY_COUNT]
        index._tune_parameters(
            queries=queries[sample_indices],
            vectors=vectors,
            target_recall=target_recall,
            # An indexed vector trivially finds itself, so that result does not count.
            skipped_results=1 if queries_are_indexed or queries is vectors else 0,
            leaf_cost=vector_count / leaves / dimensions_per_code / 2,
            candidate_cost=_INT8_RESCORING_COST if compact else _FLOAT32_RESCORING_COST,
        )
        return index

    @classmethod
    def from_directory(cls, directory: Path, tuning: Tuning, rows: np.ndarray) -> Self:
        """Loads an index that was saved unchanged. `rows` has the row of each of its vectors."""
        return cls(cls._load_searcher(directory), tuning, rows)

    def __len__(self) -> int:
        return self._size

    def find_neighbors(self, queries: np.ndarray, k: int) -> Neighbors:
        k = min(k, self._size)
        if not k:
            return Neighbors.create_empty(len(queries))
        scale = max(1, k / RECALL_K)
        candidates = math.ceil(scale * self.tuning.candidates)
        leaves = math.ceil(scale * self.tuning.leaves_to_search)
        positions, scores = self._find_positions(queries, k, candidates, leaves)
        return Neighbors(self._row_by_position.take(positions), scores)

    @abc.abstractmethod
    def get_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Returns the vectors of `rows`. The index must come from `from_directory`."""

    @abc.abstractmethod
    def apply_changes(
        self, deleted_rows: np.ndarray, rows: np.ndarray, vectors: np.ndarray
    ) -> None: ...

    @abc.abstractmethod
    def save_to_directory(self, directory: Path) -> None:
        """Writes into an existing directory. The libraries raise RuntimeError on a full disk."""

    @staticmethod
    @abc.abstractmethod
    def _load_searcher(directory: Path) -> Any: ...

    @staticmethod
    @abc.abstractmethod
    def _build_searcher(
        vectors: np.ndarray,
        training_rows: np.ndarray,
        leaves: int,
        compact: bool,
        dimensions_per_code: int,
    ) -> Any:
        """Returns a searcher that is trained on `training_rows` and contains all `vectors`."""

    @abc.abstractmethod
    def _scan_leaves(
        self, queries: np.ndarray, k: int, candidates: int, leaves: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Runs the library's search.

        Returns:
          positions: integers [Q, k].
          scores: float32 [Q, k].
          is_padded: bool [Q], true where a query has fewer than `k` results. None if none has.
        """

    def _get_positions(self, rows: np.ndarray) -> np.ndarray:
        """Returns the position of each row, or -1 if it is not indexed."""
        self._position_by_row = ensure_capacity(self._position_by_row, rows.max(initial=0) + 1, -1)
        return self._position_by_row[rows]

    def _register_appended_rows(self, rows: np.ndarray, first_position: int) -> None:
        end = first_position + len(rows)
        positions = np.arange(first_position, end)
        self._row_by_position = ensure_capacity(self._row_by_position, end, -1)
        self._row_by_position[positions] = rows
        self._position_by_row[rows] = positions
        self._size += len(rows)

    def _find_positions(
        self, queries: np.ndarray, k: int, candidates: int, leaves: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns positions and scores. A query with under `k` results retries with more leaves."""
        leaves = min(leaves, self.tuning.leaves)
        positions, scores, is_padded = self._scan_leaves(queries, k, candidates, leaves)
        if leaves < self.tuning.leaves and is_padded is not None and is_padded.any():
            positions[is_padded], scores[is_padded] = self._find_positions(
                queries[is_padded], k, candidates, 2 * leaves
            )
        return positions, scores

    def _tune_parameters(
        self,
        queries: np.ndarray,
        vectors: np.ndarray,
        target_recall: float,
        skipped_results: int,
        leaf_cost: float,
        candidate_cost: float,
    ) -> None:
        """Greedily raises leaves or candidates, by recall gain per cost, until on target."""
        k = RECALL_K + skipped_results
        # Recall is measured by score, so that any of several tied vectors counts as a hit.
        min_scores = _compute_kth_scores(queries, vectors, k) - 1e-5

        def measure_recall(budget: _SearchBudget, split: slice) -> float:
            positions, _ = self._find_positions(queries[split], k, budget.candidates, budget.leaves)
            results = zip(positions[:, skipped_results:], queries[split], strict=True)
            scores = np.array([vectors[rows] @ query for rows, query in results])
            return float((scores >= min_scores[split]).mean())

        max_budget = _SearchBudget(leaves=self.tuning.leaves, candidates=len(vectors))
        budget = _SearchBudget(self.tuning.leaves_to_search, self.tuning.candidates)
        recall = measure_recall(budget, _TUNING_SPLIT)
        required_recall = target_recall + _RECALL_MARGIN * (1 - target_recall)
        while recall < required_recall:
            miss_ratio = (1 - recall) / (1 - required_recall + 1e-9)
            growth = float(np.clip(miss_ratio**0.3, 1.06, 1.5))
            options = []
            for larger in _list_larger_budgets(budget, max_budget, growth):
                cost = leaf_cost * (larger.leaves - budget.leaves)
                cost += candidate_cost * (larger.candidates - budget.candidates)
                new_recall = measure_recall(larger, _TUNING_SPLIT)
                options.append(((new_recall - recall) / cost, new_recall, larger))
            if not options:
                break
            _, recall, budget = max(options)
        self.tuning = dataclasses.replace(
            self.tuning,
            leaves_to_search=budget.leaves,
            candidates=budget.candidates,
            recall=measure_recall(budget, _VALIDATION_SPLIT),
        )


def check_vector_count(vector_count: int) -> None:
    """Raises `UserError` if there are too few vectors to train an approximate index."""
    if vector_count < MIN_VECTORS:
        raise UserError(
            f"ScaNN and FAISS need at least {MIN_VECTORS} vectors, got {vector_count}; use the "
            "method exact."
        )


def _compute_kth_scores(queries: np.ndarray, vectors: np.ndarray, k: int) -> np.ndarray:
    """Returns each query's k-th highest exact score, as float32 [Q, 1]."""
    chunks = split_rows(vectors, _EXACT_SEARCH_CHUNK_ROWS)
    scores = np.hstack([ExactIndex(chunk).find_neighbors(queries, k).scores for chunk in chunks])
    return np.sort(scores)[:, [-k]]


def _list_larger_budgets(
    budget: _SearchBudget, max_budget: _SearchBudget, growth: float
) -> list[_SearchBudget]:
    """Returns `budget` with more leaves, and with more candidates, where `max_budget` allows."""
    larger_budgets = []
    if budget.leaves < max_budget.leaves:
        leaves = min(max_budget.leaves, math.ceil(growth * budget.leaves))
        larger_budgets.append(budget._replace(leaves=leaves))
    if budget.candidates < max_budget.candidates:
        candidates = min(max_budget.candidates, math.ceil(growth * budget.candidates))
        larger_budgets.append(budget._replace(candidates=candidates))
    return larger_budgets
