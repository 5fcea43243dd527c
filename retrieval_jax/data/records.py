"""The interface of every SOURCE: a random-access sequence of records with id, label and image."""

import abc
import functools
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from retrieval_jax.base.errors import UserError
from retrieval_jax.data.decode_errors import ImageDecodeError

_FINGERPRINT_SAMPLE_COUNT = 64
_FINGERPRINT_LENGTH = 16


class Record(NamedTuple):
    """One item of a source. `data` is the contents of its image file, not decoded."""

    id: str
    label: str | None
    data: bytes


def compute_file_digest(data: bytes) -> bytes:
    """Returns the stored 16-byte hash of an image file. SHA-256 would add 5% to decoding time."""
    return xxhash.xxh3_128_digest(data)


class Source(abc.ABC):
    """A picklable, random-access sequence of images.

    Attributes:
      name: the SOURCE as the user gave it.
      ids_given: False if the ids were generated from file names or row numbers.
      is_remote: whether each read is a request to a bucket.
      has_slow_random_access: whether random reads are many times slower than sequential ones.
    """

    name: str
    ids_given = False
    is_remote = False
    has_slow_random_access = False

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Record:
        """Reads one record. Raises ImageDecodeError if the image's bytes are not available."""

    @abc.abstractmethod
    def get_ids(self) -> pa.Array:
        """Returns the id of each image."""

    @abc.abstractmethod
    def get_labels(self) -> pa.Array:
        """Returns the label of each image, as a string or null."""

    @abc.abstractmethod
    def get_fingerprint_inputs(self) -> Iterable[object]:
        """Returns values that describe the contents, but not the location, without reading images.

        Their `repr` is hashed into `fingerprint`, which workdirs store, so neither the values nor
        their types may change between releases.
        """

    def get_id(self, index: int) -> str:
        return str(self.get_ids()[index].as_py())

    def get_path(self, index: int) -> str | None:
        """Returns the path of an image, or None if it is not a separate file."""
        return None

    def get_clean_mask(self) -> np.ndarray | None:
        """Returns bool [N], True where a label is verified, or None if that is not known."""
        return None

    def find_rows(self, ids: Sequence[str]) -> np.ndarray:
        """Returns the index of each of `ids`, or -1 for an id that the source does not have."""
        source_ids = self.get_ids()
        return pc.index_in(pa.array(ids, source_ids.type), source_ids).fill_null(-1).to_numpy()

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the fingerprint inputs and of evenly spaced images; all would take hours."""
        sample_indices = np.linspace(0, len(self) - 1, _FINGERPRINT_SAMPLE_COUNT, dtype=int)
        image_hashes = map(self._hash_image, np.unique(sample_indices).tolist())
        digest = hashlib.sha256()
        for value in itertools.chain(self.get_fingerprint_inputs(), image_hashes):
            digest.update(repr(value).encode())
        return digest.hexdigest()[:_FINGERPRINT_LENGTH]

    def _hash_image(self, index: int) -> str | None:
        try:
            return hashlib.sha256(self[index].data).hexdigest()
        except ImageDecodeError:
            return None


def encode_labels(source: Source) -> tuple[list[str], np.ndarray]:
    """Returns the sorted class names, and the index [N] of each image's class among them.

    Raises:
      UserError: an image has no label.
    """
    labels = source.get_labels()
    if labels.null_count:
        example_id = source.get_id(pc.index(labels.is_null(), True).as_py())
        raise UserError(
            f"{labels.null_count} of the {len(source)} images in {source.name} have no label, "
            f"such as {example_id!r}; move each to its class's directory, or label it in the CSV."
        )
    class_names = labels.unique().sort()
    return class_names.to_pylist(), pc.index_in(labels, class_names).to_numpy()
