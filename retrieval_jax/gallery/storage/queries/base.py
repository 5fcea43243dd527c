"""The connection, the state and the SQL helpers that all query classes share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from retrieval_jax.gallery.storage.connection import Connection
from retrieval_jax.gallery.storage.schema import TABLES, get_column_types
from retrieval_jax.gallery.storage.state import GalleryState
from retrieval_jax.indexes.protocol import split_rows

MAX_INT32 = 2**31 - 1
_ROWS_PER_CHUNK = 8192


class QueryBase:
    def __init__(self, connection: Connection, state: GalleryState):
        self._connection = connection
        self.state = state

    def _execute_in_list(self, query: str, values: Sequence[Any], *parameters: Any) -> Any:
        """Runs `query`, which ends in a column name, with the condition `IN values` appended."""
        connection = self._connection
        return connection.execute(
            f"{query} {connection.in_list_sql}", [*parameters, connection.encode_list(values)]
        )

    def _delete_rows(self, table: str, rows: Sequence[int]) -> None:
        if len(rows):
            self._execute_in_list(f"DELETE FROM {table} WHERE row", rows)

    def _upsert_rows(self, table: str, entries: Iterable[Sequence[Any]]) -> None:
        """Inserts `entries`. Where the primary key exists, it updates only the last column."""
        columns = list(get_column_types(table))
        placeholders = ", ".join("?" for _ in columns)
        self._connection.executemany(
            f"INSERT INTO {table} VALUES ({placeholders}) "
            f"ON CONFLICT ({TABLES[table].primary_key}) "
            f"DO UPDATE SET {columns[-1]} = excluded.{columns[-1]}",
            entries,
        )


def split_into_chunks(rows: np.ndarray) -> list[np.ndarray]:
    """Splits `rows` into chunks whose vectors take little memory."""
    return split_rows(rows, _ROWS_PER_CHUNK)


def fetch_integers(cursor: Iterable[Sequence[int]]) -> np.ndarray:
    """Returns the first column of a query's result, as int64."""
    return np.fromiter((entry[0] for entry in cursor), np.int64)
