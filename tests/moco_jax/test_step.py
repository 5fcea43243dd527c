"""The train step under sharding, chunking, frozen layers and the paper's ablations."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from moco_jax.settings import MocoSettings
from moco_jax.step import make_moco
from retrieval_jax.base.mesh import Devices, make_batch_sharding, make_replicated_sharding
from retrieval_jax.config.files import parse_config
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.models.architectures import BACKBONES
from retrieval_jax.training.model_init import resolve_architecture
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import jit_step
from tests.examples import make_moco_config

VIEWS = np.random.default_rng(0).integers(256, size=(32, 2, 16, 16, 3), dtype=np.uint8)
RESNET_OVERRIDES = {
    "model.name": "resnet18",
    "model.patch_size": None,
    "model.width": None,
    "model.depth": None,
    "model.heads": None,
}


def build_moco(overrides, device_count=1, chunk_size=None):
    settings = parse_config(make_moco_config("", overrides), MocoSettings)
    mesh = Mesh(jax.devices()[:device_count], "batch")
    return make_moco(
        settings,
        resolve_architecture(settings.model),
        Preprocessing(16, 1.0),
        Schedule(batch_size=32, total_steps=10, warmup_steps=0, peak_learning_rate=0.01),
        Devices.from_runtime()._replace(mesh=mesh),
        chunk_size,
    )


def make_random_state(moco):
    """Returns a state of step 0 with random weights, which avoids compiling `init_state`."""
    rng = np.random.default_rng(0)

    def sample_weight(path, array):
        mean = 1 if path[-1].key == "scale" else 0
        return rng.normal(mean, 0.1, array.shape).astype(array.dtype)

    abstract_state = jax.eval_shape(moco.init_state, jax.random.key(0), {})
    state = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), abstract_state)
    params = jax.tree.map_with_path(sample_weight, state.params)
    extra = dict(state.extra)
    if extra:
        extra["params"] = jax.tree.map_with_path(sample_weight, extra["params"])
    return state._replace(params=params, extra=extra)


def compute_loss_and_gradients(moco, state):
    def run_step(state, views):
        _, metrics, outputs = moco.train_step(state, views)
        return metrics["loss"], outputs.gradients

    mesh = moco.chunker.mesh
    shardings = (make_replicated_sharding(mesh), make_batch_sharding(mesh))
    return jax.jit(run_step, in_shardings=shardings)(state, VIEWS)


def assert_trees_close(expected_tree, actual_tree, tolerance):
    expected_arrays = jax.device_get(jax.tree.leaves(expected_tree))
    actual_arrays = jax.device_get(jax.tree.leaves(actual_tree))
    for expected, actual in zip(expected_arrays, actual_arrays, strict=True):
        assert np.abs(expected - actual).max() <= tolerance * np.abs(expected).max() + 1e-5


@pytest.mark.parametrize(
    "overrides",
    [
        RESNET_OVERRIDES,
        {"moco.objective": "simclr", "model.depth": 1},
        {"moco.objective": "swav", "model.depth": 1},
    ],
    ids=["resnet", "simclr", "swav"],
)
def test_loss_and_gradients_agree_on_one_and_eight_devices(overrides, monkeypatch):
    monkeypatch.setitem(BACKBONES, "resnet18", BACKBONES["resnet18"] | {"stages": [1, 1]})
    state = make_random_state(build_moco(overrides))
    expected = compute_loss_and_gradients(build_moco(overrides), state)
    loss, gradients = compute_loss_and_gradients(build_moco(overrides, device_count=8), state)
    assert len(loss.devices()) == 8
    assert_trees_close(expected, (loss, gradients), tolerance=1e-3)


def test_chunked_gradients_equal_unchunked_gradients_on_one_and_eight_devices():
    overrides = {"moco.freeze_patches": False}
    state = make_random_state(build_moco(overrides))
    expected = compute_loss_and_gradients(build_moco(overrides), state)
    for device_count, chunk_size in [(1, 4), (8, None), (8, 2)]:
        actual = compute_loss_and_gradients(build_moco(overrides, device_count, chunk_size), state)
        assert_trees_close(expected, actual, tolerance=5e-5)


@pytest.mark.parametrize(("is_frozen", "positions"), [(True, "sincos"), (False, "learned")])
def test_frozen_patch_and_position_embeddings_get_no_update_or_weight_decay(is_frozen, positions):
    overrides = {"moco.freeze_patches": is_frozen, "model.positions": positions, "model.depth": 1}
    moco = build_moco(overrides, device_count=8)
    devices = Devices.from_runtime()
    initial_state = make_random_state(moco)
    donated_state = jax.device_put(initial_state, make_replicated_sharding(devices.mesh))
    step = jit_step(lambda state, views: moco.train_step(state, views)[:2], donated_state, devices)
    new_state, _ = step(donated_state, VIEWS)
    assert donated_state.params["encoder"]["cls_token"].is_deleted()

    is_unchanged = jax.tree.map(
        np.array_equal, initial_state.params["encoder"], new_state.params["encoder"]
    )
    embedding_layers = [is_unchanged.pop("pos_embed"), is_unchanged.pop("patch_embed")]
    assert jax.tree.leaves(embedding_layers) == [is_frozen] * 3
    assert not any(jax.tree.leaves(is_unchanged))


def test_all_ablations_change_the_network_and_train_together():
    moco = build_moco(
        {
            "model.positions": "none",
            "model.pooling": "avg",
            "model.last_norm": False,
            "model.mlp_norm": "batch",
            "moco.head_norm": False,
            "moco.predictor": False,
            "moco.momentum": 0,
            "moco.constant_momentum": True,
        }
    )
    initial_state = make_random_state(moco)
    assert initial_state.params.keys() == {"encoder", "projector"}
    assert not initial_state.params["encoder"].keys() & {"pos_embed", "norm"}
    assert initial_state.batch_stats["projector"] == {}
    assert initial_state.batch_stats["encoder"]["blocks.1"].keys() == {"norm2"}

    train_step = jax.jit(moco.train_step)
    first_state, _, _ = jax.device_get(train_step(initial_state, VIEWS))
    second_state, metrics, _ = train_step(first_state, VIEWS)
    assert np.isfinite(metrics["loss"])
    # With a momentum of 0, f_k is a copy of f_q.
    assert_trees_close(first_state.params, second_state.extra["params"], tolerance=1e-6)
