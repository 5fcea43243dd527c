"""The vector space that a gallery is searched in: one encoder's, or a fusion of two."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retrieval_jax.base.errors import BadRequestError
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.encoders.identity import Identity, check_compatible
from retrieval_jax.gallery.storage.queries.base import split_into_chunks
from retrieval_jax.gallery.storage.state import GalleryState, ImageHandling
from retrieval_jax.gallery.storage.transaction import Transaction
from retrieval_jax.search.score_fusion import ScoreFusion


@dataclass(frozen=True)
class EmbeddingSpace:
    """Converts stored embeddings and queries to vectors that are ranked by dot product.

    Attributes:
      name: the key of its snapshots in the gallery's header.
      dimensions: the dimension of each encoder by fingerprint, with the older encoder first.
      is_cosine: whether embeddings are L2-normalized.
      image_handling: how images are decoded and resized.
      fusion: how the two encoders are combined, during a refresh.
      progress: the fraction of the items that the refresh has re-embedded.
    """

    name: str
    dimensions: dict[str, int]
    is_cosine: bool
    image_handling: ImageHandling
    fusion: ScoreFusion | None = None
    progress: float = 0.0

    @classmethod
    def from_encoder(cls, state: GalleryState, encoder: str) -> "EmbeddingSpace":
        """Returns the space of one of the gallery's encoders."""
        return cls(
            name=encoder,
            dimensions={encoder: state.encoders[encoder].dimension},
            is_cosine=state.metric == "cosine",
            image_handling=state.image_handling,
        )

    @classmethod
    def read_served_space(
        cls, transaction: Transaction, cached_fusion: ScoreFusion | None = None
    ) -> "EmbeddingSpace":
        """Returns the space that searches use. `cached_fusion` avoids reading the adapter again."""
        state = transaction.state
        refresh = state.refresh
        if not refresh or not refresh.switched:
            return cls.from_encoder(state, state.encoder)
        fusion = cached_fusion or ScoreFusion(
            refresh.strategy, transaction.read_adapter(), refresh.initial_old_weight
        )
        encoder_ids = (state.encoder, refresh.encoder)
        return cls(
            name=refresh.space,
            dimensions={name: state.encoders[name].dimension for name in encoder_ids},
            is_cosine=state.metric == "cosine",
            image_handling=state.image_handling,
            fusion=fusion,
            progress=1 - refresh.pending_count / max(state.size, 1),
        )

    @property
    def encoders(self) -> list[str]:
        """The fingerprints of its encoders, with the older one first."""
        return list(self.dimensions)

    @property
    def is_blended(self) -> bool:
        """Whether scores use the embeddings of both encoders."""
        return self.fusion is not None and self.fusion.strategy == "blend"

    @property
    def dimension(self) -> int:
        """The dimension of the indexed vectors."""
        old_dimension = self.fusion.old_dimension if self.fusion else 0
        return old_dimension + self.dimensions[self.encoders[-1]]

    def read_item_vectors(
        self, transaction: Transaction, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns those of `rows` (sorted ascending) that have a vector, and their vectors."""
        vectors = np.empty((len(rows), self.dimension), np.float32)
        valid_mask = np.zeros(len(rows), bool)
        if not len(rows):
            return rows, vectors
        chunk = slice(0, 0)
        for chunk_rows in split_into_chunks(rows):
            chunk = slice(chunk.stop, chunk.stop + len(chunk_rows))
            results = [
                transaction.read_vectors(encoder_id, dimension, chunk_rows)
                for encoder_id, dimension in self.dimensions.items()
            ]
            old, has_old = results[0]
            new, has_new = results[-1]
            if self.is_cosine:
                new = l2_normalize(new)
            if self.fusion:
                new = self.fusion.fuse_item_vectors(old, new, has_new)
            vectors[chunk] = new
            valid_mask[chunk] = has_old | has_new
        if valid_mask.all():
            return rows, vectors
        return rows[valid_mask], vectors[valid_mask]

    def build_query_vectors(self, embeddings_by_encoder: Sequence[Embeddings]) -> np.ndarray:
        """Returns query vectors from the embeddings of the same images by one encoder or two."""
        vectors_by_encoder = {}
        for embeddings in embeddings_by_encoder:
            encoder_id = self.find_compatible_encoder(embeddings.encoder)
            vectors = embeddings.vectors
            check_dimension(vectors, self.dimensions[encoder_id])
            vectors_by_encoder[encoder_id] = l2_normalize(vectors) if self.is_cosine else vectors
        if not self.fusion:
            return vectors_by_encoder[encoder_id]
        old, new = map(vectors_by_encoder.get, self.dimensions)
        return self.fusion.fuse_query_vectors(old, new, self.progress)

    def find_compatible_encoder(self, identity: Identity) -> str:
        """Returns the encoder of this space whose embeddings are comparable with `identity`'s."""
        if identity.fingerprint in self.dimensions:
            return identity.fingerprint
        if identity.can_search(Identity(self.encoders[-1])):
            return self.encoders[-1]
        check_compatible(identity, Identity(self.encoders[0]))
        return self.encoders[0]


def check_dimension(vectors: np.ndarray, gallery_dimension: int) -> None:
    if vectors.shape[1] != gallery_dimension:
        raise BadRequestError(
            f"These vectors have {vectors.shape[1]} dimensions and the gallery has "
            f"{gallery_dimension}; embed both with one encoder."
        )
