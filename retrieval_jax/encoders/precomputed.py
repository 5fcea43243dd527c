"""Inputs that are already vectors: `Embeddings`, an embeddings file, or an array of numbers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from retrieval_jax.data.readers.parquet import is_embeddings_file
from retrieval_jax.data.sources import open_source
from retrieval_jax.encoders.embedding_files import open_embeddings
from retrieval_jax.encoders.embeddings import Embeddings


def is_vector_data(data: object) -> bool:
    """Returns whether `data` holds vectors, as opposed to images that must be embedded."""
    is_in_memory = isinstance(data, Embeddings | list | tuple) or hasattr(data, "__array__")
    return is_in_memory or is_embeddings_file(data)


def read_ids(data: Any) -> list[str]:
    """Returns the ids of vector data or of a SOURCE, without reading vectors or images."""
    if is_embeddings_file(data):
        return open_embeddings(data).ids
    if is_vector_data(data):
        return _to_embeddings(data).ids
    return open_source(data).get_ids().to_pylist()


def read_batches(data: Any) -> Iterable[Embeddings]:
    """Returns vector data as batches. Only a file is read lazily and has more than one."""
    return Embeddings.load_batches(data) if is_embeddings_file(data) else [_to_embeddings(data)]


def _to_embeddings(data: Any) -> Embeddings:
    if isinstance(data, Embeddings):
        return data
    return Embeddings(ids=None, labels=None, vectors=[data] if _is_single_vector(data) else data)


def _is_single_vector(data: Any) -> bool:
    if len(data) == 0:
        return False
    first_element = data[0]
    if hasattr(first_element, "tolist"):  # NumPy cannot convert every PyTorch tensor.
        first_element = first_element.tolist()
    return np.ndim(first_element) == 0
