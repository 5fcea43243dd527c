"""The server across a change of encoder, and the `serve` command."""

import shutil
import threading

import pytest
from fastapi.testclient import TestClient

import compat_jax
import retrieval_jax as rj
from retrieval_jax.gallery import encoder_cache
from tests.examples import (
    encode_image,
    make_clustered_vectors,
    make_embeddings,
    make_test_image,
    wait_until,
)
from tests.legacy_galleries import downgrade_to_version_3
from tests.retrieval_jax.serving.process import start_server

VECTOR = {"vector": [1] * 16}


def make_client(gallery):
    app = compat_jax.make_app(gallery, token="sesame")
    return TestClient(app, headers={"Authorization": "Bearer sesame"})


@pytest.fixture
def new_model(trained_workdir):
    """Another encoder of the same dimension."""
    return rj.multi_scale(rj.load_encoder(trained_workdir), [1, 2])


@pytest.mark.parametrize("ending", ["finish", "rollback", "finish by an earlier release"])
def test_a_vector_needs_its_encoder_after_a_refresh_to_the_same_dimension(
    shapes_directory, trained_workdir, new_model, tmp_path, ending
):
    gallery = rj.index(shapes_directory, tmp_path / "g", trained_workdir)
    assert make_client(tmp_path / "g").post("/search", json=VECTOR).status_code == 200
    compat_jax.run_refresh(tmp_path / "g", new_model, force=True)
    (compat_jax.rollback if ending == "rollback" else compat_jax.finish)(tmp_path / "g")
    if ending == "finish by an earlier release":
        downgrade_to_version_3(tmp_path / "g")
    client = make_client(tmp_path / "g")
    for response in (client.post("/search", json=VECTOR), client.put("/items/v", json=VECTOR)):
        assert (response.status_code, "say which" in response.text) == (400, True)
    named_vector = VECTOR | {"encoder": gallery.encoder.fingerprint}
    assert client.put("/items/v", json=named_vector).status_code == 200


def test_a_vector_needs_its_encoder_once_the_gallery_is_indexed_with_another(tmp_path):
    rj.index(make_embeddings(make_clustered_vectors(5, 16), encoder="first"), tmp_path / "g")
    client = make_client(tmp_path / "g")
    shutil.rmtree(tmp_path / "g")
    rj.index(make_embeddings(make_clustered_vectors(5, 16), encoder="second"), tmp_path / "g")
    assert "say which" in client.post("/search", json=VECTOR).text
    assert client.post("/search", json=VECTOR | {"encoder": "second"}).status_code == 200


def test_no_search_waits_for_the_new_encoder_to_load(
    shapes_directory, trained_workdir, new_model, tmp_path, monkeypatch
):
    class SlowEmbedder(rj.Embedder):
        def __init__(self, *arguments):
            is_loading.set()
            assert may_finish.wait(20)
            super().__init__(*arguments)

    def get_served_encoder():
        return client.post("/search", content=encode_image(make_test_image())).json()["encoder"]

    old_encoder = rj.index(shapes_directory, tmp_path / "g", trained_workdir).encoder.fingerprint
    client = make_client(tmp_path / "g")
    is_loading = threading.Event()
    may_finish = threading.Event()
    monkeypatch.setattr(encoder_cache, "Embedder", SlowEmbedder)
    compat_jax.run_refresh(tmp_path / "g", new_model, force=True)
    assert is_loading.wait(10)  # No request has arrived yet.
    assert get_served_encoder() == old_encoder
    may_finish.set()
    wait_until(lambda: get_served_encoder() == new_model.identity.fingerprint)


def test_a_put_keeps_the_label_and_fields_unless_it_clears_them(
    shapes_directory, trained_workdir, tmp_path
):
    def put_item(query="", **body):
        client.put(f"/items/red/03.png?{query}", **body).raise_for_status()
        return gallery.item("red/03.png")[1:]

    gallery = rj.index(
        shapes_directory, tmp_path / "g", trained_workdir, fields={"price": 5, "brand": "acme"}
    )
    client = make_client(tmp_path / "g")
    image = encode_image(make_test_image())
    assert put_item(content=image) == ("red", {"price": 5, "brand": "acme"})
    assert put_item("label=&field=price=", content=image) == (None, {"brand": "acme"})
    assert put_item(json=VECTOR | {"label": "bag"}) == ("bag", {"brand": "acme"})
    assert put_item(json=VECTOR | {"fields": {"brand": None}}) == ("bag", {})
    assert put_item(json=VECTOR | {"label": None}) == (None, {})


def test_serve_ignores_web_concurrency(tmp_path, monkeypatch):
    rj.index(make_embeddings(make_clustered_vectors(5)), tmp_path / "g")
    monkeypatch.setenv("WEB_CONCURRENCY", "4")
    with start_server(tmp_path / "g") as (_, client):
        assert client.get("/status").json()["items"] == 5
