import dataclasses
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from tensorboardX.proto.event_pb2 import Event

import moco_jax
import retrieval_jax as rj
from benchmarks.h100 import ALLOCATOR_BYTES
from moco_jax.run import build_run
from moco_jax.settings import MocoSettings
from retrieval_jax.base.mesh import Devices
from retrieval_jax.config.files import parse_config
from retrieval_jax.data.augmentation import SingleViewTransform
from retrieval_jax.data.readers.in_memory import InMemorySource
from retrieval_jax.encoders.encoder import get_weight_shapes
from retrieval_jax.training.loop import run_training
from retrieval_jax.training.model_init import ModelInit
from retrieval_jax.training.retrieval_evaluation import make_retrieval_evaluators
from retrieval_jax.training.run import Run, describe_run
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import TrainState
from retrieval_jax.training.task import Task, initialize_state
from tests.examples import make_moco_config


def count_steps(state, batch):
    """A train step whose loss is the number of the previous step."""
    return state._replace(step=state.step + 1), {"loss": jnp.float32(state.step)}


def init_encoder_state(key, pretrained_arrays):
    params = traverse_util.unflatten_dict(pretrained_arrays, sep="/")["params"]
    return TrainState(jnp.int32(0), params, batch_stats={}, optimizer={}, extra={})


def make_run(data, workdir, overrides=None, train_step=count_steps, make_example=None):
    """Returns a run whose state is only a small random encoder, so that it compiles quickly."""
    settings = parse_config(make_moco_config(data, overrides), MocoSettings)
    source = rj.open_source(data)
    model_init = ModelInit.from_scratch(settings.model)
    rng = np.random.default_rng(0)
    weight_shapes = get_weight_shapes(model_init.architecture, model_init.preprocessing.size)
    arrays = {
        name.replace("/", "/encoder/", 1): rng.standard_normal(spec.shape, np.float32)
        for name, spec in weight_shapes.items()
    }
    task = Task(
        model_init=dataclasses.replace(model_init, pretrained_arrays=arrays),
        make_example=make_example or SingleViewTransform(model_init.preprocessing),
        example_bytes=1,
        init_state=init_encoder_state,
        train_step=train_step,
    )
    return Run(
        settings=settings,
        workdir=workdir,
        source=source,
        devices=Devices.from_runtime(),
        schedule=Schedule.from_settings(settings, len(source)),
        task=task,
        evaluators=make_retrieval_evaluators(settings, task, at_start=True),
        description=describe_run(settings, source),
    )


def list_saved_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir())


def read_tensorboard_scalars(workdir, tag):
    data = next((workdir / "tensorboard").iterdir()).read_bytes()
    scalars = []
    while data:  # Each record has an 8-byte length, a 4-byte checksum, the event, and a checksum.
        length = int.from_bytes(data[:8], "little")
        values = Event.FromString(data[12 : 12 + length]).summary.value
        scalars += [value.simple_value for value in values if value.tag == tag]
        data = data[16 + length :]
    return scalars


def test_metrics_are_logged_as_json_lines_and_tensorboard_events(trained_workdir):
    rows = [row for row in rj.read_metrics(trained_workdir) if "loss" in row]
    assert [row["step"] for row in rows] == [1, 2, 4, 6]
    for row in rows:
        assert row["images_per_second"] > 0
        assert 0 <= row["input_wait_share"] <= 1
    losses = [row["loss"] for row in rows]
    assert read_tensorboard_scalars(trained_workdir, "loss") == pytest.approx(losses)


def test_only_the_newest_checkpoints_are_retained(shapes_directory, tmp_path):
    run_training(make_run(shapes_directory, tmp_path, {"total_steps": 5, "keep_checkpoints": 2}))
    assert list_saved_steps(tmp_path) == [4, 5]


def test_metrics_are_transferred_to_the_host_only_at_logged_steps(
    shapes_directory, tmp_path, monkeypatch
):
    transferred_trees = []
    device_get = jax.device_get

    def record_transfer(tree):
        transferred_trees.append(tree)
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", record_transfer)
    overrides = {"total_steps": 20, "log_every_steps": 10, "checkpoint_every_steps": 100}
    run_training(make_run(shapes_directory, tmp_path, overrides))
    assert [len(tree) for tree in transferred_trees if isinstance(tree, list)] == [1, 9, 10]
    assert [row["loss"] for row in rj.read_metrics(tmp_path)] == [0, 5, 14.5]


def test_slow_input_raises_the_input_wait_fraction(shapes_directory, tmp_path):
    def make_slow_example(record, rng):
        time.sleep(0.01)
        return {"x": np.zeros(1)}

    overrides = {"total_steps": 40, "log_every_steps": 20, "checkpoint_every_steps": 100}
    run_training(make_run(shapes_directory, tmp_path, overrides, make_example=make_slow_example))
    assert rj.read_metrics(tmp_path)[-1]["input_wait_share"] > 0.3


@pytest.mark.parametrize("nan_location", ["loss", "weights"])
def test_divergence_stops_the_run_and_retains_the_last_finite_checkpoint(
    shapes_directory, tmp_path, nan_location
):
    def diverge_at_step_four(state, batch):
        state = state._replace(step=state.step + 1)
        offset = jnp.where(state.step == 4, jnp.nan, 0)
        if nan_location == "loss":
            return state, {"loss": offset}
        params = jax.tree.map(lambda param: param + offset, state.params)
        return state._replace(params=params), {"loss": 0.0}

    run = make_run(shapes_directory, tmp_path, {"keep_checkpoints": 1}, diverge_at_step_four)
    with pytest.raises(rj.UserError, match="finite by step 4"):
        run_training(run)
    assert list_saved_steps(tmp_path) == [2]
    assert all(np.isfinite(array).all() for array in rj.load_encoder(tmp_path).weights.values())


def test_out_of_memory_error_suggests_a_smaller_batch(shapes_directory, tmp_path):
    def exhaust_memory(state, batch):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm"
        )

    with pytest.raises(rj.UserError, match=r"lower --config\.batch_size"):
        run_training(make_run(shapes_directory, tmp_path, train_step=exhaust_memory))


def test_oversized_batch_is_rejected_before_compilation_with_a_size_that_fits(
    tmp_path, monkeypatch
):
    one_h100 = Devices("gpu", jax.sharding.Mesh(jax.devices()[:1], "batch"), ALLOCATOR_BYTES)
    images = InMemorySource.from_bytes(dict.fromkeys(map(str, range(4096)), b""))
    monkeypatch.setattr(Devices, "from_runtime", lambda *_: one_h100)
    monkeypatch.setattr("moco_jax.run.open_training_data", lambda *_: images)
    monkeypatch.setattr(jax.stages.Traced, "lower", None)
    with pytest.raises(rj.UserError, match=r"batch of 4096 needs .*batch_size=512 fits"):
        moco_jax.train(rj.load_config("resnet50"), tmp_path)


def test_corrupt_images_are_logged_once_counted_and_limited(shapes_directory, tmp_path, caplog):
    images = shutil.copytree(shapes_directory, tmp_path / "images")
    (images / "red/03.png").write_bytes(b"")
    overrides = {"checkpoint_every_steps": 100}
    run_training(make_run(images, tmp_path / "one_corrupt", overrides))
    assert caplog.text.count("red/03.png") == 1
    assert rj.read_metrics(tmp_path / "one_corrupt")[-1]["broken_images"] == 1

    for path in images.glob("blue/0[0-4].png"):
        path.write_bytes(b"")
    with pytest.raises(rj.UserError, match="max_broken_share"):
        run_training(make_run(images, tmp_path / "six_corrupt", overrides))


def test_evaluation_runs_once_before_during_and_after_training(shapes_directory, tmp_path):
    overrides = {
        "eval.gallery": str(shapes_directory),
        "eval.queries": str(shapes_directory),
        "eval.every_steps": 4,
        "checkpoint_every_steps": 100,
    }
    for _ in range(2):  # The second call resumes a finished run.
        run_training(make_run(shapes_directory, tmp_path, overrides))
    assert [row["step"] for row in rj.read_metrics(tmp_path) if "eval/map@100" in row] == [0, 4, 6]


def test_init_sets_the_online_and_the_momentum_encoder(shapes_directory, trained_workdir, tmp_path):
    config = make_moco_config(shapes_directory, {"init": str(trained_workdir)})
    run = build_run(parse_config(config, MocoSettings), tmp_path)
    state = initialize_state(run.task, seed=5, devices=run.devices)
    expected = rj.load_encoder(trained_workdir)
    assert run.task.extract_encoder(state).identity == expected.identity
    momentum_params = traverse_util.flatten_dict(state.extra["params"]["encoder"], sep="/")
    for name, array in expected.weights.items():
        np.testing.assert_array_equal(momentum_params[name.removeprefix("params/")], array)


def test_init_determines_the_architecture_and_is_resized(
    shapes_directory, trained_workdir, tmp_path
):
    overrides = {"init": str(trained_workdir), "model.heads": 4, "model.image_size": 24}
    settings = parse_config(make_moco_config(shapes_directory, overrides), MocoSettings)
    model_init = ModelInit.from_workdir_or_init(tmp_path, settings.model, settings.init)
    assert model_init.architecture["heads"] == 2
    assert model_init.preprocessing.size == 24
    assert model_init.pretrained_arrays["params/encoder/pos_embed"].shape == (1, 10, 16)
