"""PostgreSQL's SQL dialect and vector encoding, and the view that users may query."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import psycopg
from psycopg import sql

from retrieval_jax.base.errors import BadRequestError
from retrieval_jax.gallery.storage.schema import get_column_types
from retrieval_jax.gallery.storage.state import GalleryState

_MAX_DIMENSION = 16_000  # Of a pgvector column.
_ROWS_PER_FETCH = 64
_COPY_TYPES = {
    "INTEGER": "int4",
    "BIGINT": "int8",
    "DOUBLE": "float8",
    "TEXT": "text",
    "BLOB": "bytea",
    "VECTOR": "bytea",
}


class PostgresConnection:
    """Implements `Connection` on a psycopg connection.

    It converts pgvector's binary format itself, a whole array at a time. The `pgvector` package
    converts one vector at a time, which about doubles the CPU time of bulk loads and reads.
    """

    in_list_sql = "= ANY(?)"

    def __init__(self, connection: psycopg.Connection):
        self._connection = connection

    def execute(self, query: str, parameters: Sequence[Any] = (), /) -> Any:
        return self._connection.execute(_translate_query(query), parameters, binary=True)

    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> Any:
        cursor = self._connection.cursor()
        cursor.executemany(_translate_query(query), rows)
        return cursor

    def insert_rows(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        statement = _translate_query(f"COPY {table} FROM STDIN (FORMAT BINARY)")
        with self._connection.cursor().copy(statement) as copy:
            copy.set_types([_COPY_TYPES[name] for name in get_column_types(table).values()])
            for row in rows:
                copy.write_row(row)

    def delete_rows(self, references: Sequence[tuple[str, str]], rows: Sequence[int]) -> None:
        """Deletes from all tables in one statement, which takes one round trip."""
        deletions = ", ".join(
            f"deletion_{index} AS (DELETE FROM {table} WHERE {column} = ANY(%(rows)s))"
            for index, (table, column) in enumerate(references)
        )
        self._connection.execute(_translate_query(f"WITH {deletions} SELECT"), {"rows": list(rows)})

    def stream_rows(self, query: str) -> Iterator[Sequence[Any]]:
        cursor = self._connection.cursor(binary=True)
        return cursor.stream(_translate_query(query), size=_ROWS_PER_FETCH)

    def encode_list(self, values: Sequence[Any]) -> list[Any]:
        """Drops strings with a NUL, which PostgreSQL rejects and so cannot have stored."""
        return [value for value in values if type(value) is not str or "\0" not in value]

    def encode_vectors(self, vectors: np.ndarray) -> Iterator[bytes]:
        """Encodes each as a 16-bit dimension, two zero bytes, and float32s, all big-endian."""
        dimension = vectors.shape[1]
        if dimension > _MAX_DIMENSION:
            raise BadRequestError(
                f"pgvector supports up to {_MAX_DIMENSION:,} dimensions, got {dimension:,}."
            )
        prefix = dimension.to_bytes(2) + bytes(2)
        return (EncodedVector(prefix + vector.tobytes()) for vector in vectors.astype(">f4"))

    def decode_vectors(self, blobs: Iterable[bytes], dimension: int) -> np.ndarray:
        # The prefix has the size of one float32.
        values = np.frombuffer(b"".join(blobs), ">f4").reshape(-1, dimension + 1)
        return values[:, 1:].astype(np.float32)


class EncodedVector(bytes):
    """A query parameter without a type, so that the server parses it as its column's type."""


class EncodedVectorDumper(psycopg.adapt.Dumper):
    format = psycopg.pq.Format.BINARY

    def dump(self, vector: bytes) -> bytes:
        return vector


def define_view(connection: psycopg.Connection, state: GalleryState) -> None:
    """Creates or replaces the view `gallery`. Fields come last, as it can only append columns."""
    column_template = sql.SQL(
        ", (SELECT {column} FROM fields f WHERE f.row = items.row AND name = {name}) AS {alias}"
    )
    field_columns = [
        column_template.format(
            column=sql.Identifier(field_type), name=name, alias=sql.Identifier(name)
        )
        for name, field_type in state.fields.items()
    ]
    statement = sql.SQL(
        "CREATE OR REPLACE VIEW gallery AS SELECT id, label, vector AS embedding{field_columns} "
        "FROM items JOIN vectors USING (row) WHERE encoder = {encoder_id}"
    ).format(field_columns=sql.Composed(field_columns), encoder_id=state.encoder)
    # Without a timeout, all writers would wait behind a user's long query on the view.
    connection.execute("SET LOCAL lock_timeout = '1s'")
    connection.execute(statement)


@functools.cache
def _translate_query(query: str) -> bytes:
    return query.replace("?", "%s").replace(" BLOB", " BYTEA").encode()
