"""Assembles batches from chunks of examples, which threads or worker processes load.

A batch can exceed a gigabyte, and one thread would be slow to concatenate it. Each worker process
therefore writes its chunk directly to its offset in the batch, in shared memory.
"""

import ctypes
import functools
import itertools
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from retrieval_jax.base.machine import get_total_memory_bytes, get_usable_core_count
from retrieval_jax.base.threads import map_with_prefetch

Arrays = dict[str, np.ndarray]
type _ChunkLoader[Metadata] = Callable[[range], tuple[list[Arrays], Metadata]]

_MAX_CHUNK_SIZE = 64
_PREFETCH_EXAMPLE_COUNT = 256
_CHUNKS_PER_WORKER = 5  # Queued or in progress.
_WORKER_BASE_BYTES = 2**28
_MFD_CLOEXEC = 1


class _ArrayLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int


class _BatchLayout(NamedTuple):
    """The byte range of a batch in the shared file, and the position of each array in that file."""

    start: int
    end: int
    arrays: dict[str, _ArrayLayout]


def estimate_worker_count(example_bytes: int) -> int:
    """Returns one worker for each core but two, limited so that they use half of the memory."""
    worker_bytes = _WORKER_BASE_BYTES + _CHUNKS_PER_WORKER * _MAX_CHUNK_SIZE * example_bytes
    max_count_by_memory = get_total_memory_bytes() // (2 * worker_bytes)
    return max(0, min(get_usable_core_count() - 2, max_count_by_memory))


def iterate_batches[Metadata](
    load_chunk: _ChunkLoader[Metadata],
    rows: range,
    batch_size: int,
    worker_count: int,
    thread_count: int,
    max_chunk_size: int = _MAX_CHUNK_SIZE,
) -> Generator[tuple[Arrays, list[Metadata]], None, None]:
    """Yields the batches of `rows` in order, each with the metadata of its chunks.

    Args:
      load_chunk: returns one example for each row of a range, and the chunk's metadata. All
        examples have the same shapes and dtypes. With worker processes it must be picklable.
      rows: the rows to load.
      batch_size: the number of rows per batch.
      worker_count: the number of worker processes. With 0, or outside Linux, threads are used.
      thread_count: the number of threads in that case.
      max_chunk_size: the chunk size is the largest divisor of `batch_size` up to this.
    """
    chunk_size = max(size for size in range(1, max_chunk_size + 1) if batch_size % size == 0)
    if len(rows) == chunk_size == batch_size:  # Starting threads would take longer than loading.
        examples, metadata = load_chunk(rows)
        yield _stack_examples(examples), [metadata]
    elif worker_count and sys.platform == "linux":
        yield from _load_in_processes(load_chunk, rows, chunk_size, batch_size, worker_count)
    else:
        yield from _load_in_threads(load_chunk, rows, chunk_size, batch_size, thread_count)


def _stack_examples(examples: list[Arrays]) -> Arrays:
    return {name: np.stack([example[name] for example in examples]) for name in examples[0]}


def _load_in_threads[Metadata](
    load_chunk: _ChunkLoader[Metadata],
    rows: range,
    chunk_size: int,
    batch_size: int,
    thread_count: int,
) -> Generator[tuple[Arrays, list[Metadata]], None, None]:
    chunks = (range(start, start + chunk_size) for start in rows[::chunk_size])
    prefetch_count = _PREFETCH_EXAMPLE_COUNT // chunk_size
    with closing(map_with_prefetch(load_chunk, chunks, thread_count, prefetch_count)) as results:
        for batch_results in itertools.batched(results, batch_size // chunk_size):
            examples = [example for chunk, _ in batch_results for example in chunk]
            yield _stack_examples(examples), [metadata for _, metadata in batch_results]


def _load_in_processes[Metadata](
    load_chunk: _ChunkLoader[Metadata],
    rows: range,
    chunk_size: int,
    batch_size: int,
    worker_count: int,
) -> Generator[tuple[Arrays, list[Metadata]], None, None]:
    """Stores consecutive batches in one sparse memfd file.

    Unlike a file in /dev/shm, it has no size limit, and is freed when the last process that has it
    open exits or is killed.
    """
    import grain  # It imports Orbax, which takes 0.3 seconds.

    # The Python builds of uv and conda-forge do not have os.memfd_create.
    with open(ctypes.CDLL(None).memfd_create(b"batches", _MFD_CLOEXEC), "r+b") as shared_file:
        shared_path = f"/proc/{os.getpid()}/fd/{shared_file.fileno()}"
        write_chunk = functools.partial(
            _write_chunk, load_chunk, chunk_size, batch_size, shared_path
        )
        dataset: Any = grain.MapDataset.range(rows.start, rows.stop, chunk_size).map(write_chunk)
        dataset = dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        options = grain.MultiprocessingOptions(num_workers=worker_count, per_worker_buffer_size=2)
        with closing(iter(dataset.mp_prefetch(options, _initialize_worker))) as results:
            for batch_results in itertools.batched(results, batch_size // chunk_size):
                layout, _ = batch_results[0]
                batch = _map_batch(shared_file.fileno(), layout)
                yield batch, [metadata for _, metadata in batch_results]


def _write_chunk[Metadata](
    load_chunk: _ChunkLoader[Metadata],
    chunk_size: int,
    batch_size: int,
    shared_path: str,
    first_row: int,
) -> tuple[_BatchLayout, Metadata]:
    examples, metadata = load_chunk(range(first_row, first_row + chunk_size))
    batch_index, row_in_batch = divmod(first_row, batch_size)
    layout = _compute_batch_layout(examples[0], batch_size, batch_index)
    with open(shared_path, "r+b") as file:
        for name, array_layout in layout.arrays.items():
            file.seek(array_layout.offset + row_in_batch * examples[0][name].nbytes)
            file.writelines(np.ascontiguousarray(example[name]).data for example in examples)
        # mmap requires the file to extend to the end of the batch.
        os.posix_fallocate(file.fileno(), layout.end - 1, 1)
    return layout, metadata


def _compute_batch_layout(example: Arrays, batch_size: int, batch_index: int) -> _BatchLayout:
    """Positions the arrays of a batch consecutively, each padded to a whole number of pages."""
    array_sizes = [batch_size * array.nbytes for array in example.values()]
    padded_sizes = [size + -size % mmap.PAGESIZE for size in array_sizes]
    start = batch_index * sum(padded_sizes)
    offset = start
    arrays = {}
    for (name, array), padded_size in zip(example.items(), padded_sizes, strict=True):
        arrays[name] = _ArrayLayout((batch_size, *array.shape), array.dtype, offset)
        offset += padded_size
    return _BatchLayout(start, offset, arrays)


def _map_batch(file_descriptor: int, layout: _BatchLayout) -> Arrays:
    """Returns views of the file. Its pages are freed once no view is referenced, by JAX either."""
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    mapping = mmap.mmap(file_descriptor, layout.end - layout.start, flags, offset=layout.start)
    buffer = np.frombuffer(mapping, np.uint8)
    finalizer = weakref.finalize(buffer, mapping.madvise, mmap.MADV_REMOVE)
    finalizer.atexit = False
    return {
        name: np.ndarray(array.shape, array.dtype, buffer, array.offset - layout.start)
        for name, array in layout.arrays.items()
    }


def _initialize_worker(*_: int) -> None:
    """Makes a worker ignore termination signals, and exit with its parent, even after SIGKILL."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
