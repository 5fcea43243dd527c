"""Reads and writes embeddings files: this package's Parquet, and external Parquet and .npy."""

import dataclasses
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import EMBEDDINGS
from retrieval_jax.base.output_files import EMBEDDINGS_HEADER_KEY
from retrieval_jax.base.paths import (
    PathLike,
    check_overwritable,
    is_bucket_path,
    to_path,
    write_atomically,
)
from retrieval_jax.data.readers.parquet import is_embeddings_file, list_parquet_shards
from retrieval_jax.encoders.identity import EXTERNAL, Identity

_ROWS_PER_READ = 8192


@dataclass
class EmbeddingFile:
    """The unvalidated contents of an embeddings file. `vector_batches` reads the vectors lazily."""

    path: Path
    vector_batches: Iterator[np.ndarray]
    ids: list[Any] = dataclasses.field(default_factory=list)
    labels: list[Any] = dataclasses.field(default_factory=list)
    digests: list[Any] = dataclasses.field(default_factory=list)
    encoder: Identity = EXTERNAL
    decode_errors: dict[str, str] = dataclasses.field(default_factory=dict)
    ids_given: bool = True

    def append_rows(self, row_count: int, columns: dict[str, list[Any]]) -> None:
        """Appends the columns id, label and digest. Without an id column, ids are row numbers."""
        if "id" not in columns:
            self.ids_given = False
        row_numbers = range(len(self.ids), len(self.ids) + row_count)
        self.ids += columns.get("id") or map(str, row_numbers)
        self.labels += columns.get("label") or [None] * row_count
        self.digests += columns.get("digest") or [None] * row_count

    def read_all_vectors(self) -> np.ndarray:
        """Consumes `vector_batches` into one float32 array [N, D]."""
        first_batch = next(self.vector_batches)
        vectors = np.empty((len(self.ids), first_batch.shape[1]), np.float32)
        start = 0
        for batch in itertools.chain([first_batch], self.vector_batches):
            vectors[start : start + len(batch)] = batch
            start += len(batch)
        return vectors


def open_embeddings(path: PathLike) -> EmbeddingFile:
    """Reads all but the vectors of a .npy file, a Parquet file, or a directory of Parquet files."""
    path = to_path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist; write it with the embed command.")
    file = _open_npy(path) if path.suffix.lower() == ".npy" else _open_parquet_shards(path)
    if not file.ids:
        raise UserError(f"{path} holds no vectors.")
    return file


def check_output_path(path: PathLike) -> Path:
    """Returns `path` as a Path, or raises UserError if embeddings may not be written there."""
    output_path = to_path(path)
    if not str(output_path).lower().endswith(".parquet"):
        raise UserError(f"{path} must end in .parquet; choose another name.")
    return check_overwritable(output_path, _has_header, "an embeddings file")


def write_embeddings(
    path: PathLike,
    batches: Iterable[Any],
    fields: pa.Table | None = None,
    applies_icc_profile: bool = True,
    whole_images: bool = False,
) -> int:
    """Writes a Parquet file with one row group per batch, holding one batch in memory at a time.

    Args:
      path: the output file.
      batches: one or more `Embeddings` from the same encoder.
      fields: additional columns, with one row per embedding.
      applies_icc_profile: whether the images were decoded with their ICC profiles applied.
      whole_images: whether the images were resized whole, even if the encoder has a center crop.

    Returns:
      The number of rows.
    """
    output_path = check_output_path(path)
    batches = iter(batches)
    first_batch = next(batches)
    if fields is None:
        fields = pa.table({})
    schema = _make_schema(first_batch.vectors.shape[1], fields.schema)
    row_count = 0
    decode_errors: dict[str, str] = {}
    with (
        write_atomically(output_path) as temporary_path,
        pq.ParquetWriter(temporary_path, schema, use_dictionary=["label"]) as writer,
    ):
        for batch in itertools.chain([first_batch], batches):
            writer.write_table(_to_table(batch, fields.slice(row_count, len(batch)), schema))
            row_count += len(batch)
            decode_errors |= batch.broken
        header = EMBEDDINGS.to_header() | {
            "encoder": dataclasses.asdict(first_batch.encoder),
            "broken": decode_errors,
            "ids_given": first_batch.ids_given,
            "applies_icc_profile": applies_icc_profile,
            "whole_images": whole_images,
        }
        if fields.num_columns:
            header["fields"] = fields.column_names
        writer.add_key_value_metadata({EMBEDDINGS_HEADER_KEY: json.dumps(header)})
    return row_count


def _make_schema(dimension: int, field_schema: pa.Schema) -> pa.Schema:
    column_types = {
        "id": pa.string(),
        "label": pa.string(),
        "embedding": pa.list_(pa.float32(), dimension),
        "digest": pa.binary(),  # A field named "digest" replaces this column.
    }
    column_types.update(zip(field_schema.names, field_schema.types, strict=True))
    return pa.schema(column_types)


def _to_table(batch: Any, fields: pa.Table, schema: pa.Schema) -> pa.Table:
    dimension = schema.field("embedding").type.list_size
    columns = {
        "id": batch.ids,
        "label": batch.labels,
        "embedding": pa.FixedSizeListArray.from_arrays(batch.vectors.ravel(), dimension),
        "digest": batch.digests,
    }
    columns.update(zip(fields.column_names, fields.columns, strict=True))
    return pa.table(columns, schema=schema)


def read_file_header(data: object) -> dict[str, Any]:
    """Returns the header of `data` if it is a file that `write_embeddings` wrote, or else {}."""
    if not is_embeddings_file(data):
        return {}
    path = to_path(str(data))
    if not _has_header(path):
        return {}
    with _open_parquet(path) as parquet:
        return _parse_header(parquet)


def _parse_header(parquet: pq.ParquetFile) -> dict[str, Any]:
    metadata = parquet.metadata.metadata or {}
    return dict(json.loads(metadata.get(EMBEDDINGS_HEADER_KEY, "{}")))


def _has_header(path: Path) -> bool:
    try:
        with _open_parquet(path) as parquet:
            return EMBEDDINGS_HEADER_KEY in (parquet.metadata.metadata or {})
    except UserError:
        return False


def _open_npy(path: Path) -> EmbeddingFile:
    try:
        if is_bucket_path(path):
            array = np.load(io.BytesIO(path.read_bytes()))
        else:
            array = np.load(path, mmap_mode="r")
        array = array.view()  # Raises AttributeError for an .npz archive.
    except (ValueError, EOFError, AttributeError) as error:
        raise UserError(f"{path} is not a NumPy array of numbers ({error}).") from error
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiu":
        raise UserError(
            f"{path} must hold numbers of the shape [rows, dimension], got {array.dtype} "
            f"{array.shape}."
        )
    array = np.atleast_2d(array)
    vector_batches = np.split(array, range(_ROWS_PER_READ, len(array), _ROWS_PER_READ))
    file = EmbeddingFile(path, iter(vector_batches))
    file.append_rows(len(array), {})
    return file


def _open_parquet_shards(path: Path) -> EmbeddingFile:
    is_directory = not is_bucket_path(path) and path.is_dir()
    shard_paths = list_parquet_shards(path) if is_directory else [path]
    file = EmbeddingFile(path, _iterate_vector_batches(shard_paths))
    encoders = set()
    for shard_path in shard_paths:
        with _open_parquet(shard_path) as parquet:
            header = _parse_header(parquet)
            if header:
                EMBEDDINGS.check_header(header, shard_path)
            if "embedding" not in parquet.schema_arrow.names:
                raise UserError(f"{shard_path} needs the columns id and embedding.")
            file.append_rows(parquet.metadata.num_rows, _read_item_columns(parquet, header))
        encoder = header.get("encoder", dataclasses.asdict(EXTERNAL))
        file.encoder = Identity(encoder["fingerprint"], tuple(encoder["compatible_with"]))
        encoders.add(file.encoder)
        file.decode_errors |= header.get("broken", {})
        if not header.get("ids_given", True):
            file.ids_given = False
    if len(encoders) > 1:
        raise UserError(
            f"The files in {path} come from different encoders; keep only those of one encoder."
        )
    return file


def _read_item_columns(parquet: pq.ParquetFile, header: dict[str, Any]) -> dict[str, list[Any]]:
    """Reads those of the columns id, label and digest that exist."""
    column_types = {"id": pa.string(), "label": pa.string()}
    if header and "digest" not in header.get("fields", ()):  # Any other digest is the user's data.
        column_types["digest"] = pa.binary()
    table = parquet.read([name for name in parquet.schema_arrow.names if name in column_types])
    return {name: table[name].cast(column_types[name]).to_pylist() for name in table.column_names}


def _iterate_vector_batches(shard_paths: list[Path]) -> Iterator[np.ndarray]:
    """Yields float32 [B, D]. Arrow needs several times a column's size to read it at once."""
    dimension = None
    for path in shard_paths:
        with _open_parquet(path) as parquet:
            for batch in parquet.iter_batches(_ROWS_PER_READ, columns=["embedding"]):
                lengths = pc.list_value_length(batch[0]).fill_null(0).to_numpy()
                values = pc.list_flatten(batch[0]).cast(pa.float32()).to_numpy(zero_copy_only=False)
                dimension = dimension or lengths[0]
                if not dimension or (lengths != dimension).any():
                    raise UserError(f"The embeddings in {path} must be all of one length.")
                yield values.reshape(len(batch), dimension)


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with path.open("rb") as stream:
            # With pre-buffering, Arrow retains everything that it has read.
            yield pq.ParquetFile(stream, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable embeddings file ({error}).") from error
