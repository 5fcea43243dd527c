"""Writes the contents of legacy_run.tar.gz.

The archive was written with commit 1fab07a, which read every directory as `literal:` does.
"""

import shutil
from pathlib import Path

import compat_jax
import retrieval_jax as rj
from tests.examples import make_compat_config, write_shapes


def make_config(old_model):
    overrides = {
        "model.name": "vit_small",
        "model.image_size": 8,
        "model.patch_size": 4,
        "model.width": 8,
        "model.depth": 1,
        "model.heads": 2,
        "head.width": 8,
        "checkpoint_every_steps": 2,
        "old_model": old_model,
        "seed": 1 if old_model else 0,
    }
    return make_compat_config("photos", overrides)


def write_legacy_run():
    for seed, split in enumerate(["train", "val"]):
        write_shapes(Path("photos", split), per_class=6, seed=seed)
    for name in ("00.png", "01.png"):
        thumbnail_directory = Path("photos/train/red/@eaDir", name)
        thumbnail_directory.mkdir(parents=True)
        shutil.copy(f"photos/train/red/{name}", thumbnail_directory / "THUMB.png")
    compat_jax.train(make_config(old_model=None), "old")
    compat_jax.train(make_config(old_model="old"), "new")
    shutil.rmtree("old/stages/1_all/checkpoints/2")
    shutil.rmtree("new/stages/1_all/checkpoints/4")
    rj.index("photos", "gallery", "old")


if __name__ == "__main__":
    write_legacy_run()
