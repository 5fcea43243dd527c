"""`Embeddings`: vectors with their ids and labels, validated once on construction."""

import collections
import copy
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import PathLike
from retrieval_jax.base.vectors import MAX_NORM, compute_indexable_mask, l2_normalize
from retrieval_jax.encoders import embedding_files
from retrieval_jax.encoders.identity import EXTERNAL, Identity

_LIST_COLUMNS = ("ids", "labels", "digests")  # The attributes with one list entry per row.
_SHORT_REPR = reprlib.Repr(maxlist=3, maxdict=1)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Embeddings:
    """Vectors, each with a unique id and an optional label.

    Attributes:
      ids: one string per row.
      labels: one string or None per row.
      vectors: float32 [N, D].
      encoder: the identity of the encoder that produced the vectors.
      broken: the error message for each image that could not be decoded and was skipped, by id.
      digests: the digest of each row's image file, or None where that is unknown.
      ids_given: False if the ids were generated from file names or row numbers.
    """

    ids: list[str]
    labels: list[str | None]
    vectors: np.ndarray
    encoder: Identity
    broken: dict[str, str]
    digests: list[bytes | None]
    ids_given: bool

    def __init__(
        self,
        ids: Any,
        labels: Any,
        vectors: Any,
        encoder: Identity | str = EXTERNAL,
        broken: dict[str, str] | None = None,
        digests: Iterable[bytes | None] | None = None,
        ids_given: bool = True,
    ):
        """Converts and validates the columns, which may be lists, arrays or tensors.

        Args:
          ids: one id per row, or None to use the row numbers. Numbers are converted to strings.
          labels: one label per row, or None. An entry that is None, NaN or "" means no label.
          vectors: numbers of shape [N, D].
          encoder: the encoder's identity, or a name for an external encoder.
          broken: the error message for each skipped image, by id.
          digests: the digest of each row's image file.
          ids_given: whether the user chose the ids.

        Raises:
          UserError: the columns differ in length, an id is empty or repeated, or a vector is not
            finite.
        """
        array = _to_float32_matrix(vectors)
        row_count = len(array)
        vars(self).update(
            ids=list(map(str, range(row_count))) if ids is None else _to_strings(ids),
            labels=[None] * row_count if labels is None else _to_strings(labels),
            vectors=array,
            encoder=Identity.from_external_name(encoder) if isinstance(encoder, str) else encoder,
            broken={} if broken is None else broken,
            digests=[None] * row_count if digests is None else list(digests),
            ids_given=ids_given and ids is not None,
        )
        for name in _LIST_COLUMNS:
            length = len(getattr(self, name))
            if length != row_count:
                raise UserError(
                    f"There are {length} {name} for {row_count} vectors; pass one per vector."
                )
        _check_ids(self.ids)
        valid_mask = compute_indexable_mask(array)
        if not valid_mask.all():
            raise UserError(
                f"The vector of {self.ids[valid_mask.argmin()]!r} is not finite, or its norm "
                f"exceeds {MAX_NORM:.0e}; recompute it or remove it."
            )

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return (
            f"Embeddings(ids={_SHORT_REPR.repr(self.ids)}, labels={_SHORT_REPR.repr(self.labels)}, "
            f"vectors=<{self.vectors.dtype} {self.vectors.shape}>, "
            f"encoder={self.encoder.fingerprint!r}, broken={_SHORT_REPR.repr(self.broken)})"
        )

    @classmethod
    def load(cls, path: PathLike) -> "Embeddings":
        """Reads an embeddings file.

        Args:
          path: a .npy file, a Parquet file, or a directory of Parquet files.

        Returns:
          All of its rows. Rows without an id get their row number.

        Raises:
          UserError: the file is missing or unreadable, or its rows are invalid.
        """
        file = embedding_files.open_embeddings(path)
        return cls._from_file_rows(file, slice(None), file.read_all_vectors())

    @classmethod
    def load_batches(cls, path: PathLike) -> Iterator["Embeddings"]:
        """Yields the rows that `load` returns, with one batch of vectors in memory at a time."""
        file = embedding_files.open_embeddings(path)
        start = 0
        for vectors in file.vector_batches:
            stop = start + len(vectors)
            yield cls._from_file_rows(file, slice(start, stop), vectors)
            start = stop

    @classmethod
    def _from_file_rows(
        cls, file: embedding_files.EmbeddingFile, rows: slice, vectors: np.ndarray
    ) -> "Embeddings":
        try:
            if rows.start == 0:  # The constructor cannot find duplicates across batches.
                _check_ids(file.ids)
            return cls(
                ids=file.ids[rows],
                labels=file.labels[rows],
                vectors=vectors,
                encoder=file.encoder,
                broken=file.decode_errors,
                digests=file.digests[rows],
                ids_given=file.ids_given,
            )
        except UserError as error:
            raise UserError(f"In {file.path}: {error}") from None

    def save(self, path: PathLike) -> None:
        """Writes these embeddings to a Parquet file.

        Args:
          path: the output file, whose name must end in .parquet.

        Raises:
          UserError: `path` has another suffix, or exists and is not an embeddings file.
        """
        embedding_files.write_embeddings(path, [self])

    @classmethod
    def from_batches(cls, batches: Iterable["Embeddings"]) -> "Embeddings":
        """Concatenates one or more batches from the same encoder."""
        batches = list(batches)
        encoders = {(batch.encoder.fingerprint, batch.vectors.shape[1]) for batch in batches}
        if len(encoders) > 1:
            raise UserError(
                "Embeddings from different encoders cannot be concatenated; their (fingerprint, "
                f"dimension) pairs are {sorted(encoders)}."
            )
        columns = {
            name: [value for batch in batches for value in getattr(batch, name)]
            for name in _LIST_COLUMNS
        }
        _check_ids(columns["ids"])
        vectors = np.concatenate([batch.vectors for batch in batches])
        decode_errors = {
            item_id: message for batch in batches for item_id, message in batch.broken.items()
        }
        return batches[0]._replace_fields(vectors=vectors, broken=decode_errors, **columns)

    def select_rows(self, rows: np.ndarray) -> "Embeddings":
        """Returns the rows at the given indices, which must be distinct."""
        indices = rows.tolist()
        if len(set(indices)) < len(indices):
            raise UserError("rows has repeated indices; ids are unique, so select each row once.")
        columns = {
            name: list(map(getattr(self, name).__getitem__, indices)) for name in _LIST_COLUMNS
        }
        return self._replace_fields(vectors=self.vectors[rows], **columns)

    def replace_labels(self, labels: Iterable[str | None]) -> "Embeddings":
        """Returns a copy with other labels."""
        return self._replace_fields(labels=list(labels))

    def l2_normalize(self) -> "Embeddings":
        """Returns a copy whose vectors have unit norm."""
        return self._replace_fields(vectors=l2_normalize(self.vectors))

    def assign_encoder_name(self, name: str | None) -> "Embeddings":
        """Returns these embeddings attributed to the external encoder `name`, unless it is None.

        Raises:
          UserError: they are already attributed to another encoder.
        """
        if name is None:
            return self
        identity = Identity.from_external_name(name)
        if self.encoder == identity:
            return self
        if self.encoder != EXTERNAL:
            raise UserError(f"These vectors come from {self.encoder}, not from {name!r}.")
        return self._replace_fields(encoder=identity)

    def _replace_fields(self, **changes: Any) -> "Embeddings":
        """Returns a shallow copy with `changes`, which are not validated."""
        result = copy.copy(self)
        vars(result).update(changes)
        return result


def _to_float32_matrix(vectors: Any) -> np.ndarray:
    try:
        if isinstance(vectors, list | tuple):
            rows = list(map(_convert_torch_tensor, vectors))
        else:
            rows = _convert_torch_tensor(vectors)
        with np.errstate(over="ignore"):
            array = np.ascontiguousarray(rows, np.float32)
    except (ValueError, TypeError) as error:
        raise UserError("vectors must be rows of numbers, all of one length.") from error
    if array.ndim != 2 or not array.shape[1]:
        raise UserError(f"vectors must have the shape [rows, dimension], got {array.shape}.")
    return array


def _convert_torch_tensor(value: Any) -> Any:
    """Converts a PyTorch tensor, which NumPy rejects if it has a gradient or is bfloat16."""
    return value.detach().cpu().float().numpy() if hasattr(value, "detach") else value


def _to_strings(values: Any) -> list[Any]:
    if hasattr(values, "to_pylist"):
        values = values.to_pylist()
    return [value if type(value) is str and value else _to_string(value) for value in values]


def _to_string(value: Any) -> str | None:
    """Returns None for None, for "" and for NaN, which is how pandas represents an empty cell."""
    if hasattr(value, "item"):
        value = value.item()
    if value is None or value != value or value == "":
        return None
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _check_ids(ids: list[Any]) -> None:
    if len(set(ids) - {None}) == len(ids):
        return
    counts = collections.Counter(ids)
    example = "an empty one" if None in counts else repr(counts.most_common(1)[0][0])
    raise UserError(
        f"There are empty or repeated ids, such as {example}; give each row a unique id."
    )
