"""The part of `Gallery` that adds, deletes and reindexes."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.machine import Precision
from retrieval_jax.data.decode_errors import DEFAULT_MAX_CORRUPT_FRACTION
from retrieval_jax.data.sources import SourceLike, open_source, resolve_source_location
from retrieval_jax.encoders.embedder import Embedder, EmbedderLike, embed_with_each
from retrieval_jax.gallery import snapshots
from retrieval_jax.gallery.base import GalleryBase
from retrieval_jax.gallery.embedding_space import EmbeddingSpace
from retrieval_jax.gallery.feature_store import has_local_features
from retrieval_jax.gallery.feature_updates import extract_missing_features, mine_verified_pairs
from retrieval_jax.gallery.inputs import load_precomputed_embeddings
from retrieval_jax.gallery.storage.database import retry_on_connection_error
from retrieval_jax.gallery.storage.fields import FieldColumns, FieldsLike
from retrieval_jax.gallery.storage.migrations.located_encoders import store_located_encoders
from retrieval_jax.gallery.storage.state import GalleryState, create_generation_id
from retrieval_jax.gallery.writes import AddOperation, DeleteOperation, EmbeddedItems
from retrieval_jax.indexes.methods import Method, check_method
from retrieval_jax.verification.extraction import extract_to_file

_log = logging.getLogger(__name__)


class WritableGallery(GalleryBase):
    """The methods of `Gallery` that write to its database."""

    def add(
        self,
        data: Any,
        model: EmbedderLike | None = None,
        *,
        id: str | None = None,
        label: str | None = None,
        fields: FieldsLike = (),
        replace: bool = False,
        precision: Precision = "auto",
        max_broken_share: float = DEFAULT_MAX_CORRUPT_FRACTION,
        encoder_name: str | None = None,
    ) -> int:
        """Adds or replaces items, in one transaction.

        An item replaces the one with the same id. The replaced item keeps the label and fields
        that this call does not mention.

        Args:
          data: images or embeddings; during a refresh, also a list of each encoder's embeddings.
          model: the encoder for images. The default is the gallery's own.
          id: the id of a single item.
          label: the label of all these items. The empty string clears their labels.
          fields: names of columns in `data`, `NAME=VALUE` strings, or a dict of values. None or an
            empty cell clears a named field. The gallery's existing fields are also read from any
            columns with their names.
          replace: whether an id that is derived from a file name may replace another file's item.
          precision: the precision in which images are embedded.
          max_broken_share: the largest allowed fraction of undecodable images.
          encoder_name: the name of the encoder that made external vectors.

        Returns:
          The number of items that were added or replaced.

        Raises:
          UserError: an argument is invalid, or the vectors are from another encoder. Nothing is
            stored then.
        """
        precomputed = load_precomputed_embeddings(data, model, encoder_name)
        source = None if precomputed else open_source(data)
        ids = precomputed[0].ids if source is None else source.get_ids().to_pylist()
        stored_fields = retry_on_connection_error(self.read_state).fields
        origin = source.get_path(0) if source and id is not None else resolve_source_location(data)
        operation = AddOperation(
            source=source,
            origin=origin,
            columns=FieldColumns.from_arguments(fields, data, ids, stored_fields),
            item_id=id,
            label=label,
            replace=replace,
        )
        while True:  # It repeats if a refresh changes the encoders before the commit.
            state, space = retry_on_connection_error(self._read_served_space)
            operation.columns.resolve_types(dict(state.fields))  # Fail before the slow embedding.
            embeddings_by_encoder = precomputed
            models = list(self._encoders.supplied_models.values())
            if source is not None:
                embedders = self._select_all_embedders(model, space, precision)
                embeddings_by_encoder = embed_with_each(source, embedders, max_broken_share)
                models += [embedder.model for embedder in embedders]
            features = None
            if source is not None and has_local_features(state):
                features = extract_to_file(source, embeddings_by_encoder[0].ids)
            items = EmbeddedItems(embeddings_by_encoder, state.generation, space, models, features)
            commit_items = functools.partial(operation.commit_items, self._database, items)
            if retry_on_connection_error(commit_items):
                break
        self._publish_write()
        if features is not None:
            try:
                self._mine_verified_pairs(operation.get_stored_ids(embeddings_by_encoder[0]))
            except UserError as error:
                _log.warning(
                    "The items were added, but not verified against their neighbors; run reindex "
                    "--local-features. The cause: %s",
                    error,
                )
        return len(embeddings_by_encoder[0])

    def delete(self, ids: str | Iterable[str]) -> None:
        """Deletes items, in one transaction.

        Args:
          ids: one id, or several.

        Raises:
          UserError: an id is unknown. Nothing is deleted then.
        """
        operation = DeleteOperation(to_id_list(ids))
        retry_on_connection_error(functools.partial(operation.commit_deletion, self._database))
        self._publish_write()

    def reindex(
        self,
        method: Method | None = None,
        *,
        local_features: bool = False,
        data: SourceLike | None = None,
    ) -> None:
        """Rebuilds the index from the stored vectors.

        Args:
          method: the kind of index from now on. The default is the current one.
          local_features: whether to add the local features and verified pairs that are missing.
          data: the source of the images for that, if it has moved or vectors were indexed.

        Raises:
          UserError: `method` is unknown or not installed, the index cannot be saved, or local
            features are requested and no image can be read.
        """
        check_method(method or "auto")
        if local_features:
            extract_missing_features(self._database, data)
        elif data is not None:
            raise UserError("data is only read for local features; pass --local-features too.")
        with self._database.begin_write() as transaction:
            transaction.state.method = method or transaction.state.method
            for model in self._encoders.supplied_models.values():
                transaction.store_encoder(model)
            store_located_encoders(transaction)
        snapshots.rebuild_stale_snapshots(self._database, force=True)
        if local_features:
            self._mine_verified_pairs()
            with self._database.begin_write() as transaction:  # Readers then recalibrate.
                transaction.state.generation = create_generation_id()

    def _read_served_space(self) -> tuple[GalleryState, EmbeddingSpace]:
        """Reads the header and the served space, without loading an index."""
        with self._database.begin_read() as transaction:
            view = self._view_loader.view
            cached_fusion = None
            if view and view.space.name == transaction.state.served_space_name:
                cached_fusion = view.space.fusion
            return transaction.state, EmbeddingSpace.read_served_space(transaction, cached_fusion)

    def _select_all_embedders(
        self, model: EmbedderLike | None, space: EmbeddingSpace, precision: Precision
    ) -> list[Embedder]:
        return retry_on_connection_error(
            lambda: self._encoders.select_embedders(model, space, precision, all_encoders=True)
        )

    def _mine_verified_pairs(self, ids: Sequence[str] | None = None) -> None:
        open_view = functools.partial(self.read_view, wait=True)
        retry_on_connection_error(lambda: mine_verified_pairs(self._database, open_view, ids))

    def _publish_write(self) -> None:
        """Updates the index and the view in the writer's thread, so that no search has to."""
        snapshots.rebuild_stale_snapshots(self._database)
        if self._view_loader.view:
            with contextlib.suppress(UserError):  # The next search reports the error.
                self._view_loader.update_view(wait=True)


def to_id_list(ids: str | Iterable[str]) -> list[str]:
    if isinstance(ids, str | int):
        return [str(ids)]
    return list(map(str, ids))
