"""`retrieval-jax check`, and the accelerator implementations that it compares, run on a CPU."""

import json
import re

import jax
import jax.numpy as jnp
import pytest

from retrieval_jax.base.mesh import Devices
from retrieval_jax.cli.main import main
from retrieval_jax.indexes.exact import ExactIndex
from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.planning import check
from tests.examples import (
    TINY_MOCO_OVERRIDES,
    make_clustered_vectors,
    make_compat_config,
    make_landmark_config,
    make_moco_config,
)

OVERRIDES = {"plan.images": 1000, "plan.classes": 16, "precision": "auto", "batch_size": 16}


@pytest.mark.parametrize(
    ("make_config", "overrides"),
    [
        (make_moco_config, {"chunk_size": 8, "monitor.enabled": False}),
        (make_landmark_config, {}),
        (make_compat_config, {"compat.loss": "ract"}),
    ],
    ids=["moco", "landmark", "compatible"],
)
def test_accelerator_step_matches_the_float32_loss_and_gradients(make_config, overrides):
    devices = Devices("tpu", jax.sharding.Mesh(jax.devices()[:1], "batch"), 2**34)
    results = check.check_step(make_config("", OVERRIDES | overrides), devices, seconds=0)
    assert 0 < results["loss_error"] < 0.01
    assert results["gradient_cosine"] > 0.95


def test_check_writes_its_report_and_fails_if_an_error_exceeds_the_limit(tmp_path, monkeypatch):
    overrides = {
        key: value
        for key, value in TINY_MOCO_OVERRIDES.items()
        if key.startswith(("model.", "moco."))
    }
    # In float32 the step equals its reference, so it is compiled once.
    overrides |= {"model.depth": 1, "monitor.enabled": False, "precision": "float32"}
    monkeypatch.setattr(check, "_TRAINER_PRESETS", {"pretrain": ("moco_small", overrides)})
    monkeypatch.setattr(check, "_MAX_LOSS_ERROR", -1)
    monkeypatch.setattr(check, "_SEARCH_ITEM_COUNT", 1000)
    monkeypatch.setattr(check.check, "__defaults__", (0,))
    with pytest.raises(SystemExit, match="report this as a bug"):
        main(["check", f"--json={tmp_path}/check.json"])
    report = json.loads((tmp_path / "check.json").read_text())
    assert report["machine"]["devices"] == 8
    assert report["search"]["passed"] is True
    assert report["pretrain"]["passed"] is False
    assert report["passed"] is False
    assert report["input"]["images_per_second"] > 0


def test_tpu_attention_has_a_float32_softmax_and_saves_no_attention_weights():
    compute_attention = Numerics("bfloat16", "tpu").compute_attention
    x = jnp.ones((1, 50, 2, 8), jnp.bfloat16)
    stablehlo = jax.jit(compute_attention).lower(x, x, x).as_text()
    assert set(re.findall(r"exponential .*x(\w+)>", stablehlo)) == {"f32"}
    residuals = jax.eval_shape(lambda x: jax.tree.leaves(jax.vjp(compute_attention, x, x, x)[1]), x)
    assert max(residual.size for residual in residuals) <= x.size


def test_exact_index_is_sharded_evenly_over_eight_devices():
    vectors = make_clustered_vectors(4096)
    (block,) = ExactIndex(vectors)._blocks.values()
    assert {shard.data.nbytes for shard in block.vectors.addressable_shards} == {vectors.nbytes / 8}
