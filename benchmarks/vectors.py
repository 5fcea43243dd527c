"""Generates 512-d embeddings: overlapping clusters with a power-law spectrum, as real ones have."""

import numpy as np

DIMENSION = 512
BLOCK_SIZE = 8192
_RNG = np.random.default_rng(0)
_SPECTRUM = (np.arange(1, DIMENSION + 1) ** -0.7).astype(np.float32)
_CENTERS = _RNG.standard_normal((2000, DIMENSION), np.float32) * _SPECTRUM
_BASIS, ROTATION = np.linalg.qr(_RNG.standard_normal((2, DIMENSION, DIMENSION), np.float32)).Q


def generate_vectors(count, seed):
    """Returns float32 [count, DIMENSION] unit vectors. All seeds share the cluster centers."""
    rng = np.random.default_rng([1, seed])
    noise = rng.standard_normal((count, DIMENSION), np.float32) * _SPECTRUM
    vectors = (_CENTERS[rng.integers(len(_CENTERS), size=count)] + noise) @ _BASIS
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def generate_gallery_blocks(size):
    """Yields the first row index and the vectors of each block of a gallery.

    The seeds are below `size`, so `generate_vectors(count, seed=size)` gives unseen queries.
    """
    for start in range(0, size, BLOCK_SIZE):
        yield start, generate_vectors(min(BLOCK_SIZE, size - start), seed=start)


def generate_gallery_vectors(size):
    """Returns the blocks of `generate_gallery_blocks` as one [size, DIMENSION] array."""
    return np.concatenate([block for _, block in generate_gallery_blocks(size)])


def generate_uniform_vectors(count):
    """Returns vectors that are cheap to generate. Exact search takes the same time on any."""
    return np.random.default_rng(0).random((count, DIMENSION), np.float32) - 0.5


def split_queries(queries, batch_size):
    """Splits `queries` into batches of `batch_size`, which must divide their number."""
    return np.split(queries, len(queries) // batch_size)


def compute_recall(retrieved_rows, true_rows):
    """Returns the fraction of `retrieved_rows` [Q, K] that are in their query's `true_rows`."""
    pairs = zip(retrieved_rows, true_rows, strict=True)
    return np.mean([np.isin(retrieved, expected) for retrieved, expected in pairs])
