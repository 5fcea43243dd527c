"""Parquet files of images, as Hugging Face Datasets writes them, and their detection."""

import functools
import json
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.output_files import EMBEDDINGS_HEADER_KEY, PACKED_MANIFEST
from retrieval_jax.base.paths import to_local_path
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.readers.file_types import TAR_SUFFIXES
from retrieval_jax.data.readers.shards import LABEL_KEYS, ShardedSource, ShardEntry, list_shards
from retrieval_jax.data.records import Record

_IMAGE_COLUMN_NAMES = ("image", "img", "jpg", "png")
_CACHED_ROW_GROUP_COUNT = 4
_ROW_GROUP_LOCK = threading.Lock()  # Without it, each thread would read the same row group.


class ParquetSource(ShardedSource):
    """Parquet with a column of image files. Reading one image reads its entire row group.

    An image's location is the index of its row group, and its row in that group.
    """

    has_slow_random_access = True

    def __init__(self, path: Path, shard_paths: Sequence[Path]):
        entries = []
        for shard_index, shard_path in enumerate(shard_paths):
            entries += _list_entries(shard_path, shard_index)
        super().__init__(path, shard_paths, entries)
        self.ids_given = "id" in pq.read_schema(shard_paths[0]).names

    def __getitem__(self, index: int) -> Record:
        row_group, row = self._locations[index].tolist()
        path = self._get_shard_path(index)
        with _ROW_GROUP_LOCK:
            data = _read_row_group(path, path.stat().st_mtime_ns, row_group)[row].as_py()
        if data is None:
            raise ImageDecodeError("its row contains no image file")
        return Record(self.get_id(index), self._labels[index].as_py(), data)


def is_embeddings_file(path: object) -> bool:
    """Returns whether `path` is a .npy file, or Parquet that has embeddings or has no images."""
    if not isinstance(path, str | os.PathLike):
        return False
    if "://" in str(path) or not to_local_path(path).exists():
        return str(path).lower().endswith((".parquet", ".npy"))
    local_path = to_local_path(path)
    is_packed = (local_path / PACKED_MANIFEST).exists()
    shard_paths = [] if is_packed else list_parquet_shards(local_path)
    if not shard_paths:
        return local_path.suffix.lower() == ".npy"
    try:
        schema = pq.read_schema(shard_paths[0])
    except (pa.ArrowException, OSError):
        return True  # Reading the embeddings reports the corrupt file.
    return "embedding" in schema.names or not _find_image_column(schema)


def list_parquet_shards(path: Path) -> list[Path]:
    """Returns the Parquet files that contain the items of `path`.

    Where a directory has image shards, files that `embed` wrote there are skipped, and so are the
    Parquet files of metadata that img2dataset writes next to its tars.
    """
    shard_paths = list_shards(path, (".parquet", *TAR_SUFFIXES))
    parquet_paths = [shard for shard in shard_paths if shard.name.lower().endswith(".parquet")]
    if len(shard_paths) < 2:
        return parquet_paths
    try:
        footers = {shard: pq.read_metadata(shard) for shard in parquet_paths}
    except (pa.ArrowException, OSError):
        return parquet_paths  # Reading the items reports the corrupt file.
    external_schemas = {
        shard: footer.schema.to_arrow_schema()
        for shard, footer in footers.items()
        if EMBEDDINGS_HEADER_KEY not in (footer.metadata or {})
    }
    if any("embedding" in schema.names for schema in external_schemas.values()):
        return parquet_paths
    has_tars = len(parquet_paths) < len(shard_paths)
    if has_tars:
        return []
    has_images = any(map(_find_image_column, external_schemas.values()))
    return list(external_schemas) if has_images else parquet_paths


def _find_image_column(schema: pa.Schema) -> str | None:
    """Returns a column with a conventional name, or else the first struct with a field `bytes`."""
    struct_columns = [
        field.name
        for field in schema
        if pa.types.is_struct(field.type) and "bytes" in field.type.names
    ]
    binary_columns = [
        field.name for field in schema if field.type in (pa.binary(), pa.large_binary())
    ]
    for name in struct_columns + binary_columns:
        if name.lower() in _IMAGE_COLUMN_NAMES:
            return name
    return struct_columns[0] if struct_columns else None


def _list_entries(path: Path, shard_index: int) -> list[ShardEntry]:
    try:
        with pq.ParquetFile(path) as file:
            schema = file.schema_arrow
            footer = file.metadata
            image_column = _find_image_column(schema)
            if not image_column:
                raise UserError(f"{path} has neither a column of images nor one named embedding.")
            id_columns = ["id", "image_id", f"{image_column}.path"]
            label_column = next((name for name in LABEL_KEYS if name in schema.names), None)
            column_names = [*id_columns, label_column] if label_column else id_columns
            columns = file.read(column_names).flatten().to_pydict()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not readable Parquet ({error}); download it again.") from error
    ids = _select_ids(columns, id_columns, footer.num_rows)
    labels: list[Any] = [None] * footer.num_rows
    if label_column:
        labels = _decode_class_labels(columns[label_column], _get_class_names(schema, label_column))
    locations = [
        (row_group, row)
        for row_group in range(footer.num_row_groups)
        for row in range(footer.row_group(row_group).num_rows)
    ]
    return [
        ShardEntry(str(item_id), label, shard_index, location)
        for item_id, label, location in zip(ids, labels, locations, strict=True)
    ]


def _select_ids(
    columns: Mapping[str, list[Any]], id_columns: Sequence[str], row_count: int
) -> Sequence[Any]:
    """Returns the first of `id_columns` with unique, non-empty values, or else the row numbers."""
    for name in id_columns:
        values = columns.get(name, [])
        if len(set(values) - {None, ""}) == row_count:
            return values
    return range(row_count)


def _get_class_names(schema: pa.Schema, column: str) -> list[str]:
    """Returns the names of a Hugging Face ClassLabel column, or of a column of lists of those."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return list(feature.get("names", ()))


def _decode_class_labels(values: list[Any], class_names: Sequence[str]) -> list[Any]:
    """Replaces class indices with names. The index -1 marks a withheld label, and becomes None."""
    if not class_names:
        return values
    get_name = dict(enumerate(class_names)).get
    return [
        list(map(get_name, value)) if isinstance(value, list) else get_name(value)
        for value in values
    ]


@functools.lru_cache(maxsize=_CACHED_ROW_GROUP_COUNT)
def _read_row_group(path: Path, _mtime_ns: int, row_group: int) -> pa.ChunkedArray:
    """Returns the image files of one row group. `_mtime_ns` is only a part of the cache key."""
    try:
        with pq.ParquetFile(path) as file:
            column = _find_image_column(file.schema_arrow)
            table = file.read_row_group(row_group, [column]).flatten()
    except (pa.ArrowException, OSError) as error:
        raise ImageDecodeError(f"its row group in {path.name} cannot be read") from error
    return table[column if column in table.column_names else f"{column}.bytes"]
