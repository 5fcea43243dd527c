"""Selects the backend for a URI: a directory, or postgresql://USER@HOST:PORT/DATABASE#NAME."""

import importlib.util
import os
from contextlib import AbstractContextManager

from retrieval_jax.base.errors import make_missing_extra_error
from retrieval_jax.base.output_files import GALLERY_FILE
from retrieval_jax.base.paths import PathLike, is_database_uri, to_local_path
from retrieval_jax.gallery.storage.database import Database
from retrieval_jax.gallery.storage.sqlite import SqliteBackend


def open_database(uri: PathLike) -> Database:
    """Opens an existing gallery's database. Raises `UserError` if its header is unreadable."""
    database = _get_backend_class(uri)(uri)  # type: ignore[call-arg]
    database.read_state()
    return database


def create_database(uri: PathLike) -> AbstractContextManager[Database]:
    """Yields a staged database, as `Database.create_staged` does. It never overwrites `uri`."""
    return _get_backend_class(uri).create_staged(str(uri))


def is_gallery(uri: object) -> bool:
    """Returns whether `uri` is a database URL, or a directory that contains a gallery."""
    if not isinstance(uri, str | os.PathLike) or "://" in str(uri):
        return is_database_uri(uri)
    return (to_local_path(uri) / GALLERY_FILE).is_file()


def _get_backend_class(uri: PathLike) -> type[Database]:
    if not is_database_uri(uri):
        return SqliteBackend
    if not all(importlib.util.find_spec(name) for name in ("psycopg", "psycopg_pool")):
        raise make_missing_extra_error("A gallery in PostgreSQL", "postgres")
    from retrieval_jax.gallery.storage.postgres import PostgresBackend

    return PostgresBackend
