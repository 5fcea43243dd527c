"""Runs of two `jax.distributed` processes on the loopback interface."""

import shutil
import signal
from contextlib import ExitStack

import numpy as np
import pytest

import compat_jax.main
import landmark_jax.main
import moco_jax.main
import retrieval_jax as rj
from retrieval_jax.base.workdirs import find_latest_checkpoint
from tests.examples import TINY_MOCO_OVERRIDES, make_moco_flags, start_python, wait_until
from tests.postgres import find_free_port

# A run that only a signal ends, with a step that compiles quickly.
ENDLESS_RUN_OVERRIDES = {
    "model.depth": 1,
    "monitor.enabled": False,
    "optimizer.name": "sgd",
    "total_steps": 10**5,
    "checkpoint_every_steps": 10**5,
    "checkpoint_every_minutes": 0.02,
}


@pytest.fixture
def start_hosts(monkeypatch):
    """A function that starts `python -m MODULE` on two hosts. They are killed after the test."""
    monkeypatch.setenv("JAX_SHARE_BINARY_BETWEEN_HOSTS", "True")  # Only host 0 compiles a step.

    def start_processes(module, *flags, flags_by_host=((), ()), devices_per_host=1):
        address = f"127.0.0.1:{find_free_port()}"
        processes = []
        for index, host_flags in enumerate(flags_by_host):
            arguments = [module, *flags, *host_flags, f"--distributed={address},2,{index}"]
            process = stack.enter_context(start_python("-m", *arguments, devices=devices_per_host))
            stack.callback(process.kill)
            processes.append(process)
        return processes

    with ExitStack() as stack:
        yield start_processes


def collect_outputs(processes, expected_status=0):
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    statuses = [process.returncode for process in processes]
    assert statuses == [expected_status, expected_status], "\n".join(outputs)
    return outputs


def wait_for_checkpoint(workdir, processes):
    def has_checkpoint():
        for process in processes:
            assert process.poll() is None, process.stdout.read()
        return find_latest_checkpoint(workdir) is not None

    wait_until(has_checkpoint, timeout_seconds=600)


def read_metric(workdir, name):
    return [row[name] for row in rj.read_metrics(workdir) if name in row]


def to_flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def make_trainer_flags(trainer, data, old_model, config_directory):
    overrides = {
        "data.source": data,
        "total_steps": 16,
        "checkpoint_every_steps": 4,
        "log_every_steps": 1,
        "eval.gallery": data,
        "eval.queries": data,
        "optimizer.learning_rate": 1e-3,
    }
    if trainer is moco_jax.main:
        overrides |= {"model.depth": 1, "shard_weights": True, "chunk_size": 1}
        return ["--config=moco_small", *to_flags(TINY_MOCO_OVERRIDES | overrides)]

    overrides |= {
        "batch_size": 16,
        "precision": "float32",
        "head.width": 16,
        "model.name": "convnet",
        "model.image_size": 16,
        "optimizer.name": "sgd",
        "validation.per_class": 1,
    }
    if trainer is compat_jax.main:
        overrides |= {"old_model": old_model, "compat.loss": "ract", "compat.from_old": False}
    config_path = config_directory / "config.py"
    config_path.write_text(f"from {trainer.__package__} import default_config as get_config")
    return [f"--config={config_path}", *to_flags(overrides)]


@pytest.mark.parametrize("trainer", [moco_jax.main, landmark_jax.main, compat_jax.main])
def test_two_hosts_match_one_host_and_resume_on_another_mesh(
    trainer, start_hosts, shapes_directory, trained_workdir, tmp_path
):
    flags = make_trainer_flags(trainer, shapes_directory, trained_workdir, tmp_path)
    reference_workdir = tmp_path / "one_host"
    trainer.main([*flags, f"--workdir={reference_workdir}"])

    workdir = tmp_path / "two_hosts"
    processes = start_hosts(trainer.__name__, *flags, f"--workdir={workdir}", devices_per_host=2)
    wait_for_checkpoint(workdir, processes)
    for process in reversed(processes):
        process.kill()
    primary_output, secondary_output = collect_outputs(processes, -signal.SIGKILL)
    assert "on 4 cpu" in primary_output
    assert "images/s" not in secondary_output
    assert 4 <= int(find_latest_checkpoint(workdir).name) < 16

    trainer.main([*flags, f"--workdir={workdir}"])  # On this process's eight devices.
    # Losses vary between batches by much more than this, so the examples and their order match.
    for name in ("loss", "eval/map@100"):
        expected = read_metric(reference_workdir, name)
        np.testing.assert_allclose(read_metric(workdir, name), expected, rtol=2e-3)


def check_sigterm_stops_both_hosts(processes, trigger_text):
    """Sends SIGTERM once `trigger_text` is logged, when the next step number is not consecutive.

    JAX agrees to stop at the successor of the last number that it was given.
    """
    assert any(trigger_text in line for line in processes[0].stdout)
    processes[1].terminate()
    primary_output, _ = collect_outputs(processes, expected_status=143)
    assert "Stopping at step" in primary_output


def test_sigterm_to_one_host_stops_both_during_training_and_just_after_a_resume(
    start_hosts, shapes_directory, tmp_path
):
    flags = make_moco_flags(shapes_directory, tmp_path, ENDLESS_RUN_OVERRIDES)
    processes = start_hosts("moco_jax.main", *flags)
    wait_for_checkpoint(tmp_path, processes)
    processes[1].terminate()
    primary_output, _ = collect_outputs(processes, expected_status=143)
    step = find_latest_checkpoint(tmp_path).name
    assert f"Stopping at step {step}," in primary_output

    check_sigterm_stops_both_hosts(start_hosts("moco_jax.main", *flags), f"is at step {step} of")


def test_sigterm_is_handled_between_stages(start_hosts, shapes_directory, tmp_path):
    overrides = {
        "data.source": shapes_directory,
        "model.name": "convnet",
        "model.image_size": 16,
        "batch_size": 16,
        "precision": "float32",
        "total_steps": 3,
        "optimizer.name": "sgd",
        "validation.per_class": 0,
        "head.fitted": False,
    }
    flags = ["--config=landmark_small", f"--workdir={tmp_path}", *to_flags(overrides)]
    check_sigterm_stops_both_hosts(start_hosts("landmark_jax.main", *flags), "stages/2_")


def test_hosts_embed_and_validate_each_image_once(
    start_hosts, shapes_directory, trained_workdir, tmp_path
):
    images = shutil.copytree(shapes_directory, tmp_path / "images")
    (images / "red/03.png").write_bytes(b"")
    (images / "red/04.png").unlink()
    output_path = tmp_path / "embeddings.parquet"
    flags = [f"--model={trained_workdir}", f"--data={images}", f"--out={output_path}"]
    collect_outputs(
        start_hosts("retrieval_jax", "embed", *flags, "--precision=float32", devices_per_host=2)
    )
    actual = rj.Embeddings.load(output_path)
    expected = rj.embed(images, trained_workdir, precision="float32")
    assert (actual.ids, actual.broken) == (expected.ids, expected.broken)
    np.testing.assert_allclose(actual.vectors, expected.vectors, atol=1e-5)

    overrides = {
        "init": trained_workdir,
        "data.source": shapes_directory,
        "data.validation": images,
        "total_steps": 20,
    }
    workdir = tmp_path / "probe"
    flags = ["--config=probe_small", f"--workdir={workdir}", *to_flags(overrides)]
    collect_outputs(start_hosts("moco_jax.probe", *flags))
    assert read_metric(workdir, "validation/top1")[-1] == 46 / 47


def test_unshared_workdir_is_rejected_before_training(start_hosts, shapes_directory, tmp_path):
    flags_by_host = [
        make_moco_flags(shapes_directory, tmp_path / name, {"chunk_size": None}) for name in "ab"
    ]
    processes = start_hosts("moco_jax.main", flags_by_host=flags_by_host)
    primary_output, _ = collect_outputs(processes, expected_status=1)
    assert "Host 1 does not see" in primary_output
    assert "images/s" not in primary_output
