import dataclasses
import os
import shutil
import signal

import pytest

import moco_jax
import retrieval_jax as rj
from benchmarks.kills import kill_and_resume_training
from moco_jax.run import build_run
from moco_jax.settings import MocoSettings
from retrieval_jax.base.workdirs import find_latest_checkpoint
from retrieval_jax.config.files import parse_config
from retrieval_jax.training.loop import run_training
from tests.examples import make_moco_config, make_moco_flags, start_python


def test_sigterm_saves_the_current_step_and_the_run_resumes_from_it(
    shapes_directory, trained_workdir, tmp_path
):
    def send_sigterm_after_step_two(metrics_by_step, rows):
        if 2 in metrics_by_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return []

    run = build_run(parse_config(make_moco_config(shapes_directory), MocoSettings), tmp_path)
    with pytest.raises(SystemExit, match="143"):
        run_training(dataclasses.replace(run, detect_alerts=send_sigterm_after_step_two))
    assert find_latest_checkpoint(tmp_path).name == "3"

    encoder = moco_jax.train(make_moco_config(shapes_directory, {"profile_at_step": 4}), tmp_path)
    assert encoder.identity == rj.load_encoder(trained_workdir).identity
    assert any(tmp_path.glob("tensorboard/**/*.xplane.pb"))


def test_sigkill_at_random_times_loses_only_unsaved_steps(shapes_directory, tmp_path):
    tiny_model_flags = [
        "--config.model.patch_size=8",
        "--config.model.depth=1",
        "--config.moco.hidden_width=32",
        "--config.moco.output_width=8",
    ]
    kill_and_resume_training(
        shapes_directory, tmp_path, kill_count=2, total_steps=60, extra_flags=tiny_model_flags
    )
    assert find_latest_checkpoint(tmp_path / "killed").name == "60"


def test_full_disk_during_a_save_preserves_the_previous_checkpoint(
    shapes_directory, trained_workdir, tmp_path
):
    workdir = shutil.copytree(trained_workdir, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/6")
    code = (
        "import resource; from moco_jax.main import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)); main()"
    )
    flags = make_moco_flags(shapes_directory, workdir, {"keep_checkpoints": 1})
    output, _ = start_python("-c", code, *flags).communicate(timeout=300)
    assert "error: A checkpoint could not be written" in output
    assert find_latest_checkpoint(workdir).name == "4"

    encoder = moco_jax.train(make_moco_config(shapes_directory), workdir)
    assert encoder.identity == rj.load_encoder(trained_workdir).identity
