"""WebDataset: uncompressed tars in which the members of a sample share a key."""

import collections
import json
import posixpath
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from retrieval_jax.base.errors import UserError
from retrieval_jax.data.image_formats import SIGNATURE_BYTES, detect_image_format
from retrieval_jax.data.readers.file_types import is_sidecar_file
from retrieval_jax.data.readers.files import read_file, to_item_id
from retrieval_jax.data.readers.shards import LABEL_KEYS, ShardedSource, ShardEntry
from retrieval_jax.data.records import Record

_IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp")
_MASK_NAME = re.compile(
    r"(?i)\.(seg|segm|segmentation|masks?|labels?|semantic|instances?|panoptic|depth|normals?"
    r"|alpha|matte|trimap|gt|annotations?)([_-]\w+|\.?\d+)?\.\w+$"
)


class WebDatasetSource(ShardedSource):
    """Tars in which KEY.jpg is an image, and KEY.cls or the `label` of KEY.json is its label.

    Unless `is_literal` is set, a mask such as KEY.seg.png next to an image is skipped, and a label
    may have a qualifier, as in KEY.output.cls. An image's location is its byte offset and size.
    """

    def __init__(self, path: Path, shard_paths: Sequence[Path], is_literal: bool = False):
        entries = []
        for shard_index, shard_path in enumerate(shard_paths):
            entries += _list_entries(shard_path, shard_index, is_literal)
        super().__init__(path, shard_paths, entries)

    def __getitem__(self, index: int) -> Record:
        offset, size = self._locations[index].tolist()
        data = read_file(self._get_shard_path(index), offset, size)
        return Record(self.get_id(index), self._labels[index].as_py(), data)


def _list_entries(path: Path, shard_index: int, is_literal: bool) -> list[ShardEntry]:
    try:
        with tarfile.open(path, "r:") as archive:
            images_by_key, labels_by_key = _read_samples(archive, is_literal)
    except (tarfile.TarError, ValueError) as error:
        raise UserError(
            f"{path} is not a complete, uncompressed tar of images ({str(error).splitlines()[0]}); "
            "decompress it, or download it again."
        ) from error
    entries = []
    for key, members in images_by_key.items():
        if not is_literal:
            # A sample that has nothing but masks keeps them.
            members = [
                member for member in members if not _MASK_NAME.search(member.name)
            ] or members
        for member in members:
            item_id = to_item_id(key if len(members) == 1 else posixpath.normpath(member.name))
            location = (member.offset_data, member.size)
            entries.append(ShardEntry(item_id, labels_by_key.get(key), shard_index, location))
    return entries


def _read_samples(
    archive: tarfile.TarFile, is_literal: bool
) -> tuple[dict[str, list[tarfile.TarInfo]], dict[str, object]]:
    """Returns the image members by key, and the labels by key."""
    images: dict[str, list[tarfile.TarInfo]] = collections.defaultdict(list)
    labels: dict[str, object] = {}
    qualified_labels: dict[str, str] = {}
    for member in archive:
        directory, name = posixpath.split(posixpath.normpath(member.name))
        if not member.isfile() or name.startswith("."):
            continue
        stem, _, extension = name.partition(".")
        key = posixpath.join(directory, stem)
        extension = extension.lower()
        file = archive.extractfile(member)
        assert file
        if extension == "cls":
            labels[key] = file.read().decode().strip()
        elif extension == "json":
            labels.setdefault(key, _get_label(json.load(file)))
        elif extension.endswith(".cls") and not is_literal:
            qualified_labels.setdefault(key, file.read().decode().strip())
        elif not is_sidecar_file(name) and _is_image_member(extension, file):
            images[key].append(member)
    for key, label in qualified_labels.items():
        if labels.get(key) is None:
            labels[key] = label
    return images, labels


def _is_image_member(extension: str, file: IO[bytes]) -> bool:
    if extension in _IMAGE_EXTENSIONS:
        return True
    return detect_image_format(file.read(SIGNATURE_BYTES)) is not None


def _get_label(metadata: object) -> object:
    if not isinstance(metadata, dict):
        return None
    return next((metadata[key] for key in LABEL_KEYS if key in metadata), None)
