"""The base class of sources whose images are inside shard files: WebDataset tars and Parquet."""

import collections
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from retrieval_jax.base.errors import UserError
from retrieval_jax.data.readers.file_types import is_image_file, walk_directory
from retrieval_jax.data.readers.files import normalize_label, to_item_id
from retrieval_jax.data.records import Source

LABEL_KEYS = ("label", "labels", "fine_label", "class", "cls")  # In order of precedence.


class ShardEntry(NamedTuple):
    """One image in a shard. The subclass defines the two integers that locate it there."""

    id: str
    label: object
    shard_index: int
    location: tuple[int, int]


class ShardedSource(Source):
    """Stores the ids, labels and locations of `entries`. Subclasses read the images."""

    def __init__(self, path: Path, shard_paths: Sequence[Path], entries: Sequence[ShardEntry]):
        if not entries:
            raise UserError(f"{path} holds no images; pass a directory of images or of shards.")
        self.name = str(path)
        self._shard_paths = [shard_path.absolute() for shard_path in shard_paths]
        self._shard_indices = np.array([entry.shard_index for entry in entries], np.int64)
        self._locations = np.array([entry.location for entry in entries], np.int64)
        self._ids = pa.array(_make_unique_ids(path, shard_paths, entries), pa.large_string())
        labels = [normalize_label(entry.label) for entry in entries]
        self._labels = pa.array(labels, pa.large_string())

    def __len__(self) -> int:
        return len(self._ids)

    def get_ids(self) -> pa.Array:
        return self._ids

    def get_labels(self) -> pa.Array:
        return self._labels

    def get_fingerprint_inputs(self) -> Iterable[object]:
        """Returns each label, with the image's size (WebDataset) or row in its group (Parquet)."""
        return zip(self._labels.to_pylist(), self._locations[:, 1].tolist(), strict=True)

    def _get_shard_path(self, index: int) -> Path:
        return self._shard_paths[self._shard_indices[index]]


def _make_unique_ids(
    path: Path, shard_paths: Sequence[Path], entries: Sequence[ShardEntry]
) -> list[str]:
    """Prefixes all ids with their shard's name if any repeats, as when each shard counts from 0."""
    ids = [entry.id for entry in entries]
    if len(shard_paths) > 1 and len(set(ids)) < len(ids):
        shard_names = [
            to_item_id(str(shard_path.relative_to(path).with_suffix("")))
            for shard_path in shard_paths
        ]
        ids = [f"{shard_names[entry.shard_index]}/{entry.id}" for entry in entries]
    for item_id, count in collections.Counter(ids).items():
        if count > 1:
            raise UserError(f"{path} has two images named {item_id!r}; give them distinct names.")
    return ids


def list_shards(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Returns the sorted files at or below `path` that have one of `suffixes`.

    A directory that also contains image files is not sharded, so the result is then empty.
    """
    if not path.is_dir():
        return [path] if path.is_file() and path.name.lower().endswith(suffixes) else []
    shard_paths = []
    for name in walk_directory(path):
        if name.lower().endswith(suffixes):
            shard_paths.append(path / name)
        elif is_image_file(path, name):
            return []
    return sorted(shard_paths)
