"""Threads that share a gallery or an embedder, and the state that a search leaves behind."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import retrieval_jax as rj
from retrieval_jax.indexes.faiss import FaissIndex
from tests.examples import make_clustered_vectors, make_embeddings, run_python

ITEMS = make_embeddings(make_clustered_vectors(300, 16))
PRINT_SETTINGS_AFTER_SEARCH = """
import sys
import jax, PIL.Image, retrieval_jax as rj

def read_settings():
    return PIL.Image.MAX_IMAGE_PIXELS, set(jax.config.values.items())

initial_settings = read_settings()
match = rj.Gallery(sys.argv[1]).search(sys.argv[2])[0][0]
print(match.id, read_settings() == initial_settings)
"""


def test_a_search_does_not_wait_for_another_threads_reload(make_gallery_uri, monkeypatch):
    def find_best_id():
        return gallery.search(ITEMS.select_rows(np.arange(1)))[0][0].id

    def load_when_allowed(*args, **kwargs):
        load_started.set()
        load_allowed.wait(60)
        return load_index(*args, **kwargs)

    load_started = threading.Event()
    load_allowed = threading.Event()
    load_index = FaissIndex.from_directory
    gallery = rj.index(ITEMS, make_gallery_uri("g"), method="faiss")
    find_best_id()
    gallery.reindex()
    monkeypatch.setattr(FaissIndex, "from_directory", load_when_allowed)
    with ThreadPoolExecutor(1) as executor:
        reloading_search = executor.submit(find_best_id)
        assert load_started.wait(60)
        assert find_best_id() == "0000"
        assert not reloading_search.done()
        threading.Timer(0.1, load_allowed.set).start()
        gallery.delete("0000")  # A write waits for the reload, so that searches see it.
        assert find_best_id() != "0000"


def test_threads_search_a_gallery_while_they_change_it(make_gallery_uri, method):
    gallery = rj.index(ITEMS, make_gallery_uri("g"), method=method)

    def add_search_and_delete(task_number):
        vectors = make_clustered_vectors(16, 16, seed=task_number + 1)
        items = make_embeddings(vectors, prefix=f"{task_number}-")
        gallery.add(items)
        assert gallery.nearest(items, k=300).ids[:, 0].tolist() == items.ids
        gallery.delete(items.ids)
        (ids,) = gallery.nearest(items.select_rows(np.arange(1)), k=1000).ids
        assert len(set(ids)) == len(ids)
        assert set(ITEMS.ids) <= set(ids)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(add_search_and_delete, range(12)))
    assert gallery.embeddings().ids == ITEMS.ids


@pytest.mark.eight_devices  # On one device, the images need no explicit transfer.
def test_an_embedder_serves_many_threads_and_transfers_its_weights_once(
    shapes_directory, trained_workdir, monkeypatch
):
    def record_transfer(value, *args, **kwargs):
        transferred_values.append(value)
        return device_put(value, *args, **kwargs)

    transferred_values = []
    device_put = jax.device_put
    embedder = rj.Embedder(trained_workdir, "float32")
    expected_vectors = embedder(shapes_directory).vectors
    images = [path.read_bytes() for path in sorted(shapes_directory.glob("*/*.png"))]
    monkeypatch.setattr(jax, "device_put", record_transfer)
    with ThreadPoolExecutor(4) as executor:
        vectors = [embeddings.vectors[0] for embeddings in executor.map(embedder, images)]
    np.testing.assert_allclose(vectors, expected_vectors, atol=1e-5)
    assert {array.dtype.name for array in jax.tree.leaves(transferred_values)} == {"uint8"}


def test_a_search_changes_no_process_wide_setting(shapes_directory, trained_workdir, tmp_path):
    rj.index(shapes_directory, tmp_path / "g", trained_workdir)
    query_path = shapes_directory / "red/03.png"
    output = run_python("-c", PRINT_SETTINGS_AFTER_SEARCH, tmp_path / "g", query_path)
    assert "red/03.png True" in output
