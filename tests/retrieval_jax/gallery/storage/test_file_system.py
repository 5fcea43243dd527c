"""A SQLite gallery inside its source, on a read-only mount, on a full disk, and after a kill."""

import gc
import os
import shutil
import subprocess
import sys

import pytest

import retrieval_jax as rj
from retrieval_jax.gallery.storage.backends import open_database
from tests.examples import make_clustered_vectors, make_embeddings, run_python, start_python
from tests.legacy_galleries import downgrade_to_version_3

ITEMS = make_embeddings(make_clustered_vectors(20))
COUNT_ROWS = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
print(*connection.execute("SELECT count(*) FROM items").fetchone())
connection.close()
"""
# It runs in a mount namespace of its own, so its mounts end with it.
USE_UNWRITABLE_GALLERY = """
import contextlib, os, shutil, subprocess, sys
import retrieval_jax as rj
os.chdir(sys.argv[1])

def run_mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)

def try_delete(gallery, item_id):
    with contextlib.suppress(rj.UserError):
        gallery.delete(item_id)
    return len(gallery)

run_mount("-t", "tmpfs", "-o", "size=24m", "tmpfs", "disk")
for name in ("closed", "killed", "version_3"):
    shutil.copytree(name, f"disk/{name}")
run_mount("--bind", "-o", "ro", "disk", "read_only")
for name in ("closed", "killed", "version_3"):
    print("read-only", name, len(rj.copy(f"read_only/{name}", f"read_only_{name}")))
print("rejected", try_delete(rj.Gallery("read_only/version_3"), "0005"))
reader = rj.Gallery("read_only/closed")
print("rejected", try_delete(reader, "0005"))
program = "import os, sqlite3; c = sqlite3.connect('disk/closed/gallery.sqlite');"
program += "c.execute('UPDATE items SET label = 7'); c.commit(); c.close()"
subprocess.run([sys.executable, "-c", program], check=True)
print("followed", reader.item("0005").label)

for name in ("closed", "killed"):
    shutil.copytree(name, f"disk/full_{name}", ignore=shutil.ignore_patterns("*-shm"))
with contextlib.suppress(OSError), open("disk/filler", "wb") as filler:
    filler.write(bytes(2**25))
galleries = {name: rj.Gallery(f"disk/full_{name}") for name in ("closed", "killed")}
for name, gallery in galleries.items():
    copy = rj.copy(f"disk/full_{name}", f"full_{name}")
    print("full", name, len(copy), try_delete(gallery, "0005"))
os.remove("disk/filler")
for name, gallery in galleries.items():
    print("freed", name, try_delete(gallery, "0005"))
"""


def test_listing_a_source_that_contains_the_open_gallery_loses_no_write(
    shapes_directory, trained_workdir, tmp_path
):
    images = shutil.copytree(shapes_directory / "red", tmp_path / "images")
    gallery = rj.index(images, images / "gallery", trained_workdir)
    for _ in range(2):  # The first call creates the write-ahead log, and the second lists it.
        gallery.add(images)
    (images / "list.csv").write_text("path\ngallery/gallery.sqlite\n00.png\n")
    gallery.add(images / "list.csv")
    database_file = images / "gallery/gallery.sqlite"
    run_python("-c", COUNT_ROWS, database_file)  # Without our locks, this deletes the log.
    gallery.add((images / "00.png").read_bytes(), id="new")
    assert run_python("-c", COUNT_ROWS, database_file) == "17\n"


def test_a_source_excludes_galleries_workdirs_and_packed_data(
    shapes_directory, trained_workdir, tmp_path, caplog
):
    images = shutil.copytree(shapes_directory / "red", tmp_path / "images")
    expected_ids = rj.open_source(images).get_ids()
    shutil.copytree(trained_workdir, images / "runs/pretrained")
    rj.prepare(shapes_directory, images / "packed")
    rj.index(make_embeddings(make_clustered_vectors(300)), images / "gallery", method="faiss")
    caplog.clear()
    assert rj.open_source(images).get_ids() == expected_ids
    assert not caplog.text


def test_a_changed_gallery_opens_on_a_read_only_mount_and_on_a_full_disk(tmp_path):
    unshare = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user cannot create a mount namespace")
    gallery = rj.index(ITEMS, tmp_path / "open")
    gallery.delete("0000")
    # A reader keeps the next change in the write-ahead log.
    with open_database(tmp_path / "open").begin_read():
        gallery.delete("0001")
        subprocess.run(["cp", "-r", tmp_path / "open", tmp_path / "killed"], check=True)
    rj.copy(tmp_path / "open", tmp_path / "closed")
    rj.Gallery(tmp_path / "closed").delete("0002")
    gc.collect()  # Closing the last connection removes the write-ahead log.
    assert not (tmp_path / "closed/gallery.sqlite-wal").exists()
    rj.copy(tmp_path / "open", tmp_path / "version_3")
    downgrade_to_version_3(tmp_path / "version_3")
    for name in ("disk", "read_only"):
        (tmp_path / name).mkdir()
    command = [*unshare, sys.executable, "-c", USE_UNWRITABLE_GALLERY, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "read-only closed 17",
        "read-only killed 18",
        "read-only version_3 18",
        "rejected 18",
        "rejected 17",
        "followed 7",
        "full closed 17 17",
        "full killed 18 18",
        "freed closed 16",
        "freed killed 17",
    ], result.stderr


def test_a_rerun_removes_the_staging_directory_of_a_killed_command_only(tmp_path):
    program = (
        "import pathlib, sys, time; from retrieval_jax.base.paths import write_atomically\n"
        "with write_atomically(pathlib.Path(sys.argv[1])):\n"
        "    print(flush=True); time.sleep(60)"
    )
    with start_python("-c", program, tmp_path / "g") as process:
        process.stdout.readline()
        (staging_directory,) = tmp_path.glob(".partial-*")
        ITEMS.save(tmp_path / "items.parquet")
        assert staging_directory.exists()
        process.kill()
    rj.index(ITEMS, tmp_path / "g")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g", "items.parquet"]


def test_a_staging_directory_without_a_lock_is_removed_only_by_a_rerun(tmp_path):
    for path in (".partial-a1b2c3d4/items.parquet", ".partial-download/movie.bin"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).touch()
    ITEMS.save(tmp_path / "items.parquet")
    assert sorted(os.listdir(tmp_path)) == [".partial-download", "items.parquet"]
