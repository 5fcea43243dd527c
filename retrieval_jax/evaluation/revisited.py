"""The Easy, Medium and Hard protocols of Revisited Oxford and Paris."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from retrieval_jax.data.readers.revisited import RevisitedBenchmark, open_revisited_benchmark
from retrieval_jax.encoders.embedder import EmbedderLike
from retrieval_jax.evaluation.metrics import (
    compute_average_precision,
    compute_trapezoid_average_precision,
)
from retrieval_jax.evaluation.query_results import PER_QUERY_KEY, describe_queries
from retrieval_jax.evaluation.retrieval_task import RetrievalTask


class _Protocol(NamedTuple):
    """The categories of images that are relevant, and those that are removed from a ranking."""

    relevant_categories: Sequence[str]
    ignored_categories: Sequence[str]

    def select_images(self, query: Mapping[str, list[int]]) -> tuple[list[int], list[int]]:
        """Returns the relevant and the ignored images of one query's ground truth."""
        relevant = [image for category in self.relevant_categories for image in query[category]]
        ignored = [image for category in self.ignored_categories for image in query[category]]
        return relevant, ignored


_PROTOCOLS = {
    "easy": _Protocol(["easy"], ["junk", "hard"]),
    "medium": _Protocol(["easy", "hard"], ["junk"]),
    "hard": _Protocol(["hard"], ["junk", "easy"]),
}


def evaluate_revisited(directory: Path, model: EmbedderLike, **options: Any) -> dict[str, Any]:
    """Scores `model`. The top-level metrics are Medium's. An undecodable query scores 0."""
    benchmark = open_revisited_benchmark(directory)
    task = RetrievalTask(benchmark.gallery, benchmark.queries, model, **options)
    # The task has no rows for undecodable images, so its rows differ from the benchmark's indices.
    index_by_id = {benchmark.gallery.get_id(i): i for i in range(len(benchmark.gallery))}
    index_by_row = np.array([index_by_id[image_id] for image_id in task.gallery.ids])
    neighbors = task.search_queries(np.arange(len(task.queries)), len(task.gallery))
    ranking_by_id = dict(zip(task.queries.ids, index_by_row[neighbors.rows], strict=True))
    rankings = [
        ranking_by_id.get(benchmark.queries.get_id(i), []) for i in range(len(benchmark.queries))
    ]
    metrics = score_rankings(rankings, benchmark.ground_truth)
    if task.per_query:
        metrics[PER_QUERY_KEY] = describe_queries(
            task, neighbors, list_medium_protocol_ids(benchmark)
        )
    return {
        "map@100": metrics["medium"]["map@100"],
        "recall@1": metrics["medium"]["mp@1"],
        **metrics,
        **task.get_summary(),
    }


def list_medium_protocol_ids(
    benchmark: RevisitedBenchmark,
) -> dict[str, tuple[list[str], list[str]]]:
    """Returns the relevant and the ignored ids of each query that has a relevant image."""
    ids_by_query = {}
    for query_index, query in enumerate(benchmark.ground_truth):
        relevant, ignored = _PROTOCOLS["medium"].select_images(query)
        if relevant:
            ids_by_query[benchmark.queries.get_id(query_index)] = (
                list(map(benchmark.gallery.get_id, relevant)),
                list(map(benchmark.gallery.get_id, ignored)),
            )
    return ids_by_query


def score_rankings(
    rankings: Sequence[Any], ground_truth: Sequence[Mapping[str, list[int]]]
) -> dict[str, Any]:
    """Returns each protocol's mean metrics, over the queries that have a relevant image in it."""
    metrics_by_protocol = {}
    for protocol_name, protocol in _PROTOCOLS.items():
        per_query = []
        for ranking, query in zip(map(np.asarray, rankings), ground_truth, strict=True):
            relevant, ignored = protocol.select_images(query)
            if relevant:
                hits = np.isin(ranking[~np.isin(ranking, ignored)], relevant)
                per_query.append(_compute_query_metrics(hits, len(relevant)))
        if per_query:
            means = {key: float(np.mean([row[key] for row in per_query])) for key in per_query[0]}
            metrics_by_protocol[protocol_name] = means | {"queries_scored": len(per_query)}
    return metrics_by_protocol


def _compute_query_metrics(hits: np.ndarray, relevant_count: int) -> dict[str, float]:
    ranks = np.flatnonzero(hits)
    # The benchmark's precision@k stops at the last relevant image if that comes before k.
    truncated_hits = hits[: ranks[-1] + 1] if len(ranks) else np.zeros(1)
    average_precision = compute_average_precision(hits[None], np.array([relevant_count]), 100)
    return {
        "map": compute_trapezoid_average_precision(ranks, relevant_count),
        **{f"mp@{k}": float(truncated_hits[:k].mean()) for k in (1, 5, 10)},
        "map@100": float(average_precision[0]),
    }
