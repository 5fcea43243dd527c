"""The exact and approximate indexes, against a full sort in NumPy."""

import dataclasses

import numpy as np
import pytest

from retrieval_jax.indexes import approximate
from retrieval_jax.indexes.exact import ExactIndex
from retrieval_jax.indexes.methods import get_approximate_index_class
from tests.examples import make_clustered_vectors

DEGENERATE_VECTORS = {
    "identical": np.ones((400, 8), np.float32),
    "half_zero": np.vstack([make_clustered_vectors(200, 8), np.zeros((200, 8), np.float32)]),
    "few_distinct": np.repeat(make_clustered_vectors(5, 8), 80, axis=0),
    "varied_norms": make_clustered_vectors(400, 8)
    * np.geomspace(1e-3, 1e3, 400, dtype=np.float32)[:, None],
    "two_dimensions": make_clustered_vectors(400, 2),
}


@pytest.fixture
def index_class(approximate_method):
    return get_approximate_index_class(approximate_method)


def compute_expected_rows(queries, vectors, k):
    return np.argsort(-(queries.astype(float) @ vectors.T), axis=1, kind="stable")[:, :k]


def measure_recall(index, queries, vectors):
    rows = index.find_neighbors(queries, 100).rows
    pairs = zip(rows, compute_expected_rows(queries, vectors, 100), strict=True)
    return np.mean([np.isin(actual, expected).mean() for actual, expected in pairs])


@pytest.mark.parametrize(
    ("query_count", "vector_count", "k"), [(1, 1, 5), (13, 250, 120), (1100, 130, 3)]
)
def test_exact_search_over_blocks_equals_a_full_sort(query_count, vector_count, k):
    rng = np.random.default_rng(0)  # Integers give ties, and no rounding errors.
    queries = rng.integers(-5, 5, (query_count, 6)).astype(np.float32)
    vectors = rng.integers(-5, 5, (vector_count, 6)).astype(np.float32)
    rows, scores = ExactIndex(vectors, block_rows=100).find_neighbors(queries, k)
    np.testing.assert_array_equal(rows, compute_expected_rows(queries, vectors, k))
    np.testing.assert_array_equal(scores, np.take_along_axis(queries @ vectors.T, rows, axis=1))


@pytest.mark.parametrize("vector_count", [1000, 1025])
def test_exact_search_ranks_negative_scores_above_its_padding(vector_count):
    rng = np.random.default_rng(0)
    queries = rng.integers(1, 9, (40, 4)).astype(np.float32)
    vectors = -rng.integers(1, 9, (vector_count, 4)).astype(np.float32)
    rows = ExactIndex(vectors).find_neighbors(queries, 3).rows
    np.testing.assert_array_equal(rows, compute_expected_rows(queries, vectors, 3))


@pytest.mark.parametrize("target_recall", [0.8, 0.98])
def test_an_index_reaches_and_reports_its_target_recall_on_new_queries(index_class, target_recall):
    vectors = make_clustered_vectors(8000)
    index = index_class.from_vectors(vectors, target_recall)
    recall = measure_recall(index, make_clustered_vectors(200, seed=1), vectors)
    assert recall >= target_recall
    assert index.tuning.recall == pytest.approx(recall, abs=0.025)
    assert index.tuning.leaves_to_search < index.tuning.leaves / 2


@pytest.mark.parametrize("compact", [False, True])
def test_an_index_trained_on_a_sample_has_each_vector_at_its_row(
    index_class, compact, tmp_path, monkeypatch
):
    vector_count = 12_000  # Its 110 leaves are trained on 11,000 vectors.
    monkeypatch.setattr(approximate, "_TRAINING_SAMPLE_SIZE", 0)
    monkeypatch.setattr(approximate, "_EXACT_SEARCH_CHUNK_ROWS", vector_count - 50)
    monkeypatch.setattr(approximate, "_TUNING_QUERY_COUNT", 250)
    vectors = make_clustered_vectors(vector_count)
    queries = make_clustered_vectors(100, seed=1)
    built_index = index_class.from_vectors(vectors, compact=compact)
    built_index.save_to_directory(tmp_path)
    index = index_class.from_directory(tmp_path, built_index.tuning, np.arange(vector_count))
    all_rows = index.find_neighbors(queries[:1], 2 * vector_count).rows[0]
    assert sorted(all_rows) == list(range(vector_count))
    assert measure_recall(index, queries, vectors) >= 0.95


def test_an_approximate_index_never_returns_its_padding(index_class):
    index = index_class.from_vectors(make_clustered_vectors(400, dimension=7))
    index.tuning = dataclasses.replace(index.tuning, leaves_to_search=1)
    queries = make_clustered_vectors(5, dimension=7, seed=1)
    for k, expected_count in [(100, 100), (1000, 400)]:
        rows, scores = index.find_neighbors(queries, k)
        assert np.isfinite(scores).all()
        assert [len(set(query_rows)) for query_rows in rows] == [expected_count] * 5


@pytest.mark.parametrize("name", DEGENERATE_VECTORS)
@pytest.mark.parametrize(
    "options", [{}, {"dimensions_per_code": 4, "compact": True}], ids=["default", "compact"]
)
def test_an_index_finds_the_best_score_among_degenerate_vectors(index_class, name, options):
    vectors = DEGENERATE_VECTORS[name]
    queries = vectors[:20]
    scores = index_class.from_vectors(vectors, **options).find_neighbors(queries, 5).scores
    np.testing.assert_allclose(scores[:, 0], (queries @ vectors.T).max(axis=1), rtol=0.02)


def test_an_index_applies_upserts_and_deletions_in_place(method):
    initial_vectors = make_clustered_vectors(400, 8)
    if method == "exact":
        index = ExactIndex(initial_vectors, block_rows=256)
    else:
        index = get_approximate_index_class(method).from_vectors(initial_vectors)
    expected_vectors = dict(enumerate(initial_vectors))
    queries = make_clustered_vectors(3, 8, seed=9)
    rng = np.random.default_rng(0)
    for seed, change_count in enumerate([10, 160, 900], start=1):
        changed_rows = rng.permutation(900)[:change_count]
        rows = np.sort(changed_rows[::3])
        deleted_rows = np.sort(changed_rows[1::3])
        vectors = make_clustered_vectors(len(rows), 8, seed=seed)
        index.apply_changes(deleted_rows, rows, vectors)
        for row in deleted_rows:
            expected_vectors.pop(row, None)
        expected_vectors.update(zip(rows, vectors, strict=True))

        assert len(index) == len(expected_vectors)
        result = index.find_neighbors(queries, 1000)
        for query, result_rows, scores in zip(queries, result.rows, result.scores, strict=True):
            assert sorted(result_rows) == sorted(expected_vectors)
            expected_scores = [expected_vectors[row] @ query for row in result_rows]
            np.testing.assert_allclose(scores, expected_scores, atol=1e-5)
    index.apply_changes(np.arange(900), np.empty(0, int), np.empty((0, 8), np.float32))
    assert index.find_neighbors(queries, 5).rows.shape == (3, 0)
