import csv
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import landmark_jax
import retrieval_jax as rj
from landmark_jax import stage, stages, validation
from landmark_jax.main import main
from retrieval_jax.base.mesh import Devices
from retrieval_jax.base.workdirs import find_checkpoint
from retrieval_jax.checkpoints.reader import read_classifier, read_meta
from tests.examples import make_landmark_config, run_python
from tests.retrieval_jax.training.checkpoint_files import edit_json, list_array_names, list_items

STAGE_NAMES = ["1_clean", "2_all", "3_larger", "4_clean_x2"]
# With these, a stage leaves the weights and the batch statistics unchanged.
NO_UPDATES = {"optimizer.learning_rate": 1e-30, "frozen_norm": True}


class FinishedRun(NamedTuple):
    workdir: Path
    training_ids: list[set[str]]  # For each stage, the ids that the training loop received.
    query_ids: list[set[str]]  # For each held-out evaluation, the ids of its queries.


@pytest.fixture(scope="module")
def make_config(shapes_directory):
    """A function that returns `landmark_small` at a tiny size. Keywords replace its stages."""

    def make_staged_config(overrides=None, **stage_configs):
        config = make_landmark_config(shapes_directory, overrides)
        if stage_configs:
            config.stages = stage_configs
        return config

    return make_staged_config


@pytest.fixture(scope="module")
def finished_run(make_config, tmp_path_factory):
    finished = FinishedRun(tmp_path_factory.mktemp("stages"), training_ids=[], query_ids=[])
    run_training = stages.run_training

    def record_and_train(run):
        finished.training_ids.append(set(run.source.get_ids().to_pylist()))
        run_training(run)

    def record_and_evaluate(gallery, queries, model, **options):
        finished.query_ids.append(set(queries.get_ids().to_pylist()))
        return rj.evaluate(gallery, queries, model, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(stages, "run_training", record_and_train)
        monkeypatch.setattr(validation, "evaluate", record_and_evaluate)
        landmark_jax.train(make_config(), finished.workdir)
    return finished


@pytest.fixture
def finished_workdir(finished_run):
    return finished_run.workdir


@pytest.fixture
def workdir_copy(finished_workdir, tmp_path):
    return shutil.copytree(finished_workdir, tmp_path / "run")


def read_centers(workdir):
    return read_classifier(find_checkpoint(workdir)).centers


def test_every_stage_is_trained_and_retains_its_encoder(finished_workdir, shapes_directory):
    table = rj.stage_table(finished_workdir)
    assert [(row["stage"], row["step"]) for row in table] == [(name, 4) for name in STAGE_NAMES]
    stages_directory = finished_workdir / "stages"
    identities = [rj.load_encoder(stages_directory / name).identity for name in STAGE_NAMES]
    assert len(set(identities)) == 4
    assert rj.load_encoder(finished_workdir).identity == identities[-1]
    results = rj.evaluate(shapes_directory, shapes_directory, finished_workdir, precision="float32")
    assert results["map@100"] > 0.9
    classifier = read_classifier(find_checkpoint(finished_workdir))
    assert classifier.labels == ["blue", "green", "red"]
    assert classifier.centers.shape == (3, 1, 16)


def test_validation_queries_are_excluded_from_every_stage(finished_run, shapes_directory):
    all_ids = {f"{path.parent.name}/{path.name}" for path in shapes_directory.glob("*/*.png")}
    assert len(finished_run.training_ids) == 4
    for training_ids, query_ids in zip(
        finished_run.training_ids, finished_run.query_ids, strict=True
    ):
        assert sorted(query_id.split("/")[0] for query_id in query_ids) == ["blue", "green", "red"]
        assert training_ids == all_ids - query_ids


def test_stage_files_have_the_stored_names(finished_workdir):
    checkpoint = find_checkpoint(finished_workdir)
    assert checkpoint == finished_workdir / "stages/4_clean_x2/checkpoints/4"
    assert list_items(checkpoint) == {"encoder", "classifier", "classes", "train", "meta"}
    assert list_array_names(checkpoint, "classifier") == {"params/centres", "batch_stats/scale"}
    optimizer_array = "optimizer/inner_states/trained/inner_state/1/0/mu/classifier/centres"
    assert optimizer_array in list_array_names(checkpoint, "train")
    classes = json.loads((checkpoint / "classes/metadata").read_text())
    assert classes == {"labels": ["blue", "green", "red"], "shape": [1, 16]}
    meta = read_meta(checkpoint)
    assert (meta["trainer"], meta["stage"]) == ("landmark_jax.main", "4_clean_x2")
    assert set(meta["inputs"]) == {
        "images or labels in data.source",
        "training images or their clean list",
        "images of the stage",
        "weights it started from",
    }
    assert {key for row in rj.read_metrics(finished_workdir) for key in row} == {
        *("stage", "step", "loss", "accuracy", "scale", "learning_rate", "broken_images"),
        *("images_per_second", "teraflops", "input_wait_share", "save_wait_share"),
        *("validation/loss", "validation/accuracy", "held_out/map@100"),
    }


def test_run_resumes_within_a_stage_with_identical_results(
    make_config, finished_workdir, workdir_copy
):
    shutil.rmtree(workdir_copy / "stages/4_clean_x2")
    shutil.rmtree(workdir_copy / "stages/3_larger/checkpoints/4")
    encoder = landmark_jax.train(make_config(), workdir_copy)
    assert encoder.identity == rj.load_encoder(finished_workdir).identity
    assert rj.stage_table(workdir_copy) == rj.stage_table(finished_workdir)


def test_run_from_an_earlier_preset_revision_finishes_with_its_stored_config(
    make_config, finished_workdir, workdir_copy
):
    shutil.rmtree(workdir_copy / "stages/4_clean_x2/checkpoints/4")
    for path in [*workdir_copy.rglob("run.json"), *workdir_copy.rglob("meta/metadata")]:
        with edit_json(path) as description:
            del description["config"]["revision"]
    encoder = landmark_jax.train(make_config({"optimizer.name": "sgd"}), workdir_copy)
    assert encoder.identity == rj.load_encoder(finished_workdir).identity


def test_command_resumes_on_fewer_devices(
    make_config, finished_workdir, workdir_copy, tmp_path, monkeypatch, capsys
):
    shutil.rmtree(workdir_copy / "stages/4_clean_x2/checkpoints/4")
    config_path = tmp_path / "config.py"
    config_path.write_text(
        "from ml_collections import ConfigDict\n"
        f"get_config = lambda: ConfigDict({make_config().to_dict()})"
    )
    two_devices = Devices.from_runtime()._replace(
        mesh=jax.sharding.Mesh(jax.devices()[:2], "batch")
    )
    monkeypatch.setattr(Devices, "from_runtime", lambda *_: two_devices)
    main([f"--config={config_path}", f"--workdir={workdir_copy}"])
    output = capsys.readouterr()
    assert "on 2 cpu" in output.err
    assert "held_out/map@100" in output.out
    expected_centers = read_centers(finished_workdir)
    np.testing.assert_allclose(read_centers(workdir_copy), expected_centers, atol=1e-4)


def test_changed_or_removed_stage_is_rejected_by_name(make_config, workdir_copy):
    with pytest.raises(rj.UserError, match=r"stages\.2_all\.noisy_weight was 1\.0"):
        landmark_jax.train(make_config({"stages.2_all.noisy_weight": 0.1}), workdir_copy)
    with pytest.raises(rj.UserError, match="holds the stage 1_clean"):
        landmark_jax.train(make_config(other=stage()), workdir_copy)


def test_stage_can_be_appended_to_a_finished_run(make_config, workdir_copy):
    config = make_config(**make_config().stages, **{"5": stage(start_from="1_clean")})
    landmark_jax.train(config, workdir_copy)
    assert [row["stage"] for row in rj.stage_table(workdir_copy)] == [*STAGE_NAMES, "5"]


@pytest.mark.parametrize(
    ("carry", "keeps_head", "keeps_centers"),
    [("backbone", False, False), ("encoder", True, False), ("all", True, True)],
)
def test_carry_selects_the_transferred_weights(
    make_config, finished_workdir, tmp_path, carry, keeps_head, keeps_centers
):
    overrides = {"init": str(finished_workdir), "seed": 3, "total_steps": 2, **NO_UPDATES}
    config = make_config(overrides | {"validation.per_class": 0}, only=stage(carry=carry))
    weights = landmark_jax.train(config, tmp_path).weights
    changed_names = {
        name
        for name, array in rj.load_encoder(finished_workdir).weights.items()
        if not np.allclose(weights[name], array, atol=1e-12)
    }
    # The batch statistics are among the unchanged weights.
    expected_names = set() if keeps_head else {"params/embedding/kernel", "params/embedding/bias"}
    assert changed_names == expected_names
    assert np.array_equal(read_centers(tmp_path), read_centers(finished_workdir)) == keeps_centers


def test_early_stopping_ends_a_stage_permanently(make_config, tmp_path):
    overrides = {"total_steps": 50, "checkpoint_every_steps": 40, **NO_UPDATES}
    for _ in range(2):  # The second call resumes the stopped run.
        landmark_jax.train(make_config(overrides, only=stage(patience=2)), tmp_path)
        (summary,) = rj.stage_table(tmp_path)
        assert summary["step"] == 6
        assert find_checkpoint(tmp_path).name == "6"
        assert "held_out/map@100" in summary


def test_moco_encoder_is_fine_tuned_at_another_resolution(make_config, trained_workdir, tmp_path):
    overrides = {
        "init": str(trained_workdir),
        "model.pooling": "gem",
        "model.remat": True,
        "total_steps": 2,
        "validation.per_class": 0,
    }
    encoder = landmark_jax.train(make_config(overrides, only=stage(image_size=24)), tmp_path)
    assert encoder.architecture["family"] == "vit"
    assert encoder.weights["params/pos_embed"].shape == (1, 10, 16)


def test_mislabeled_image_is_excluded_and_reported_as_escaped_csv(
    make_config, finished_workdir, shapes_directory, tmp_path
):
    images = shutil.copytree(shapes_directory, tmp_path / "images")
    (images / "red/03.png").rename(images / "blue/wrong.png")
    (images / "red").rename(images / "=red")
    overrides = {
        "init": str(finished_workdir),
        "data.source": str(images),
        "validation.per_class": 0,
        "batch_size": 48,
        "shrink_batch_to_data": False,
    }
    config = make_config(overrides, only=stage(find_clean=True, subset="clean"))
    # The error shows how many images remain, and saves training on them.
    with pytest.raises(rj.UserError, match="more than the 47 images"):
        landmark_jax.train(config, tmp_path / "run")
    with open(tmp_path / "run/stages/only/suspects.csv", encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [
            ["id", "label", "likely_label", "label_support", "likely_support"],
            ["blue/wrong.png", "blue", "'=red", "0.00", "1.00"],
        ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.2_all.start_from=3_larger", "must name an earlier stage"),
        ("stages.4_clean_x2.batch_size=12", "does not divide over 8 devices"),
        ("eval.data=nowhere", "has neither"),
    ],
)
def test_invalid_later_stage_is_rejected_before_training(
    shapes_directory, tmp_path, override, message
):
    flags = ["--config=landmark_small", f"--config.data.source={shapes_directory}"]
    with pytest.raises(SystemExit, match=message):
        main([*flags, f"--config.{override}", f"--workdir={tmp_path}/run"])
    assert not (tmp_path / "run").exists()


def test_package_lists_its_public_names():
    assert dir(landmark_jax) == ["default_config", "stage", "train"]
    assert all(callable(getattr(landmark_jax, name)) for name in landmark_jax.__all__)


def test_python_api_imports_neither_the_cli_nor_jax():
    code = "import sys, landmark_jax; landmark_jax.default_config(); print(*sys.modules)"
    assert {"jax", "retrieval_jax.cli"}.isdisjoint(run_python("-c", code).split())
