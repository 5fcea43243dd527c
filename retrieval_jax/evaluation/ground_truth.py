"""Which gallery items are relevant to each query, by labels or by a benchmark's lists of ids."""

import abc
import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.evaluation.metrics import (
    compute_average_precision,
    compute_trapezoid_average_precision,
)
from retrieval_jax.evaluation.retrieval_task import split_query_rows
from retrieval_jax.indexes.protocol import Neighbors
from retrieval_jax.search.pipeline import SearchOptions, SearchPipeline

_RANK_COUNT = 100
_ALL_RANKS = 2**30
_SAME_VECTOR_DISTANCE = 0.02  # Relative to the norm. It allows for bfloat16.

SearchQueries = Callable[[np.ndarray, int], Neighbors]  # From the queries' rows and k.


class Rankings(NamedTuple):
    """The results of a batch of scored queries. All but `indices` are [queries, ranks].

    Attributes:
      indices: the queries' indices in `GroundTruth.query_rows`.
      rows: gallery rows, best first. Ignored rows are moved to the end.
      scores: their scores, or -inf for ignored rows.
      hits: whether each is relevant.
    """

    indices: np.ndarray
    rows: np.ndarray
    scores: np.ndarray
    hits: np.ndarray


class QueryMetrics(NamedTuple):
    """The metrics of one system. Each array has a value for each scored query.

    Attributes:
      means: the mean of each metric, by name.
      first_hit_ranks: the zero-based rank of the first relevant result, or 100 if that is later.
      average_precisions: AP@100.
      top_scores: the score of the first result.
    """

    means: dict[str, float]
    first_hit_ranks: np.ndarray
    average_precisions: np.ndarray
    top_scores: np.ndarray


class GroundTruth(abc.ABC):
    """The relevant and the ignored gallery rows of each scored query.

    Attributes:
      query_rows: each scored query's row among all queries, or -1 if it could not be embedded.
      relevant_counts: its number of relevant items.
      max_ignored_count: the most rows that one query ignores.
      uses_full_ranking: whether the metrics include `map`, the trapezoid AP over all ranks.
    """

    query_rows: np.ndarray
    relevant_counts: np.ndarray
    max_ignored_count: int
    uses_full_ranking = False

    def rank_queries(self, search_queries: SearchQueries, k: int) -> Iterator[Rankings]:
        """Searches for the scored queries, with `k` unignored results for each."""
        for indices in split_query_rows(np.flatnonzero(self.query_rows >= 0)):
            rows, scores = search_queries(self.query_rows[indices], k + self.max_ignored_count)
            is_relevant, is_ignored = self._classify_results(indices, rows)
            order = np.argsort(is_ignored, axis=1, kind="stable")
            yield Rankings(
                indices=indices,
                rows=np.take_along_axis(rows, order, axis=1),
                scores=np.take_along_axis(np.where(is_ignored, -np.inf, scores), order, axis=1),
                hits=np.take_along_axis(is_relevant & ~is_ignored, order, axis=1),
            )

    def compute_metrics(self, pipeline: SearchPipeline, query_vectors: np.ndarray) -> QueryMetrics:
        """Returns mAP@100 and recall@1. A query that could not be embedded scores 0."""
        query_count = len(self.query_rows)
        hits = np.zeros((query_count, _RANK_COUNT), bool)
        top_scores = np.full(query_count, -np.inf)
        trapezoid_precisions = np.zeros(query_count)

        def search_queries(query_rows: np.ndarray, k: int) -> Neighbors:
            results = pipeline.search(query_vectors[query_rows], SearchOptions(k=k))
            return Neighbors(results.rows, results.scores)

        k = _ALL_RANKS if self.uses_full_ranking else _RANK_COUNT
        for rankings in self.rank_queries(search_queries, k):
            hits[rankings.indices, : rankings.hits.shape[1]] = rankings.hits[:, :_RANK_COUNT]
            top_scores[rankings.indices] = rankings.scores.max(axis=1, initial=-np.inf)
            if self.uses_full_ranking:
                for index, query_hits in zip(rankings.indices, rankings.hits, strict=True):
                    trapezoid_precisions[index] = compute_trapezoid_average_precision(
                        np.flatnonzero(query_hits), self.relevant_counts[index]
                    )
        average_precisions = compute_average_precision(hits, self.relevant_counts, _RANK_COUNT)
        means = {"map@100": float(average_precisions.mean()), "recall@1": float(hits[:, 0].mean())}
        if self.uses_full_ranking:
            means["map"] = float(trapezoid_precisions.mean())
        first_hit_ranks = np.where(hits.any(axis=1), hits.argmax(axis=1), _RANK_COUNT)
        return QueryMetrics(means, first_hit_ranks, average_precisions, top_scores)

    @abc.abstractmethod
    def _classify_results(
        self, indices: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns which of `rows` [Q, ranks] are relevant, and which are ignored."""


class LabelGroundTruth(GroundTruth):
    """An item is relevant to the queries with its label. A query ignores its own image.

    Attributes:
      class_names: the gallery's labels, sorted.
      gallery_classes: each item's index in `class_names`, or -1.
      query_classes: the same for all queries.
      self_match_rows: for all queries, the gallery row of the same image, or -1.
    """

    max_ignored_count = 1

    def __init__(self, gallery: Embeddings, queries: Embeddings):
        self.class_names = sorted(filter(None, set(gallery.labels)))
        class_by_name = {name: index for index, name in enumerate(self.class_names)}
        self.gallery_classes = np.array([class_by_name.get(x or "", -1) for x in gallery.labels])
        self.query_classes = np.array([class_by_name.get(x or "", -1) for x in queries.labels])
        self.self_match_rows = find_self_matches(gallery, queries)
        # Class -1 reads the extra last count, which is 0.
        class_sizes = np.bincount(
            self.gallery_classes[self.gallery_classes >= 0], minlength=len(self.class_names) + 1
        )
        relevant_counts = class_sizes[self.query_classes] - (self.self_match_rows >= 0)
        self.query_rows = np.flatnonzero(relevant_counts > 0)
        self.relevant_counts = relevant_counts[self.query_rows]

    def _classify_results(
        self, indices: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        query_rows = self.query_rows[indices, None]
        is_relevant = self.gallery_classes[rows] == self.query_classes[query_rows]
        return is_relevant, rows == self.self_match_rows[query_rows]


class IdGroundTruth(GroundTruth):
    """Each query has lists of relevant and ignored gallery rows. A missing image has the row -1."""

    def __init__(
        self,
        query_rows: np.ndarray,
        relevant_rows: Sequence[np.ndarray],
        ignored_rows: Sequence[np.ndarray],
        uses_full_ranking: bool,
    ):
        self.query_rows = query_rows
        self.uses_full_ranking = uses_full_ranking
        self.max_ignored_count = max(map(len, ignored_rows))
        self.relevant_counts = np.array(
            [
                len(relevant) - _is_member(ignored, relevant).sum()
                for relevant, ignored in zip(relevant_rows, ignored_rows, strict=True)
            ]
        )
        self._relevant_rows = relevant_rows
        self._ignored_rows = ignored_rows

    def _classify_results(
        self, indices: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        is_relevant = np.empty(rows.shape, bool)
        is_ignored = np.empty(rows.shape, bool)
        for position, index in enumerate(indices):
            is_relevant[position] = _is_member(rows[position], self._relevant_rows[index])
            is_ignored[position] = _is_member(rows[position], self._ignored_rows[index])
        return is_relevant, is_ignored


def build_label_ground_truth(gallery: Embeddings, queries: Embeddings) -> LabelGroundTruth:
    """Returns the ground truth by labels. Raises UserError if no query can be scored."""
    ground_truth = LabelGroundTruth(gallery, queries)
    if not len(ground_truth.query_rows):
        raise UserError(
            f"No query shares a label with another gallery image (the first query's is "
            f"{queries.labels[0]!r}); use a directory for each class, or a CSV with a label column."
        )
    return ground_truth


def build_id_ground_truth(
    gallery: Embeddings,
    queries: Embeddings,
    ids_by_query: Mapping[str, tuple[Sequence[str], Sequence[str]]],
    uses_full_ranking: bool = False,
) -> IdGroundTruth:
    """Returns the ground truth from the relevant and the ignored ids of each scored query."""
    gallery_rows = {item_id: row for row, item_id in enumerate(gallery.ids)}
    query_rows = {query_id: row for row, query_id in enumerate(queries.ids)}
    relevant_rows = []
    ignored_rows = []
    for relevant_ids, ignored_ids in ids_by_query.values():
        relevant_rows.append(np.sort([gallery_rows.get(x, -1) for x in relevant_ids]))
        ignored_rows.append(np.sort([gallery_rows[x] for x in ignored_ids if x in gallery_rows]))
    scored_rows = np.array([query_rows.get(query_id, -1) for query_id in ids_by_query])
    return IdGroundTruth(scored_rows, relevant_rows, ignored_rows, uses_full_ranking)


def find_self_matches(gallery: Embeddings, queries: Embeddings) -> np.ndarray:
    """Returns the gallery row that is each query's own image, or -1.

    That item has the query's file name and label, and either its digest or nearly its vector. Ids
    are not sufficient: train/ and test/ may both contain cat/1.jpg, and a manifest and a directory
    spell one path differently.
    """
    rows_by_key = collections.defaultdict(list)
    for row, key in enumerate(_list_name_label_pairs(gallery)):
        rows_by_key[key].append(row)
    self_match_rows = np.full(len(queries), -1)
    for index, key in enumerate(_list_name_label_pairs(queries)):
        rows = rows_by_key.get(key, [])
        digest = queries.digests[index]
        if same_file_rows := [row for row in rows if digest and gallery.digests[row] == digest]:
            self_match_rows[index] = same_file_rows[0]
        elif rows:
            vector = queries.vectors[index]
            distances = np.linalg.norm(gallery.vectors[rows] - vector, axis=1)
            if distances.min() <= _SAME_VECTOR_DISTANCE * np.linalg.norm(vector):
                self_match_rows[index] = rows[distances.argmin()]
    return self_match_rows


def _list_name_label_pairs(embeddings: Embeddings) -> Iterator[tuple[str, str | None]]:
    file_names = (item_id.rpartition("/")[2] for item_id in embeddings.ids)
    return zip(file_names, embeddings.labels, strict=True)


def _is_member(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Returns `np.isin(values, sorted_values)`, at a tenth of its cost."""
    return np.searchsorted(sorted_values, values, "right") > np.searchsorted(sorted_values, values)
