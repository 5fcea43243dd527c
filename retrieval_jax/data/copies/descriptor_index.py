"""A nearest-neighbor index that is searched after every insertion."""

from typing import Any

import numpy as np

_BUFFER_SIZE = 512
_HNSW_LINK_COUNT = 16
_HNSW_SEARCH_WIDTH = 64


class DescriptorIndex:
    """Finds the nearest descriptors by Euclidean distance. They are numbered in insertion order.

    The latest descriptors are in a buffer that is searched exactly. A full buffer moves to an HNSW
    graph, because each call that extends the graph has a cost proportional to its size.
    """

    def __init__(self, dimension: int):
        self._buffer = np.empty((_BUFFER_SIZE, dimension), np.float32)
        self._buffered_count = 0
        self._graph: Any = None

    def add_descriptor(self, descriptor: np.ndarray) -> None:
        self._buffer[self._buffered_count] = descriptor
        self._buffered_count += 1
        if self._buffered_count == len(self._buffer):
            self._flush_buffer()

    def find_nearest(self, descriptor: np.ndarray, count: int) -> list[int]:
        """Returns the numbers of at most `count` descriptors, the nearest first."""
        differences = self._buffer[: self._buffered_count] - descriptor
        distances = np.einsum("nd,nd->n", differences, differences)
        numbers = np.arange(self._buffered_count)
        if self._graph is not None:
            graph_distances, graph_numbers = self._graph.search(descriptor[None], count)
            is_found = graph_numbers >= 0
            distances = np.concatenate([graph_distances[is_found], distances])
            numbers = np.concatenate([graph_numbers[is_found], numbers + self._graph.ntotal])
        return list(numbers[np.argsort(distances, kind="stable")[:count]].tolist())

    def _flush_buffer(self) -> None:
        if self._graph is None:
            import faiss  # Imported here because it is slow to load.

            self._graph = faiss.IndexHNSWFlat(self._buffer.shape[1], _HNSW_LINK_COUNT)
            self._graph.hnsw.efSearch = _HNSW_SEARCH_WIDTH
        self._graph.add(self._buffer)
        self._buffered_count = 0
