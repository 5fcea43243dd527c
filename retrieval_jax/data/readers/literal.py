"""`literal:` sources: a directory or tars, with no detection of splits, metadata or masks."""

import posixpath
from pathlib import Path

from retrieval_jax.base.errors import UserError
from retrieval_jax.data.readers.directory import create_directory_source
from retrieval_jax.data.readers.file_types import IMAGE_SUFFIXES, TAR_SUFFIXES, walk_directory
from retrieval_jax.data.readers.files import to_item_id
from retrieval_jax.data.readers.shards import list_shards
from retrieval_jax.data.readers.webdataset import WebDatasetSource
from retrieval_jax.data.records import Source

LITERAL_PREFIX = "literal:"


def open_literal_source(path: Path) -> Source:
    """Opens tars, or every file with an image suffix, labeled by its parent's relative path."""
    tar_paths = list_shards(path, TAR_SUFFIXES)
    if tar_paths:
        return WebDatasetSource(path, tar_paths, is_literal=True)
    if not path.is_dir():
        raise UserError(f"{path} is neither a directory nor a tar; remove {LITERAL_PREFIX}")
    file_paths = walk_directory(path, include_all=True)
    image_paths = sorted(name for name in file_paths if name.lower().endswith(IMAGE_SUFFIXES))
    labels = [posixpath.dirname(to_item_id(image_path)) or None for image_path in image_paths]
    return create_directory_source(path, image_paths, labels)
