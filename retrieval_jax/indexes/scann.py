"""The ScaNN index."""

import contextlib
import ctypes
import functools
import math
import sys
from pathlib import Path
from typing import Any, Self

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.machine import get_usable_core_count, has_cpu_flag
from retrieval_jax.indexes.approximate import RECALL_K, ApproximateIndex
from retrieval_jax.indexes.protocol import Tuning, ensure_capacity

_ROWS_PER_UPSERT = 16_384
_UPSERT_BATCH_SIZE = 256
_MAX_QUERIES_PER_THREAD_BATCH = 512
_AVX2_FLAG_SYMBOL = "_ZN14research_scann14flags_internal15should_use_avx2E"
# The tree is not spherical, or ScaNN would normalize each vector that is upserted later.
# Anisotropic centroids (avq) reduce the leaves to search by as much.
_TREE_OPTIONS: Any = {"avq": 2.5, "quantize_centroids": True, "training_iterations": 16}


class _VectorStore:
    """Returns the vectors of an index, which ScaNN cannot do.

    The saved vectors are memory-mapped, and those that are upserted later are held in memory.
    """

    def __init__(self, directory: Path, rows: np.ndarray):
        self._scale = None
        if (directory / "dataset.npy").exists():
            self._saved = np.load(directory / "dataset.npy", mmap_mode="r")
        else:
            self._saved = np.load(directory / "int8_dataset.npy", mmap_mode="r").view(np.int8)
            self._scale = 1 / np.load(directory / "int8_multipliers.npy")
        self._upserted = np.empty((0, self._saved.shape[1]), np.float32)
        self._upserted_count = 0
        # The positions of upserted vectors follow those of the saved ones.
        self._position_by_row = np.full(rows.max() + 1, -1)
        self._position_by_row[rows] = np.arange(len(rows))

    def upsert_vectors(self, rows: np.ndarray, vectors: np.ndarray) -> None:
        saved_count = len(self._saved)
        self._position_by_row = ensure_capacity(self._position_by_row, rows.max(initial=0) + 1, -1)
        is_new = self._position_by_row[rows] < saved_count
        new_rows = rows[is_new]
        first_position = saved_count + self._upserted_count
        self._position_by_row[new_rows] = first_position + np.arange(len(new_rows))
        self._upserted_count += len(new_rows)
        self._upserted = ensure_capacity(self._upserted, self._upserted_count, 0)
        self._upserted[self._position_by_row[rows] - saved_count] = vectors

    def get_vectors(self, rows: np.ndarray) -> np.ndarray:
        positions = self._position_by_row[rows]
        vectors = np.asarray(self._saved).take(positions, axis=0, mode="clip")
        if self._scale is not None:
            vectors = vectors * self._scale
        is_upserted = positions >= len(self._saved)
        vectors[is_upserted] = self._upserted[positions[is_upserted] - len(self._saved)]
        return vectors


class ScannIndex(ApproximateIndex):
    method = "scann"
    _vector_store: _VectorStore | None = None

    def __init__(self, searcher: Any, tuning: Tuning, rows: np.ndarray):
        super().__init__(searcher, tuning, rows)
        self._thread_count = get_usable_core_count()
        searcher.set_num_threads(self._thread_count)

    @classmethod
    def from_directory(cls, directory: Path, tuning: Tuning, rows: np.ndarray) -> Self:
        index = super().from_directory(directory, tuning, rows)
        index._vector_store = _VectorStore(directory, rows)
        return index

    def get_vectors(self, rows: np.ndarray) -> np.ndarray:
        assert self._vector_store
        return self._vector_store.get_vectors(rows)

    def apply_changes(
        self, deleted_rows: np.ndarray, rows: np.ndarray, vectors: np.ndarray
    ) -> None:
        if self._vector_store:
            self._vector_store.upsert_vectors(rows, vectors)
        positions = self._get_positions(rows)
        targets = [None if position < 0 else position for position in positions.tolist()]
        _upsert_vectors(self._searcher, targets, vectors)
        self._register_appended_rows(rows[positions < 0], first_position=self._size)
        for row in deleted_rows[self._get_positions(deleted_rows) >= 0].tolist():
            self._delete_row(row)

    def save_to_directory(self, directory: Path) -> None:
        self._searcher.serialize(str(directory), relative_path=True)

    def _delete_row(self, row: int) -> None:
        position = self._position_by_row[row]
        self._size -= 1
        self._searcher.searcher.delete([int(position)])
        # ScaNN moves its last vector to the freed position.
        moved_row = self._row_by_position[self._size]
        self._row_by_position[position] = moved_row
        self._position_by_row[moved_row] = position
        self._position_by_row[row] = -1

    @staticmethod
    def _load_searcher(directory: Path) -> Any:
        # ScaNN would unpickle this file. We never write it, and a gallery may be untrusted.
        if (directory / "scann_docids.pkl").exists():
            raise UserError(
                f"{directory} contains scann_docids.pkl, a pickle that is not loaded; run reindex."
            )
        return _import_scann().load_searcher(str(directory.resolve()), False)

    @staticmethod
    def _build_searcher(
        vectors: np.ndarray,
        training_rows: np.ndarray,
        leaves: int,
        compact: bool,
        dimensions_per_code: int,
    ) -> Any:
        """Builds on the training sample and upserts the rest, as ScaNN copies its build input."""
        scann = _import_scann()
        sample_size = len(training_rows)
        reorder_types = scann.scann_builder.ReorderType
        # Anisotropic quantization helps only with two dimensions per code.
        anisotropic_threshold = 0.2 if dimensions_per_code == 2 else math.nan
        searcher = (
            scann.builder(vectors[training_rows], RECALL_K, "dot_product")
            .tree(leaves, 1, training_sample_size=sample_size, **_TREE_OPTIONS)
            .score_ah(dimensions_per_code, anisotropic_threshold, training_sample_size=10_000)
            .reorder(2 * RECALL_K, reorder_types.INT8 if compact else reorder_types.FLOAT32)
            .set_n_training_threads(get_usable_core_count())
            .build()
        )
        if len(vectors) > sample_size:
            searcher.set_num_threads(get_usable_core_count())
            searcher.reserve(len(vectors))
            for start in range(0, len(vectors), _ROWS_PER_UPSERT):
                chunk = vectors[start : start + _ROWS_PER_UPSERT]
                positions = range(start, start + len(chunk))
                targets = [position if position < sample_size else None for position in positions]
                _upsert_vectors(searcher, targets, chunk)
        return searcher

    def _scan_leaves(
        self, queries: np.ndarray, k: int, candidates: int, leaves: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        if len(queries) == 1:  # The single-query call is 25% faster, and does not pad its results.
            positions, scores = self._searcher.search(queries[0], k, candidates, leaves)
            if len(positions) == k:
                return positions.view(np.int32)[None], scores[None], None
        # ScaNN gives each thread whole batches, so few queries need a small batch size.
        queries_per_thread = math.ceil(len(queries) / self._thread_count)
        batch_size = min(_MAX_QUERIES_PER_THREAD_BATCH, queries_per_thread)
        positions, scores = self._searcher.search_batched_parallel(
            queries, k, candidates, leaves, batch_size
        )
        return positions.view(np.int32), scores, np.isnan(scores[:, -1])


def _upsert_vectors(searcher: Any, positions: list[int | None], vectors: np.ndarray) -> None:
    """Replaces the vectors at `positions`, and appends those whose position is None."""
    if positions:
        searcher.searcher.upsert(positions, vectors, _UPSERT_BATCH_SIZE)


@functools.cache
def _import_scann() -> Any:
    # If ScaNN can import TensorFlow, it loads ops that work with only one TensorFlow release.
    hidden_modules = {name: sys.modules[name] for name in {"tensorflow"} & sys.modules.keys()}
    sys.modules["tensorflow"] = None  # type: ignore[assignment]
    try:
        from scann.scann_ops.py import scann_ops_pybind
    finally:
        del sys.modules["tensorflow"]
        sys.modules.update(hidden_modules)
    # ScaNN 1.4's wheels have AVX2 kernels, which search 40% faster, but never enable them.
    if has_cpu_flag("avx2"):
        library = ctypes.CDLL(scann_ops_pybind.scann_pybind.__file__)
        with contextlib.suppress(ValueError):  # Another version may not have this symbol.
            ctypes.c_bool.in_dll(library, _AVX2_FLAG_SYMBOL).value = True
    return scann_ops_pybind
