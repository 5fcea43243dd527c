"""Classifies files by name or signature, and lists the files below a directory."""

import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from retrieval_jax.base.output_files import find_output_names
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.image_formats import SIGNATURE_BYTES, detect_image_format
from retrieval_jax.data.readers.files import HEIC_SUFFIXES, read_file

# A file with one of these suffixes is an image, without being opened. `literal:` selects files by
# this list, so changing it would change stored fingerprints.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".avif"),
    *(".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", *HEIC_SUFFIXES),
)
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
# A camera's raw file has the signature of a TIFF, and would decode to its thumbnail.
_RAW_SUFFIXES = (".arw", ".cr2", ".dng", ".erf", ".nef", ".nrw", ".pef", ".sr2", ".srw", ".3fr")
_SIDECAR_SUFFIXES = (
    *(".aae", ".cls", ".csv", ".db", ".ini", ".json", ".jsonl", ".md", ".tsv", ".txt", ".xml"),
    *(".xmp", ".yaml", ".yml", "_success", "license", "readme"),
)
_METADATA_TABLE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# An operating system or a NAS stores thumbnails, deleted files and snapshots in these.
_SYSTEM_DIRECTORIES = {
    *("@eadir", "@recycle", "@recently-snapshot", "@tmp", "#recycle", "#snapshot", "__macosx"),
    *("$recycle.bin", "recycler", "system volume information", "lost+found"),
    *("network trash folder", "temporary items"),
}


def is_image_file(directory: Path, name: str) -> bool:
    """Returns whether `directory / name` has a common image suffix, or else an image signature."""
    if name.lower().endswith(IMAGE_SUFFIXES):
        return True
    if is_sidecar_file(name) or name.lower().endswith(_RAW_SUFFIXES):
        return False
    path = directory / name
    if not path.is_file():
        return False
    try:
        return detect_image_format(read_file(path, size=SIGNATURE_BYTES)) is not None
    except ImageDecodeError:
        return False


def is_sidecar_file(name: str) -> bool:
    """Returns whether `name` is a kind of file that accompanies images and is not one."""
    return name.lower().endswith(_SIDECAR_SUFFIXES) or is_metadata_table(name)


def is_metadata_table(name: str) -> bool:
    return posixpath.basename(name).lower() in _METADATA_TABLE_NAMES


def walk_directory(directory: Path, include_all: bool = False) -> Iterator[str]:
    """Yields the relative paths of non-hidden files, following symbolic links except in cycles.

    System directories and this package's outputs are skipped, unless `include_all` is set.
    """

    def walk_subdirectory(path: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
        real_path = os.path.realpath(path)
        if real_path in ancestors:
            return
        entries = {entry.name: entry for entry in os.scandir(path)}
        output_names = set() if include_all else find_output_names(Path(path), entries)
        for name, entry in entries.items():
            if name.startswith(".") or name in output_names:
                continue
            if not entry.is_dir():
                yield prefix + name
            elif include_all or name.lower() not in _SYSTEM_DIRECTORIES:
                yield from walk_subdirectory(
                    entry.path, f"{prefix}{name}/", ancestors | {real_path}
                )

    return walk_subdirectory(str(directory), prefix="", ancestors=frozenset())
