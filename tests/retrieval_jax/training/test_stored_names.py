"""The names in a workdir's files, which existing workdirs and users' scripts depend on."""

import json
import re
import shutil

import jax
import numpy as np
import pytest

import retrieval_jax as rj
from moco_jax.settings import MocoSettings
from retrieval_jax.base.workdirs import find_checkpoint
from retrieval_jax.checkpoints.reader import read_meta
from retrieval_jax.config.settings import OptimizerSettings
from retrieval_jax.training.optimizers import make_optimizer
from retrieval_jax.training.run import describe_run
from retrieval_jax.training.state import TrainState, split_state
from tests.retrieval_jax.training.checkpoint_files import edit_json, list_array_names, list_items

OPTIMIZER_PREFIX = "optimizer/inner_states/trained/inner_state/"


def test_checkpoint_has_the_stored_items_and_meta_keys(trained_workdir):
    checkpoint = find_checkpoint(trained_workdir)
    assert list_items(checkpoint) == {"encoder", "train", "meta"}
    meta = json.loads((checkpoint / "meta/metadata").read_text())
    assert set(meta) == {
        *("format", "version", "architecture", "preprocessing", "fingerprint", "compatible_with"),
        *("step", "trainer", "config", "inputs", "locations", "examples", "broken_images"),
        "libraries",
    }
    assert (meta["format"], meta["version"]) == ("retrieval_jax.checkpoint", 1)
    assert (meta["step"], meta["examples"]) == (6, 96)
    assert meta["fingerprint"] == rj.load_encoder(trained_workdir).identity.fingerprint
    assert meta["libraries"]["jax"] == jax.__version__
    libraries = {"retrieval-jax", "jax", "flax", "optax", "orbax-checkpoint", "grain"}
    assert set(meta["libraries"]) == libraries


def test_run_description_has_the_stored_keys(trained_workdir):
    description = json.loads((trained_workdir / "run.json").read_text())
    assert set(description) == {"format", "version", "trainer", "config", "inputs", "locations"}
    assert description["trainer"] == "moco_jax.main"
    assert set(description["inputs"]) == {"images or labels in data.source"}
    assert set(description["locations"]) == {"source", "gallery", "queries"}


def test_moco_arrays_have_the_stored_names(trained_workdir):
    checkpoint = find_checkpoint(trained_workdir)
    assert "params/blocks.0/attn/qkv/kernel" in list_array_names(checkpoint, "encoder")
    prefixes = {
        re.sub(r"/(encoder|projector|predictor)/.*", r"/\1", name)
        for name in list_array_names(checkpoint, "train")
    }
    optimizer_names = ["1/0/count", "2/count"]
    for network in ("encoder", "projector", "predictor"):
        optimizer_names += [f"1/0/mu/{network}", f"1/0/nu/{network}"]
    assert prefixes == {
        "step",
        "params/projector",
        "params/predictor",
        "batch_stats/projector",
        "batch_stats/predictor",
        "extra/params/encoder",
        "extra/params/projector",
        "extra/batch_stats/projector",
        "extra/by_batch/features",
        "extra/by_batch/names",
        *(OPTIMIZER_PREFIX + name for name in optimizer_names),
    }


@pytest.mark.parametrize(
    ("optimizer_name", "expected_names"),
    [
        ("adamw", ["1/0/count", "1/0/mu/kernel", "1/0/nu/kernel", "2/count"]),
        ("lamb", ["1/0/count", "1/0/mu/kernel", "1/0/nu/kernel", "2/count"]),
        ("lars", ["1/1/trace/kernel", "2/count"]),
        ("sgd", ["1/1/trace/kernel", "2/count"]),
    ],
)
def test_optimizer_arrays_have_the_stored_names(optimizer_name, expected_names):
    optimizer = make_optimizer(OptimizerSettings(optimizer_name), lambda _: 1.0)
    optimizer_state = jax.eval_shape(optimizer.init, {"kernel": np.ones((2, 2), np.float32)})
    state = TrainState(step=None, params={}, batch_stats={}, optimizer=optimizer_state, extra={})
    assert set(split_state(state)["train"]) == {OPTIMIZER_PREFIX + name for name in expected_names}


def test_moco_metrics_have_the_stored_keys(trained_workdir):
    keys = {key for row in rj.read_metrics(trained_workdir) for key in row}
    layers = "blocks.0 blocks.1 cls_token norm patch_embed pos_embed predictor projector"
    assert keys - {"alert", "alert_step"} == {
        *("step", "loss", "learning_rate", "broken_images", "images_per_second", "teraflops"),
        *("input_wait_share", "save_wait_share", "chance_loss", "momentum", "match_accuracy"),
        *("feature_spread", "output_spread", "monitor/knn_accuracy", "monitor/queries"),
        *(f"max_gradient.{layer}" for layer in layers.split()),
    }


@pytest.fixture
def meta_only_checkpoint(trained_workdir, tmp_path):
    ignore_arrays = shutil.ignore_patterns("encoder", "train")
    return shutil.copytree(find_checkpoint(trained_workdir), tmp_path / "6", ignore=ignore_arrays)


def test_unknown_meta_key_is_an_error(meta_only_checkpoint):
    with edit_json(meta_only_checkpoint / "meta/metadata") as meta:
        meta["epoch"] = 1
    with pytest.raises(rj.UserError, match="unknown keys: epoch"):
        read_meta(meta_only_checkpoint)


def test_image_counts_may_be_missing_only_at_step_zero(meta_only_checkpoint):
    with edit_json(meta_only_checkpoint / "meta/metadata") as meta:
        del meta["examples"]
        del meta["broken_images"]
    with pytest.raises(rj.UserError, match="missing keys: broken_images, examples"):
        read_meta(meta_only_checkpoint)
    with edit_json(meta_only_checkpoint / "meta/metadata") as meta:
        meta["step"] = 0
    meta = read_meta(meta_only_checkpoint)
    assert (meta["examples"], meta["broken_images"], meta["stage"]) == (0, {}, None)


def test_undeclared_input_cannot_be_stored(shapes_directory):
    with pytest.raises(ValueError, match=r"'reworded' is not in MocoSettings\.INPUT_KEYS"):
        describe_run(MocoSettings(), rj.open_source(shapes_directory), {"reworded": "fingerprint"})
