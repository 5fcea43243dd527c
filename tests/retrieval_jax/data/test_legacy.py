"""A workdir and a gallery from a release that read every directory as `literal:` does."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import compat_jax
import retrieval_jax as rj
from tests.retrieval_jax.data.write_legacy_run import make_config


def test_a_legacy_run_resumes_and_a_legacy_gallery_refreshes(tmp_path, monkeypatch):
    """The source has 36 images in split and class directories, and 2 thumbnails in `@eaDir`."""
    with tarfile.open(Path(__file__).with_name("legacy_run.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("gallery/gallery.sqlite")) as connection, connection:
        connection.execute(
            "UPDATE header SET json = json_set(json, '$.source', ?)", [f"{tmp_path}/photos"]
        )

    compat_jax.train(make_config(old_model="old"), "new")
    assert rj.read_metrics("new")[-1]["step"] == 4

    metrics = rj.evaluate("gallery", "photos", "old")
    assert metrics["gallery_size"] == 38
    assert metrics["queries_scored"] == 36
    rj.Gallery("gallery", ["old"]).add("photos/val/red/00.png", label="red")
    assert rj.evaluate("gallery", "photos")["queries_scored"] == 36

    status = compat_jax.run_refresh("gallery", "new", old="old", force=True)
    assert status["refreshed"] == 39
    assert compat_jax.finish("gallery") == {}
    rj.Gallery("gallery").add("photos")
    assert {"red", "green", "blue"} < set(rj.Gallery("gallery").embeddings().labels)
