"""The same images, embedded by an old and by a new encoder."""

from typing import NamedTuple

import numpy as np

from retrieval_jax.encoders.embeddings import Embeddings


class EmbeddingPair(NamedTuple):
    """Two sets of embeddings whose rows correspond."""

    old: Embeddings
    new: Embeddings

    @property
    def size(self) -> int:
        return len(self.old)

    def select_rows(self, rows: np.ndarray) -> "EmbeddingPair":
        return EmbeddingPair(self.old.select_rows(rows), self.new.select_rows(rows))


def align_embeddings(old: Embeddings, new: Embeddings) -> EmbeddingPair:
    """Pairs the ids that both sides have, in the order of `old`.

    The sides can differ because a table of vectors includes images that fail to decode.
    """
    if old.ids == new.ids:
        return EmbeddingPair(old, new)
    new_rows_by_id = {item_id: row for row, item_id in enumerate(new.ids)}
    old_rows = [row for row, item_id in enumerate(old.ids) if item_id in new_rows_by_id]
    new_rows = [new_rows_by_id[old.ids[row]] for row in old_rows]
    return EmbeddingPair(
        old.select_rows(np.array(old_rows, int)), new.select_rows(np.array(new_rows, int))
    )
