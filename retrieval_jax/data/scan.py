"""Reads a source once and in order, for embedding and packing."""

import functools
from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from contextlib import closing
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from retrieval_jax.base.machine import get_usable_core_count
from retrieval_jax.base.threads import map_with_prefetch
from retrieval_jax.data.decode_errors import DecodeErrorTracker, ImageDecodeError
from retrieval_jax.data.images import decode_image, preprocess_image
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.data.records import Record, Source, compute_file_digest
from retrieval_jax.data.workers import Arrays, iterate_batches

_IMAGES_PER_CHUNK = 16
_PREFETCH_CHUNK_COUNT = 16


class BatchItem(NamedTuple):
    """The metadata of one decoded image in a batch.

    Attributes:
      row: its index in the batch.
      id: its id in the source.
      label: its label, or None.
      digest: the `compute_file_digest` of its file.
      shapes: its (height, width) after each preprocessing.
    """

    row: int
    id: str
    label: str | None
    digest: bytes
    shapes: list[tuple[int, int]]


class _PreprocessedRecord(NamedTuple):
    id: str
    label: str | None
    digest: bytes
    views: list[np.ndarray]


class _ChunkMetadata(NamedTuple):
    items: list[BatchItem]
    errors: dict[str, str]


def map_records[T](
    source: Source,
    transform: Callable[[Record], T],
    decode_errors: DecodeErrorTracker,
    description: str,
) -> Iterator[T]:
    """Yields `transform(record)` for each record in order, computing them in a thread pool.

    A record that raises ImageDecodeError is added to `decode_errors` and skipped. `description`
    labels the progress bar.
    """
    chunk_starts = range(0, len(source), _IMAGES_PER_CHUNK)
    chunk_results = map_with_prefetch(
        functools.partial(_transform_chunk, source, transform),
        (range(start, start + _IMAGES_PER_CHUNK) for start in chunk_starts),
        thread_count=get_usable_core_count(),
        prefetch_count=_PREFETCH_CHUNK_COUNT,
    )
    with closing(chunk_results), create_progress_bar(description, source) as progress_bar:
        for results_by_row, errors in chunk_results:
            decode_errors.add_errors(errors)
            progress_bar.update(len(results_by_row) + len(errors))
            yield from results_by_row.values()


def iterate_pixel_batches(
    source: Source,
    preprocessings: Sequence[Preprocessing],
    batch_size: int,
    decode_errors: DecodeErrorTracker,
    worker_count: int,
    quiet: bool = False,
) -> Generator[tuple[list[BatchItem], list[np.ndarray]], None, None]:
    """Decodes and preprocesses all images in order.

    Yields:
      items: the images of the batch that were decoded. A batch without any is skipped.
      pixels: for each preprocessing, uint8 [batch_size, size, size, 3]. A row without an image is
        zero. A non-square image occupies the start of its flattened row.
    """
    padded_row_count = len(source) + -len(source) % batch_size
    batches = iterate_batches(
        functools.partial(_load_pixel_chunk, source, preprocessings, batch_size),
        range(padded_row_count),
        batch_size,
        worker_count=worker_count,
        thread_count=get_usable_core_count(),
        max_chunk_size=_IMAGES_PER_CHUNK,
    )
    with closing(batches), create_progress_bar("Embedding", source, quiet) as progress_bar:
        for arrays, chunk_metadata in batches:
            items: list[BatchItem] = []
            for chunk in chunk_metadata:
                decode_errors.add_errors(chunk.errors)
                progress_bar.update(len(chunk.items) + len(chunk.errors))
                items += chunk.items
            if items:
                yield items, list(arrays.values())


def _transform_chunk[T](
    source: Source, transform: Callable[[Record], T], rows: range
) -> tuple[dict[int, T], dict[str, str]]:
    """Returns the results by row, and error messages by id. Rows past the end are ignored."""
    results_by_row = {}
    errors = {}
    for row in range(rows.start, min(rows.stop, len(source))):
        try:
            results_by_row[row] = transform(source[row])
        except ImageDecodeError as error:
            errors[source.get_id(row)] = str(error)
    return results_by_row, errors


def _load_pixel_chunk(
    source: Source, preprocessings: Sequence[Preprocessing], batch_size: int, rows: range
) -> tuple[list[Arrays], _ChunkMetadata]:
    min_side = max(preprocessing.min_side for preprocessing in preprocessings)

    def preprocess_record(record: Record) -> _PreprocessedRecord:
        image = decode_image(record.data, min_side, preprocessings[0].applies_icc_profile)
        views = [preprocess_image(image, preprocessing) for preprocessing in preprocessings]
        return _PreprocessedRecord(record.id, record.label, compute_file_digest(record.data), views)

    results_by_row, errors = _transform_chunk(source, preprocess_record, rows)
    padding = {
        str(index): np.zeros((preprocessing.size, preprocessing.size, 3), np.uint8)
        for index, preprocessing in enumerate(preprocessings)
    }
    examples = [padding] * len(rows)
    items = []
    for row, result in results_by_row.items():
        shapes = [view.shape[:2] for view in result.views]
        items.append(BatchItem(row % batch_size, result.id, result.label, result.digest, shapes))
        examples[row - rows.start] = {
            key: view if view.shape == square.shape else np.resize(view, square.shape)
            for (key, square), view in zip(padding.items(), result.views, strict=True)
        }
    return examples, _ChunkMetadata(items, errors)


def create_progress_bar(description: str, images: Sized, quiet: bool = False) -> tqdm:
    # With None, tqdm hides the bar unless it writes to a terminal.
    disable = True if quiet or len(images) == 1 else None
    return tqdm(desc=description, total=len(images), unit=" images", leave=False, disable=disable)
