import shutil

import numpy as np
import pytest

import compat_jax
import retrieval_jax as rj
from compat_jax.linear_adapter import fit_linear_adapter, read_linear_adapter
from compat_jax.settings import CompatSettings
from retrieval_jax.config.files import parse_config
from tests.examples import make_compat_config

OPEN_CLASS_SPLIT = {"split.kind": "open_class", "split.old_share": 0.5, "total_steps": 20}
NO_IMPROVEMENT_MESSAGE = "No stage outperformed"


@pytest.fixture(scope="module")
def open_class_model(scenario, tmp_path_factory):
    """The workdir of a first generation that was trained on half of the classes."""
    workdir = tmp_path_factory.mktemp("open_class")
    compat_jax.train(make_compat_config(scenario.images, OPEN_CLASS_SPLIT), workdir)
    return workdir


def compute_mean_cosine_to_old_model(scenario, new_model):
    new_vectors = rj.embed(scenario.queries, new_model).vectors
    old_vectors = rj.embed(scenario.queries, scenario.old_model).vectors
    return np.vecdot(new_vectors, old_vectors).mean()


def compute_map(scenario, model):
    return rj.evaluate(scenario.images, scenario.queries, model)["map@100"]


def test_ract_at_another_resolution_embeds_into_the_old_space(scenario, old_embeddings):
    assert compute_mean_cosine_to_old_model(scenario, scenario.ract_model) > 0.3
    new_queries = rj.embed(scenario.queries, scenario.ract_model)
    assert rj.evaluate(old_embeddings, new_queries)["recall@1"] > 0.3


def test_a_model_with_only_an_adapter_is_not_marked_compatible(scenario):
    old_identity = rj.load_encoder(scenario.old_model).identity
    new_encoder = rj.load_encoder(scenario.adapter_model)
    assert not new_encoder.identity.can_search(old_identity)
    assert read_linear_adapter(old_identity, new_encoder).dimensions == (16, 24)
    other_identity = rj.load_encoder(scenario.ract_model).identity
    assert read_linear_adapter(other_identity, new_encoder) is None


def test_the_linear_adapter_recovers_a_rotation():
    rng = np.random.default_rng(0)
    old_vectors = rng.normal(size=(200, 6))
    rotation, _ = np.linalg.qr(rng.normal(size=(6, 6)))
    matrix, cosine = fit_linear_adapter(old_vectors, old_vectors @ rotation)
    np.testing.assert_allclose(matrix, rotation, atol=1e-3)
    assert cosine > 0.9999


@pytest.mark.parametrize("loss", ["bct", "lce"])
def test_a_classifier_based_loss_decreases_on_classes_that_the_old_model_never_saw(
    scenario, open_class_model, tmp_path, loss
):
    overrides = OPEN_CLASS_SPLIT | {
        "old_model": str(open_class_model),
        "compat.loss": loss,
        "compat.bridge": False,
        "log_every_steps": 10,
    }
    new_encoder = compat_jax.train(make_compat_config(scenario.images, overrides), tmp_path)
    first_loss, *_, last_loss = (row["compatibility_loss"] for row in rj.read_metrics(tmp_path))
    assert last_loss < 0.95 * first_loss
    assert new_encoder.identity.can_search(rj.load_encoder(open_class_model).identity)


def test_external_vectors_can_be_the_old_model(scenario, old_embeddings, tmp_path):
    old_queries = rj.embed(scenario.queries, scenario.old_model)
    table = tmp_path / "gallery.parquet"
    query_table = tmp_path / "queries.parquet"
    for embeddings, path in ((old_embeddings, table), (old_queries, query_table)):
        rj.Embeddings(embeddings.ids, embeddings.labels, 7 * embeddings.vectors).save(path)
    new_model = tmp_path / "new"
    overrides = {"old_model": str(table), "compat.loss": "contrastive", "total_steps": 60}
    compat_jax.train(make_compat_config(scenario.images, overrides), new_model)
    assert compute_mean_cosine_to_old_model(scenario, new_model) > 0.3

    with pytest.raises(rj.UserError, match="one image in the gallery and another"):
        compat_jax.simulate(table, new_model, scenario.images, scenario.queries)
    results = compat_jax.simulate(
        table,
        new_model,
        scenario.images,
        scenario.queries,
        old_queries=query_table,
        orders=["informative"],
        points=2,
    )
    assert results["strategy"] == "bridge"
    assert results["old"] == "external"
    expected_map = rj.evaluate(old_embeddings, old_queries)["map@100"]
    assert results["old_to_old"]["map@100"] == pytest.approx(expected_map, abs=1e-3)

    directory = tmp_path / "gallery"
    gallery = rj.index(table, directory)
    compat_jax.run_refresh(directory, new_model, scenario.images, max_items=9, force=True)
    gallery.add(scenario.queries / "0/00.png")
    with pytest.raises(rj.UserError, match="without an old vector"):
        compat_jax.rollback(directory)
    gallery.delete("00.png")
    compat_jax.rollback(directory)
    np.testing.assert_array_equal(gallery.embeddings().vectors, 7 * old_embeddings.vectors)


def test_a_run_resumes_only_with_the_same_old_model(scenario, tmp_path):
    workdir = shutil.copytree(scenario.adapter_model, tmp_path / "run")
    next(workdir.rglob("bridge.safetensors")).unlink()

    def resume_training(old_model):
        overrides = {"total_steps": 60, "seed": 1, "head.width": 24, "old_model": str(old_model)}
        return compat_jax.train(make_compat_config(scenario.images, overrides), workdir)

    with pytest.raises(rj.UserError, match="weights or vectors of old_model"):
        resume_training(scenario.ract_model)
    moved_model = shutil.copytree(scenario.old_model, tmp_path / "moved")
    new_encoder = resume_training(moved_model)
    assert read_linear_adapter(rj.load_encoder(moved_model).identity, new_encoder) is not None


def test_an_invalid_old_model_fails_before_the_workdir_is_created(scenario, tmp_path):
    messages_by_model = {
        tmp_path / "missing": "does not exist",
        scenario.adapter_model: "24 dimensions and head.width is 16",
    }
    for old_model, message in messages_by_model.items():
        overrides = {"old_model": str(old_model), "compat.loss": "ract"}
        with pytest.raises(rj.UserError, match=message):
            compat_jax.train(make_compat_config(scenario.images, overrides), tmp_path / "run")
        assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("depth", [50, 101])
def test_the_presets_of_the_paper_use_plain_ract(depth):
    settings = parse_config(rj.load_config(f"compat_r{depth}"), CompatSettings)
    assert settings.model.name == f"resnet{depth}"
    assert settings.compat.loss == "ract"
    assert settings.compat.temperature == 0.05
    assert settings.compat.negatives is None
    assert not settings.compat.bridge


def test_the_upgrade_preset_starts_from_the_old_model_and_improves_it(scenario, tmp_path, caplog):
    overrides = {
        "old_model": str(scenario.old_model),
        "total_steps": 20,
        "data.source": str(scenario.images),
    }
    new_encoder = compat_jax.train(rj.load_config("upgrade", overrides), tmp_path)
    assert rj.stage_table(tmp_path)[0]["stage"] == "start"
    old_encoder = rj.load_encoder(scenario.old_model)
    assert new_encoder.identity != old_encoder.identity
    assert NO_IMPROVEMENT_MESSAGE not in caplog.text
    assert compute_map(scenario, new_encoder) > compute_map(scenario, old_encoder)


def test_an_upgrade_returns_the_old_model_if_training_makes_it_worse(scenario, tmp_path, caplog):
    overrides = {
        "old_model": str(scenario.adapter_model),
        "total_steps": 20,
        "compat.from_old": True,
        "head.width": None,
        "optimizer.learning_rate": 3.0,
    }
    new_encoder = compat_jax.train(make_compat_config(scenario.images, overrides), tmp_path)
    assert rj.stage_table(tmp_path)[0]["stage"] == "start"
    assert new_encoder.identity == rj.load_encoder(scenario.adapter_model).identity
    assert NO_IMPROVEMENT_MESSAGE in caplog.text
