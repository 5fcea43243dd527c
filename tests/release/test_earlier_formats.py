"""Artifacts from before release 0.2.0 still open.

format_N.tar.gz has a sample of each stored format from when galleries were at version N. Its
gallery is in a refresh that has no stored plan. These archives are never written again.
"""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import compat_jax
import retrieval_jax as rj
from compat_jax.linear_adapter import read_linear_adapter
from retrieval_jax.base import formats
from retrieval_jax.base.paths import read_json

ITEM_COUNT = 264
# The config of the run `old`, as overrides of compat_small.
OLD_RUN_OVERRIDES = {
    "data.source": "packed",
    "batch_size": 32,
    "total_steps": 4,
    "checkpoint_every_steps": 2,
    "precision": "float32",
    "augment.warp": 0.0,
    "compat.from_old": False,
    "head.width": 8,
    "model.name": "vit_small",
    "model.image_size": 8,
    "model.patch_size": 4,
    "model.width": 8,
    "model.depth": 1,
    "model.heads": 2,
}
READERS = {
    "BRIDGE": lambda: read_linear_adapter(rj.load_encoder("old").identity, rj.load_encoder("new")),
    "CHECKPOINT": lambda: rj.load_encoder("old/stages/1_all/checkpoints/4"),
    "EMBEDDINGS": lambda: rj.embed("embeddings.parquet"),
    "GALLERY": lambda: rj.Gallery("gallery"),
    "ONNX": lambda: rj.load_encoder("old.onnx"),
    "PACKED": lambda: rj.open_source("packed"),
    "RESULTS": lambda: read_json(Path("results.json"), formats.RESULTS),
    "TIMM": lambda: rj.load_encoder("timm"),
    "WORKDIR": lambda: rj.report("old", "report.html"),
}


@pytest.fixture(autouse=True, params=[1, 2, 3])
def gallery_version(request, tmp_path, monkeypatch):
    """Extracts that version's archive into the current directory."""
    with tarfile.open(Path(__file__).with_name(f"format_{request.param}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return request.param


def read_gallery_header():
    with closing(sqlite3.connect("gallery/gallery.sqlite")) as connection:
        (header,) = connection.execute("SELECT json FROM header").fetchone()
    return json.loads(header)


def test_stored_models_and_images_give_the_stored_embeddings_and_results():
    stored = rj.embed("embeddings.parquet")
    for model in ("old", "timm"):
        actual = rj.embed("packed", model, precision="float32")
        assert actual.ids == stored.ids
        assert actual.labels == stored.labels
        assert actual.encoder == stored.encoder
        np.testing.assert_allclose(actual.vectors, stored.vectors, atol=1e-4)
    expected_map = READERS["RESULTS"]()["map@100"]
    assert rj.evaluate(stored, stored)["map@100"] == pytest.approx(expected_map, abs=1e-3)


def test_stored_run_resumes_with_the_stored_loss():
    expected_loss = rj.read_metrics("old")[-1]["loss"]
    shutil.rmtree("old/stages/1_all/checkpoints/4")
    compat_jax.train(rj.load_config("compat_small", OLD_RUN_OVERRIDES), "old")
    losses = [row["loss"] for row in rj.read_metrics("old")[-2:]]
    assert np.mean(losses) == pytest.approx(expected_loss, rel=1e-3)


def test_stored_gallery_is_unchanged_by_reads_and_migrated_by_its_first_write(gallery_version):
    stored = rj.embed("embeddings.parquet")
    original_header = read_gallery_header()
    gallery = rj.Gallery("gallery")
    expected_ids = gallery.nearest(stored, k=ITEM_COUNT).ids
    np.testing.assert_array_equal(gallery.embeddings().vectors, stored.vectors)
    with pytest.raises(rj.UserError, match="nothing was deleted"):
        gallery.delete("unknown")
    assert read_gallery_header() == original_header

    with gallery._database.begin_write():  # An empty transaction leaves the index unchanged.
        pass
    assert read_gallery_header()["version"] == formats.GALLERY.version
    for reader in (gallery, rj.Gallery("gallery")):
        np.testing.assert_array_equal(reader.nearest(stored, k=ITEM_COUNT).ids, expected_ids)

    gallery.delete(stored.ids[0])
    compat_jax.rollback("gallery")
    np.testing.assert_array_equal(gallery.embeddings().vectors, stored.vectors[1:])
    header = read_gallery_header()
    assert header["shard_rows"] == (524_288 if gallery_version == 1 else 1_048_576)
    assert header["metric"] == ("dot" if gallery_version < 3 else "cosine")


# The marked case runs this test again in the environment that has ScaNN.
@pytest.mark.parametrize("_", ["any index", pytest.param("scann", marks=pytest.mark.scann)])
def test_stored_refresh_is_searchable_and_finishes(_):
    assert READERS["BRIDGE"]().dimensions == (8, 8)
    assert compat_jax.refresh_status("gallery")["refreshed"] == 10
    matches = rj.Gallery("gallery").search("embeddings.parquet", k=ITEM_COUNT)[0]
    assert sorted(match.id for match in matches) == rj.embed("embeddings.parquet").ids
    compat_jax.run_refresh("gallery", "new", "packed", old="old")
    compat_jax.finish("gallery")
    vectors = rj.Gallery("gallery").embeddings().vectors
    np.testing.assert_allclose(vectors, rj.embed("packed", "new").vectors, atol=0.05)
    shutil.rmtree("new")
    assert rj.evaluate("gallery", "packed")["queries_in_gallery"] == ITEM_COUNT


def test_every_reader_rejects_a_newer_version(monkeypatch):
    format_names = [name for name, value in vars(formats).items() if type(value) is formats.Format]
    assert set(format_names) == READERS.keys()
    rj.export_onnx("old", "old.onnx")
    for name in format_names:
        with monkeypatch.context() as patch:
            patch.setitem(vars(getattr(formats, name)), "version", 0)
            with pytest.raises(rj.UserError, match=f"{name.lower()}.* upgrade retrieval-jax"):
                READERS[name]()
