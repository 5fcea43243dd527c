"""Embeds images: `Embedder`, which keeps a model on the devices, and the `embed` functions."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from retrieval_jax.base import hosts
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.machine import Precision
from retrieval_jax.base.mesh import compute_padded_batch_size, create_local_mesh
from retrieval_jax.base.paths import PathLike
from retrieval_jax.base.process import is_process_tuned
from retrieval_jax.base.threads import map_with_prefetch
from retrieval_jax.data.decode_errors import DEFAULT_MAX_CORRUPT_FRACTION, DecodeErrorTracker
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.data.readers.in_memory import InMemorySource
from retrieval_jax.data.readers.parquet import is_embeddings_file
from retrieval_jax.data.records import Source
from retrieval_jax.data.scan import BatchItem, iterate_pixel_batches
from retrieval_jax.data.sources import SourceLike, open_source
from retrieval_jax.data.workers import estimate_worker_count
from retrieval_jax.encoders import embedding_files, precomputed
from retrieval_jax.encoders.composite import combine_vectors, list_encoders
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.encoders.inference import Network, compute_vectors, load_network
from retrieval_jax.encoders.legacy import replace_icc_handling
from retrieval_jax.encoders.loading import ModelLike, load_encoder
from retrieval_jax.encoders.multihost import embed_on_all_hosts
from retrieval_jax.ops.numerics import Numerics

_BATCHES_PER_WINDOW = 16
_CONCURRENT_BATCHES = 2  # One batch uses the device or the cores while the other leaves them idle.
_MIN_IMAGES_FOR_WORKERS = 5000
_ROWS_PER_ROW_GROUP = 16_384
_CPU_PIXELS_PER_DEVICE = 2**17  # Few enough that the activations stay in the CPU's cache.
_ACCELERATOR_PIXELS_PER_DEVICE = 2**23  # Enough to saturate an accelerator.
_MAX_ROWS_PER_DEVICE = 1024


class Embedder:
    """A model whose weights stay on the devices, for repeated embedding. It is thread-safe.

    It compiles once for each batch size, and batches are padded to powers of two.

    Args:
      model: a MODEL string or path, or a loaded model.
      precision: the activation dtype: "auto", "bfloat16" or "float32".
      networks: replacements for the encoders' networks, one for each, with which a trainer caches
        activations. They run on other threads, which see `jax.config.update` but not JAX's context
        managers.

    Raises:
      UserError: `model` cannot be loaded, or `precision` is invalid.
    """

    def __init__(
        self, model: ModelLike, precision: Precision = "auto", networks: Sequence[Network] = ()
    ):
        self.model = load_encoder(model)
        self.identity = self.model.identity
        encoders = list_encoders(self.model)
        self.preprocessings = [encoder.preprocessing for encoder in encoders]
        self._mesh = create_local_mesh()
        self._numerics = Numerics.from_precision(precision, jax.default_backend())
        self._networks = networks or [
            load_network(encoder, self._numerics, self._mesh) for encoder in encoders
        ]

    def __repr__(self) -> str:
        return (
            f"Embedder(model={self.model!r}, precision={self._numerics.activation_dtype!r}, "
            f"fingerprint={self.identity.fingerprint!r})"
        )

    def __call__(
        self, data: SourceLike, max_broken_share: float = DEFAULT_MAX_CORRUPT_FRACTION
    ) -> Embeddings:
        """Embeds images.

        Args:
          data: a SOURCE, or the bytes of one image file.
          max_broken_share: the largest fraction of undecodable images to skip.

        Returns:
          One row for each decodable image, in the source's order.

        Raises:
          UserError: `data` cannot be opened, or too many of its images are undecodable.
        """
        source = open_source(data)
        if isinstance(source, InMemorySource):
            return self._embed_in_memory(source)
        decode_errors = DecodeErrorTracker(source.name, len(source), max_broken_share)
        return _concatenate_batches(self.embed_batches(source, decode_errors))

    def embed_batches(
        self,
        source: Source,
        decode_errors: DecodeErrorTracker,
        worker_count: int = 0,
        quiet: bool = False,
    ) -> Iterator[Embeddings]:
        """Yields the embeddings of `source` in order. Undecodable images go to `decode_errors`."""
        batch_size = self.choose_batch_size(len(source))
        window_size = batch_size
        if any(preprocessing.shape_step for preprocessing in self.preprocessings):
            # Images are grouped into batches by shape, so several batches are decoded at once.
            window_size *= min(_BATCHES_PER_WINDOW, math.ceil(len(source) / batch_size))

        def embed_window(window: tuple[list[BatchItem], list[np.ndarray]]) -> Embeddings:
            items, pixels = window
            rows, ids, labels, digests, item_shapes = zip(*items, strict=True)
            image_shapes = zip(*item_shapes, strict=True)
            return Embeddings(
                ids=ids,
                labels=labels,
                vectors=self._run_networks(pixels, np.array(rows), image_shapes, batch_size),
                encoder=self.identity,
                broken=decode_errors.reasons,
                digests=digests,
                ids_given=source.ids_given,
            )

        windows = iterate_pixel_batches(
            source, self.preprocessings, window_size, decode_errors, worker_count, quiet
        )
        with closing(windows):
            if len(source) > window_size:
                yield from map_with_prefetch(
                    embed_window, windows, _CONCURRENT_BATCHES, _CONCURRENT_BATCHES
                )
            else:
                yield from map(embed_window, windows)

    def configure_decoding(self, apply_icc_profile: bool) -> "Embedder":
        """Returns an embedder with the same networks that applies or ignores ICC profiles."""
        if apply_icc_profile == self.preprocessings[0].applies_icc_profile:
            return self
        embedder = copy.copy(self)
        embedder.preprocessings = [
            replace_icc_handling(preprocessing, apply_icc_profile)
            for preprocessing in self.preprocessings
        ]
        return embedder

    def disable_cropping(self) -> "Embedder":
        """Returns an embedder with the same networks that resizes each image whole.

        It keeps this embedder's fingerprint, because their vectors are comparable.
        """
        if not any(preprocessing.crop_fraction for preprocessing in self.preprocessings):
            return self
        embedder = copy.copy(self)
        embedder.preprocessings = [
            dataclasses.replace(preprocessing, crop_fraction=None)
            for preprocessing in self.preprocessings
        ]
        return embedder

    def choose_worker_count(self, source: Source) -> int:
        """Returns the number of decoding processes for `source`, or 0 to decode on threads.

        Threads are fast enough for a CPU backend, and processes start too slowly for a short job.
        """
        is_large_source = len(source) >= _MIN_IMAGES_FOR_WORKERS
        if jax.default_backend() == "cpu" or not is_process_tuned() or not is_large_source:
            return 0
        bytes_per_image = sum(3 * preprocessing.size**2 for preprocessing in self.preprocessings)
        return estimate_worker_count(bytes_per_image)

    def choose_batch_size(self, image_count: int) -> int:
        """Returns the padded batch size with which `image_count` images are embedded."""
        return choose_batch_size(image_count, self.preprocessings, self._mesh)

    def _embed_in_memory(self, source: InMemorySource) -> Embeddings:
        pixels_by_image = [image.preprocess_pixels(self.preprocessings) for image in source.images]
        pixels = []
        image_shapes = []
        for index, preprocessing in enumerate(self.preprocessings):
            images = [image_pixels[index] for image_pixels in pixels_by_image]
            square_shape = (preprocessing.size, preprocessing.size, 3)
            pixels.append(np.stack([np.resize(image, square_shape) for image in images]))
            image_shapes.append([image.shape[:2] for image in images])
        batch_size = self.choose_batch_size(len(source))
        return Embeddings(
            ids=source.item_ids,
            labels=None,
            vectors=self._run_networks(pixels, np.arange(len(source)), image_shapes, batch_size),
            encoder=self.identity,
            digests=[image.digest for image in source.images],
            ids_given=False,
        )

    def _run_networks(
        self, pixels: list[np.ndarray], rows: np.ndarray, shapes: Iterable[Any], batch_size: int
    ) -> np.ndarray:
        """Returns the model's vectors. `pixels` and `shapes` have one entry per network."""
        network_inputs = zip(self._networks, pixels, shapes, strict=True)
        encoder_vectors = (
            compute_vectors(network, network_pixels, rows, image_shapes, batch_size)
            for network, network_pixels, image_shapes in network_inputs
        )
        return combine_vectors(self.model, encoder_vectors)


VectorsLike = Embeddings | SourceLike
EmbedderLike = Embedder | ModelLike


def embed(
    data: VectorsLike,
    model: EmbedderLike | None = None,
    *,
    precision: Precision = "auto",
    max_broken_share: float = DEFAULT_MAX_CORRUPT_FRACTION,
    encoder_name: str | None = None,
) -> Embeddings:
    """Embeds a source of images. Vectors, in memory or in a file, are returned unchanged.

    Args:
      data: a SOURCE, the bytes of one image file, or vectors.
      model: a MODEL, a loaded model or an `Embedder`. It is required for images.
      precision: the activation dtype: "auto", "bfloat16" or "float32". An `Embedder` uses its own.
      max_broken_share: the largest fraction of undecodable images to skip.
      encoder_name: for vectors from another tool, a name for the encoder that produced them.

    Returns:
      One row for each vector or decodable image, in the order of `data`.

    Raises:
      UserError: `data` or `model` cannot be opened, too many images are undecodable, or `data`
        holds vectors that `model` cannot search.
    """
    if is_embeddings_file(data):
        data = Embeddings.load(str(data))
    batches = embed_in_batches(data, model, precision, max_broken_share, encoder_name)
    return _concatenate_batches(batches)


def embed_to_file(
    data: SourceLike,
    model: EmbedderLike,
    out: PathLike,
    *,
    precision: Precision = "auto",
    max_broken_share: float = DEFAULT_MAX_CORRUPT_FRACTION,
) -> int:
    """Embeds a source of images into a Parquet file, in constant memory.

    Args:
      data: a SOURCE.
      model: a MODEL, a loaded model or an `Embedder`.
      out: the output file, whose name must end in .parquet.
      precision: the activation dtype: "auto", "bfloat16" or "float32". An `Embedder` uses its own.
      max_broken_share: the largest fraction of undecodable images to skip.

    Returns:
      The number of rows written.

    Raises:
      UserError: `data` or `model` cannot be opened, too many images are undecodable, or `out` has
        another suffix or exists and is not an embeddings file.
    """
    hosts.run_on_primary_host(lambda: str(embedding_files.check_output_path(out)))
    batches = embed_in_batches(data, model, precision, max_broken_share)
    row_groups = rebatch_embeddings(batches, _ROWS_PER_ROW_GROUP)
    if hosts.get_host_index() == 0:
        row_count = embedding_files.write_embeddings(out, row_groups)
    else:  # The other hosts must consume the iterator too, because that embeds their shards.
        row_count = sum(map(len, row_groups))
    return int(hosts.gather_json(row_count)[0])


def embed_in_batches(
    data: Any,
    model: EmbedderLike | None,
    precision: Precision = "auto",
    max_broken_share: float = DEFAULT_MAX_CORRUPT_FRACTION,
    encoder_name: str | None = None,
) -> Iterator[Embeddings]:
    """Yields the result of `embed` one batch at a time."""
    if precomputed.is_vector_data(data):
        yield from _read_compatible_batches(data, model, encoder_name)
        return
    source = open_source(data)
    if model is None:
        raise UserError(f"{source.name} holds images, not embeddings; name a model to embed them.")
    embedder = resolve_embedder(model, precision)
    decode_errors = DecodeErrorTracker(source.name, len(source), max_broken_share)

    def embed_shard(shard: Source, shard_errors: DecodeErrorTracker) -> Iterator[Embeddings]:
        return embedder.embed_batches(shard, shard_errors, embedder.choose_worker_count(shard))

    if hosts.get_host_count() == 1:
        yield from embed_shard(source, decode_errors)
    else:
        yield from embed_on_all_hosts(embed_shard, embedder.identity, source, decode_errors)


def _read_compatible_batches(
    data: Any, model: EmbedderLike | None, encoder_name: str | None
) -> Iterator[Embeddings]:
    batches = precomputed.read_batches(data)
    identity = None if model is None else resolve_model(model).identity
    for batch in batches:
        batch = batch.assign_encoder_name(encoder_name)
        if identity and not identity.can_search(batch.encoder):
            raise UserError(
                f"These embeddings come from {batch.encoder}; they were not made by the model "
                f"({identity}) or by an encoder compatible with it. Omit the model, or pass images."
            )
        yield batch


def embed_with_each(
    source: Source, embedders: Sequence[Embedder], max_broken_share: float
) -> list[Embeddings]:
    """Embeds `source` with every embedder. In-memory images are decoded once for all of them."""
    if isinstance(source, InMemorySource):
        preprocessings = [
            preprocessing for embedder in embedders for preprocessing in embedder.preprocessings
        ]
        for image in source.images:
            image.preprocess_pixels(preprocessings)
    return [embedder(source, max_broken_share) for embedder in embedders]


def resolve_embedder(model: EmbedderLike, precision: Precision = "auto") -> Embedder:
    """Returns `model` if it is an embedder, or else a new embedder of it."""
    return model if isinstance(model, Embedder) else Embedder(model, precision)


def resolve_model(model: EmbedderLike) -> Any:
    """Returns the loaded model that `model` denotes or holds."""
    return model.model if isinstance(model, Embedder) else load_encoder(model)


def choose_batch_size(image_count: int, preprocessings: Sequence[Preprocessing], mesh: Mesh) -> int:
    """Returns the padded batch size for `image_count` images on the devices of `mesh`."""
    pixels_per_image = max(preprocessing.size for preprocessing in preprocessings) ** 2
    is_cpu = jax.default_backend() == "cpu"
    pixels_per_device = _CPU_PIXELS_PER_DEVICE if is_cpu else _ACCELERATOR_PIXELS_PER_DEVICE
    rows_per_device = 2 ** (pixels_per_device // pixels_per_image).bit_length()
    rows_per_device = min(rows_per_device, _MAX_ROWS_PER_DEVICE)
    return compute_padded_batch_size(image_count, mesh.size, rows_per_device)


def rebatch_embeddings(batches: Iterator[Embeddings], max_rows: int) -> Iterator[Embeddings]:
    """Yields the same rows in batches of close to `max_rows`, and never more."""
    for first_batch in batches:
        extra_batch_count = max(max_rows // len(first_batch) - 1, 0)
        merged = _concatenate_batches([first_batch, *itertools.islice(batches, extra_batch_count)])
        if len(merged) <= max_rows:
            yield merged
            continue
        for start in range(0, len(merged), max_rows):
            yield merged.select_rows(np.arange(start, min(start + max_rows, len(merged))))


def _concatenate_batches(batches: Iterable[Embeddings]) -> Embeddings:
    """Concatenates `batches`, without a copy if there is only one."""
    batches = list(batches)
    return batches[0] if len(batches) == 1 else Embeddings.from_batches(batches)
