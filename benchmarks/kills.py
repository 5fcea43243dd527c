"""Kills a small training run at random times, and checks that only unsaved steps are lost."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import retrieval_jax as rj
from retrieval_jax.base.workdirs import find_latest_checkpoint

_FLAGS = [
    "--config=moco_small",
    "--config.model.image_size=16",
    "--config.model.width=32",
    "--config.model.depth=2",
    "--config.batch_size=16",
    "--config.checkpoint_every_steps=5",
    "--config.keep_checkpoints=1",
    "--config.log_every_steps=1",
]


def kill_and_resume_training(data, scratch_directory, kill_count, total_steps, extra_flags=()):
    """Compares a run that is killed `kill_count` times with an uninterrupted one.

    `extra_flags` are appended to the trainer's flags, and so override them.

    Returns:
      The number of kills that interrupted a save.

    Raises:
      AssertionError: if a checkpoint is lost, or the weights or losses differ.
    """
    command = [sys.executable, "-m", "moco_jax.main", *_FLAGS, *extra_flags]
    command += [f"--config.total_steps={total_steps}", f"--config.data.source={data}"]
    reference_workdir = scratch_directory / "reference"
    subprocess.run([*command, f"--workdir={reference_workdir}"], check=True, capture_output=True)

    workdir = scratch_directory / "killed"
    command.append(f"--workdir={workdir}")
    rng = random.Random(0)
    interrupted_saves = 0
    for _ in range(kill_count):
        previous_step = _get_saved_step(workdir)
        _start_and_kill(command, rng)
        if any((workdir / "checkpoints").glob("*tmp*")):
            interrupted_saves += 1
        step = _get_saved_step(workdir)
        assert step >= previous_step, f"The latest checkpoint went from {previous_step} to {step}."
        if step:
            rj.load_encoder(workdir)  # This verifies the fingerprint.
    subprocess.run(command, check=True, capture_output=True)
    assert rj.load_encoder(workdir).identity == rj.load_encoder(reference_workdir).identity
    assert _read_losses(workdir) == _read_losses(reference_workdir)
    return interrupted_saves


def _start_and_kill(command, rng):
    """Kills some runs while they restore a checkpoint, and the others during steps and saves."""
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        for line in process.stderr:
            if b"images/s" in line or (b"is at step" in line and rng.random() < 0.2):
                break
        time.sleep(rng.uniform(0, 0.6))
        assert process.poll() is None, "The run ended before the kill; increase total_steps."
        process.kill()


def _get_saved_step(workdir):
    checkpoint = find_latest_checkpoint(workdir)
    return int(checkpoint.name) if checkpoint else 0


def _read_losses(workdir):
    return [(row["step"], row["loss"]) for row in rj.read_metrics(workdir) if "loss" in row]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kills", description=__doc__)
    parser.add_argument("--data", required=True, help="a directory of images")
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        count = kill_and_resume_training(
            args.data, Path(directory), args.kills, total_steps=10 * args.kills + 20
        )
    print(f"{args.kills} kills, {count} during a save. Weights and losses are bit-identical.")


if __name__ == "__main__":
    main()
