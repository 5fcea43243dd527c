"""Writes a batch of queries with their matches as a self-contained HTML page."""

import contextlib
from pathlib import Path
from typing import Any

from retrieval_jax.base.paths import PathLike, check_overwritable, to_path, write_atomically
from retrieval_jax.data.decode_errors import ImageDecodeError
from retrieval_jax.data.images import encode_preview
from retrieval_jax.data.records import Source
from retrieval_jax.data.sources import open_source
from retrieval_jax.encoders.precomputed import is_vector_data
from retrieval_jax.gallery.gallery import Gallery
from retrieval_jax.gallery.results import Nearest
from retrieval_jax.reports.templates import is_generated_page, render_template, to_data_uri

_MAX_MATCH_COUNT = 5000
_THUMBNAIL_SIDE = 224


def resolve_page_path(path: PathLike) -> Path:
    """Returns `path`, unless it names an existing file that is not a generated page."""
    return check_overwritable(to_path(path), is_generated_page, "a page")


def write_matches(gallery: Gallery, nearest: Nearest, out: PathLike, queries: Any = None) -> None:
    """Writes an HTML page with thumbnails of the first queries and up to 5,000 matches in total.

    Args:
      gallery: The gallery that was searched.
      nearest: The result of `gallery.nearest`.
      out: The path of the page.
      queries: The queries that were passed to `gallery.nearest`, or None if it was passed `ids`.
        Queries that are vectors have no thumbnail.

    Raises:
      UserError: If `out` exists and is not a page that retrieval-jax wrote.
    """
    output_path = resolve_page_path(out)
    matches_per_query = max(1, nearest.ids.shape[1])
    query_count = max(1, _MAX_MATCH_COUNT // matches_per_query)
    query_ids = nearest.queries.ids[:query_count]
    match_lists = [matches[:_MAX_MATCH_COUNT] for matches in nearest.matches()[:query_count]]
    item_ids = list({match.id for matches in match_lists for match in matches})

    if queries is None:
        query_thumbnails = encode_thumbnails(gallery.open_images(query_ids), query_ids)
    elif is_vector_data(queries):
        query_thumbnails = {}
    else:
        query_thumbnails = encode_thumbnails(open_source(queries), query_ids)
    page = render_template(
        "grid.html",
        results=list(zip(query_ids, match_lists, strict=True)),
        total_query_count=len(nearest.queries),
        query_thumbnails=query_thumbnails,
        item_thumbnails=encode_thumbnails(gallery.open_images(item_ids), item_ids),
    )
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(page)


def encode_thumbnails(source: Source, ids: list[str]) -> dict[str, str]:
    """Returns a data URI for each of `ids` whose image is in `source` and can be decoded."""
    uris_by_id = {}
    for item_id, row in zip(ids, source.find_rows(ids).tolist(), strict=True):
        if row >= 0:
            with contextlib.suppress(ImageDecodeError):
                uris_by_id[item_id] = to_data_uri(encode_preview(source[row].data, _THUMBNAIL_SIDE))
    return uris_by_id
