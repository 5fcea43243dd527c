"""The search pipeline: from query vectors to ranked rows of an index."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from retrieval_jax.base.errors import BadRequestError
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.indexes.protocol import Neighbors, SearchableIndex
from retrieval_jax.search.confidence import Candidates, ConfidenceModel, select_context
from retrieval_jax.search.evidence import (
    VERIFIED_SHORTLIST_SIZE,
    Verifications,
    expand_by_verified_matches,
    propagate_evidence,
)
from retrieval_jax.search.query_expansion import expand_queries
from retrieval_jax.search.reranking import SHORTLIST_SIZE, compute_reranked_scores
from retrieval_jax.search.score_fusion import ScoreFusion
from retrieval_jax.verification.features import FeatureBlob
from retrieval_jax.verification.graph import FeatureStore, verify_rows


@dataclass(frozen=True)
class SearchOptions:
    """The parameters of the pipeline's stages.

    Attributes:
      k: the number of results for each query.
      expansion_count: the number of neighbors for query expansion, or 0 to skip that stage.
      rerank: whether to re-rank a shortlist.
      min_score: the score below which a result is dropped.
      min_confidence: the confidence below which a result is dropped.
    """

    k: int = 10
    expansion_count: int = 0
    rerank: bool = False
    min_score: float | None = None
    min_confidence: float | None = None

    def __post_init__(self) -> None:
        if self.min_score is not None and math.isnan(self.min_score):
            raise BadRequestError("min_score must be a number, such as 0.5, got NaN.")
        if self.min_confidence is not None:
            check_min_confidence(self.min_confidence)

    @property
    def computes_confidence(self) -> bool:
        """Whether a search verifies each query's shortlist, and computes confidences."""
        return self.rerank or self.min_confidence is not None


class QueryFeatures(Protocol):
    """The local features of each query, by its index. A query without any has an empty blob."""

    def __getitem__(self, index: int, /) -> FeatureBlob: ...


class FilteredIndex(SearchableIndex, Protocol):
    """An index of the rows that match a filter."""

    def compute_filter_mask(self, rows: np.ndarray) -> np.ndarray:
        """Returns bool [N]: whether each of `rows` matches."""


class SearchResults(NamedTuple):
    """The results of Q queries as arrays [Q, k], best first.

    Attributes:
      rows: the rows of the index.
      scores: their scores. The results that a threshold dropped are last, and have NaN.
      confidences: their confidences, if those were computed.
      regions: where each verified result matches, and None for the others.
    """

    rows: np.ndarray
    scores: np.ndarray
    confidences: np.ndarray | None = None
    regions: np.ndarray | None = None


@dataclass(frozen=True)
class SearchPipeline:
    """Runs the stages of a search: expand, retrieve, verify, re-rank and threshold.

    The caller encodes the queries first, and maps the resulting rows to items afterwards. A filter
    only selects among the results. Verification and re-ranking read the unfiltered shortlist, so no
    score or confidence depends on the filter.

    Attributes:
      index: all rows.
      fusion: how old and new embeddings are scored together, during a refresh.
      filtered_index: the rows that may be returned, if there is a filter.
      store: the rows' local features and verified graph, if they have those.
      confidence_model: needed to compute confidences.
    """

    index: SearchableIndex
    fusion: ScoreFusion | None = None
    filtered_index: FilteredIndex | None = None
    store: FeatureStore | None = None
    confidence_model: ConfidenceModel | None = None

    def search(
        self, queries: np.ndarray, options: SearchOptions, features: QueryFeatures | None = None
    ) -> SearchResults:
        """Returns up to `options.k` rows for each of `queries` [Q, D].

        `features` has the queries' local features. Without them, nothing is verified.
        """
        if options.expansion_count:
            nearest_rows = self._retrieve_rows(queries, options.expansion_count).rows
            queries = expand_queries(queries, nearest_rows, self.index)
        if options.computes_confidence:
            return self._search_with_confidence(queries, options, features)
        rows, scores = self._retrieve_rows(queries, options.k, self.filtered_index)
        if options.min_score is not None:
            scores[scores < options.min_score] = np.nan
        return SearchResults(rows, scores)

    def compute_cosines(self, query: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns the similarity of `query` to each of `rows`, in [-1, 1] for every metric."""
        vectors = self.index.get_vectors(rows)
        if self.fusion:  # A fused score is a weighted mean of cosines.
            return np.asarray(vectors @ query)
        return np.asarray(l2_normalize(vectors) @ l2_normalize(query[None])[0])

    def _retrieve_rows(
        self, queries: np.ndarray, k: int, index: SearchableIndex | None = None
    ) -> Neighbors:
        index = self.index if index is None else index
        neighbors = index.find_neighbors(queries, k)
        if self.fusion:
            return self.fusion.correct_neighbors(queries, neighbors, index)
        return neighbors

    def _search_with_confidence(
        self, queries: np.ndarray, options: SearchOptions, features: QueryFeatures | None
    ) -> SearchResults:
        shortlists = self._retrieve_rows(queries, SHORTLIST_SIZE)
        verified_rows = shortlists.rows[:, :VERIFIED_SHORTLIST_SIZE]
        verifications = [
            self._verify_shortlist(features, index, rows)
            for index, rows in enumerate(verified_rows)
        ]
        expanded_queries = queries
        if options.rerank and any(verifications):
            expanded_queries = self._expand_verified_queries(queries, verifications)
            shortlists = self._retrieve_rows(expanded_queries, SHORTLIST_SIZE)
        candidates = shortlists
        if self.filtered_index is not None or options.k > SHORTLIST_SIZE:
            candidate_count = max(options.k, SHORTLIST_SIZE)
            candidates = self._retrieve_rows(expanded_queries, candidate_count, self.filtered_index)

        shape = (len(queries), min(options.k, candidates.rows.shape[1]))
        result_rows, result_scores = Neighbors.allocate_arrays(*shape)
        result_confidences = np.full(shape, np.nan, np.float32)
        regions = np.full(shape, None)
        if not result_rows.size:
            return SearchResults(result_rows, result_scores, result_confidences, regions)
        for index, (rows, scores) in enumerate(zip(*candidates, strict=True)):
            if options.rerank:
                rows, scores = self._rerank_rows(
                    expanded_queries[index], shortlists.rows[index], rows, verifications[index]
                )
            if options.min_confidence is None:  # Then no later row can move up.
                rows = rows[: options.k]
                scores = scores[: options.k]
            confidences = self._compute_confidences(
                queries[index], verified_rows[index], rows, verifications[index]
            )
            scores = _apply_thresholds(scores, confidences, options)
            order = np.argsort(np.isnan(scores), kind="stable")[: options.k]
            result_rows[index] = rows[order]
            result_scores[index] = scores[order]
            result_confidences[index] = confidences[order]
            _fill_regions(regions[index], rows[order], verifications[index] or {})
        return SearchResults(result_rows, result_scores, result_confidences, regions)

    def _expand_verified_queries(
        self, queries: np.ndarray, verifications: Sequence[Verifications | None]
    ) -> np.ndarray:
        expanded = queries.copy()
        for index, matches in enumerate(verifications):
            if matches:
                expanded[index] = expand_by_verified_matches(queries[index], matches, self.index)
        return self.fusion.copy_encoder_weights(expanded, queries) if self.fusion else expanded

    def _verify_shortlist(
        self, features: QueryFeatures | None, query_index: int, rows: np.ndarray
    ) -> Verifications | None:
        """Returns None if the query or the rows have no local features."""
        if self.store is None or features is None or not (blob := features[query_index]):
            return None
        return verify_rows(self.store, blob, rows.tolist())

    def _rerank_rows(
        self,
        query: np.ndarray,
        shortlist: np.ndarray,
        candidates: np.ndarray,
        verifications: Verifications | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `candidates` and the rows that the graph adds, with their scores, best first."""
        rows = candidates
        evidence = None
        if self.store is not None and verifications is not None:
            evidence = propagate_evidence(verifications, self.store)
            linked_rows = np.setdiff1d(np.array(list(evidence), int), candidates)
            if self.filtered_index is not None:
                linked_rows = linked_rows[self.filtered_index.compute_filter_mask(linked_rows)]
            rows = np.concatenate([candidates, linked_rows])
        scores = compute_reranked_scores(query, shortlist, rows, evidence, self.index, self.store)
        order = np.argsort(-scores, kind="stable")
        return rows[order], scores[order]

    def _compute_confidences(
        self,
        query: np.ndarray,
        shortlist: np.ndarray,
        rows: np.ndarray,
        verifications: Verifications | None,
    ) -> np.ndarray:
        if self.confidence_model is None:
            return np.full(len(rows), np.nan)
        # An object at the edge of a photo is probably not what the photo is of.
        supports_by_row = {
            row: match.support * match.centrality for row, match in (verifications or {}).items()
        }
        model = self.confidence_model
        context = select_context(shortlist, model.reference_rows, model.get_labels)
        all_rows = np.concatenate([rows, context])
        items = Candidates(
            labels=model.get_labels(all_rows),
            cosines=self.compute_cosines(query, all_rows),
            supports=np.array([supports_by_row.get(row, 0) for row in all_rows.tolist()]),
        )
        candidate_indices, context_indices = np.split(np.arange(len(all_rows)), [len(rows)])
        return model.compute_confidences(
            items.select_items(candidate_indices),
            items.select_items(context_indices),
        )


def check_min_confidence(min_confidence: float) -> None:
    if not 0 <= min_confidence <= 1:
        raise BadRequestError(f"min_confidence must be in [0, 1], got {min_confidence}.")


def _apply_thresholds(
    scores: np.ndarray, confidences: np.ndarray, options: SearchOptions
) -> np.ndarray:
    """Returns `scores` with NaN for each dropped result."""
    if options.min_score is not None:
        scores = np.where(scores < options.min_score, np.nan, scores)
    if options.min_confidence is not None:
        scores = np.where(confidences < options.min_confidence, np.nan, scores)
    return scores


def _fill_regions(regions: np.ndarray, rows: np.ndarray, verifications: Verifications) -> None:
    for rank in np.flatnonzero(np.isin(rows, list(verifications))):
        regions[rank] = verifications[rows[rank]].region
