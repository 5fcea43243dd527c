"""Distinguishes embeddings from images, in the data that is passed to a gallery."""

import os
from typing import Any

from retrieval_jax.base.errors import UserError
from retrieval_jax.data.readers.parquet import is_embeddings_file
from retrieval_jax.encoders.embedder import EmbedderLike, embed
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.encoders.precomputed import is_vector_data


def load_precomputed_embeddings(
    data: Any, model: EmbedderLike | None, encoder_name: str | None
) -> list[Embeddings]:
    """Returns each encoder's embeddings in `data`, or an empty list if `data` is images."""
    if isinstance(data, Embeddings) and model is None:
        return [data.assign_encoder_name(encoder_name)]
    is_nonempty_list = isinstance(data, list | tuple) and len(data) > 0
    if is_nonempty_list and isinstance(data[0], Embeddings | str | os.PathLike):
        return _load_per_encoder_embeddings(data, encoder_name)
    if is_vector_data(data):
        return [embed(data, model, encoder_name=encoder_name)]
    return []


def _load_per_encoder_embeddings(entries: list[Any], encoder_name: str | None) -> list[Embeddings]:
    if not all(isinstance(entry, Embeddings) or is_embeddings_file(entry) for entry in entries):
        raise UserError("Give one source of images, or each encoder's embeddings of the same ones.")
    embeddings_by_encoder = [embed(entry) for entry in entries]
    first, *others = embeddings_by_encoder
    if any(embeddings.ids != first.ids for embeddings in others):
        raise UserError("Each encoder's embeddings must have the same ids in the same order.")
    return [
        embeddings.assign_encoder_name(encoder_name)
        if embeddings.encoder.is_external
        else embeddings
        for embeddings in embeddings_by_encoder
    ]
