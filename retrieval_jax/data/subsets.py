"""Subsets of a source, and stratified sampling."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from retrieval_jax.data.records import Record, Source


class Subset(Source):
    """The images of `parent` at the indices `rows`, in that order."""

    def __init__(self, parent: Source, rows: np.ndarray):
        self.name = parent.name
        self.is_remote = parent.is_remote
        self.ids_given = parent.ids_given
        self._parent = parent
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Record:
        return self._parent[int(self._rows[index])]

    def get_id(self, index: int) -> str:
        return self._parent.get_id(int(self._rows[index]))

    def get_path(self, index: int) -> str | None:
        return self._parent.get_path(int(self._rows[index]))

    def get_ids(self) -> pa.Array:
        return self._parent.get_ids().take(self._rows)

    def get_labels(self) -> pa.Array:
        return self._parent.get_labels().take(self._rows)

    def get_clean_mask(self) -> np.ndarray | None:
        clean_mask = self._parent.get_clean_mask()
        return None if clean_mask is None else clean_mask[self._rows]

    def get_fingerprint_inputs(self) -> Iterable[object]:
        return self._parent.fingerprint, self._rows.tobytes()


class RelabeledSource(Subset):
    """All images of `parent`, with other `labels`. Its fingerprint does not depend on them."""

    def __init__(self, parent: Source, labels: pa.Array):
        super().__init__(parent, np.arange(len(parent)))
        self._labels = labels

    def __getitem__(self, index: int) -> Record:
        return super().__getitem__(index)._replace(label=self._labels[index].as_py())

    def get_labels(self) -> pa.Array:
        return self._labels


def sample_ranks_within_groups(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns each item's 0-based rank [N] in a random permutation of the items of its group.

    `ranks < k` is then a stratified sample of at most k items per value of `groups` [N].
    """
    permutation = rng.permutation(len(groups))
    shuffled_groups = groups[permutation]
    sort_order = np.argsort(shuffled_groups, kind="stable")
    order = permutation[sort_order]
    sorted_groups = groups[order]
    group_starts = np.searchsorted(sorted_groups, sorted_groups)
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - group_starts
    return ranks
