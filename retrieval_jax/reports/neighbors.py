"""The report's example queries, with their nearest neighbors under a run's encoder."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from retrieval_jax.data.images import decode_image, resize_image
from retrieval_jax.data.records import Source
from retrieval_jax.data.sources import open_source
from retrieval_jax.data.subsets import Subset
from retrieval_jax.encoders.embedder import embed
from retrieval_jax.encoders.loading import load_encoder
from retrieval_jax.indexes.exact import ExactIndex

GALLERY_SAMPLE_SIZE = 1000
_QUERY_COUNT = 6
_NEIGHBOR_COUNT = 8
_THUMBNAIL_SIDE = 96


class Thumbnail(NamedTuple):
    """One image of an example search.

    Attributes:
      image: The square thumbnail.
      id: The image's id.
      label: The image's label, if it has one.
      score: Its similarity to the query. None for the query itself.
      is_correct: Whether it has the query's label. None unless both have a label.
    """

    image: Image.Image
    id: str
    label: str | None
    score: float | None
    is_correct: bool | None


def search_example_queries(workdir: Path, locations: Mapping[str, str]) -> list[list[Thumbnail]]:
    """Returns one row per example query: the query, then its nearest neighbors.

    Args:
      workdir: The run whose encoder embeds the images.
      locations: The run's "gallery", "queries" and "source". The training source is used only if
        the run has no evaluation data.
    """
    encoder = load_encoder(workdir)
    gallery, queries = _sample_gallery_and_queries(locations)
    gallery_embeddings = embed(gallery, encoder, max_broken_share=1)
    query_embeddings = embed(queries, encoder, max_broken_share=1)
    index = ExactIndex(gallery_embeddings.vectors)
    neighbors = index.find_neighbors(query_embeddings.vectors, _NEIGHBOR_COUNT)

    # Corrupt images have no embedding, so the rows of a source and of its embeddings can differ.
    gallery_rows = gallery.find_rows(gallery_embeddings.ids)
    query_rows = queries.find_rows(query_embeddings.ids)
    table = []
    for query_row, indices, scores in zip(
        query_rows, neighbors.rows, neighbors.scores, strict=True
    ):
        query = _make_thumbnail(queries, query_row)
        matches = [
            _make_thumbnail(gallery, row, score=score, query_label=query.label)
            for row, score in zip(gallery_rows[indices], scores.tolist(), strict=True)
        ]
        table.append([query, *matches])
    return table


def _sample_gallery_and_queries(locations: Mapping[str, str]) -> tuple[Source, Source]:
    rng = np.random.default_rng(0)
    gallery_source = open_source(locations["gallery"] or locations["source"])
    gallery_rows = rng.permutation(len(gallery_source))
    if locations["queries"]:
        query_source = open_source(locations["queries"])
        queries = Subset(query_source, rng.permutation(len(query_source))[:_QUERY_COUNT])
    else:
        query_count = min(_QUERY_COUNT, len(gallery_rows) // 2)
        query_rows, gallery_rows = np.split(gallery_rows, [query_count])
        queries = Subset(gallery_source, query_rows)
    return Subset(gallery_source, gallery_rows[:GALLERY_SAMPLE_SIZE]), queries


def _make_thumbnail(
    source: Source, row: int, score: float | None = None, query_label: str | None = None
) -> Thumbnail:
    record = source[row]
    image = decode_image(record.data, _THUMBNAIL_SIDE)
    pixels = resize_image(image, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE, crop_fraction=1)
    is_correct = record.label == query_label if record.label and query_label else None
    return Thumbnail(Image.fromarray(pixels), record.id, record.label, score, is_correct)
