"""A source with one file per image, and the normalization of ids and labels."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow as pa

from retrieval_jax.base.errors import make_missing_extra_error
from retrieval_jax.base.output_files import DATABASE_FILES
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.image_formats import IS_HEIC_AVAILABLE
from retrieval_jax.data.records import Record, Source

HEIC_SUFFIXES = (".heic", ".heif")


class FileSource(Source):
    """Image files, with `paths` relative to `root`.

    Names are stored in Arrow arrays, which stay compact and fast to pickle with millions of them.
    """

    def __init__(
        self,
        name: str,
        root: Path,
        paths: Sequence[str],
        ids: Sequence[str],
        labels: Sequence[str | None],
        ids_given: bool = False,
    ):
        if not IS_HEIC_AVAILABLE and any(path.lower().endswith(HEIC_SUFFIXES) for path in paths):
            raise make_missing_extra_error(f"{name} has HEIC images, and reading them", "heic")
        self.name = name
        self.ids_given = ids_given
        self._root = str(root.absolute())
        self._paths = pa.array(map(os.fsencode, paths), pa.large_binary())
        self._ids = pa.array(ids, pa.large_string())
        normalized_labels = {label: normalize_label(label) for label in set(labels)}
        self._labels = pa.array([normalized_labels[label] for label in labels], pa.large_string())

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Record:
        data = read_file(self.get_path(index))
        return Record(self.get_id(index), self._labels[index].as_py(), data)

    def get_ids(self) -> pa.Array:
        return self._ids

    def get_labels(self) -> pa.Array:
        return self._labels

    def get_path(self, index: int) -> str:
        return os.path.join(self._root, os.fsdecode(self._paths[index].as_py()))

    def get_fingerprint_inputs(self) -> Iterable[object]:
        """Yields the label and the file size of each image."""
        for index, label in enumerate(self._labels):
            path = self.get_path(index)
            size = os.path.getsize(path) if os.path.exists(path) else None
            yield label.as_py(), size


def read_file(path: str | Path, offset: int = 0, size: int = -1) -> bytes:
    """Reads `size` bytes from `offset`; by default the whole file.

    Raises:
      ImageDecodeError: the file is missing, is not readable, or is a gallery's database.
    """
    if os.path.basename(path) in DATABASE_FILES:
        raise ImageDecodeError("it is a gallery's database file")
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)
    # Other errors, such as those of a network file system, are not specific to this image.
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise ImageDecodeError(str(error.strerror)) from error


def open_image_file(path: Path) -> FileSource:
    """Opens one image file as a source. Its id is its file name."""
    return FileSource(
        str(path), path.parent, paths=[path.name], ids=[to_item_id(path.name)], labels=[None]
    )


def normalize_label(label: object) -> str | None:
    """Normalizes Unicode to NFC and collapses whitespace. An empty label becomes None.

    macOS and spreadsheets encode identical-looking labels differently, and those must be equal. A
    list of labels becomes one label: its sorted elements, separated by commas.
    """
    if isinstance(label, list):
        label = ", ".join(sorted(filter(None, map(normalize_label, label))))
    if label is None:
        return None
    return " ".join(unicodedata.normalize("NFC", str(label)).split()) or None


def to_item_id(path: str) -> str:
    """Escapes the bytes of a file name that are not valid UTF-8, which an id must be."""
    return os.fsencode(path).decode(errors="backslashreplace")
