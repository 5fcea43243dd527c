"""Splits a labeled source into CSV manifests for training, a gallery and queries."""

import csv
import hashlib
import os
import re
from pathlib import Path
from typing import Literal

import numpy as np

from retrieval_jax.base.csv_files import escape_formula
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import PathLike, create_output_directory, to_local_path
from retrieval_jax.data.decode_errors import DEFAULT_MAX_CORRUPT_FRACTION, DecodeErrorTracker
from retrieval_jax.data.images import decode_image
from retrieval_jax.data.near_duplicates import group_near_duplicates, make_thumbnail
from retrieval_jax.data.records import Record, Source, encode_labels
from retrieval_jax.data.scan import map_records
from retrieval_jax.data.sources import SourceLike, open_source
from retrieval_jax.data.subsets import sample_ranks_within_groups

SPLIT_NAMES = ("train", "gallery", "queries")
_TRAIN_INDEX, _GALLERY_INDEX, _QUERIES_INDEX = range(len(SPLIT_NAMES))
# Control characters, backslashes and non-UTF-8 bytes are not read back from a manifest unchanged.
_UNSUPPORTED_PATH_CHARACTER = re.compile(r"[\x00-\x1f\\\ud800-\udfff]")


def split(
    data: SourceLike,
    out: PathLike,
    *,
    by: Literal["image", "class"] = "image",
    held_out: float = 0.4,
    seed: int = 0,
    max_broken_share: float = DEFAULT_MAX_CORRUPT_FRACTION,
) -> dict[str, int]:
    """Splits labeled images into the manifests train.csv, gallery.csv and queries.csv.

    A third of the held-out images become queries, and the rest the gallery. Near-duplicates
    (resized or re-encoded versions of an image) are assigned to the same split.

    Args:
      data: a SOURCE whose images are separate files, and all have labels.
      out: the output directory. It must be empty or not exist.
      by: "image" holds out some images of each class, and "class" holds out entire classes.
      held_out: the fraction of images or classes that is excluded from training.
      seed: the random seed.
      max_broken_share: the fraction of images that may fail to decode. Those are skipped.

    Returns:
      The number of images under each of the keys "train", "gallery" and "queries".

    Raises:
      UserError: an argument is invalid, `out` exists, or `data` cannot be split.
    """
    if by not in ("image", "class"):
        raise UserError(f"by must be 'image' or 'class', got {by!r}.")
    if not 0 < held_out < 1:
        raise UserError(f"held_out must be between 0 and 1, got {held_out}.")
    if seed < 0:
        raise UserError(f"seed must be non-negative, got {seed}.")
    source = open_source(data)
    output_directory = to_local_path(out)
    if source.get_path(0) is None:
        raise UserError(f"The images of {source.name} are not separate files; extract them.")
    _, class_indices = encode_labels(source)
    with create_output_directory(output_directory) as temporary_directory:
        rows, group_keys = _group_images(source, max_broken_share)
        _, first_indices, group_indices = np.unique(
            group_keys, return_index=True, return_inverse=True
        )
        representative_rows: np.ndarray = rows[first_indices]
        group_classes = class_indices[representative_rows]
        group_splits = _assign_splits(group_classes, by, held_out, np.random.default_rng(seed))
        split_indices = group_splits[group_indices]
        if len(set(split_indices)) < len(SPLIT_NAMES):
            raise UserError(
                f"{source.name} is too small to split by {by}; it needs at least two classes, "
                "and one with three distinct images."
            )
        for split_index, name in enumerate(SPLIT_NAMES):
            _write_manifest(
                temporary_directory / f"{name}.csv",
                base_directory=output_directory.resolve(),
                source=source,
                rows=rows[split_indices == split_index],
            )
    return dict(zip(SPLIT_NAMES, np.bincount(split_indices).tolist(), strict=True))


def _group_images(source: Source, max_corrupt_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of the decodable images, and for each a key that near-duplicates share.

    A group's key is the rank of its smallest pixel hash, so it does not depend on the file order.
    """
    decode_errors = DecodeErrorTracker(source.name, len(source), max_corrupt_fraction)
    descriptions = map_records(source, _describe_image, decode_errors, "Reading")
    ids, pixel_hashes, thumbnails = zip(*descriptions, strict=True)
    group_ids = group_near_duplicates(np.stack(thumbnails))
    _, hash_ranks = np.unique(pixel_hashes, return_inverse=True)
    min_rank_by_group = np.full(len(ids), len(ids))
    np.minimum.at(min_rank_by_group, group_ids, hash_ranks)
    return source.find_rows(ids), min_rank_by_group[group_ids]


def _describe_image(record: Record) -> tuple[str, str, np.ndarray]:
    """Returns the id, the hash of the decoded pixels, and the thumbnail."""
    image = decode_image(record.data)
    pixel_hash = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
    return record.id, pixel_hash, make_thumbnail(image)


def _assign_splits(
    class_indices: np.ndarray, by: str, held_out: float, rng: np.random.Generator
) -> np.ndarray:
    """Returns an index into SPLIT_NAMES for each element of `class_indices` [N]."""
    class_sizes = np.bincount(class_indices)[class_indices]
    ranks = sample_ranks_within_groups(class_indices, rng)
    if by == "class":
        classes = rng.permutation(np.unique(class_indices))
        held_out_class_count = min(max(1, round(held_out * len(classes))), len(classes) - 1)
        is_held_out = np.isin(class_indices, classes[:held_out_class_count])
        held_out_counts = np.where(is_held_out, class_sizes, 0)
    else:
        # A class keeps at least one training image, and holds out either none or at least two.
        clipped_counts = np.clip(np.round(held_out * class_sizes), 2, class_sizes - 1)
        held_out_counts = np.where(class_sizes > 2, clipped_counts, 0)
    query_counts = (held_out_counts + 1) // 3
    return np.select(
        [ranks < query_counts, ranks < held_out_counts],
        [_QUERIES_INDEX, _GALLERY_INDEX],
        default=_TRAIN_INDEX,
    )


def _write_manifest(path: Path, base_directory: Path, source: Source, rows: np.ndarray) -> None:
    """Writes paths relative to `base_directory`, so that it can be moved along with the images."""
    labels = source.get_labels()
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "id"])
        for row in rows.tolist():
            image_path = _to_relative_path(str(source.get_path(row)), base_directory)
            cells = (image_path, labels[row].as_py(), source.get_id(row))
            writer.writerow(map(escape_formula, cells))


def _to_relative_path(image_path: str, base_directory: Path) -> str:
    directory, name = os.path.split(image_path)
    path = os.path.relpath(os.path.join(os.path.realpath(directory), name), base_directory)
    if path != path.strip() or _UNSUPPORTED_PATH_CHARACTER.search(path):
        raise UserError(f"A CSV manifest cannot contain the path {path!r}; rename that file.")
    return path
