"""Writes the errors of an evaluation as a self-contained HTML page."""

import collections
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from retrieval_jax.base.paths import PathLike, write_atomically
from retrieval_jax.data.sources import open_source
from retrieval_jax.encoders.precomputed import is_vector_data
from retrieval_jax.evaluation.benchmarks import open_benchmark
from retrieval_jax.evaluation.query_results import RANK_COUNT, QueryResult, get_query_results
from retrieval_jax.gallery.gallery import Gallery
from retrieval_jax.gallery.storage.backends import is_gallery
from retrieval_jax.reports.grid import encode_thumbnails, resolve_page_path
from retrieval_jax.reports.templates import render_template, to_data_uri

_MAX_QUERY_COUNT = 50
_MAX_CONFUSION_COUNT = 20


def write_failure_report(
    results: Mapping[str, Any],
    out: PathLike,
    gallery: Any = None,
    queries: Any = None,
    *,
    data: PathLike | None = None,
) -> None:
    """Writes a page with the worst queries, the most confused labels and precision-recall curves.

    Args:
      results: the result of `evaluate` or `evaluate_benchmark` with `per_query=True`.
      out: the path of the page.
      gallery: the evaluated gallery, for its images. Vectors have none.
      queries: the evaluated queries, for their images.
      data: the evaluated benchmark, in place of `gallery` and `queries`.

    Raises:
      UserError: `results` has no per-query results, or `out` exists and is not a generated page.
    """
    output_path = resolve_page_path(out)
    query_results = get_query_results(results)
    if data is not None:
        gallery, queries, _ = open_benchmark(data)
    imperfect_results = [result for result in query_results if result["ap@100"] < 1]
    worst_results = sorted(imperfect_results, key=lambda result: result["ap@100"])[
        :_MAX_QUERY_COUNT
    ]
    item_ids = {match["id"] for result in worst_results for match in result["matches"]}
    chart = io.BytesIO()
    _plot_precision_recall(query_results).savefig(chart, format="png", dpi=130)
    page = render_template(
        "failures.html",
        results=results,
        query_count=len(query_results),
        imperfect_count=len(imperfect_results),
        worst_results=worst_results,
        confusions=_count_confusions(query_results),
        chart=to_data_uri(chart.getvalue(), "png"),
        query_thumbnails=_load_thumbnails(queries, [result["query"] for result in worst_results]),
        item_thumbnails=_load_thumbnails(gallery, list(item_ids)),
    )
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(page)


def _count_confusions(query_results: Sequence[QueryResult]) -> list[tuple[tuple[str, str], int]]:
    """Returns the most frequent pairs of a query's label and its wrong top match's label."""
    counts = collections.Counter(
        (result["label"], match["label"])
        for result in query_results
        for match in result["matches"][:1]
        if result["label"] and match["label"] and not match["relevant"]
    )
    return counts.most_common(_MAX_CONFUSION_COUNT)


def _plot_precision_recall(query_results: Sequence[QueryResult]) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    rank_axes, threshold_axes = figure.subplots(1, 2)

    hits = np.zeros((len(query_results), RANK_COUNT + 1))
    for query_hits, result in zip(hits, query_results, strict=True):
        query_hits[result["hit_ranks"]] = 1
    hit_counts = hits[:, 1:].cumsum(axis=1)
    relevant_counts = np.array([[result["relevant_count"]] for result in query_results])
    recalls = (hit_counts / relevant_counts).mean(axis=0)
    rank_axes.plot(recalls, hit_counts.mean(axis=0) / np.arange(1, RANK_COUNT + 1), ".-")
    rank_axes.set_title(f"The first k matches, for k from 1 to {RANK_COUNT}")

    top_matches = [match for result in query_results for match in result["matches"][:1]]
    top_matches.sort(key=lambda match: -match["score"])
    correct_counts = np.cumsum([match["relevant"] for match in top_matches])
    precisions = correct_counts / np.arange(1, len(top_matches) + 1)
    threshold_axes.plot(correct_counts / len(query_results), precisions)
    threshold_axes.set_title("The top match, as the minimum score falls")

    for axes in (rank_axes, threshold_axes):
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _load_thumbnails(images: Any, ids: list[str]) -> dict[str, str]:
    if is_gallery(images):
        images = Gallery(images)
    if isinstance(images, Gallery):
        return encode_thumbnails(images.open_images(ids), ids)
    if images is None or is_vector_data(images):
        return {}
    return encode_thumbnails(open_source(images), ids)
