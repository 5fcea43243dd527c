"""Fits the confidence model to a gallery's own labels, by searching with a sample of its items."""

import collections
from collections.abc import Iterable, Iterator

import numpy as np

from retrieval_jax.search.confidence import (
    SUPPORT_COLUMNS,
    Calibration,
    Candidates,
    ConfidenceModel,
    compute_predictors,
    fit_weights,
    select_context,
)
from retrieval_jax.search.evidence import VERIFIED_SHORTLIST_SIZE
from retrieval_jax.search.pipeline import SearchPipeline
from retrieval_jax.search.reranking import SHORTLIST_SIZE

_SAMPLE_SIZE = 512
_UNKNOWN_QUERY_PERIOD = 4  # One query in this many is assumed to show nothing in the gallery.
_LABELS_PER_QUERY = 3  # The nearest ones, where confidence matters most.

LabeledShortlist = tuple[str | None, Candidates]  # A query's true label, and its shortlist.


def sample_calibration_indices(labels: np.ndarray) -> np.ndarray:
    """Returns a deterministic sample of the items whose label another item has too."""
    label_counts = collections.Counter(labels.tolist())
    if len(label_counts.keys() - {None}) < 2:  # There would be no wrong label to learn from.
        return np.empty(0, int)
    is_eligible = [label is not None and label_counts[label] > 1 for label in labels.tolist()]
    return np.random.default_rng(0).permutation(np.flatnonzero(is_eligible))[:_SAMPLE_SIZE]


def calibrate_pipeline(
    pipeline: SearchPipeline, model: ConfidenceModel, rows: np.ndarray, queries: np.ndarray
) -> Calibration:
    """Refits the calibration of `model` to the items at `rows`, whose vectors are `queries`."""
    return fit_calibration(_search_sample(pipeline, model, rows, queries), model.calibration)


def fit_calibration(shortlists: Iterable[LabeledShortlist], prior: Calibration) -> Calibration:
    """Fits both sets of weights. With few shortlists, they stay near `prior`."""
    predictor_blocks = [np.empty((0, len(prior.verified_weights)))]
    correct_blocks = [np.empty(0, bool)]
    for true_label, shortlist in shortlists:
        _, first_indices = np.unique(shortlist.labels.astype(str), return_index=True)
        is_used = shortlist.supports[first_indices] > 0
        is_used[np.argsort(first_indices)[:_LABELS_PER_QUERY]] = True
        is_used &= shortlist.labels[first_indices].astype(bool)
        candidates = shortlist.select_items(first_indices[is_used])
        predictor_blocks.append(compute_predictors(candidates, shortlist))
        correct_blocks.append(candidates.labels == true_label)
    predictors = np.concatenate(predictor_blocks)
    is_correct = np.concatenate(correct_blocks)
    has_support = predictors[:, SUPPORT_COLUMNS].any(axis=1)
    without_supports = predictors.copy()
    without_supports[:, SUPPORT_COLUMNS] = 0
    return Calibration(
        verified_weights=fit_weights(
            predictors[has_support], is_correct[has_support], prior.verified_weights
        ),
        unverified_weights=fit_weights(without_supports, is_correct, prior.unverified_weights),
    )


def _search_sample(
    pipeline: SearchPipeline, model: ConfidenceModel, rows: np.ndarray, queries: np.ndarray
) -> Iterator[LabeledShortlist]:
    """Yields each item's shortlist without itself, and for some also without their label."""
    get_labels = model.get_labels
    # The stored graph replaces verification, which would take a minute.
    edges = pipeline.store.read_edges(rows.tolist()) if pipeline.store else []
    supports_by_pair = {(edge.row, edge.other_row): edge.support for edge in edges}
    all_neighbors = pipeline.index.find_neighbors(queries, SHORTLIST_SIZE).rows
    for index, (row, label) in enumerate(zip(rows.tolist(), get_labels(rows), strict=True)):
        neighbors = all_neighbors[index][all_neighbors[index] != row]
        reference_rows = model.reference_rows
        if index % _UNKNOWN_QUERY_PERIOD == 0:
            neighbors = neighbors[get_labels(neighbors) != label]
            reference_rows = reference_rows[get_labels(reference_rows) != label]
            if len(neighbors) < VERIFIED_SHORTLIST_SIZE:  # A large label had filled the results.
                neighbors = np.union1d(neighbors, reference_rows)
                neighbors = neighbors[
                    np.argsort(-pipeline.compute_cosines(queries[index], neighbors))
                ]
        if len(neighbors):
            context = select_context(
                neighbors[:VERIFIED_SHORTLIST_SIZE], reference_rows, get_labels
            )
            cosines = pipeline.compute_cosines(queries[index], context)
            supports = [supports_by_pair.get((row, other), 0) for other in context.tolist()]
            yield label, Candidates(get_labels(context), cosines, np.array(supports))
