import dataclasses
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import retrieval_jax as rj
from tests.examples import make_clustered_vectors, make_embeddings


@pytest.fixture(scope="module")
def encoder(trained_workdir):
    return rj.load_encoder(trained_workdir)


@pytest.fixture(scope="module")
def embedder(encoder):
    return rj.Embedder(encoder, "float32")


@pytest.fixture
def checkpoint_copy(trained_workdir, tmp_path):
    return shutil.copytree(trained_workdir / "checkpoints/6", tmp_path / "checkpoint")


def test_an_image_has_the_same_unit_vector_alone_and_in_a_batch(shapes_directory, embedder):
    batch = rj.embed(shapes_directory, embedder)
    single = rj.embed(shapes_directory / "red/05.png", embedder)
    np.testing.assert_allclose(np.linalg.norm(batch.vectors, axis=1), 1, atol=1e-5)
    row = batch.ids.index("red/05.png")
    np.testing.assert_allclose(single.vectors[0], batch.vectors[row], atol=1e-5)


def test_row_order_is_preserved_across_batches_and_row_groups(
    shapes_directory, embedder, tmp_path, monkeypatch
):
    image_directory = shutil.copytree(shapes_directory, tmp_path / "images")
    (image_directory / "red/15.png").write_bytes(b"")
    expected = rj.embed(image_directory, embedder)
    monkeypatch.setattr(rj.Embedder, "choose_batch_size", lambda *_: 8)
    monkeypatch.setattr("retrieval_jax.encoders.embedder._ROWS_PER_ROW_GROUP", 5)
    path = tmp_path / "embeddings.parquet"
    assert rj.embed_to_file(image_directory, embedder, path) == 47
    assert pq.read_schema(path).names == ["id", "label", "embedding", "digest"]
    assert pq.read_metadata(path).num_row_groups == 12
    actual = rj.Embeddings.load(path)
    assert actual.ids == expected.ids
    assert actual.labels == expected.labels
    assert actual.encoder == expected.encoder
    assert list(actual.broken) == ["red/15.png"]
    np.testing.assert_allclose(actual.vectors, expected.vectors, atol=1e-5)


def test_fingerprint_depends_on_weights_and_preprocessing(trained_workdir, encoder):
    assert rj.load_encoder(trained_workdir / "checkpoints/6").identity == encoder.identity
    assert rj.load_encoder(trained_workdir / "checkpoints/4").identity != encoder.identity
    preprocessing = dataclasses.replace(encoder.preprocessing, crop_fraction=0.5)
    assert dataclasses.replace(encoder, preprocessing=preprocessing).identity != encoder.identity


def test_embeddings_from_an_incompatible_encoder_are_rejected(
    shapes_directory, trained_workdir, embedder
):
    embeddings = rj.embed(shapes_directory, embedder)
    assert rj.embed(embeddings, trained_workdir) is embeddings
    with pytest.raises(rj.UserError, match="not made by the model"):
        rj.embed(embeddings, trained_workdir / "checkpoints/4")


def test_an_encoder_loads_without_the_training_state(checkpoint_copy, encoder):
    shutil.rmtree(checkpoint_copy / "train")
    assert rj.load_encoder(checkpoint_copy).identity == encoder.identity


def test_a_corrupt_or_newer_checkpoint_is_rejected(checkpoint_copy):
    (checkpoint_copy / "encoder/manifest.ocdbt").write_bytes(b"corrupt")
    with pytest.raises(rj.UserError, match="cannot be read"):
        rj.load_encoder(checkpoint_copy)
    metadata_path = checkpoint_copy / "meta/metadata"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {"version": 99}))
    with pytest.raises(rj.UserError, match="upgrade"):
        rj.load_encoder(checkpoint_copy)


def test_save_overwrites_only_an_embeddings_file(tmp_path):
    for row_count in (3, 5):
        make_embeddings(make_clustered_vectors(row_count)).save(tmp_path / "embeddings.parquet")
    assert len(rj.Embeddings.load(tmp_path / "embeddings.parquet")) == 5
    pq.write_table(pa.table({"sales": [1]}), tmp_path / "sales.parquet")
    with pytest.raises(rj.UserError, match="not an embeddings file"):
        make_embeddings(make_clustered_vectors(3)).save(tmp_path / "sales.parquet")


def test_vectors_are_read_from_npy_and_from_a_directory_of_shards(tmp_path):
    vectors = make_clustered_vectors(12)
    np.save(tmp_path / "vectors.npy", vectors.astype(np.float64))
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/_SUCCESS").touch()
    for index, shard in enumerate(np.split(vectors, 2)):
        table = pa.table({"embedding": shard.tolist()})
        pq.write_table(table, tmp_path / f"shards/{index}.parquet")
    for name in ("vectors.npy", "shards"):
        stored = rj.index(tmp_path / name, tmp_path / f"{name}.gallery").embeddings()
        assert stored.ids == [str(row) for row in range(12)]
        np.testing.assert_allclose(stored.vectors, vectors, atol=1e-6)


@pytest.mark.parametrize("array", [np.zeros((2, 2, 2)), np.array(["a"]), np.array([{}]), [np.nan]])
def test_an_invalid_npy_file_is_rejected(tmp_path, array):
    np.save(tmp_path / "vectors.npy", array)
    with pytest.raises(rj.UserError, match=r"vectors\.npy"):
        rj.embed(tmp_path / "vectors.npy")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": ["a"]}, "columns id and embedding"),
        ({"id": ["a", "a"], "embedding": [[1.0], [2.0]]}, "repeated ids"),
        ({"id": ["a", "b"], "embedding": [[1.0], [1.0, 2.0]]}, "one length"),
        ({"id": ["a"], "embedding": [[float("nan")]]}, "finite"),
        ({"id": ["a"], "embedding": ["text"]}, "not a readable"),
    ],
)
def test_an_invalid_parquet_file_is_rejected(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "embeddings.parquet")
    with pytest.raises(rj.UserError, match=message):
        rj.Embeddings.load(tmp_path / "embeddings.parquet")


def test_embeddings_repr_abbreviates_its_columns():
    embeddings = rj.Embeddings(range(1000), None, np.ones((1000, 4)), encoder="clip")
    assert repr(embeddings) == (
        "Embeddings(ids=['0', '1', '2', ...], labels=[None, None, None, ...], "
        "vectors=<float32 (1000, 4)>, encoder='external:clip', broken={})"
    )


def test_model_reprs_show_their_fields_without_the_weights(encoder, embedder):
    expected = (
        f"Encoder(family='vit', image_size=16, weights=<{len(encoder.weights)} arrays>, "
        f"compatible_with=(), location={encoder.location!r})"
    )
    assert repr(encoder) == expected
    assert repr(rj.Ensemble([encoder], [0.5])) == f"Ensemble(members=[{expected}], weights=[0.5])"
    assert repr(embedder) == (
        f"Embedder(model={expected}, precision='float32', "
        f"fingerprint='{encoder.identity.fingerprint}')"
    )
