"""Searches a stored gallery, from query vectors to ids and scores."""

from pathlib import Path

import numpy as np

import retrieval_jax as rj
from benchmarks import vectors
from benchmarks.constants import TOP_K
from retrieval_jax.encoders import embedding_files
from retrieval_jax.encoders.identity import Identity
from retrieval_jax.indexes.exact import ExactIndex


def make_embeddings(array, fingerprint="old", first_id=0):
    """Wraps `array` as the output of the encoder `fingerprint`, with consecutive integer ids."""
    ids = [str(first_id + row) for row in range(len(array))]
    return rj.Embeddings(ids, None, array, Identity(fingerprint))


def pad_with_random_vectors(embeddings, size):
    """Appends random unit vectors, attributed to the same encoder, up to `size` items."""
    shape = (size - len(embeddings), embeddings.vectors.shape[1])
    padding = np.random.default_rng(0).standard_normal(shape, np.float32)
    padding /= np.linalg.norm(padding, axis=1, keepdims=True)
    array = np.concatenate([embeddings.vectors, padding])
    return make_embeddings(array, embeddings.encoder.fingerprint)


def create_gallery(directory, size, method="auto", encoder=None):
    """Indexes `size` generated vectors, and returns the Parquet file that contains them."""
    file = directory.with_suffix(".parquet")
    fingerprint = encoder.identity.fingerprint if encoder else "old"
    blocks = vectors.generate_gallery_blocks(size)
    embedding_files.write_embeddings(
        file, (make_embeddings(block, fingerprint, row) for row, block in blocks)
    )
    rj.index(file, directory, encoder, method=method)
    return file


def make_search_round(directory, size, method, batch_size):
    """Also saves the true and the retrieved neighbors, so that the peer can match the recall."""
    rj.tune_process()
    directory = Path(directory)
    neighbors_file = directory.with_suffix(".npy")
    queries = vectors.generate_vectors(1000, seed=size)
    if not directory.exists():
        items = rj.Embeddings.load(create_gallery(directory, size, method)).vectors
        result = rj.Gallery(directory).nearest(make_embeddings(queries), k=TOP_K)
        true_rows = ExactIndex(items).find_neighbors(queries, TOP_K).rows
        np.save(neighbors_file, [true_rows, result.ids.astype(int)])
    gallery = rj.Gallery(directory)
    true_rows, retrieved_rows = np.load(neighbors_file)
    extras = {"note": f"recall {vectors.compute_recall(retrieved_rows, true_rows):.3f}"}
    batches = list(map(make_embeddings, vectors.split_queries(queries, batch_size)[:100]))
    return lambda: (sum(len(gallery.nearest(batch, k=TOP_K).ids) for batch in batches), extras)


def make_exact_search_round(size, batch_size):
    """Times only the index, including the transfers of queries and results."""
    index = ExactIndex(vectors.generate_uniform_vectors(size))
    queries = vectors.generate_vectors(max(batch_size, 200), seed=size)
    batches = vectors.split_queries(queries, batch_size)
    return lambda: (sum(len(index.find_neighbors(batch, TOP_K).rows) for batch in batches), {})
