"""Reads additional columns from a CSV manifest, a directory's metadata tables, or Parquet files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from retrieval_jax.base.csv_files import read_rows
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import to_local_path
from retrieval_jax.data.readers.directory import read_metadata_rows
from retrieval_jax.data.readers.manifest import is_manifest_file, read_manifest_header
from retrieval_jax.data.readers.parquet import list_parquet_shards

_Columns = dict[str, list[Any]]


class CsvCell(str):
    """A value from a CSV file, which does not distinguish text from numbers."""


def read_columns(
    source: object, ids: Sequence[str], names: Sequence[str], optional_names: Sequence[str] = ()
) -> _Columns:
    """Reads columns by case-insensitive name.

    Args:
      source: a SOURCE. Only a local path can have columns.
      ids: the ids of all of the source's items, in order.
      names: the required columns.
      optional_names: the columns that are omitted if the source does not have them.

    Returns:
      For each column name, a value or None for each of `ids`.

    Raises:
      UserError: a required column is missing.
    """
    is_local = isinstance(source, str | os.PathLike) and "://" not in str(source)
    path = to_local_path(str(source)) if is_local else None
    requested_names = [*names, *optional_names]
    columns: _Columns = {}
    if path:
        columns = _read_local_columns(path, ids, [name.lower() for name in requested_names])
    columns = {name: values for name, values in columns.items() if len(values) == len(ids)}
    for name in names:
        if name.lower() not in columns:
            raise UserError(
                f"{path or 'The data'} has no column named {name!r}; fields come from a CSV "
                "manifest, from Parquet, or from a directory's metadata.csv."
            )
    return {name: columns[name.lower()] for name in requested_names if name.lower() in columns}


def _read_local_columns(path: Path, ids: Sequence[str], names: Sequence[str]) -> _Columns:
    if is_manifest_file(path):
        return _read_manifest_columns(path, names)
    shard_paths = list_parquet_shards(path)
    if shard_paths:
        return _read_parquet_columns(shard_paths, names)
    if path.is_dir():
        return _read_directory_columns(path, ids, names)
    return {}


def _read_manifest_columns(path: Path, names: Sequence[str]) -> _Columns:
    header = read_manifest_header(path)
    rows = [row for _, row in read_rows(path, header, names, allow_multiline=True)]
    return {name: [CsvCell(row[name]) for row in rows] for name in rows[0]}


def _read_directory_columns(directory: Path, ids: Sequence[str], names: Sequence[str]) -> _Columns:
    rows = read_metadata_rows(directory, ids, names)
    columns: _Columns = {}
    for name in names:
        if any(name in row.values for row in rows):
            columns[name] = [
                CsvCell(row.values.get(name, "")) if row.is_from_csv else row.values.get(name)
                for row in rows
            ]
    return columns


def _read_parquet_columns(shard_paths: Sequence[Path], names: Sequence[str]) -> _Columns:
    columns: _Columns = {}
    for path in shard_paths:
        try:
            stored_names = [
                field.name
                for field in pq.read_schema(path)
                if field.name.lower() in names and field.type != pa.binary()
            ]
            for name, values in pq.read_table(path, columns=stored_names).to_pydict().items():
                columns.setdefault(name.lower(), []).extend(values)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{path} is not readable Parquet ({error}).") from error
    return columns
