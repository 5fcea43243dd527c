import dataclasses

import numpy as np
import pytest

import retrieval_jax as rj
from retrieval_jax.encoders.encoder import resize_encoder
from retrieval_jax.models.position_embeddings import compute_sincos_positions

POSITION_EMBEDDING = "params/pos_embed"


@pytest.fixture(scope="module")
def encoder(trained_workdir):
    return rj.load_encoder(trained_workdir)


def compute_vectors(source, model):
    return rj.embed(source, model, precision="float32").vectors


def test_ensemble_concatenates_weighted_member_vectors(shapes_directory, trained_workdir, encoder):
    earlier_encoder = rj.load_encoder(trained_workdir / "checkpoints/2")
    ensemble = rj.load_encoder(f"ensemble:{trained_workdir},0.5*{earlier_encoder.location}")
    expected = np.hstack(
        [
            compute_vectors(shapes_directory, encoder),
            0.5 * compute_vectors(shapes_directory, earlier_encoder),
        ]
    )
    np.testing.assert_allclose(compute_vectors(shapes_directory, ensemble), expected, atol=1e-6)
    assert ensemble.identity == rj.Ensemble([encoder, earlier_encoder], [1, 0.5]).identity
    assert ensemble.identity != rj.Ensemble([encoder, earlier_encoder], [1, 0.8]).identity


def test_ensemble_requires_one_positive_weight_per_member(trained_workdir, encoder):
    with pytest.raises(rj.UserError, match=r"must be positive, got \[0.0\]"):
        rj.load_encoder(f"ensemble:0*{trained_workdir}")
    with pytest.raises(rj.UserError, match="1 weights for 2 members"):
        rj.Ensemble([encoder, encoder], [1])
    with pytest.raises(rj.UserError, match="members is empty"):
        rj.Ensemble([], [])


def test_multi_scale_averages_vectors_and_can_search_a_single_scale_gallery(
    shapes_directory, encoder, tmp_path
):
    items = rj.embed(shapes_directory, encoder, precision="float32")
    total = items.vectors + compute_vectors(shapes_directory, resize_encoder(encoder, 24))
    expected = total / np.linalg.norm(total, axis=1, keepdims=True)
    queries = rj.embed(shapes_directory, rj.multi_scale(encoder, [1, 1.414]), precision="float32")
    np.testing.assert_allclose(queries.vectors, expected, atol=1e-5)
    assert rj.index(items, tmp_path / "gallery").search(queries)[0][0].label == "blue"


def test_resizing_recomputes_a_sincos_position_embedding(encoder):
    actual = resize_encoder(encoder, 32).weights[POSITION_EMBEDDING]
    np.testing.assert_array_equal(actual, compute_sincos_positions(4, 4, 16))


def test_resizing_interpolates_a_learned_position_embedding(encoder):
    # The class token, then a 2 x 2 grid.
    table = np.float32([9, 0, 0, 1, 1])[None, :, None].repeat(16, axis=2)
    encoder = dataclasses.replace(encoder, weights=encoder.weights | {POSITION_EMBEDDING: table})
    class_token, *grid = resize_encoder(encoder, 24).weights[POSITION_EMBEDDING][0, :, 0]
    assert class_token == 9
    assert grid == pytest.approx([0] * 3 + [0.5] * 3 + [1] * 3, abs=0.1)
