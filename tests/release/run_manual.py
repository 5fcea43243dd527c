"""Runs a manual's `sh` and `python` blocks at small size, in the current process.

    python -m tests.release.run_manual ARTIFACTS_DIRECTORY WORK_DIRECTORY

It runs the manual of release 0.2.0, and then the current one. They share one process and the
directory runs/, so a training command that both have is trained once, and then only resumed.
"""

import contextlib
import importlib.metadata
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

from PIL import Image

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# For each model that a manual downloads, the small model that replaces it.
_HUB_MODELS = {"google/siglip-base-patch16-224": "old-timm", "facebook/dinov2-small": "new-timm"}
_CLASS_COUNT = 7  # With fewer images, the quality gate has too few labels to compare encoders.
_SHORT_RUN = {"total_steps": 2, "batch_size": 16, "precision": "float32"}
_TINY_VIT = {"model.image_size": 8, "model.width": 16, "model.depth": 1, "model.heads": 2}
# With a fixed bank size, runs on different data share one compiled step.
_TINY_MOCO = {"moco.hidden_width": 16, "moco.output_width": 8, "monitor.bank_size": 32}
_PRESET_OVERRIDES = {
    "moco_small": _TINY_VIT | _TINY_MOCO,
    "probe_small": {"model.image_size": 8},
    "finetune_small": {"model.image_size": 8},
    "landmark_small": _TINY_VIT | {"model.name": "vit_small", "model.patch_size": 8},
    "moco_v5e": _TINY_VIT | {"model.patch_size": 4},
    # The README upgrades a gallery to this model, so it must outperform its initial model.
    "adapt": {"total_steps": 60, "stages.1_layer.rate_factor": 30, "keep_best": False},
    "upgrade": {},
}


def write_hub_cache(artifacts_directory, cache_directory):
    """Writes small models into a Hugging Face cache, and makes the library read only that."""
    revision = "0" * 40
    for repository, model in _HUB_MODELS.items():
        directory = cache_directory / f"models--{repository.replace('/', '--')}"
        shutil.copytree(artifacts_directory / model, directory / "snapshots" / revision)
        (directory / "refs").mkdir()
        (directory / "refs/main").write_text(revision)
    os.environ.update(HF_HUB_CACHE=str(cache_directory), HF_HUB_OFFLINE="1")


def write_photos(artifacts_directory, directory):
    for label in range(_CLASS_COUNT):
        shutil.copytree(artifacts_directory / f"images/{label}", directory / f"photos/{label}")
    Image.open(artifacts_directory / "images/0/39.png").save(directory / "query.jpg")


def get_overrides(preset):
    return _SHORT_RUN | _PRESET_OVERRIDES[preset]


def run_command(line):
    # Imported only now, as the Hugging Face library reads its settings on import.
    from tests.release.scenarios import run_module

    print("$", line, flush=True)
    arguments = shlex.split(line, comments=True)
    if "plan" in arguments:
        arguments.append("--json=plan.json")
    if preset := re.search(r"--config=(\w+)", line):
        arguments += [f"--config.{key}={value}" for key, value in get_overrides(preset[1]).items()]
    if arguments[0] == "retrieval-jax":
        entry_points = importlib.metadata.entry_points(group="console_scripts")
        entry_points["retrieval-jax"].load()(arguments[1:])
    else:
        assert arguments[:2] == ["python", "-m"], line
        run_module(*arguments[2:])


def run_python_block(block):
    import retrieval_jax as rj

    print(block, flush=True)
    load_config = rj.load_config

    def load_small_config(name, overrides=None):
        return load_config(name, get_overrides(name) | (overrides or {}))

    with mock.patch.object(rj, "load_config", load_small_config):
        exec(block, {})


def run_blocks(manual):
    for language, block in re.findall(r"(?s)```(sh|python)\n(.*?)```", manual):
        if language == "python":
            run_python_block(block)
        else:
            for line in block.replace("\\\n", " ").splitlines():
                run_command(line)


def main(artifacts_directory, work_directory):
    write_hub_cache(artifacts_directory, work_directory / "hub")
    (work_directory / "runs").mkdir()
    manuals = {
        "0.2.0": Path(__file__).with_name("manual_0_2_0.md").read_text(),
        "current": "\n".join(page.read_text() for page in PAGES),
    }
    for name, manual in manuals.items():
        directory = work_directory / name
        write_photos(artifacts_directory, directory)
        (directory / "runs").symlink_to(work_directory / "runs")
        with contextlib.chdir(directory):
            run_blocks(manual)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
