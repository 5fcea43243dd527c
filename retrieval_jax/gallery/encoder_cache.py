"""Loads the encoders that embed a gallery's queries and new items, and caches their embedders."""

import io
import itertools
import logging
import threading
from collections.abc import Sequence

from PIL import Image

from retrieval_jax.base.errors import BadRequestError, UserError
from retrieval_jax.base.machine import Precision
from retrieval_jax.data.readers.in_memory import InMemorySource, LazyImage
from retrieval_jax.encoders.composite import Model
from retrieval_jax.encoders.embedder import Embedder, EmbedderLike, resolve_model
from retrieval_jax.encoders.loading import load_encoder
from retrieval_jax.gallery.embedding_space import EmbeddingSpace
from retrieval_jax.gallery.storage.database import Database, UnreachableError
from retrieval_jax.gallery.storage.migrations.located_encoders import load_located_encoder
from retrieval_jax.gallery.storage.state import GalleryState

_MAX_CACHED_EMBEDDERS = 4  # Both encoders of a refresh, and some that callers pass.
_log = logging.getLogger(__name__)


class EncoderCache:
    """The encoders that a gallery stores, and the `models` that its user supplied.

    Attributes:
      supplied_models: those `models`, by fingerprint.
      precisions: the precisions that images are embedded with, which are preloaded.
      max_precompiled_batch_size: a new embedder is compiled for every batch up to this size.
    """

    def __init__(self, database: Database, models: Sequence[EmbedderLike] = ()):
        self.supplied_models = {
            model.identity.fingerprint: model for model in map(resolve_model, models)
        }
        self.precisions: set[Precision] = set()
        self.max_precompiled_batch_size = 0
        self._database = database
        self._load_lock = threading.Lock()
        self._embedders: dict[tuple[str, Precision], Embedder] = {}
        self._unloadable_encoders: set[str] = set()

    def select_embedders(
        self,
        requested_model: EmbedderLike | None,
        space: EmbeddingSpace,
        precision: Precision,
        all_encoders: bool,
    ) -> list[Embedder]:
        """Returns the embedders for images that are searched in `space`, or added to it.

        The first is `requested_model` or the newest encoder. The space's other encoder follows if
        `all_encoders` is set, or if scores are blended from both.
        """
        primary = self._load_primary_embedder(requested_model, space, precision)
        primary_id = space.find_compatible_encoder(primary.identity)
        is_blending = space.is_blended and space.progress < 1
        embedders = [primary]
        if all_encoders or (is_blending and primary_id == space.encoders[-1]):
            for encoder_id in set(space.encoders) - {primary_id}:
                try:
                    if embedder := self._load_embedder(encoder_id, precision):
                        embedders.append(embedder)
                except UserError as error:
                    if is_blending or isinstance(error, UnreachableError):
                        raise
                    _log.warning("%s", error)
        return [
            space.image_handling.configure_embedder(
                embedder, space.find_compatible_encoder(embedder.identity)
            )
            for embedder in embedders
        ]

    def preload_encoders(self, fingerprints: Sequence[str]) -> None:
        """Loads these encoders in each of `precisions`."""
        for precision, fingerprint in itertools.product(list(self.precisions), fingerprints):
            try:
                if self._load_embedder(fingerprint, precision):
                    continue
            except UnreachableError:
                raise
            except Exception as error:  # A search that needs this encoder raises it again.
                _log.warning("The encoder %s cannot be loaded: %s", fingerprint, error)
            self._unloadable_encoders.add(fingerprint)

    def preload_stored_encoders(self) -> None:
        """Loads every encoder that the gallery has now, including that of a pending refresh."""
        if self._database.is_reachable:
            state = self._database.read_state()
            self.preload_encoders(self.find_unloaded_encoders(state, list(state.encoders)))

    def find_unloaded_encoders(self, state: GalleryState, fingerprints: Sequence[str]) -> list[str]:
        """Returns those of these encoders for which `preload_encoders` has work to do."""
        stored = {
            fingerprint
            for fingerprint, encoder in state.encoders.items()
            if encoder.model_spec or encoder.location
        }
        loadable = (stored | self.supplied_models.keys()) - self._unloadable_encoders
        precisions = list(self.precisions)
        return [
            fingerprint
            for fingerprint in loadable.intersection(fingerprints)
            if any((fingerprint, precision) not in self._embedders for precision in precisions)
        ]

    def load_model(self, fingerprint: str) -> Model | None:
        """Returns the encoder with this fingerprint, or None if the gallery does not have it."""
        if fingerprint in self.supplied_models:
            return self.supplied_models[fingerprint]
        with self._database.begin_read() as transaction:
            model = transaction.read_encoder(fingerprint)
            model = model or load_located_encoder(transaction, fingerprint)
        if model and model.identity.fingerprint != fingerprint:
            raise UserError(
                f"The gallery's copy of encoder {fingerprint} is damaged; pass that model with "
                "--model."
            )
        return model

    def _load_primary_embedder(
        self, requested_model: EmbedderLike | None, space: EmbeddingSpace, precision: Precision
    ) -> Embedder:
        if isinstance(requested_model, Embedder):
            return requested_model
        if requested_model is None:
            embedder = self._load_embedder(space.encoders[-1], precision)
        else:
            model = load_encoder(requested_model)
            embedder = self._load_embedder(model.identity.fingerprint, precision, model)
        if embedder is None:
            raise BadRequestError(
                "This gallery was made from vectors and has no encoder; pass one with --model."
            )
        return embedder

    def _load_embedder(
        self, fingerprint: str, precision: Precision, model: Model | None = None
    ) -> Embedder | None:
        key = (fingerprint, precision)
        if embedder := self._embedders.get(key):
            return embedder
        with self._load_lock:
            if embedder := self._embedders.get(key):
                return embedder
            model = model or self.load_model(fingerprint)
            if not model:
                return None
            embedder = Embedder(model, precision)
            self._precompile_embedder(embedder)
            self.precisions.add(precision)
            # The dict is replaced, since other threads read it without the lock.
            recent_entries = list(self._embedders.items())[1 - _MAX_CACHED_EMBEDDERS :]
            self._embedders = dict([*recent_entries, (key, embedder)])
            return embedder

    def _precompile_embedder(self, embedder: Embedder) -> None:
        image_counts = range(1, self.max_precompiled_batch_size + 1)
        for batch_size in {embedder.choose_batch_size(count) for count in image_counts}:
            embedder(make_blank_images(batch_size))


def make_blank_images(image_count: int) -> InMemorySource:
    """Returns small black images, to trigger compilation with."""
    png = io.BytesIO()
    Image.new("RGB", (8, 8)).save(png, "PNG")
    image = LazyImage(png.getvalue)
    return InMemorySource(dict.fromkeys(map(str, range(image_count)), image))
