import numpy as np
import pytest

from retrieval_jax.indexes.exact import ExactIndex
from retrieval_jax.search.evidence import augment_by_verified_neighbors, propagate_evidence
from retrieval_jax.verification.graph import Edge
from retrieval_jax.verification.verifier import Verification


class ChainStore:
    """Each row is verified with the next one."""

    def read_edges(self, rows):
        return [Edge(row, other, 10) for row in rows for other in (row - 1, row + 1) if other >= 0]


def test_evidence_decays_along_the_graph_and_ends_after_three_hops():
    evidence = propagate_evidence({0: Verification(16, 1, None)}, ChainStore())
    assert evidence == pytest.approx({0: 1, 1: 0.5, 2: 0.25, 3: 0.125})


def test_augmentation_adds_the_unit_vectors_of_verified_neighbors():
    index = ExactIndex(3 * np.eye(4, dtype=np.float32))
    vectors = augment_by_verified_neighbors(np.array([2, 0]), ChainStore(), index)
    np.testing.assert_allclose(vectors, [[0, 1, 1, 1], [1, 1, 0, 0]])
