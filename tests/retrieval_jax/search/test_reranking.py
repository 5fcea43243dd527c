import json

import numpy as np
import pytest

import retrieval_jax as rj
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.cli.main import main
from retrieval_jax.indexes.exact import ExactIndex
from retrieval_jax.search.reranking import compute_reranked_scores
from retrieval_jax.search.smoothing import compute_smoothed_cosines
from tests.examples import make_embeddings


def make_noisy_classes(class_size, class_count, seed):
    """Returns embeddings around class centers, with a common offset as real ones have."""
    centers = np.random.default_rng(9).normal(size=(class_count, 48))
    labels = np.repeat(np.arange(class_count), class_size)
    noise = np.random.default_rng(seed).normal(size=(len(labels), 48))
    vectors = l2_normalize(centers[labels] + 1.3 * noise + 1)
    return make_embeddings(vectors, labels.astype(str).tolist(), f"{seed}-")


@pytest.mark.parametrize(("size", "gain"), [(1, -0.01), (3, 0.02), (30, 0.1)])
def test_reranking_helps_large_classes_and_does_not_hurt_small_ones(size, gain):
    items = make_noisy_classes(size, 60, seed=0)
    queries = make_noisy_classes(2, 60, seed=1)
    baseline = rj.evaluate(items, queries)["map@100"]
    assert rj.evaluate(items, queries, rerank=True)["map@100"] > baseline + gain


def test_a_gallery_reranks_like_evaluate_and_ranks_a_duplicate_first(tmp_path):
    items = make_noisy_classes(10, 45, seed=0)
    queries = make_noisy_classes(1, 45, seed=1)
    gallery = rj.index(items, tmp_path / "gallery")
    results = gallery.nearest(queries, k=450, rerank=True)
    assert all({*row} == {*items.ids} for row in results.ids)
    assert (np.diff(results.scores) <= 0).all()
    accuracy = np.mean(results.labels[:, 0] == np.array(queries.labels))
    assert accuracy == pytest.approx(rj.evaluate(items, queries, rerank=True)["recall@1"])
    items.select_rows(np.arange(3)).save(tmp_path / "copies.parquet")
    flags = [f"--gallery={tmp_path}/gallery", f"--queries={tmp_path}/copies.parquet", "--rerank"]
    main(["search", *flags, f"--json={tmp_path}/results.json"])
    for query, matches in json.loads((tmp_path / "results.json").read_text())["matches"].items():
        assert (matches[0]["id"], matches[0]["score"]) == (query, pytest.approx(1, abs=1e-3))


def test_a_gallery_of_one_item_or_none_can_be_reranked(tmp_path):
    gallery = rj.index(items := make_noisy_classes(1, 1, seed=0), tmp_path / "gallery")
    assert [match.id for match in gallery.search(items, rerank=True)[0]] == list(items.ids)
    gallery.delete(items.ids)
    assert gallery.search(items, rerank=True) == [[]]


@pytest.mark.parametrize("duplicate_count", [0, 15])
def test_smoothed_cosines_equal_those_of_a_reference_loop(duplicate_count):
    vectors = make_noisy_classes(5, 12, seed=0).vectors
    vectors = np.vstack([vectors, np.tile(vectors[-1], (duplicate_count, 1))])
    centered = l2_normalize(vectors - vectors.sum(axis=0, dtype=float) / (len(vectors) + 10))
    distances = np.maximum(1 - centered @ centered.T, 1e-6) + np.diag(np.full(len(vectors), np.inf))
    smoothed = centered.copy()
    for i, row in enumerate(distances):
        for j in np.argsort(row)[:10]:
            decay = np.sqrt(row.min() * distances[j].min()) / row[j]
            smoothed[i] += max(1 - row[j], 0) * decay**4 * centered[j]
    smoothed = l2_normalize(smoothed)
    cosines = compute_smoothed_cosines(vectors)
    np.testing.assert_allclose(cosines, smoothed[1:] @ smoothed[0], atol=1e-4)


def test_with_local_features_only_verification_displaces_the_nearest_item():
    vectors = make_noisy_classes(10, 20, seed=0).vectors
    index = ExactIndex(vectors)
    smoothed_top_ranks = []
    for query in make_noisy_classes(1, 20, seed=1).vectors:
        rows = np.argsort(-vectors @ query)
        assert compute_reranked_scores(query, rows, rows, {}, index, None).argmax() == 0
        assert compute_reranked_scores(query, rows, rows, {rows[5]: 1}, index, None).argmax() == 5
        smoothed_scores = compute_reranked_scores(query, rows, rows, None, index, None)
        smoothed_top_ranks.append(smoothed_scores.argmax())
    assert any(smoothed_top_ranks)
