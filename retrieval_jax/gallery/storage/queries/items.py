"""Queries for items and their fields, the allocation of rows, and the change log."""

import collections
from collections.abc import Sequence

import numpy as np

from retrieval_jax.gallery.storage.queries.base import MAX_INT32, QueryBase, fetch_integers
from retrieval_jax.gallery.storage.state import ShardCounts

# In the change log's column `encoder`: the item itself was added, replaced or deleted.
ITEM_CHANGE = ""
_ALL_ROWS = range(MAX_INT32)


class ItemQueries(QueryBase):
    def read_items(self, rows: np.ndarray) -> list[tuple[int, str, str | None]]:
        """Returns the (row, id, label) of the items at `rows`, sorted by row."""
        return sorted(self._execute_in_list("SELECT * FROM items WHERE row", rows.tolist()))

    def read_rows(self, row_range: range = _ALL_ROWS) -> np.ndarray:
        """Returns the rows in `row_range` that have an item, sorted ascending."""
        query = "SELECT row FROM items WHERE row >= ? AND row < ? ORDER BY row"
        return fetch_integers(self._connection.execute(query, [row_range.start, row_range.stop]))

    def find_rows(self, ids: Sequence[str]) -> dict[str, int]:
        """Returns the row of each of `ids` that exists."""
        return dict(self._execute_in_list("SELECT id, row FROM items WHERE id", ids))

    def read_fields(self, rows: np.ndarray) -> list[tuple[int, str, str | None, float | None]]:
        """Returns the (row, name, text, number) of each field value of these items."""
        if not self.state.fields:
            return []
        return list(self._execute_in_list("SELECT * FROM fields WHERE row", rows.tolist()))

    def find_changed_rows(
        self, since: int, encoder_ids: Sequence[str], row_range: range
    ) -> np.ndarray:
        """Returns the rows whose item, or whose vector of these encoders, changed after `since`."""
        # Versions 1 and 2 log an item's change with NULL.
        query = "SELECT row FROM changes WHERE number > ? AND coalesce(encoder, '')"
        rows = fetch_integers(self._execute_in_list(query, [ITEM_CHANGE, *encoder_ids], since))
        return np.unique(rows[(row_range.start <= rows) & (rows < row_range.stop)])

    def _allocate_rows(self, count: int) -> list[int]:
        """Returns `count` unused rows. It reuses those of deleted items first."""
        query = "SELECT row FROM free_rows ORDER BY row LIMIT ?"
        rows = [row for (row,) in self._connection.execute(query, [count])]
        self._delete_rows("free_rows", rows)
        first_new_row = self.state.next_row
        self.state.next_row += count - len(rows)
        rows += range(first_new_row, self.state.next_row)
        self.state.size += len(rows)
        for shard, row_count in self._count_rows_by_shard(rows):
            shard.size += row_count
        return rows

    def _release_rows(self, rows: Sequence[int]) -> None:
        self._connection.insert_rows("free_rows", zip(rows))
        self.state.size -= len(rows)
        for shard, row_count in self._count_rows_by_shard(rows):
            shard.size -= row_count

    def _log_change(self, rows: Sequence[int], encoder_id: str) -> None:
        """Keeps only each row's latest entry, so the log is bounded by the gallery's size."""
        self.state.last_change += 1
        self._upsert_rows("changes", ((row, encoder_id, self.state.last_change) for row in rows))
        for shard, row_count in self._count_rows_by_shard(rows):
            shard.edit_count += row_count

    def _count_rows_by_shard(self, rows: Sequence[int]) -> list[tuple[ShardCounts, int]]:
        row_counts = collections.Counter(row // self.state.shard_rows for row in rows)
        return [
            (self.state.shards.setdefault(shard_number, ShardCounts()), row_count)
            for shard_number, row_count in row_counts.items()
        ]
