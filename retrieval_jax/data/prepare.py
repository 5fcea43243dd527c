"""Packs any source into ArrayRecord shards."""

import functools
import io

from PIL import Image

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import PathLike, create_output_directory, to_path
from retrieval_jax.data.decode_errors import DEFAULT_MAX_CORRUPT_FRACTION, DecodeErrorTracker
from retrieval_jax.data.images import decode_image, resize_image
from retrieval_jax.data.readers.packed import write_packed_manifest, write_packed_records
from retrieval_jax.data.records import Record, Source
from retrieval_jax.data.scan import map_records
from retrieval_jax.data.sources import SourceLike, open_source

_JPEG_QUALITY = 92
_JPEG_MAX_SIDE = 65_500


def prepare(
    data: SourceLike,
    out: PathLike,
    *,
    short_side: int | None = None,
    shard_size: int = 8192,
    max_broken_share: float = DEFAULT_MAX_CORRUPT_FRACTION,
) -> Source:
    """Packs images into ArrayRecord shards, which support fast random access from a bucket too.

    Args:
      data: the SOURCE to pack. Images that cannot be decoded are logged and skipped.
      out: the output directory, local or `gs://`. It must be empty or not exist.
      short_side: if given, an image with a longer short side is resized to it and stored as JPEG.
        All other images are stored byte for byte.
      shard_size: the number of images per shard.
      max_broken_share: the fraction of images that may fail to decode.

    Returns:
      The packed source.

    Raises:
      UserError: an argument is invalid, `out` exists, or too many images fail to decode.
    """
    if shard_size < 1:
        raise UserError(f"shard_size must be at least 1, got {shard_size}.")
    if short_side is not None and short_side < 1:
        raise UserError(f"short_side must be at least 1, got {short_side}.")
    source = open_source(data)
    decode_errors = DecodeErrorTracker(source.name, len(source), max_broken_share)
    downscale_record = functools.partial(_downscale_record, short_side=short_side)
    records = map_records(source, downscale_record, decode_errors, "Packing")
    clean_ids = _get_clean_ids(source)
    with create_output_directory(to_path(out)) as directory:
        write_packed_records(directory, records, clean_ids, shard_size)
        write_packed_manifest(directory, short_side, source.ids_given, decode_errors.reasons)
    return open_source(out)


def _get_clean_ids(source: Source) -> set[str] | None:
    clean_mask = source.get_clean_mask()
    if clean_mask is None:
        return None
    return set(source.get_ids().filter(clean_mask).to_pylist())


def _downscale_record(record: Record, short_side: int | None) -> Record:
    # Without `short_side`, decoding only validates the file, so the smallest scale is enough.
    image = decode_image(record.data, min_side=2 * short_side if short_side else 1)
    decoded_short_side = min(image.size)
    if short_side is None or decoded_short_side <= short_side:
        return record
    width = round(image.width * short_side / decoded_short_side)
    height = round(image.height * short_side / decoded_short_side)
    if max(width, height) > _JPEG_MAX_SIDE:
        return record
    buffer = io.BytesIO()
    Image.fromarray(resize_image(image, width, height)).save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return record._replace(data=buffer.getvalue())
