"""Queries for local features and verified pairs."""

from collections.abc import Iterable, Sequence

import numpy as np

from retrieval_jax.gallery.storage.queries.base import QueryBase, fetch_integers
from retrieval_jax.verification.features import FeatureBlob
from retrieval_jax.verification.graph import Edge


class FeatureQueries(QueryBase):
    def read_features(self, rows: Sequence[int]) -> dict[int, FeatureBlob]:
        entries = self._execute_in_list("SELECT * FROM local_features WHERE row", rows)
        return dict(sorted(entries))

    def find_rows_with_features(self, rows: np.ndarray) -> np.ndarray:
        """Returns those of `rows` that have local features, sorted ascending."""
        entries = self._execute_in_list("SELECT row FROM local_features WHERE row", rows.tolist())
        return np.sort(fetch_integers(entries))

    def upsert_features(self, entries: Iterable[tuple[int, FeatureBlob]]) -> None:
        """Stores each (row, features), unless the blob is empty."""
        self._upsert_rows("local_features", (entry for entry in entries if entry[1]))

    def read_edges(self, rows: Sequence[int]) -> list[Edge]:
        """Returns each verified pair of one of `rows`, with that row first."""
        query = "SELECT {0}, {1}, inlier_count FROM verified_pairs WHERE {0}"
        entries = [
            *self._execute_in_list(query.format("row", "other_row"), rows),
            *self._execute_in_list(query.format("other_row", "row"), rows),
        ]
        return sorted(map(Edge._make, entries))

    def find_unmined_rows(self, encoder_id: str) -> np.ndarray:
        """Returns the rows whose neighbors under this encoder have not been verified, sorted."""
        query = "SELECT row FROM items EXCEPT SELECT row FROM mined_rows WHERE encoder = ?"
        return np.sort(fetch_integers(self._connection.execute(query, [encoder_id])))

    def insert_edges(
        self, edges: Iterable[Edge], mined_rows: Iterable[int], encoder_id: str
    ) -> None:
        """Stores the pairs that were found among the neighbors of `mined_rows`."""
        self._connection.executemany(
            "INSERT INTO verified_pairs VALUES (?, ?, ?, NULL, ?) ON CONFLICT DO NOTHING",
            ((*edge, encoder_id) for edge in edges),
        )
        self._connection.executemany(
            "INSERT INTO mined_rows VALUES (?, ?) ON CONFLICT DO NOTHING",
            ((row, encoder_id) for row in mined_rows),
        )
