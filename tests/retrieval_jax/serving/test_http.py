import logging
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from urllib.parse import urlsplit

import httpx
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import compat_jax
import retrieval_jax as rj
from retrieval_jax.data.readers import in_memory
from retrieval_jax.gallery.storage.backends import open_database
from retrieval_jax.serving.batching import QueryBatcher
from retrieval_jax.serving.uploads import MAX_UPLOAD_BYTES
from tests.examples import encode_image, make_test_image, wait_until

AUTH_HEADERS = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def gallery_directory(shapes_directory, trained_workdir, tmp_path_factory):
    rj.index(
        shapes_directory,
        directory := tmp_path_factory.mktemp("g"),
        trained_workdir,
        fields={"price": range(48)},
    )
    return directory


@pytest.fixture(scope="module")
def client(gallery_directory):
    return TestClient(compat_jax.make_app(gallery_directory))


@pytest.fixture
def image(shapes_directory):
    return (shapes_directory / "red/03.png").read_bytes()


def get_match_ids(response):
    return [match["id"] for match in response.json()["matches"]]


def test_an_image_a_form_a_vector_and_an_id_find_what_python_finds(
    client, gallery_directory, image
):
    gallery = rj.Gallery(gallery_directory)
    url = "/search?k=3&where=price>33&where=label%3Dred"
    nearest = gallery.nearest(image, k=3, where=["price>33", "label=red"])
    vector = nearest.queries.vectors[0].tolist()
    for query in (
        {"content": image},
        {"files": {"image": image}},
        {"json": {"vector": vector}},
        {"json": {"id": "red/03.png"}},
    ):
        assert get_match_ids(response := client.post(url, **query)) == nearest.ids[0].tolist()
    first = {"id": "red/03.png", "label": "red", "score": pytest.approx(1), "fields": {"price": 35}}
    assert response.json()["matches"][0] == first
    assert get_match_ids(client.post("/search?min_score=1.1", content=image)) == []
    assert client.get("/items?where=price<9&offset=7").json()["items"][1]["id"] == "blue/08.png"


def test_an_invalid_request_gets_a_status_code_and_its_cause(client, image):
    for url, query, code, message in [
        ("/search", {"content": image[:80]}, 400, "truncated"),
        ("/search?k=1001", {"content": image}, 422, "1000"),
        ("/search", {"files": {"image": image}, "data": {"top": "3"}}, 422, "top"),
        ("/search", {"content": encode_image(Image.new("1", (700, 100_000)))}, 400, "64,000,000"),
        ("/search?top=3", {"content": image}, 422, "top"),
        ("/search?min_score=nan", {"content": image}, 422, "finite"),
        ("/search?where=size<3", {"content": image}, 400, "no field 'size'"),
        ("/search", {"content": bytes(MAX_UPLOAD_BYTES + 1)}, 413, "32 MiB"),
        ("/search", {"content": b'{"vector": [NaN]}'}, 422, "finite"),
        ("/search", {"content": b'{"vector": '}, 422, "Invalid JSON"),
        ("/search", {"json": {"vector": [1, 2]}}, 400, "16 dimensions"),
        ("/search", {"json": {"id": "a", "k": 3}}, 422, "Extra"),
        ("/search", {"json": {"id": "nobody"}}, 404, "nobody"),
    ]:
        response = client.post(url, **query)
        assert response.status_code == code, response.text
        assert message in response.text
    assert [client.get(f"{path}?x=1").status_code for path in ("/status", "/items/a")] == [422] * 2
    assert [client.get(path).status_code for path in ("/", "/picture?id=red/03.png")] == [404] * 2
    assert client.put("/items/a", content=image, headers=AUTH_HEADERS).status_code == 403


def test_health_metrics_and_a_typed_description_are_served(client, image):
    client.post("/search", content=image)
    assert client.get("/health").json() == {"status": "ok", "database": "reachable"}
    metrics = client.get("/metrics").text
    assert 'retrieval_request_seconds_count{code="200",route="/search"}' in metrics
    assert "retrieval_items 48.0" in metrics
    openapi = client.get("/openapi.json").json()
    assert openapi["components"]["schemas"]["Match"]["properties"]["score"]["type"] == "number"
    assert "image/*" in openapi["paths"]["/items/{id}"]["put"]["requestBody"]["content"]


def test_an_upload_is_kept_through_a_refresh_that_the_server_follows(
    shapes_directory, trained_workdir, make_gallery_uri, monkeypatch
):
    rj.index(shapes_directory, make_gallery_uri("g"), trained_workdir)
    client = TestClient(
        compat_jax.make_app(make_gallery_uri("g"), token="sesame"), headers=AUTH_HEADERS
    )
    upload = encode_image(make_test_image())
    other = encode_image(make_test_image(seed=1))
    assert (
        client.put("/items/a/b", content=upload, headers={"Authorization": "x"}).status_code == 401
    )
    assert client.put("/items/a/b", content=other).status_code == 200
    client.put("/items/a/b?field=sku=007", files={"image": upload}, data={"label": "new"})
    assert client.get("/items/a/b").json() == {
        "id": "a/b",
        "label": "new",
        "fields": {"sku": "007"},
    }
    old = client.post("/search", content=upload).json()["encoder"]

    new = rj.multi_scale(rj.load_encoder(trained_workdir), [1, 2])
    compat_jax.run_refresh(make_gallery_uri("g"), new, force=True)
    new_encoder = new.identity.fingerprint
    wait_until(lambda: client.post("/search", content=upload).json()["encoder"] == new_encoder)
    decode_spy = mock.Mock(wraps=in_memory.decode_image)
    monkeypatch.setattr(in_memory, "decode_image", decode_spy)
    client.put("/items/c", content=other)
    assert (decode_spy.call_count, client.get("/status").json()["refreshed"]) == (1, 50)
    assert "say which" in client.post("/search", json={"vector": [1] * 16}).text
    compat_jax.rollback(make_gallery_uri("g"))
    assert client.post("/search", content=upload).json()["encoder"] == old

    compat_jax.run_refresh(make_gallery_uri("g"), new, force=True)
    assert compat_jax.finish(make_gallery_uri("g")) == {}
    best = client.post("/search", content=upload).json()["matches"][0]
    assert (best["id"], best["score"]) == ("a/b", pytest.approx(1, abs=0.01))
    client.put(
        "/items/v", json={"vector": [1] * 16, "encoder": new_encoder, "fields": {"sku": "1"}}
    )
    assert get_match_ids(client.post("/search?where=sku=1", content=upload)) == ["v"]
    assert [client.delete("/items/a/b").status_code for _ in "12"] == [200, 404]


def test_a_private_server_needs_the_token_and_rejects_cross_site_requests(
    gallery_directory, client, image
):
    private = TestClient(compat_jax.make_app(gallery_directory, token="sesame", private=True))
    paths = ("/status", "/metrics", "/items", "/openapi.json", "/health")
    assert [private.get(path).status_code for path in paths] == [401, 401, 401, 401, 200]
    assert private.get("/items", headers=AUTH_HEADERS).status_code == 200
    for headers, code in [
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "[::1]:80", "Origin": "http://[::1]:80"}, 200),
        ({"Host": "behind.a.proxy.example"}, 200),
    ]:
        assert client.post("/search", content=image, headers=headers).status_code == code, headers
    assert client.get("/items", headers={"Host": "other.example"}).status_code == 403


def test_no_response_contains_a_path(shapes_directory, trained_workdir, tmp_path, image):
    directory = tmp_path / "g"
    rj.index(shapes_directory, directory, trained_workdir)
    client = TestClient(compat_jax.make_app(directory))
    with open_database(directory).begin_write() as transaction:
        transaction.write_approximated_items([(0, "", f"No such file: {tmp_path}/a.png")])
    responses = [client.get("/status")]
    shutil.rmtree(directory)
    responses += [client.get("/status"), client.post("/search", content=image)]
    assert [response.status_code for response in responses] == [200, 503, 503]
    assert not any(str(tmp_path) in response.text for response in responses)


def test_pending_queries_are_batched_and_excess_requests_get_503(
    run_server, gallery_directory, shapes_directory, monkeypatch
):
    monkeypatch.setattr("retrieval_jax.serving.middleware.MAX_CONCURRENT_REQUESTS", 6)
    sizes = []
    may_search = threading.Event()
    search_batch = QueryBatcher._search_batch
    names = [f"green/0{n}.png" for n in range(6)]
    with (
        run_server(gallery_directory) as url,
        ThreadPoolExecutor(6) as threads,
        httpx.Client(timeout=120) as http_client,
    ):

        def search_when_released(self, queries, requests):
            sizes.append(len(queries))
            may_search.wait(60)
            return search_batch(self, queries, requests)

        def post_query(n):
            where = "size<1" if n == 5 else f"price={16 + n}"
            return http_client.post(
                f"{url}/search?where={where}",
                content=(shapes_directory / names[n]).read_bytes(),
            )

        monkeypatch.setattr(QueryBatcher, "_search_batch", search_when_released)
        futures = [threads.submit(post_query, n) for n in range(6)]
        while "requests_in_progress 6" not in http_client.get(f"{url}/metrics").text:
            assert not any(each.done() for each in futures)
            time.sleep(0.01)
        rejected = post_query(0)
        time.sleep(0.2)
        may_search.set()
        *valid_responses, invalid_response = (each.result() for each in futures)
    assert (rejected.status_code, rejected.headers["Retry-After"]) == (503, "1")
    assert ([get_match_ids(each) for each in valid_responses], invalid_response.status_code) == (
        [[n] for n in names[:5]],
        400,
    )
    assert [each.json()["matches"][0]["score"] for each in valid_responses] == pytest.approx(
        [1] * 5, abs=1e-4
    )
    assert sum(sizes) == 6
    assert len(sizes) <= 2


def test_an_idle_upload_times_out_and_a_disconnect_logs_nothing(
    run_server, gallery_directory, monkeypatch, caplog
):
    monkeypatch.setattr("retrieval_jax.serving.uploads.IDLE_TIMEOUT_SECONDS", 0.2)
    start = b"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\nabc"
    with run_server(gallery_directory) as url:
        for waits in (False, True):
            with socket.create_connection(("127.0.0.1", urlsplit(url).port), 30) as client:
                client.sendall(start)
                assert not waits or client.makefile("rb").read().startswith(b"HTTP/1.1 408")
    assert [entry for entry in caplog.records if entry.levelno >= logging.WARNING] == []
