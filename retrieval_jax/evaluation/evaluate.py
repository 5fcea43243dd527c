"""Evaluation by labels: a gallery item is relevant to the queries that have its label."""

import collections
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.encoders.embedder import EmbedderLike, VectorsLike
from retrieval_jax.evaluation.ground_truth import (
    LabelGroundTruth,
    Rankings,
    build_label_ground_truth,
)
from retrieval_jax.evaluation.metrics import (
    KNN_NEIGHBOR_COUNT,
    compute_average_precision,
    compute_recall,
    find_score_threshold,
    predict_knn_classes,
)
from retrieval_jax.evaluation.query_results import PER_QUERY_KEY, QueryResult, describe_query
from retrieval_jax.evaluation.retrieval_task import RetrievalTask, split_query_rows
from retrieval_jax.gallery.gallery import Gallery
from retrieval_jax.indexes.protocol import Neighbors

HEADLINE_METRICS = ("map@100", "recall@1", "knn_accuracy")
_log = logging.getLogger(__name__)


def evaluate(
    gallery: Gallery | VectorsLike,
    queries: VectorsLike,
    model: EmbedderLike | None = None,
    *,
    ks: Sequence[int] = (5, 10),
    wanted_precision: float | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Scores retrieval by labels.

    Args:
      gallery: a stored gallery, a source of images, or embeddings.
      queries: a source of images, or embeddings.
      model: the encoder for images. The default is a stored gallery's own.
      ks: the ranks at which mAP and recall are reported, besides 1 and 100.
      wanted_precision: if given, the result has the `min_score` at which top matches reach it.
      **options: `method`, `metric`, `precision`, `max_broken_share` and `encoder_name`, as in
        `index`; `rerank`; `expand`, the number of neighbors for query expansion; and `per_query`,
        which adds each scored query's result under that key.

    Returns:
      `map@k`, `recall@k`, `knn_accuracy`, and counts of the scored queries and the items.

    Raises:
      UserError: an argument is invalid, or no query has a relevant item.
    """
    if any(k < 1 for k in ks):
        raise UserError(f"ks must be ranks of 1 or more, got {list(ks)}.")
    task = RetrievalTask(gallery, queries, model, **options)
    ground_truth = build_label_ground_truth(task.gallery, task.queries)
    _warn_about_labels(ground_truth)
    metrics = _compute_metrics(task, ground_truth, sorted({1, 100, *ks}))
    if wanted_precision is not None:
        top_scores, is_correct = _score_top_matches(task, ground_truth)
        metrics |= find_score_threshold(wanted_precision, top_scores, is_correct)
    return metrics | task.get_summary()


def _compute_metrics(
    task: RetrievalTask, ground_truth: LabelGroundTruth, ks: list[int]
) -> dict[str, Any]:
    has_duplicate = _find_duplicate_files(task, ground_truth.self_match_rows)
    totals: dict[str, float] = collections.defaultdict(float)
    query_results: list[QueryResult] = []
    for rankings in ground_truth.rank_queries(task.search_queries, max(*ks, KNN_NEIGHBOR_COUNT)):
        query_rows = ground_truth.query_rows[rankings.indices]
        relevant_counts = ground_truth.relevant_counts[rankings.indices]
        if task.per_query:
            query_results += _describe_queries(task, ground_truth, rankings)
        for k in ks:
            totals[f"map@{k}"] += compute_average_precision(rankings.hits, relevant_counts, k).sum()
            totals[f"recall@{k}"] += compute_recall(rankings.hits, k).sum()

        # The query's own image has the score -inf, and so no weight in the vote.
        classes = predict_knn_classes(ground_truth.gallery_classes[rankings.rows], rankings.scores)
        totals["knn_accuracy"] += (classes == ground_truth.query_classes[query_rows]).sum()

        top_rows = rankings.rows[:, 0]
        top_vectors = task.gallery.vectors[top_rows]
        is_close = np.isclose(top_vectors, task.queries.vectors[query_rows], atol=1e-6)
        has_duplicate[query_rows] |= is_close.all(axis=1)

    scored_count = len(ground_truth.query_rows)
    duplicate_count = int(has_duplicate[ground_truth.query_rows].sum())
    if duplicate_count:
        _log.warning(
            "%d queries find a copy of themselves under another name in the gallery.",
            duplicate_count,
        )
    return {
        **{name: float(total / scored_count) for name, total in totals.items()},
        "queries_scored": scored_count,
        "queries_unscored": len(task.queries) - scored_count,
        "queries_with_copy": duplicate_count,
        "queries_in_gallery": int((ground_truth.self_match_rows >= 0).sum()),
        **({PER_QUERY_KEY: query_results} if task.per_query else {}),
    }


def _describe_queries(
    task: RetrievalTask, ground_truth: LabelGroundTruth, rankings: Rankings
) -> Iterator[QueryResult]:
    for index, rows, scores, hits in zip(*rankings, strict=True):
        is_ranked = np.isfinite(scores)
        yield describe_query(
            task,
            ground_truth.query_rows[index],
            ranking=Neighbors(rows[is_ranked], scores[is_ranked]),
            hits=hits[is_ranked],
            relevant_count=ground_truth.relevant_counts[index],
        )


def _find_duplicate_files(task: RetrievalTask, self_match_rows: np.ndarray) -> np.ndarray:
    """Returns for each query whether the gallery has its file's bytes under another name."""
    gallery_digests = task.gallery.digests
    digest_counts = collections.Counter(filter(None, gallery_digests))
    is_self_match_identical = [
        row >= 0 and gallery_digests[row] == digest
        for row, digest in zip(self_match_rows, task.queries.digests, strict=True)
    ]
    identical_counts = np.array([digest_counts[digest or b""] for digest in task.queries.digests])
    return identical_counts > np.array(is_self_match_identical, int)


def _score_top_matches(
    task: RetrievalTask, ground_truth: LabelGroundTruth
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each labeled query's top score, and whether that match has its label.

    A query whose label is not in the gallery is included, since any match for it is wrong.
    """
    gallery_labels = np.array(task.gallery.labels, object)
    query_labels = np.array(task.queries.labels, object)
    top_scores = []
    is_correct = []
    for query_rows in split_query_rows(np.flatnonzero(query_labels.astype(bool))):
        rows, scores = task.search_queries(query_rows, 2)
        is_self_match = rows[:, 0] == ground_truth.self_match_rows[query_rows]
        top_match = (np.arange(len(query_rows)), np.where(is_self_match, 1, 0))
        top_scores.append(scores[top_match])
        top_rows = rows[top_match]
        is_correct.append(gallery_labels[top_rows] == query_labels[query_rows])
    return np.concatenate(top_scores), np.concatenate(is_correct)


def _warn_about_labels(ground_truth: LabelGroundTruth) -> None:
    query_count = len(ground_truth.query_classes)
    if unscored_count := query_count - len(ground_truth.query_rows):
        _log.warning(
            "%d of %d queries are not scored, as no other gallery image has their label.",
            unscored_count,
            query_count,
        )
    if len(ground_truth.class_names) == 1 and ground_truth.gallery_classes.min() == 0:
        _log.warning(
            "Every gallery image has the label %r, so any ranking is perfect.",
            ground_truth.class_names[0],
        )
