import json

import numpy as np
import pytest

import retrieval_jax as rj
from retrieval_jax.cli.main import main
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.encoder import Encoder
from tests.scenes import write_photos


def make_embedder(encoder, name, compute_vectors):
    """Returns an embedder whose network is a NumPy function of the pixels."""
    preprocessing = Preprocessing(32, None)
    named = Encoder(encoder.architecture, preprocessing, encoder.weights, location=name)
    return rj.Embedder(named, networks=[lambda pixels: compute_vectors(np.asarray(pixels, "f4"))])


def compute_mean_colors(pixels):
    return pixels[:, 8:24, 8:24].mean(axis=(1, 2)) - 127


def compute_noise(pixels):
    return np.sin(1000 * pixels[:, 16, :8, 0] + 1)


@pytest.fixture(scope="module")
def embedders(trained_workdir):
    encoder = rj.load_encoder(trained_workdir)
    return [
        make_embedder(encoder, "noise", compute_noise),
        make_embedder(encoder, "colors", compute_mean_colors),
    ]


def test_verified_pairs_give_the_scores_that_labels_would(embedders, tmp_path):
    labeled = rj.compare_models(write_photos(tmp_path / "labeled", 10, (0, 1)), embedders)
    flat_directory = write_photos(tmp_path / "flat", 10, (0, 1), labeled=False)
    unlabeled = rj.compare_models(flat_directory, embedders)
    assert (labeled["ground_truth"], unlabeled["ground_truth"]) == ("labels", "verified pairs")
    embeddings = embedders[1](tmp_path / "labeled")
    expected = rj.evaluate(embeddings, embeddings, metric="cosine")["map@100"]
    for results in (labeled, unlabeled):
        assert results["ranking"] == ["colors", "noise"]
        assert results["conclusive"]
        best = results["models"][0]
        assert best["score"] == pytest.approx(expected)
        assert best["interval"][0] < expected < best["interval"][1]


def test_equal_models_are_not_distinguished(embedders, shapes_directory):
    results = rj.compare_models(shapes_directory, [embedders[0]] * 2)
    assert not results["conclusive"]
    assert "not significantly higher" in results["conclusion"]


def test_unrelated_photos_are_too_few_pairs_to_tell(trained_workdir, tmp_path, capsys):
    photos = write_photos(tmp_path / "photos", 3, [0], labeled=False)
    models = [str(trained_workdir), f"momentum:{trained_workdir}"]
    main(["compare", f"--data={photos}", "--models", *models, f"--json={tmp_path}/results.json"])
    assert "too few verified pairs to tell" in capsys.readouterr().out
    assert json.loads((tmp_path / "results.json").read_text())["ranking"] == []


def test_a_few_labeled_images_are_not_conclusive(embedders, tmp_path):
    results = rj.compare_models(write_photos(tmp_path, 2, (0, 1)), embedders)
    assert not results["conclusive"]
    assert "too few images to tell" in results["conclusion"]
