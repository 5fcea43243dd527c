"""Reads a gallery's local features and verified pairs from its database, as a search needs them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.gallery.shard import ShardedIndex
from retrieval_jax.gallery.storage.database import Database
from retrieval_jax.gallery.storage.state import GalleryState
from retrieval_jax.gallery.storage.transaction import Transaction
from retrieval_jax.verification.features import EXTRACTOR_NAME, FeatureBlob
from retrieval_jax.verification.graph import Edge

FEATURE_SETTINGS = {"extractor": EXTRACTOR_NAME}  # Stored: the header's key `local_features`.


def has_local_features(state: GalleryState) -> bool:
    """Returns whether a gallery stores local features.

    Raises:
      UserError: they are from an extractor that this release does not have.
    """
    if state.local_features not in (None, FEATURE_SETTINGS):
        raise UserError(
            f"The gallery's local features have the unknown settings {state.local_features}; "
            "upgrade retrieval-jax."
        )
    return state.local_features is not None


@dataclass(frozen=True)
class StoredFeatures:
    """A `FeatureStore` for the rows of `index`, which has the changes up to `last_change`.

    The database may have newer ones. It omits those rows, which may now hold other images.
    """

    database: Database
    index: ShardedIndex
    last_change: int

    def read_features(self, rows: Sequence[int]) -> dict[int, FeatureBlob]:
        with self.database.begin_read() as transaction:
            return transaction.read_features(self._select_unchanged_rows(transaction, rows))

    def read_edges(self, rows: Sequence[int]) -> list[Edge]:
        with self.database.begin_read() as transaction:
            edges = transaction.read_edges(self._select_unchanged_rows(transaction, rows))
            other_rows = np.array([edge.other_row for edge in edges], int)
            indexed_rows = other_rows[self.index.compute_filter_mask(other_rows)].tolist()
            valid_rows = set(self._select_unchanged_rows(transaction, indexed_rows))
        return [edge for edge in edges if edge.other_row in valid_rows]

    def _select_unchanged_rows(
        self, transaction: Transaction, rows: Sequence[int]
    ) -> Sequence[int]:
        if transaction.state.last_change == self.last_change:
            return rows
        all_rows = range(transaction.state.next_row)
        changed_rows = transaction.find_changed_rows(self.last_change, [], all_rows)
        return list(set(rows).difference(changed_rows.tolist()))
