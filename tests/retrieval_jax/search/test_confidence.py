import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import retrieval_jax as rj
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.search.confidence import fit_weights
from tests.examples import make_embeddings


def make_classes(classes, seed, offset):
    """Returns noisy embeddings. `offset` compresses all cosines toward 1, as some encoders do."""
    centers = np.random.default_rng(9).normal(size=(80, 48))
    noise = np.random.default_rng(seed).normal(size=(len(classes), 48))
    vectors = l2_normalize(centers[classes] + 1.1 * noise + offset)
    return make_embeddings(vectors, classes.astype(str).tolist(), f"{seed}-")


def test_fitted_weights_equal_those_of_scikit_learn():
    rng = np.random.default_rng(0)
    predictors = rng.normal(size=(300, 3))
    is_correct = predictors @ [2, -1, 0] + rng.logistic(size=300) > 0
    expected = LogisticRegression(alpha=0.5, fit_intercept=False, tol=1e-9).fit(
        predictors, is_correct
    )
    weights = fit_weights(predictors, is_correct, prior=np.zeros(3))
    np.testing.assert_allclose(weights, expected.coef_[0], atol=1e-4)


@pytest.mark.parametrize("offset", [0, 4])
def test_confidence_is_the_rate_of_correct_labels_under_any_scale_of_scores(tmp_path, offset):
    gallery = rj.index(make_classes(np.arange(480) % 60, 0, offset), tmp_path / "gallery")
    queries = make_classes(np.arange(400) % 80, 1, offset)
    results = gallery.recognize_labels(queries, min_confidence=0)
    confidences = np.array([result.confidence for result in results])
    is_correct = np.array([result.label for result in results]) == queries.labels
    for mask in (confidences < 0.5, confidences >= 0.5):
        assert mask.sum() > 80
        assert confidences[mask].mean() == pytest.approx(is_correct[mask].mean(), abs=0.08)


def test_neither_scores_nor_confidences_depend_on_the_filter(tmp_path):
    items = make_classes(np.arange(480) % 60, 0, offset=1)
    gallery = rj.index(items, tmp_path / "gallery", fields={"number": list(range(480))})
    query = make_classes(np.array([3]), 1, offset=1)
    expected = {match.id: match for match in gallery.search(query, k=480, rerank=True)[0]}
    (matches,) = gallery.search(query, k=480, rerank=True, where="number>=400")
    assert len(matches) == 80
    for match in matches:
        assert match.score == pytest.approx(expected[match.id].score, abs=1e-5)
        assert match.confidence == pytest.approx(expected[match.id].confidence, abs=1e-5)


def test_min_confidence_keeps_the_plain_scores_and_order(tmp_path):
    gallery = rj.index(make_classes(np.arange(480) % 60, 0, offset=1), tmp_path / "gallery")
    queries = make_classes(np.arange(8), 1, offset=1)
    all_matches = gallery.search(queries, k=400, min_confidence=0)
    assert [match[:3] for match in all_matches[0]] == [
        m[:3] for m in gallery.search(queries, k=400)[0]
    ]
    expected = [[m for m in matches if m.confidence >= 0.5][:5] for matches in all_matches]
    assert any(expected)
    assert gallery.search(queries, k=5, min_confidence=0.5) == expected
    with pytest.raises(rj.UserError, match="min_confidence must be in"):
        gallery.search(queries, min_confidence=float("nan"))


def test_labels_that_fill_the_shortlist_still_separate_known_from_unknown_queries(tmp_path):
    gallery = rj.index(make_classes(np.arange(2500) % 5, 0, offset=0), tmp_path / "gallery")
    known = gallery.recognize_labels(make_classes(np.arange(40) % 5, 1, offset=0))
    unknown = gallery.recognize_labels(make_classes(np.arange(40, 80), 1, offset=0))
    assert np.mean([result.label == str(index % 5) for index, result in enumerate(known)]) > 0.85
    assert np.mean([result.label is None for result in unknown]) > 0.9


def test_a_gallery_of_one_item_recognizes_its_copy(tmp_path):
    items = make_classes(np.arange(2), 0, offset=0)
    gallery = rj.index(items.select_rows(np.arange(1)), tmp_path / "gallery")
    assert [result.label for result in gallery.recognize_labels(items)] == ["0", None]
