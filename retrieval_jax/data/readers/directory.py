"""A directory tree of images, labeled by their subdirectories or by metadata tables."""

import collections
import json
import logging
import posixpath
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from retrieval_jax.base.csv_files import read_rows
from retrieval_jax.base.errors import UserError
from retrieval_jax.data.readers.file_types import (
    IMAGE_SUFFIXES,
    is_image_file,
    is_metadata_table,
    is_sidecar_file,
    walk_directory,
)
from retrieval_jax.data.readers.files import FileSource, normalize_label, to_item_id
from retrieval_jax.data.readers.manifest import PATH_COLUMNS, find_manifest_header

_SPLIT_NAMES = {
    *("train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"),
    *("gallery", "index", "query", "queries"),
}
_MAX_LOGGED_SUFFIXES = 8
_logger = logging.getLogger(__name__)

_PathComponents = tuple[str, ...]


class MetadataRow(NamedTuple):
    """One image's row of a metadata table. Values from a CSV file are untyped strings."""

    values: dict[str, object]
    is_from_csv: bool


def open_directory(directory: Path) -> FileSource:
    """Opens all images below `directory`. An image's id is its relative path."""
    paths = sorted(walk_directory(directory))
    image_paths = _select_image_paths(directory, paths)
    table_paths = _select_metadata_tables(paths)
    ids = [to_item_id(path) for path in image_paths]
    parents = [posixpath.dirname(item_id) for item_id in ids]
    labels_by_parent = _infer_directory_labels(set(parents), has_metadata=bool(table_paths))
    labels = [labels_by_parent[parent] for parent in parents]
    for table_path in table_paths:
        for index, label in _read_table_labels(directory, table_path, ids).items():
            labels[index] = label
    return create_directory_source(directory, image_paths, labels)


def create_directory_source(
    directory: Path, paths: Sequence[str], labels: Sequence[str | None]
) -> FileSource:
    """Returns the source of the relative `paths`, which are also its ids."""
    if not paths:
        raise UserError(
            f"{directory} holds no images; pass a directory of {' '.join(IMAGE_SUFFIXES)} files."
        )
    ids = [to_item_id(path) for path in paths]
    return FileSource(str(directory), directory, paths, ids, labels)


def read_metadata_rows(
    directory: Path, ids: Sequence[str], column_names: Sequence[str]
) -> list[MetadataRow]:
    """Returns the row of the directory's metadata tables for each of `ids`; it may be empty."""
    rows_by_path = {}
    for table_path in _select_metadata_tables(walk_directory(directory)):
        table_directory = posixpath.dirname(to_item_id(table_path))
        is_from_csv = table_path.lower().endswith(".csv")
        for row in _read_metadata_table(directory / table_path, column_names):
            rows_by_path[_get_image_path(row, table_directory)] = MetadataRow(row, is_from_csv)
    empty_row = MetadataRow({}, is_from_csv=False)
    return [rows_by_path.get(_normalize_unicode(item_id), empty_row) for item_id in ids]


def _select_image_paths(directory: Path, paths: Sequence[str]) -> list[str]:
    """Returns the images among `paths`, and warns about other files that are not sidecars."""
    image_paths = []
    unsupported_paths = []
    for path in paths:
        if is_image_file(directory, path):
            image_paths.append(path)
        elif not is_sidecar_file(path):
            unsupported_paths.append(path)
    if unsupported_paths:
        suffixes = dict.fromkeys(posixpath.splitext(path)[1].lower() for path in unsupported_paths)
        logged_suffixes = [suffix for suffix in list(suffixes)[:_MAX_LOGGED_SUFFIXES] if suffix]
        _logger.warning(
            "Skipping %d files of %s that are not in a supported image format (%s), such as %r.",
            len(unsupported_paths),
            directory,
            ", ".join(logged_suffixes) or "no suffix",
            unsupported_paths[0],
        )
    return image_paths


def _select_metadata_tables(paths: Iterable[str]) -> list[str]:
    """Returns the metadata tables by path length, so that a nested one overrides its parent."""
    return sorted(filter(is_metadata_table, paths), key=len)


def _infer_directory_labels(directories: set[str], has_metadata: bool) -> dict[str, str | None]:
    """Returns the label of each directory: its path, without a component that names a split."""
    children: dict[_PathComponents, set[str]] = collections.defaultdict(set)
    for directory in filter(None, directories):
        components = tuple(directory.split("/"))
        for depth, name in enumerate(components):
            children[components[:depth]].add(name)
    splits = {parent: _find_split_names(parent, children, has_metadata) for parent in children}
    return {directory: _remove_split_name(directory, splits) for directory in directories}


def _find_split_names(
    parent: _PathComponents, children: Mapping[_PathComponents, set[str]], has_metadata: bool
) -> set[str]:
    """Returns the subdirectories of `parent` that are splits.

    The siblings decide: `train` next to `car` is a class, and `train` next to `val` is a split.
    """
    candidates = {name for name in children[parent] if name.lower() in _SPLIT_NAMES}
    has_only_candidates = candidates == children[parent]
    class_sets = [children.get((*parent, name), set()) for name in candidates]
    if len(candidates) == 1:
        is_only_top_directory = has_only_candidates and not parent
        has_labels = bool(class_sets[0]) or has_metadata
        return candidates if is_only_top_directory and has_labels else set()
    has_shared_class = sum(map(len, class_sets)) > len(set().union(*class_sets))
    return candidates if has_shared_class or has_only_candidates else set()


def _remove_split_name(directory: str, splits: Mapping[_PathComponents, set[str]]) -> str | None:
    components = directory.split("/")
    for depth, name in enumerate(components):
        if name in splits.get(tuple(components[:depth]), ()):
            del components[depth]
            break  # A path has at most one split, so train/train is the class train.
    return "/".join(components) or None


def _read_table_labels(
    directory: Path, table_path: str, ids: Sequence[str]
) -> dict[int, str | None]:
    """Returns a label by index for the images below a metadata table, if it has a label column."""
    path = directory / table_path
    table_directory = posixpath.dirname(to_item_id(table_path))
    rows = _read_metadata_table(path, ["label"])
    if not any("label" in row for row in rows):
        _logger.warning("%s has no columns file_name and label, so it labels no image.", path)
        return {}
    labels_by_path: dict[str, str | None] = {}
    for row in rows:
        image_path = _get_image_path(row, table_directory)
        label = normalize_label(row.get("label"))
        if labels_by_path.setdefault(image_path, label) != label:
            raise UserError(f"{path} has two labels for {image_path!r}; remove one.")

    prefix = f"{table_directory}/" if table_directory else ""
    labels_by_index = {}
    unlisted_ids = []
    for index, item_id in enumerate(ids):
        if item_id.startswith(prefix):
            image_path = _normalize_unicode(item_id)
            labels_by_index[index] = labels_by_path.get(image_path)
            if image_path not in labels_by_path:
                unlisted_ids.append(item_id)
    if unlisted_ids and len(unlisted_ids) == len(labels_by_index):
        raise UserError(
            f"{path} lists none of the images below it, such as {unlisted_ids[0]!r}; its file "
            "names must be relative to its directory."
        )
    if unlisted_ids:
        _logger.warning(
            "%s gives %d images no label, such as %r.", path, len(unlisted_ids), unlisted_ids[0]
        )
    return labels_by_index


def _get_image_path(row: Mapping[str, object], table_directory: str) -> str:
    """Returns a row's normalized image path, relative to the root of the source."""
    path = next((str(row[name]) for name in PATH_COLUMNS if row.get(name)), "")
    path = posixpath.join(table_directory, path.replace("\\", "/"))
    return _normalize_unicode(posixpath.normpath(path))


def _read_metadata_table(path: Path, column_names: Sequence[str]) -> list[dict[str, object]]:
    """Returns the rows, with lower-case keys. Only a CSV file is limited to `column_names`."""
    if path.suffix.lower() == ".csv":
        header = find_manifest_header(path)
        if not header:
            return []
        allow_multiline = "label" not in column_names
        csv_rows = read_rows(path, header, [*PATH_COLUMNS, *column_names], allow_multiline)
        return [dict(row) for _, row in csv_rows]
    try:
        if path.suffix.lower() == ".parquet":
            rows = pq.read_table(path).to_pylist()
        else:
            lines = path.read_text("utf-8-sig").split("\n")
            rows = [json.loads(line) for line in lines if line.strip()]
        return [{key.lower(): value for key, value in row.items()} for row in rows]
    except (ValueError, AttributeError, pa.ArrowException) as error:
        raise UserError(f"{path} cannot be read ({error}); repair or remove it.") from error


def _normalize_unicode(path: str) -> str:
    """Converts to NFC, because macOS stores file names in NFD and a table usually does not."""
    return unicodedata.normalize("NFC", path)
