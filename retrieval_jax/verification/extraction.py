"""Extracts the local features of many images, on all cores."""

import copy
import os
import tempfile
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np

from retrieval_jax.base.machine import get_usable_core_count
from retrieval_jax.base.threads import map_with_prefetch
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.records import Source
from retrieval_jax.data.scan import create_progress_bar
from retrieval_jax.verification.features import FeatureBlob, extract_features

_PREFETCH_COUNT = 512  # Enough to keep the cores busy while an accelerator embeds a batch.


class FeatureFile:
    """A list of feature blobs in a temporary file. An image without features has an empty blob."""

    def __init__(self, blobs: Iterable[FeatureBlob]):
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._parent: FeatureFile | None = None
        weakref.finalize(self, self._file.close)
        sizes = np.array([self._file.write(blob) for blob in blobs], int)
        self._file.flush()
        self._extents = np.column_stack([sizes.cumsum() - sizes, sizes])

    def __len__(self) -> int:
        return len(self._extents)

    def select_blobs(self, indices: np.ndarray) -> "FeatureFile":
        """Returns the list of the blobs at `indices`, which shares this file."""
        selection = copy.copy(self)
        selection._parent = self  # The file is closed once its creator is unreachable.
        selection._extents = self._extents[indices]
        return selection

    def __iter__(self) -> Iterator[FeatureBlob]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> FeatureBlob:
        offset, size = self._extents[index].tolist()
        return os.pread(self._file.fileno(), size, offset)


class FeatureExtractor:
    """Extracts the features of `source` in order, ahead of the caller. Close it after use."""

    def __init__(self, source: Source):
        self._results = _extract_source(source)

    def take_blobs(self, ids: Iterable[str]) -> Iterator[FeatureBlob]:
        """Yields the features of `ids`, which must be in order. It skips all other images."""
        for item_id in ids:
            yield next(blob for image_id, blob in self._results if image_id == item_id)

    def close(self) -> None:
        self._results.close()


def extract_to_file(source: Source, ids: Sequence[str]) -> FeatureFile:
    """Returns the features of the images `ids`, which must be in the order of `source`."""
    with closing(FeatureExtractor(source)) as extractor:
        return FeatureFile(extractor.take_blobs(ids))


def _extract_source(source: Source) -> Generator[tuple[str, FeatureBlob], None, None]:
    def extract_image(index: int) -> FeatureBlob:
        try:
            return extract_features(source[index].data)
        except ImageDecodeError:  # The embedder reports these images.
            return b""

    indices = range(len(source))
    blobs = map_with_prefetch(extract_image, indices, get_usable_core_count(), _PREFETCH_COUNT)
    with closing(blobs), create_progress_bar("Local features", source) as progress_bar:
        for index, blob in enumerate(blobs):
            progress_bar.update()
            yield source.get_id(index), blob
