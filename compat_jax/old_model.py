"""The model to stay compatible with: any MODEL, or a table of its vectors by id."""

import hashlib
from typing import Any

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.data.readers.parquet import is_embeddings_file
from retrieval_jax.data.records import Source
from retrieval_jax.data.subsets import Subset
from retrieval_jax.encoders.composite import Model
from retrieval_jax.encoders.embedder import Embedder, embed, resolve_embedder, resolve_model
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.encoders.encoder import Encoder
from retrieval_jax.encoders.loading import ModelLike

OldModelLike = ModelLike | Embeddings

_DIMENSION_SAMPLE_SIZE = 8  # Several images, because some may fail to decode.


class OldModel:
    """Provides the embeddings of images, from a model or from a table of vectors.

    Attributes:
      model: the model, or None if there is only a table.
      identity: the identity of the encoder that produces the vectors.
    """

    def __init__(self, old: Any, whole_images: bool = False, **embed_options: Any):
        """Loads `old`: a model, an `Embedder`, `Embeddings` or a file of embeddings.

        With `whole_images`, a model embeds images without its center crop.
        """
        self._whole_images = whole_images
        self._embed_options = embed_options
        self._table: Embeddings | None = None
        self.model: Model | None = None
        if isinstance(old, Embeddings) or is_embeddings_file(old):
            self._table = embed(old)
            self._table_rows_by_id = {item_id: row for row, item_id in enumerate(self._table.ids)}
            self.identity = self._table.encoder
        else:
            self.model = resolve_model(old)
            self._embedder = old if isinstance(old, Embedder) else self.model
            self.identity = self.model.identity

    @property
    def is_trainable(self) -> bool:
        return isinstance(self.model, Encoder) and not self.model.is_onnx

    @property
    def fingerprint(self) -> str:
        """The model's fingerprint, or a hash of the table, since tables can share an identity."""
        if self._table is None:
            return self.identity.fingerprint
        return hashlib.sha256(np.ascontiguousarray(self._table.vectors).data).hexdigest()[:16]

    def infer_dimension(self, source: Source) -> int:
        """Returns the vectors' dimension, and checks that a table covers all of `source`."""
        if self._table is not None:
            self._find_table_rows(source)
            return self._table.vectors.shape[1]
        sample = Subset(source, np.arange(min(len(source), _DIMENSION_SAMPLE_SIZE)))
        return self.embed_images(sample).vectors.shape[1]

    def embed_images(self, source: Source) -> Embeddings:
        """Embeds the images of `source`, or looks their ids up in the table."""
        if self._table is None:
            precision = self._embed_options.get("precision", "auto")
            embedder = resolve_embedder(self._embedder, precision)
            if self._whole_images:
                embedder = embedder.disable_cropping()
            return embed(source, embedder, **self._embed_options)
        vectors = self._table.vectors[self._find_table_rows(source)]
        ids = source.get_ids().to_pylist()
        labels = source.get_labels().to_pylist()
        return Embeddings(ids, labels, vectors, self.identity)

    def _find_table_rows(self, source: Source) -> list[int]:
        ids = source.get_ids().to_pylist()
        missing_ids = [item_id for item_id in ids if item_id not in self._table_rows_by_id]
        if missing_ids:
            table_id = next(iter(self._table_rows_by_id))
            raise UserError(
                f"The old vectors are missing {len(missing_ids)} of the {len(ids)} images of "
                f"{source.name}, such as {missing_ids[0]!r}; their ids look like {table_id!r}."
            )
        return [self._table_rows_by_id[item_id] for item_id in ids]
