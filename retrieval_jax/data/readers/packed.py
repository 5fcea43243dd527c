"""The packed format: image files in ArrayRecord shards, with ids and labels in Parquet."""

import itertools
import resource
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from array_record.python.array_record_data_source import ArrayRecordDataSource
from array_record.python.array_record_module import ArrayRecordWriter

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import PACKED
from retrieval_jax.base.output_files import PACKED_MANIFEST
from retrieval_jax.base.paths import (
    get_file_size,
    is_bucket_path,
    list_directory,
    read_json,
    to_absolute_path,
    write_atomically,
    write_json,
)
from retrieval_jax.data.decode_errors import translate_array_record_errors
from retrieval_jax.data.records import Record, Source

_OPEN_FILE_LIMIT = 10_240  # The maximum on macOS.
_ITEMS_FILE = "items.parquet"
_ITEMS_SCHEMA = pa.schema(
    {"id": pa.string(), "label": pa.string(), "bytes": pa.int64(), "clean": pa.bool_()}
)
# Images are read in random order, and are already compressed.
_WRITER_OPTIONS = "group_size:1,uncompressed"


class PackedSource(Source):
    """The output of `prepare`, in a local directory or a bucket."""

    def __init__(self, directory: Path):
        self.name = str(directory)
        self.is_remote = is_bucket_path(directory)
        manifest = read_json(directory / PACKED_MANIFEST, PACKED)
        self.ids_given = manifest.get("ids_given", False)  # Earlier releases did not write it.
        for name, expected_size in manifest["files"].items():
            path = directory / name
            if not path.exists() or get_file_size(path) != expected_size:
                raise UserError(f"{path} is missing or truncated; copy or prepare it again.")
        items_reader = pa.BufferReader((directory / _ITEMS_FILE).read_bytes())
        self._items = pq.ParquetFile(items_reader).read().combine_chunks()
        root = to_absolute_path(directory)
        shard_paths = [str(root / name) for name in manifest["files"] if name != _ITEMS_FILE]
        raise_open_file_limit()
        self._images = ArrayRecordDataSource(shard_paths)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Record:
        image_id = self.get_id(index)
        with translate_array_record_errors():
            data = self._images[index]
        return Record(image_id, self._items["label"][index].as_py(), data)

    def get_ids(self) -> pa.Array:
        return self._items["id"].chunk(0)

    def get_labels(self) -> pa.Array:
        return self._items["label"].chunk(0)

    def get_clean_mask(self) -> np.ndarray | None:
        clean_column = self._items["clean"]
        return None if clean_column.null_count else clean_column.to_numpy()

    def get_fingerprint_inputs(self) -> Iterable[object]:
        """Returns the same values as `FileSource`, so that a run can resume on a packed copy."""
        return zip(self._items["label"].to_pylist(), self._items["bytes"].to_pylist(), strict=True)


def write_packed_records(
    directory: Path, records: Iterator[Record], clean_ids: set[str] | None, shard_size: int
) -> None:
    """Writes the shards and the table of items to an empty directory."""
    with (
        write_atomically(directory / _ITEMS_FILE) as items_path,
        pq.ParquetWriter(items_path, _ITEMS_SCHEMA) as items_writer,
    ):
        # Each iteration also consumes the rest of its shard from `records`.
        for shard_index, first_record in enumerate(records):
            shard_path = directory / f"images-{shard_index:05d}.array_record"
            shard_records = itertools.chain(
                [first_record], itertools.islice(records, shard_size - 1)
            )
            rows = _write_shard(shard_path, shard_records, clean_ids)
            items_writer.write_table(pa.Table.from_pylist(rows, _ITEMS_SCHEMA))


def _write_shard(
    path: Path, records: Iterable[Record], clean_ids: set[str] | None
) -> list[dict[str, Any]]:
    """Writes one ArrayRecord file, and returns its rows for the table of items."""
    rows = []
    with write_atomically(path) as temporary_path:
        writer = ArrayRecordWriter(str(temporary_path), _WRITER_OPTIONS)
        for record in records:
            writer.write(record.data)
            rows.append(
                {
                    "id": record.id,
                    "label": record.label,
                    "bytes": len(record.data),
                    "clean": None if clean_ids is None else record.id in clean_ids,
                }
            )
        writer.close()
    return rows


def write_packed_manifest(
    directory: Path, short_side: int | None, ids_given: bool, decode_errors: Mapping[str, str]
) -> None:
    """Writes packed.json, which marks the directory as complete. Call it last."""
    manifest = {
        "files": {path.name: get_file_size(path) for path in list_directory(directory)},
        "short_side": short_side,
        "ids_given": ids_given,
        "broken": decode_errors,
    }
    write_json(directory / PACKED_MANIFEST, PACKED, manifest)


def raise_open_file_limit() -> None:
    """Raises the soft limit: ArrayRecord keeps every shard open, and a large dataset has many."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_soft_limit = max(soft_limit, min(hard_limit, _OPEN_FILE_LIMIT))
    resource.setrlimit(resource.RLIMIT_NOFILE, (new_soft_limit, hard_limit))
