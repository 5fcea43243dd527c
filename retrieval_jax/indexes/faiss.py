"""The FAISS index: IVF with fast-scan product quantization, for platforms without ScaNN."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from retrieval_jax.base.lazy import LazyModule
from retrieval_jax.indexes.approximate import ApproximateIndex
from retrieval_jax.indexes.protocol import ensure_capacity, split_rows

faiss: Any = LazyModule("faiss")  # Importing it takes 0.25 seconds, and starts threads.
_INDEX_FILE = "index.faiss"
_ROWS_PER_ADD = 65_536


class FaissIndex(ApproximateIndex):
    """Appends on every upsert and masks the old position, as fast-scan codes cannot be removed."""

    method = "faiss"
    _valid_bitmap: np.ndarray | None = None  # One bit per position. None while all are valid.

    def apply_changes(
        self, deleted_rows: np.ndarray, rows: np.ndarray, vectors: np.ndarray
    ) -> None:
        changed_rows = np.concatenate([deleted_rows, rows])
        positions = self._get_positions(changed_rows)
        stale_positions = positions[positions >= 0]
        self._position_by_row[changed_rows] = -1
        self._size -= len(stale_positions)
        self._register_appended_rows(rows, first_position=self._searcher.ntotal)
        self._searcher.add(_pad_vectors(vectors, self._searcher.d))
        if len(stale_positions) or self._valid_bitmap is not None:
            self._mask_positions(stale_positions)

    def get_vectors(self, rows: np.ndarray) -> np.ndarray:
        positions = self._position_by_row[rows]
        return np.asarray(self._searcher.refine_index.reconstruct_batch(positions))

    def save_to_directory(self, directory: Path) -> None:
        faiss.write_index(self._searcher, str(directory / _INDEX_FILE))

    @staticmethod
    def _load_searcher(directory: Path) -> Any:
        return faiss.read_index(str(directory / _INDEX_FILE))

    @staticmethod
    def _build_searcher(
        vectors: np.ndarray,
        training_rows: np.ndarray,
        leaves: int,
        compact: bool,
        dimensions_per_code: int,
    ) -> Any:
        code_count = 2 * math.ceil(vectors.shape[1] / dimensions_per_code / 2)
        padded_dimension = code_count * dimensions_per_code
        refinement = "Refine(SQ8)" if compact else "RFlat"
        description = f"IVF{leaves},PQ{code_count}x4fsr,{refinement}"
        searcher = faiss.index_factory(padded_dimension, description, faiss.METRIC_INNER_PRODUCT)
        ivf_index = faiss.downcast_index(searcher.base_index)
        # With its default minimum, FAISS prints warnings about small training sets.
        ivf_index.cp.min_points_per_centroid = 1
        ivf_index.pq.cp.min_points_per_centroid = 1
        searcher.train(_pad_vectors(vectors[training_rows], padded_dimension))
        for chunk in split_rows(vectors, _ROWS_PER_ADD):
            searcher.add(_pad_vectors(chunk, padded_dimension))
        return searcher

    def _scan_leaves(
        self, queries: np.ndarray, k: int, candidates: int, leaves: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ivf_options = {"nprobe": leaves}
        if self._valid_bitmap is not None:
            bitmap_pointer = faiss.swig_ptr(self._valid_bitmap)
            ivf_options["sel"] = faiss.IDSelectorBitmap(len(self._valid_bitmap), bitmap_pointer)
        parameters = faiss.IndexRefineSearchParameters(
            k_factor=max(1, candidates / k),
            base_index_params=faiss.SearchParametersIVF(**ivf_options),
        )
        padded_queries = _pad_vectors(queries, self._searcher.d)
        scores, positions = self._searcher.search(padded_queries, k, params=parameters)
        if positions[:, -1].min() < 0:
            # FAISS returns no results for a zero query, although every vector scores 0.
            is_zero = ~queries.any(axis=1)
            if is_zero.any():
                positions[is_zero] = self._position_by_row[self._position_by_row >= 0][:k]
                scores[is_zero] = 0
        return positions, scores, positions[:, -1] < 0

    def _mask_positions(self, positions: np.ndarray) -> None:
        """Extends the bitmap to all of the searcher's positions, and clears these bits."""
        bitmap = np.empty(0, np.uint8) if self._valid_bitmap is None else self._valid_bitmap
        self._valid_bitmap = ensure_capacity(bitmap, self._searcher.ntotal // 8 + 1, 0xFF)
        bits = (1 << (positions & 7)).astype(np.uint8)
        np.bitwise_and.at(self._valid_bitmap, positions >> 3, ~bits)


def _pad_vectors(vectors: np.ndarray, dimension: int) -> np.ndarray:
    """Pads with zeros to `dimension`, which FAISS requires to be a multiple of the code count."""
    padding = dimension - vectors.shape[1]
    return np.pad(vectors, ((0, 0), (0, padding))) if padding else vectors
