from types import SimpleNamespace

import numpy as np

from retrieval_jax.indexes.exact import ExactIndex
from retrieval_jax.search.pipeline import SearchOptions, SearchPipeline
from retrieval_jax.search.query_expansion import expand_queries
from retrieval_jax.search.score_fusion import ScoreFusion


def make_unit_vectors(*degrees):
    angles = np.radians(degrees)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def test_query_expansion_equals_a_worked_example():
    gallery = np.array([[0.6, 0.8], [-1, 0]], np.float32)
    expected = np.array([1, 0]) + 0.6**3 * gallery[0]  # The opposite vector has no weight.
    expanded = expand_queries(np.array([[2.0, 0]]), np.array([[0, 1]]), ExactIndex(gallery))
    np.testing.assert_allclose(expanded[0], 2 * expected / np.linalg.norm(expected), rtol=1e-6)


def test_the_threshold_applies_to_the_scores_of_the_expanded_query():
    pipeline = SearchPipeline(ExactIndex(make_unit_vectors(20, 40, -35)))
    query = make_unit_vectors(0)
    # Expansion rotates the query by about 9 degrees, and the threshold is at 33 degrees.
    plain = pipeline.search(query, SearchOptions(k=3, min_score=0.84))
    expanded = pipeline.search(query, SearchOptions(k=3, expansion_count=1, min_score=0.84))
    assert plain.rows[~np.isnan(plain.scores)].tolist() == [0]
    assert expanded.rows[~np.isnan(expanded.scores)].tolist() == [0, 1]


def test_an_expanded_query_keeps_the_weights_of_a_blend():
    fusion = ScoreFusion("blend", SimpleNamespace(dimensions=(2, 2)))
    queries = np.array([[0.1, 0, 0, 0.9]])
    weighted = fusion.copy_encoder_weights(np.array([[0.0, 5, 3, 4]]), queries)
    np.testing.assert_allclose(weighted, [[0, 0.1, 0.54, 0.72]])
