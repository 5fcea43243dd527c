"""Queries for the items' vectors."""

import itertools
import logging
from collections.abc import Iterator

import numpy as np

from retrieval_jax.base.errors import BadRequestError
from retrieval_jax.base.vectors import compute_indexable_mask
from retrieval_jax.gallery.storage.queries.base import fetch_integers, split_into_chunks
from retrieval_jax.gallery.storage.queries.items import ItemQueries

_MAX_LOGGED_IDS = 100
_log = logging.getLogger(__name__)


class VectorQueries(ItemQueries):
    def read_vectors(
        self, encoder_id: str, dimension: int, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Reads one encoder's vectors for `rows`, which must be sorted ascending.

        Returns:
          vectors: float32 [N, dimension]; zero where a vector is missing or not finite.
          valid_mask: bool [N].
        """
        query = "SELECT row, vector FROM vectors WHERE encoder = ? AND row"
        vectors = np.zeros((len(rows), dimension), np.float32)
        valid_mask = np.zeros(len(rows), bool)
        for chunk in split_into_chunks(rows):
            entries = self._execute_in_list(query, chunk.tolist(), encoder_id).fetchall()
            indices = np.searchsorted(rows, [row for row, _ in entries])
            stored = self._connection.decode_vectors((blob for _, blob in entries), dimension)
            # A vector that is not finite would crash an index, whoever stored it.
            is_finite = compute_indexable_mask(stored)
            vectors[indices] = stored
            valid_mask[indices] = is_finite
            if not is_finite.all():
                vectors[indices[~is_finite]] = 0
                self._log_non_finite_vectors(rows[indices[~is_finite]])
        return vectors, valid_mask

    def find_rows_with_vectors(self, encoder_id: str) -> np.ndarray:
        """Returns the rows that have a vector of this encoder, sorted ascending."""
        query = "SELECT row FROM vectors WHERE encoder = ? ORDER BY row"
        return fetch_integers(self._connection.execute(query, [encoder_id]))

    def find_rows_without_vectors(self, encoder_id: str) -> np.ndarray:
        """Returns the rows of the items that have no vector of this encoder."""
        rows = self.read_rows()
        return np.setdiff1d(rows, self.find_rows_with_vectors(encoder_id), assume_unique=True)

    def upsert_vectors(self, encoder_id: str, rows: np.ndarray, vectors: np.ndarray) -> None:
        """Stores one encoder's vectors for existing items, and logs the change."""
        self._upsert_rows("vectors", self._encode_vector_entries(encoder_id, rows, vectors))
        self._log_change(rows.tolist(), encoder_id)

    def _insert_vectors(self, encoder_id: str, rows: np.ndarray, vectors: np.ndarray) -> None:
        entries = self._encode_vector_entries(encoder_id, rows, vectors)
        self._connection.insert_rows("vectors", entries)

    def _encode_vector_entries(
        self, encoder_id: str, rows: np.ndarray, vectors: np.ndarray
    ) -> Iterator[tuple[int, str, bytes]]:
        # The caller may have modified the array since `Embeddings` validated it.
        if not compute_indexable_mask(vectors).all():
            raise BadRequestError("A vector is not finite, so nothing was stored.")
        blobs = self._connection.encode_vectors(vectors)
        return zip(rows.tolist(), itertools.repeat(encoder_id), blobs)

    def _log_non_finite_vectors(self, rows: np.ndarray) -> None:
        items = self.read_items(rows[:_MAX_LOGGED_IDS])
        _log.warning(
            "Skipping the items %s, whose vectors are not finite; add them again, or delete them.",
            ", ".join(repr(item_id) for _, item_id, _ in items),
        )
