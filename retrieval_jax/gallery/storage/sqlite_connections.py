"""Pooled connections to one SQLite file, which may be replaced, read-only or on a full disk."""

import json
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.gallery.storage.schema import get_column_types

BUSY_TIMEOUT_SECONDS = 600
# The URI parameters of each way to open the file. None of them creates it.
_READ_WRITE = "mode=rw"
_READ_ONLY = "mode=ro&readonly_shm=1"  # Indexes the write-ahead log in memory.
_IMMUTABLE = "immutable=1"  # Takes no locks and ignores the log, so we check for changes.
# Reading a database in WAL mode creates two files beside it. These errors say that this failed.
_UNWRITABLE_ERRORS = ("SQLITE_CANTOPEN", "SQLITE_IOERR_SHM", "SQLITE_READONLY", "SQLITE_FULL")


class SqliteConnection(sqlite3.Connection):
    """Implements `Connection`. `generation` is that of the pool when it lent this one."""

    in_list_sql = "IN (SELECT value FROM json_each(?))"
    generation = 0

    def encode_list(self, values: Sequence[Any]) -> str:
        return json.dumps(list(values))

    def insert_rows(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        placeholders = ", ".join("?" * len(get_column_types(table)))
        self.executemany(f"INSERT INTO {table} VALUES ({placeholders})", rows)

    def delete_rows(self, references: Sequence[tuple[str, str]], rows: Sequence[int]) -> None:
        parameters = [self.encode_list(rows)]
        for table, column in references:
            self.execute(f"DELETE FROM {table} WHERE {column} {self.in_list_sql}", parameters)

    def stream_rows(self, query: str) -> Iterator[Sequence[Any]]:
        return self.execute(query)

    def encode_vectors(self, vectors: np.ndarray) -> Iterator[bytes]:
        return (vector.tobytes() for vector in np.asarray(vectors, "<f4"))

    def decode_vectors(self, blobs: Iterable[bytes], dimension: int) -> np.ndarray:
        return np.frombuffer(b"".join(blobs), "<f4").reshape(-1, dimension)


class SqlitePool:
    """Gives each transaction its own connection. Its generation advances when it reopens `file`."""

    def __init__(self, file: str):
        self._file = file
        self._lock = threading.Lock()
        self._mode = _READ_WRITE
        self._signature: tuple[int, ...] = ()
        self._generation = 0
        # The first connection is never lent, and only detects changes.
        self._idle_connections: list[SqliteConnection] = []
        weakref.finalize(self, _close_connections, self._idle_connections)

    def get_version(self) -> tuple[int, int]:
        """Returns the generation, and a number that changes with each commit."""
        with self._lock, ErrorTranslator(self._file):
            self._reopen_if_replaced()
            (data_version,) = self._idle_connections[0].execute("PRAGMA data_version").fetchone()
            return self._generation, data_version

    @contextmanager
    def borrow_connection(self, for_writing: bool = False) -> Iterator[SqliteConnection]:
        with ErrorTranslator(self._file):
            with self._lock:
                self._reopen_if_replaced()
                if for_writing and self._mode != _READ_WRITE:
                    self._reopen_file(_READ_WRITE)  # The disk may have free space again.
                mode = self._mode
                signature = self._signature
                if len(self._idle_connections) > 1:
                    connection = self._idle_connections.pop()
                else:
                    connection = self._open_connection(mode)
                connection.generation = self._generation
            try:
                yield connection
            finally:
                with self._lock:
                    if connection.generation == self._generation:
                        self._idle_connections.append(connection)
                    else:
                        connection.close()
            if mode == _IMMUTABLE and signature[:-1] != self._read_signature(mode)[:-1]:
                raise UserError(f"{self._file} changed while it was read; try again.")

    def _reopen_if_replaced(self) -> None:
        if self._read_signature(self._mode) == self._signature and self._idle_connections:
            return
        _close_connections(self._idle_connections)
        try:
            self._reopen_file(_READ_WRITE)
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith(_UNWRITABLE_ERRORS):
                raise
            self._reopen_file(_READ_ONLY if self._get_journal_size() else _IMMUTABLE)

    def _reopen_file(self, mode: str) -> None:
        signature = self._read_signature(mode)
        if self._mode == _READ_ONLY:  # Its read-only index of the log is shared in the process.
            _close_connections(self._idle_connections)
        connection = self._open_connection(mode)
        _close_connections(self._idle_connections)
        self._idle_connections.append(connection)
        self._mode = mode
        self._signature = signature
        self._generation += 1

    def _open_connection(self, mode: str) -> SqliteConnection:
        connection = sqlite3.connect(
            f"{Path(self._file).as_uri()}?{mode}",
            timeout=BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            factory=SqliteConnection,
            uri=True,
        )
        try:
            connection.execute("PRAGMA schema_version").fetchone()  # SQLite opens files lazily.
        except BaseException:
            connection.close()
            raise
        return connection

    def _read_signature(self, mode: str) -> tuple[int, ...]:
        """Returns values that change when connections in `mode` must be reopened.

        No other file can get this one's inode while a connection keeps it open.
        """
        try:
            status = os.stat(self._file)
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(
                f"{os.path.dirname(self._file)} is not a gallery; create one with index."
            ) from None
        if mode == _IMMUTABLE:
            return status.st_ino, status.st_size, status.st_mtime_ns, self._get_journal_size()
        return status.st_dev, status.st_ino

    def _get_journal_size(self) -> int:
        """Returns the bytes of transactions that are not in the database file."""
        paths = (self._file + suffix for suffix in ("-wal", "-journal"))
        return sum(os.path.getsize(path) for path in paths if os.path.exists(path))


class ErrorTranslator:
    """Translates SQLite's exceptions. A generator would add a microsecond to every search."""

    def __init__(self, file: str):
        self._file = file

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, sqlite3.OperationalError):
            raise UserError(f"{self._file} cannot be used ({error}); nothing changed.") from error
        if type(error) is sqlite3.DatabaseError:
            raise UserError(
                f"{self._file} is damaged ({error}); restore the gallery from a copy, or run "
                "index again."
            ) from error


def _close_connections(connections: list[SqliteConnection]) -> None:
    while connections:
        connections.pop().close()
