"""Replaces the approximated embeddings that a finished refresh left for unreadable images."""

import math

import numpy as np

from retrieval_jax.base.machine import Precision
from retrieval_jax.data.decode_errors import DecodeErrorTracker
from retrieval_jax.data.sources import SourceLike
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.gallery import snapshots
from retrieval_jax.gallery.embedding_space import EmbeddingSpace
from retrieval_jax.gallery.encoder_cache import EncoderCache
from retrieval_jax.gallery.item_images import ItemImages
from retrieval_jax.gallery.storage.database import Database


def reembed_approximated_items(
    database: Database,
    encoders: EncoderCache,
    data: SourceLike | None = None,
    allow_changed_images: bool = False,
    precision: Precision = "auto",
) -> None:
    """Embeds each item that has an approximated embedding and whose image is readable again.

    Args:
      data: the images, if they are not where the gallery recorded them.
      allow_changed_images: whether to accept an image that differs from the indexed file.
    """
    with database.begin_read() as transaction:
        space = EmbeddingSpace.read_served_space(transaction)
        rows_by_id = {item_id: row for row, item_id, _ in transaction.read_approximated_items()}
    if not rows_by_id:
        return
    rows = np.array(sorted(rows_by_id.values()))
    images = ItemImages(database, rows, data, allow_changed_images).select_found()
    if not len(images):
        return
    (embedder,) = encoders.select_embedders(None, space, precision, all_encoders=False)
    decode_errors = DecodeErrorTracker(images.name, math.inf)
    for batch in embedder.embed_batches(images, decode_errors, quiet=True):
        _store_batch(database, batch, np.array([rows_by_id[item_id] for item_id in batch.ids]))
    snapshots.rebuild_stale_snapshots(database)


def _store_batch(database: Database, batch: Embeddings, rows: np.ndarray) -> None:
    with database.begin_write() as transaction:
        if transaction.state.encoder != batch.encoder.fingerprint:
            return
        # An item that was deleted or replaced in the meantime is no longer approximated.
        is_approximated = transaction.unmark_approximated_rows(rows.tolist())
        batch = batch.select_rows(np.flatnonzero(is_approximated))
        transaction.upsert_vectors(batch.encoder.fingerprint, rows[is_approximated], batch.vectors)
        transaction.upsert_digests(rows[is_approximated], batch)
