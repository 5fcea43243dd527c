"""Writes one of each artifact that a release stores, with that release's results for them.

Run it with the release's own interpreter and installed packages:

    python -m tests.release.write_artifacts WORK_DIRECTORY ARCHIVE.tar.xz POSTGRES_URL

WORK_DIRECTORY must not exist. Artifacts record it, so choose a neutral path. `pg_dump` must be on
the PATH. Each release adds an archive, and an archive is never written again.
"""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import compat_jax
import retrieval_jax as rj
from tests.release import scenarios

_CLASS_COUNT = 12
_IMAGES_PER_CLASS = 40
# Without these paths, a finished run is as if it had been killed after its checkpoint at step 2.
_LATER_OUTPUTS = [
    "runs/moco/checkpoints/4",
    "runs/probe/checkpoints/4",
    "runs/probe/results.json",
    "runs/finetune/checkpoints/4",
    "runs/finetune/results.json",
    "runs/compat/stages/1_all/checkpoints/4",
    "runs/compat/stages/1_all-result",
    "runs/landmark/stages/2_blocks/checkpoints/4",
    "runs/landmark/stages/2_blocks-result",
]


def write_images():
    """Writes noisy copies of one 4 x 4 pattern per class, two manifests, and packed data."""
    rng = np.random.default_rng(0)
    manifests = {"train.csv": ["path,label"], "queries.csv": ["path,label"]}
    for label, pattern in enumerate(rng.normal(size=(_CLASS_COUNT, 4, 4, 3))):
        Path(f"images/{label}").mkdir(parents=True)
        for index in range(_IMAGES_PER_CLASS):
            pixels = 128 + 35 * (pattern + 0.7 * rng.normal(size=pattern.shape))
            path = f"images/{label}/{index:02d}.png"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
            if index < 10:
                manifests["queries.csv" if index < 2 else "train.csv"].append(f"{path},{label}")
    for name, lines in manifests.items():
        Path(name).write_text("\n".join(lines) + "\n")
    rj.prepare("images", "packed")


def write_models():
    """Trains a weak model `old` and a strong model `new`, so that the quality gate passes."""
    for name, total_steps, dimension in [("old", 2, 8), ("new", 200, 12)]:
        overrides = {"data.source": "packed", "total_steps": total_steps, "head.width": dimension}
        overrides |= {"batch_size": 32, "precision": "float32", "augment.warp": 0}
        compat_jax.train(rj.load_config("compat_small", scenarios.TINY_VIT | overrides), name)
        rj.export_timm(name, f"{name}-timm")
    rj.export_onnx("new", "new.onnx")
    rj.embed_to_file("images", "old", "old.parquet", precision="float32")


def write_galleries():
    item_count = _CLASS_COUNT * _IMAGES_PER_CLASS
    fields = {"brand": ["acme", "zeta"] * (item_count // 2), "price": list(range(item_count))}
    gallery = rj.index(
        "images", "gallery", "old", fields=fields, method="faiss", precision="float32"
    )
    upload = Path("images/2/02.png").read_bytes()
    gallery.add(upload, id="upload", label="2", precision="float32")
    gallery.delete(["2/02.png", "7/30.png"])

    rj.copy("gallery", "before-switch").reindex("exact")
    flags = ["--gallery=before-switch", "--new=new", "--precision=float32", "--max-rate=16"]
    with subprocess.Popen([sys.executable, "-m", "compat_jax.refresh", "run", *flags]) as process:
        while process.poll() is None:
            if compat_jax.refresh_status("before-switch").get("refreshed", 0) >= 32:
                process.kill()
            time.sleep(0.1)
    assert not compat_jax.refresh_status("before-switch")["switched"]

    rj.copy("gallery", "after-switch")
    status = compat_jax.run_refresh("after-switch", "new", max_items=0, precision="float32")
    assert status["switched"]
    assert status["waiting"]


def write_postgres_dump(url):
    """Dumps the gallery `after-switch` as plain SQL statements that PostgreSQL 15 accepts."""
    rj.copy("after-switch", f"{url}#after_switch")
    flags = ["--schema=after_switch", "--no-owner", "--rows-per-insert=1000"]
    dump = subprocess.check_output(["pg_dump", *flags, url], text=True)
    dump = re.sub(r"(?m)^(\\|--|SET transaction_timeout).*\n", "", dump)
    # Version 18 names NOT NULL constraints.
    Path("after-switch.sql").write_text(re.sub(r"CONSTRAINT \w+ NOT NULL", "NOT NULL", dump))


def write_interrupted_runs():
    for name in scenarios.TRAINING_RUNS:
        scenarios.run_training(name)
    unused_outputs = [*Path().rglob("tensorboard"), *Path().rglob("samples.jpg")]
    for path in [*unused_outputs, *map(Path, _LATER_OUTPUTS)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def record_results(directory):
    """Runs each scenario on a copy. The paths that the artifacts recorded no longer exist then."""
    results = {}
    for name, run_scenario in scenarios.SCENARIOS.items():
        copy = shutil.copytree(directory, directory.with_name(name))
        with contextlib.chdir(copy):
            results[name] = run_scenario()
    (directory / "expected.json").write_text(json.dumps(results))


def main(work_directory, archive_path, postgres_url):
    directory = Path(work_directory, "project")
    directory.mkdir(parents=True)
    with contextlib.chdir(directory):
        write_images()
        write_models()
        write_galleries()
        write_postgres_dump(postgres_url)
        write_interrupted_runs()
    directory = directory.rename(directory.with_name("moved"))
    record_results(directory)
    with tarfile.open(archive_path, "w:xz") as archive:
        archive.add(directory, ".")


if __name__ == "__main__":
    main(*sys.argv[1:])
