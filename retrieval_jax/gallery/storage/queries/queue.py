"""Queries for the backfill queue of a refresh, and for items with approximated embeddings.

In the SQL, `place` is a position in the queue, `fault` is the error of an unreadable image, and
`stand_ins` lists the approximated items. Those names are stored.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from retrieval_jax.gallery.storage.queries.base import MAX_INT32, QueryBase, fetch_integers


class QueueQueries(QueryBase):
    def write_queue(self, rows: np.ndarray, start: int = 0) -> None:
        """Replaces the queue, with positions from `start`. Unreadable items keep their errors."""
        errors_by_row = {row: error for row, _, error in self.read_unreadable_items()}
        self._connection.execute("DELETE FROM queue")
        entries = (
            (position, row, errors_by_row.get(row))
            for position, row in enumerate(rows.tolist(), start)
        )
        self._connection.insert_rows("queue", entries)
        if self.state.refresh:
            unreadable_count = int(np.isin(rows, list(errors_by_row)).sum())
            self.state.refresh.pending_count = len(rows) - unreadable_count

    def read_queue(self, start: int = 0, limit: int = MAX_INT32) -> tuple[np.ndarray, np.ndarray]:
        """Returns the positions and rows of the first `limit` pending items from `start` on."""
        query = (
            "SELECT place, row FROM queue WHERE place >= ? AND fault IS NULL ORDER BY place LIMIT ?"
        )
        entries = self._connection.execute(query, [start, limit]).fetchall()
        positions, rows = np.array(entries, np.int64).reshape(-1, 2).T
        return positions, rows

    def dequeue_rows(self, rows: Sequence[int]) -> np.ndarray:
        """Removes `rows` from the queue, and returns a mask of those that were in it."""
        query = "SELECT row, fault IS NULL FROM queue WHERE row"
        is_pending_by_row = dict(self._execute_in_list(query, rows))
        if is_pending_by_row and self.state.refresh:
            self._delete_rows("queue", rows)
            self.state.refresh.pending_count -= sum(is_pending_by_row.values())
        return np.isin(rows, list(is_pending_by_row))

    def mark_rows_unreadable(self, errors_by_row: Mapping[int, str]) -> None:
        assert self.state.refresh
        if errors_by_row:
            query = "UPDATE queue SET fault = ? WHERE row = ? AND fault IS NULL"
            parameters = [(error, row) for row, error in errors_by_row.items()]
            cursor = self._connection.executemany(query, parameters)
            self.state.refresh.pending_count -= cursor.rowcount

    def requeue_unreadable_items(self) -> None:
        if self.state.refresh:
            query = "UPDATE queue SET fault = NULL WHERE fault IS NOT NULL"
            self.state.refresh.pending_count += self._connection.execute(query).rowcount

    def read_unreadable_items(self) -> list[tuple[int, str, str]]:
        """Returns the (row, id, error) of each item whose image the refresh could not read."""
        query = "SELECT row, id, fault FROM queue JOIN items USING (row) WHERE fault IS NOT NULL"
        return sorted(self._connection.execute(query))

    def read_approximated_items(self) -> list[tuple[int, str, str]]:
        """Returns the (row, id, error) of each item that a finished refresh left approximated."""
        query = "SELECT row, id, fault FROM stand_ins JOIN items USING (row)"
        return sorted(self._connection.execute(query))

    def write_approximated_items(self, items: Iterable[tuple[int, str, str]]) -> None:
        """Replaces the approximated items with these (row, id, error) tuples."""
        self._connection.execute("DELETE FROM stand_ins")
        self._connection.insert_rows("stand_ins", ((row, error) for row, _, error in items))

    def unmark_approximated_rows(self, rows: Sequence[int]) -> np.ndarray:
        """Removes `rows` from the approximated items, and returns a mask of those that were."""
        query = "SELECT row FROM stand_ins WHERE row"
        approximated_rows = fetch_integers(self._execute_in_list(query, rows))
        self._delete_rows("stand_ins", approximated_rows.tolist())
        return np.isin(rows, approximated_rows)
