"""`retrieval-jax plan`: its estimates, and the collectives of the partitioned steps."""

import json
import math
import re

import jax
import pytest

import retrieval_jax as rj
from benchmarks.plans import get_peak_bytes, plan_preset
from retrieval_jax.base.accelerators import get_peak_teraflops
from retrieval_jax.base.mesh import Devices
from retrieval_jax.cli.main import main
from retrieval_jax.planning.plan import build_planned_steps
from retrieval_jax.training.memory import count_tiled_bytes
from tests.examples import make_compat_config, make_landmark_config, make_moco_config

BATCH_SIZE = 64
SIZE_OVERRIDES = {
    "plan.images": 1000,
    "plan.classes": 4001,
    "batch_size": BATCH_SIZE,
    "model.image_size": 24,
}


def compile_step(planned_step):
    return planned_step.step.lower(*planned_step.abstract_arguments).compile()


def test_vit_b_fits_one_v5e_in_chunks_and_has_the_published_flops(tmp_path, capsys):
    main(["plan", "--config=vit_b", "--config.epochs=100", f"--json={tmp_path}/plan.json"])
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["images"] == 1_281_167
    assert plan["classes"] == 1000
    (stage,) = plan["stages"]
    assert stage["chunk_size"] < 4096
    assert stage["share_of_memory"] < 0.85
    # A pass over one view is 17.5 G multiply-adds. There are five: keys, queries, the queries'
    # recomputation, and two for the backward pass.
    assert stage["teraflop_a_step"] == pytest.approx(4096 * 2 * 5 * 2 * 17.5e-3, rel=0.1)
    assert stage["min_hours"] == pytest.approx(31_200 * stage["teraflop_a_step"] / 197 / 3600)
    assert "lower bound" in capsys.readouterr().out


def test_compat_r50_lowers_for_its_tpu_and_fits_in_memory():
    (stage,) = plan_preset("compat_r50")
    assert stage["share_of_memory"] < 0.85


def test_memory_estimate_is_within_a_quarter_of_the_xla_analysis():
    config = rj.load_config("moco_small", {"plan.images": 10**4, "batch_size": 256})
    mesh = jax.sharding.Mesh(jax.devices()[:1], "batch")
    (planned_step,) = build_planned_steps(config, Devices.from_runtime()._replace(mesh=mesh))
    expected_bytes = get_peak_bytes(compile_step(planned_step))
    assert planned_step.estimate_peak_bytes() == pytest.approx(expected_bytes, rel=0.25)


def test_arrays_are_padded_to_tiles():
    array = jax.ShapeDtypeStruct((4, 197, 200), "float32")
    assert count_tiled_bytes(array) == 4 * 200 * 256 * 4


@pytest.mark.parametrize(
    ("make_config", "overrides", "values_per_image"),
    [
        (make_moco_config, {"chunk_size": 4, "model.depth": 1}, 2 * 16),
        (make_moco_config, {"shard_weights": True}, 2 * 16),
        (make_landmark_config, {}, 16),
        (make_compat_config, {"compat.loss": "ract"}, 16),
    ],
    ids=["chunks", "sharded weights", "landmark", "compatible"],
)
def test_devices_gather_nothing_larger_than_embeddings(
    make_config, overrides, values_per_image, monkeypatch
):
    """Partitions the accelerator implementation of the step over eight virtual devices."""
    config = make_config("", SIZE_OVERRIDES | overrides)
    if config.shard_weights:
        # Color augmentation has no weights and is slow to compile. The case "chunks" covers it.
        monkeypatch.setattr("moco_jax.task.augment_batch_colors", lambda batch: batch["pixels"])
    devices = Devices.from_runtime(config.shard_weights)._replace(platform="tpu")
    planned_step = build_planned_steps(config, devices)[0]
    hlo = compile_step(planned_step).as_text()
    assert "callback" not in hlo

    gathered_shapes = set()
    for result_type in re.findall(r"= (.*?) (?:all-gather|all-to-all)(?:-start)?\(", hlo):
        for dimensions in re.findall(r"\[([\d,]+)\]", result_type):
            gathered_shapes.add(tuple(map(int, dimensions.split(","))))
    assert gathered_shapes
    if config.shard_weights:
        weights = jax.tree.leaves(planned_step.abstract_state.params)
        gathered_shapes -= {weight.shape for weight in weights}
    assert max(map(math.prod, gathered_shapes)) <= BATCH_SIZE * values_per_image, gathered_shapes


def test_unknown_tpu_type_is_rejected():
    with pytest.raises(rj.UserError, match="v9-8 is not a TPU type"):
        rj.plan(rj.load_config("vit_b"), "v9-8")


def test_peak_teraflops_are_found_under_each_device_kind():
    expected = {
        "TPU v5 lite": 197,
        "TPU v5e": 197,
        "TPU v5": 459,
        "TPU v5p": 459,
        "TPU v6e": 920,
        "TPU v6 lite": 920,
        "TPU7x": 1155,
        "TPU v4 lite": None,
        "NVIDIA H100 80GB HBM3": 989,
    }
    assert {device_kind: get_peak_teraflops(device_kind) for device_kind in expected} == expected
