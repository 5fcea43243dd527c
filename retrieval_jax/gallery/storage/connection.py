"""The interface that hides the differences between SQLite's and PostgreSQL's SQL."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np


class Connection(Protocol):
    """A database connection whose queries have `?` placeholders.

    Attributes:
      in_list_sql: the SQL that tests a column for membership in a list. Its one parameter comes
        from `encode_list`.
    """

    in_list_sql: str

    def execute(self, query: str, parameters: Sequence[Any] = (), /) -> Any: ...

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> Any: ...

    def insert_rows(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        """Inserts by the database's fastest method."""

    def delete_rows(self, references: Sequence[tuple[str, str]], rows: Sequence[int]) -> None:
        """For each (table, column) of `references`, deletes where the column is in `rows`."""

    def stream_rows(self, query: str) -> Iterator[Sequence[Any]]:
        """Yields the rows of a result that may not fit in memory."""

    def encode_list(self, values: Sequence[Any]) -> Any:
        """Converts `values` to the parameter of `in_list_sql`."""

    def encode_vectors(self, vectors: np.ndarray) -> Iterator[bytes]:
        """Converts each row of `vectors` to a value of a VECTOR column."""

    def decode_vectors(self, blobs: Iterable[bytes], dimension: int) -> np.ndarray:
        """Converts values of a VECTOR column to float32 [N, dimension]."""
