"""Galleries whose labels are the literal parent directories of their images.

Earlier releases labeled `photos/train/cat/1.jpg` as `train/cat`, which no query has now.
"""

import logging
from collections.abc import Iterable

from retrieval_jax.base.errors import UserError
from retrieval_jax.data.sources import open_source
from retrieval_jax.encoders.embeddings import Embeddings

_log = logging.getLogger(__name__)


def update_literal_labels(
    items: Embeddings, source_location: str | None, query_labels: Iterable[str | None]
) -> Embeddings:
    """Returns `items` with their source's current labels, if more queries match those."""
    expected_labels = set(query_labels)
    if expected_labels <= {None, *items.labels}:
        return items
    try:
        source = open_source(source_location or "")
    except UserError:
        return items
    current_labels = dict(
        zip(source.get_ids().to_pylist(), source.get_labels().to_pylist(), strict=True)
    )
    labels = [
        current_labels.get(item_id, label) if label == item_id.rpartition("/")[0] else label
        for item_id, label in zip(items.ids, items.labels, strict=True)
    ]
    if len(expected_labels & set(labels)) <= len(expected_labels & set(items.labels)):
        return items
    _log.warning(
        "Scoring by the labels that %s has now; add it again to store them.", source_location
    )
    return items.replace_labels(labels)
