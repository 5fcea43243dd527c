"""The infinite stream of training batches.

The example at each position depends only on the seed and that position. A run therefore saves no
input state, and can resume with any number of devices or workers.
"""

import functools
import math
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.machine import get_usable_core_count
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.records import Record, Source
from retrieval_jax.data.workers import Arrays, iterate_batches

ExampleTransform = Callable[[Record, np.random.Generator], Arrays]
Batch = tuple[Arrays, dict[str, str]]  # The arrays, and the decode error message by image id.

_MAX_DECODE_ATTEMPTS = 200
_REMOTE_READ_THREAD_COUNT = 16  # Concurrent requests hide the latency of a bucket.
_STREAM_LENGTH = 2**60
_SOURCE_INDEX_KEY = "index in the source"
# These enter the seeds, so that the random streams of augmentation and shuffling are independent.
_AUGMENTATION_STREAM_ID = 0
_SHUFFLE_STREAM_ID = 1


def iterate_training_batches(
    source: Source,
    make_example: ExampleTransform | None,
    batch_size: int,
    seed: int,
    first_step: int = 0,
    worker_count: int = 0,
    columns: Mapping[str, np.ndarray] | None = None,
    shard: tuple[int, int] = (0, 1),
    repeats: int = 1,
) -> Generator[Batch, None, None]:
    """Yields batches without end. Each epoch is reshuffled, and drops its last partial batch.

    Args:
      source: the training images.
      make_example: converts a record to arrays. If None, no image is read, and a batch has only
        `columns`.
      batch_size: the global batch size.
      seed: determines the order and the augmentation.
      first_step: the index of the first batch to yield.
      worker_count: the number of worker processes. With 0, threads of this process load examples.
      columns: arrays with one row per image of `source`. A batch gets the rows of its images.
      shard: (i, n), to yield only the i-th of n equal contiguous slices of each batch.
      repeats: how many times each image occurs in its batch, with independent augmentations.
    """
    shard_index, shard_count = shard
    loader = _ChunkLoader(
        source=source,
        make_example=make_example,
        batch_size=batch_size,
        shard_index=shard_index,
        local_batch_size=batch_size // shard_count,
        repeats=repeats,
        seed=seed,
    )
    batches = iterate_batches(
        loader,
        range(first_step * loader.local_batch_size, _STREAM_LENGTH),
        loader.local_batch_size,
        worker_count=worker_count,
        thread_count=get_usable_core_count() // 2,
    )
    with closing(batches):
        for batch, chunk_errors in batches:
            source_indices = batch.pop(_SOURCE_INDEX_KEY)
            for name, column in (columns or {}).items():
                batch[name] = column[source_indices]
            batch_errors: dict[str, str] = {}
            for errors in chunk_errors:
                batch_errors.update(errors)
            yield batch, batch_errors


@dataclass(frozen=True)
class _ChunkLoader:
    """Loads consecutive examples of one shard's stream. It is pickled for worker processes."""

    source: Source
    make_example: ExampleTransform | None
    batch_size: int
    shard_index: int
    local_batch_size: int
    repeats: int
    seed: int

    def __call__(self, chunk: range) -> tuple[list[Arrays], dict[str, str]]:
        """Returns the examples and decode errors of `chunk`, a range of this shard's rows."""
        step, first_local_row = divmod(chunk.start, self.local_batch_size)
        first_batch_row = self.shard_index * self.local_batch_size + first_local_row
        batch_rows = first_batch_row + np.arange(len(chunk))
        source_indices = self._get_source_indices(step, batch_rows)
        if self.make_example is None:
            return [{_SOURCE_INDEX_KEY: np.array(index)} for index in source_indices], {}
        errors: dict[str, str] = {}
        load_example = functools.partial(self._load_example, errors=errors)
        indices = source_indices.tolist()
        positions = (step * self.batch_size + batch_rows).tolist()
        if not self.source.is_remote:
            return list(map(load_example, indices, positions)), errors
        with ThreadPoolExecutor(_REMOTE_READ_THREAD_COUNT) as executor:
            return list(executor.map(load_example, indices, positions)), errors

    def _get_source_indices(self, step: int, batch_rows: np.ndarray) -> np.ndarray:
        steps_per_epoch = len(self.source) // self.batch_size
        epoch, step_in_epoch = divmod(step, steps_per_epoch)
        images_per_batch = math.ceil(self.batch_size / self.repeats)
        permutation = _compute_epoch_permutation(len(self.source), self.seed, epoch)
        return permutation[step_in_epoch * images_per_batch + batch_rows % images_per_batch]

    def _load_example(self, index: int, position: int, errors: dict[str, str]) -> Arrays:
        """Replaces an undecodable image with a random one, so that later positions do not shift."""
        assert self.make_example
        rng = np.random.default_rng([self.seed, _AUGMENTATION_STREAM_ID, position])
        for _ in range(_MAX_DECODE_ATTEMPTS):
            try:
                example = self.make_example(self.source[index], rng)
                return example | {_SOURCE_INDEX_KEY: np.array(index)}
            except ImageDecodeError as error:
                errors[self.source.get_id(index)] = str(error)
                index = int(rng.integers(len(self.source)))
        image_id, reason = next(iter(errors.items()))
        raise UserError(
            f"{_MAX_DECODE_ATTEMPTS} consecutive random images of {self.source.name} cannot be "
            f"read, including {image_id!r} ({reason}); repair or remove them."
        )


@functools.lru_cache(maxsize=2)
def _compute_epoch_permutation(image_count: int, seed: int, epoch: int) -> np.ndarray:
    """Shuffles with NumPy, because Grain's shuffle takes up to 1 ms per index of a small source."""
    rng = np.random.default_rng([seed, _SHUFFLE_STREAM_ID, epoch])
    return rng.permutation(image_count).astype(np.uint32)
