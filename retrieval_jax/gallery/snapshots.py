"""Builds, saves and loads snapshots: the approximate index of one shard at one change number.

Readers apply later changes to their own copy. That slows loading and lowers recall, so a snapshot
is rebuilt once a fraction of its shard has changed.
"""

import logging
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.gallery.embedding_space import EmbeddingSpace
from retrieval_jax.gallery.storage.database import INDEX_BUILD_LOCK, Database
from retrieval_jax.gallery.storage.state import GalleryState, Snapshot
from retrieval_jax.indexes.approximate import MIN_VECTORS, ApproximateIndex
from retrieval_jax.indexes.methods import get_approximate_index_class, is_method_available

_ROWS_FILE = "rows.npy"
# Below 20,000 vectors, exact search takes under a millisecond per query.
_MIN_INDEXED_SIZE = {"auto": 20_000, "scann": MIN_VECTORS, "faiss": MIN_VECTORS, "exact": np.inf}
_MAX_STALE_FRACTION = 0.2
_MAX_INT8_RECALL = 0.97
_MAX_FLOAT_BYTES = 5 * 2**30  # A larger gallery re-scores its candidates with int8 vectors.
_TUNING_QUERY_COUNT = 1000
_log = logging.getLogger(__name__)


def get_loadable_snapshots(state: GalleryState, space_name: str) -> dict[int, Snapshot]:
    """Returns a space's snapshots by shard, except those whose library is not installed."""
    return {
        shard_index: snapshot
        for shard_index, snapshot in state.snapshots.get(space_name, {}).items()
        if is_method_available(snapshot.tuning.method)
    }


def load_snapshot(database: Database, snapshot: Snapshot, row_range: range) -> ApproximateIndex:
    """Loads an index whose rows count from `row_range.start`."""
    method = snapshot.tuning.method
    with database.read_snapshot_files(method, snapshot.name) as directory:
        try:
            rows = np.load(directory / _ROWS_FILE) - row_range.start
            index_class = get_approximate_index_class(method)
            return index_class.from_directory(directory, snapshot.tuning, rows)
        except (OSError, ValueError, RuntimeError, EOFError) as error:
            message = f"An index of {database.name} is missing or damaged; run reindex."
            raise UserError(message) from error


def copy_snapshots(
    snapshots: Mapping[int, Snapshot], source: Database, target: Database
) -> dict[int, Snapshot]:
    """Copies `snapshots`, and returns those that no writer deleted in the meantime."""
    copied = {}
    for shard_index, snapshot in snapshots.items():
        method = snapshot.tuning.method
        with (
            suppress(FileNotFoundError),
            source.read_snapshot_files(method, snapshot.name) as source_directory,
        ):
            with target.write_snapshot_files(method, snapshot.name) as target_directory:
                # Copying the rows again at the end proves that the snapshot still exists.
                for path in [*source_directory.iterdir(), source_directory / _ROWS_FILE]:
                    shutil.copyfile(path, target_directory / path.name)
            copied[shard_index] = snapshot
    return copied


def acquire_build_lock(database: Database, wait: bool = True) -> AbstractContextManager[bool]:
    """Returns the lock that a process must hold to build or delete snapshots."""
    return database.acquire_lock(INDEX_BUILD_LOCK, wait)


def build_snapshots(
    database: Database, space: EmbeddingSpace, current: Mapping[int, Snapshot]
) -> dict[int, Snapshot]:
    """Returns all snapshots of `space`, building those that are missing or stale in `current`."""
    snapshots = {**current, **dict(_build_stale_shards(database, space, current))}
    return {shard_index: snapshot for shard_index, snapshot in snapshots.items() if snapshot}


def rebuild_stale_snapshots(database: Database, force: bool = False) -> None:
    """Rebuilds the stale snapshots of the served space, unless another process is building.

    With `force`, this waits for the lock, rebuilds every shard, and raises any error.
    """
    try:
        state = database.read_state()
        current = get_loadable_snapshots(state, state.served_space_name)
        if force or any(_is_stale(state, shard_index, current) for shard_index in state.shards):
            with acquire_build_lock(database, wait=force) as acquired:
                if acquired:
                    _replace_snapshots(database, force)
    except UserError as error:
        if force:
            raise
        _log.warning("The changes are stored, but the index was not rebuilt: %s", error)


def delete_unreferenced_snapshots(database: Database) -> None:
    """Deletes the snapshots that the header does not list. The caller holds the build lock."""
    referenced_names = {
        snapshot.name
        for snapshots in database.read_state().snapshots.values()
        for snapshot in snapshots.values()
    }
    database.delete_snapshots_except(referenced_names)


def _replace_snapshots(database: Database, force: bool) -> None:
    """Commits one shard at a time, so that a reader needs memory for only one more shard."""
    with database.begin_read() as transaction:
        space = EmbeddingSpace.read_served_space(transaction)
        current = {} if force else get_loadable_snapshots(transaction.state, space.name)
    for shard_index, snapshot in _build_stale_shards(database, space, current):
        with database.begin_write() as transaction:
            if transaction.state.served_space_name == space.name:
                snapshots = transaction.state.snapshots.setdefault(space.name, {})
                snapshots.pop(shard_index, None)
                if snapshot:
                    snapshots[shard_index] = snapshot
        delete_unreferenced_snapshots(database)


def _is_stale(state: GalleryState, shard_index: int, current: Mapping[int, Snapshot]) -> bool:
    counts = state.shards[shard_index]
    if snapshot := current.get(shard_index):
        return counts.edit_count - snapshot.edit_count >= _MAX_STALE_FRACTION * counts.size
    has_stored_snapshot = shard_index in state.snapshots.get(state.served_space_name, ())
    return has_stored_snapshot or counts.size >= _MIN_INDEXED_SIZE[state.method]


def _build_stale_shards(
    database: Database, space: EmbeddingSpace, current: Mapping[int, Snapshot]
) -> Iterator[tuple[int, Snapshot | None]]:
    """Yields each stale shard with its new snapshot, or None if it is now searched exactly."""
    for shard_index, row_range in enumerate(database.read_state().shard_ranges):
        with database.begin_read() as transaction:
            state = transaction.state
            counts = state.shards.get(shard_index)
            if counts is None or not _is_stale(state, shard_index, current):
                continue
            needs_index = counts.size >= _MIN_INDEXED_SIZE[state.method]
            rows = transaction.read_rows(row_range if needs_index else range(0))
            rows, vectors = space.read_item_vectors(transaction, rows)
        if len(rows) >= MIN_VECTORS:
            index = _build_index(state, space, vectors)
            del vectors  # These deletions bound the peak memory.
            name = _save_index(database, index, rows)
            yield shard_index, Snapshot(name, state.last_change, counts.edit_count, index.tuning)
            del index
        elif shard_index in state.snapshots.get(space.name, current):
            yield shard_index, None


def _build_index(
    state: GalleryState, space: EmbeddingSpace, vectors: np.ndarray
) -> ApproximateIndex:
    sample = np.random.default_rng(0).permutation(len(vectors))[:_TUNING_QUERY_COUNT]
    queries = vectors[sample]
    dimensions_per_code = 2
    use_int8 = state.size * vectors[0].nbytes > _MAX_FLOAT_BYTES
    if space.fusion and space.is_blended:
        final_progress = min(1, space.progress + _MAX_STALE_FRACTION)
        queries = space.fusion.convert_items_to_queries(queries, final_progress)
        # The doubled dimension gets no more codes. That takes more candidates, so re-scoring them
        # must be cheap.
        dimensions_per_code = 4
        use_int8 = use_int8 or state.target_recall <= _MAX_INT8_RECALL
    return get_approximate_index_class(state.method).from_vectors(
        vectors,
        state.target_recall,
        queries,
        queries_are_indexed=True,
        compact=use_int8,
        dimensions_per_code=dimensions_per_code,
    )


def _save_index(database: Database, index: ApproximateIndex, rows: np.ndarray) -> str:
    """Saves `index` under a new snapshot name, and returns that name."""
    name = uuid.uuid4().hex
    try:
        with database.write_snapshot_files(index.method, name) as directory:
            index.save_to_directory(directory)
            np.save(directory / _ROWS_FILE, rows)
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(error).strip().rpartition("\n")[2][-200:]
        raise UserError(f"An index could not be saved ({reason}); free some disk space.") from error
    return name
