"""Behavior that is specific to PostgreSQL. Other test files run on both backends."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
import pytest
from fastapi.testclient import TestClient

import compat_jax
import retrieval_jax as rj
from retrieval_jax.cli.main import main
from retrieval_jax.gallery import refresh
from retrieval_jax.gallery.storage.backends import open_database
from retrieval_jax.gallery.storage.fields import FieldColumns
from retrieval_jax.search.score_fusion import ScoreFusion
from tests.examples import make_clustered_vectors, make_embeddings, wait_until
from tests.postgres import PASSWORD

ITEMS = make_embeddings(make_clustered_vectors(300), labels="abc" * 100)


@pytest.fixture
def schema():
    return f"g{uuid.uuid4().hex}"


@pytest.fixture
def url(postgres, schema):
    return f"{postgres.url}#{schema}"


def backfill_embeddings(uri, new_items):
    """Starts a refresh, switches to it, and stores `new_items` for the first rows."""
    database = open_database(uri)
    rows = np.arange(len(new_items))
    refresh.begin_refresh(database, new_items, None, "direct", "random", rows, {})
    refresh.activate_fusion(database, database.read_state(), ScoreFusion("direct"), 0)
    rows_by_id = dict(zip(new_items.ids, rows.tolist(), strict=True))
    space_name = database.read_state().served_space_name
    refresh.store_embeddings(database, space_name, rows_by_id, new_items, {})


def test_the_view_has_one_encoders_vectors_and_can_use_an_index(postgres, url, schema):
    def read_item_from_view():
        query = f"SELECT *, embedding::text FROM {schema}.gallery WHERE id = '0007'"
        item_id, label, _, *field_values, vector_text = postgres.execute_sql(query)[0]
        vector = np.array(json.loads(vector_text), np.float32)
        return [item_id, label, *field_values], vector.tolist()

    gallery = rj.index(ITEMS, url, fields={"price": range(300), 'odd "name"; --': "007"})
    new_items = make_embeddings(make_clustered_vectors(300, seed=1), encoder="new")
    backfill_embeddings(url, new_items)
    assert read_item_from_view() == (["0007", "b", 7, "007"], ITEMS.vectors[7].tolist())
    compat_jax.finish(url)
    gallery.add(new_items.select_rows(np.array([7])), fields={"price": 1, "color": "red"})
    assert read_item_from_view() == (["0007", "b", 1, "007", "red"], new_items.vectors[7].tolist())

    postgres.execute_sql(
        f"CREATE INDEX by_cosine ON {schema}.vectors USING hnsw "
        f"((vector::vector(32)) vector_cosine_ops) WHERE encoder = 'new'; ANALYZE {schema}.vectors"
    )
    query = f"SELECT id FROM {schema}.gallery ORDER BY embedding::vector(32) <=> %s::vector LIMIT 1"
    parameters = [str(new_items.vectors[9].tolist())]
    assert postgres.execute_sql(query, parameters) == [("0009",)]
    with psycopg.connect(postgres.url, options="-c enable_sort=off") as connection:
        plan = connection.execute(f"EXPLAIN {query}", parameters).fetchall()
    assert "using by_cosine" in str(plan)


def test_a_round_trip_through_postgres_preserves_a_gallery_during_a_refresh(url, tmp_path, method):
    gallery = rj.index(ITEMS, tmp_path / "g", method=method, fields={"n": range(300)})
    gallery.delete("0299")
    new_items = make_embeddings(make_clustered_vectors(100, seed=1), encoder="new")
    backfill_embeddings(tmp_path / "g", new_items)
    main(["copy", f"--gallery={tmp_path}/g", f"--out={url}"])
    rj.copy(url, tmp_path / "round_trip")
    for uri in (url, tmp_path / "round_trip"):
        assert open_database(uri).read_state() == open_database(tmp_path / "g").read_state()
        copy = rj.Gallery(uri)
        np.testing.assert_array_equal(copy.embeddings().vectors, ITEMS.vectors[:299])
        assert copy.search(new_items, where="n>5") == gallery.search(new_items, where="n>5")


def test_a_schema_is_never_overwritten_and_a_failed_index_leaves_none(postgres, url, schema):
    few_items = ITEMS.select_rows(np.arange(5))
    with pytest.raises(rj.UserError, match="256 vectors"):
        rj.index(few_items, url, method="faiss")
    query = "SELECT nspname FROM pg_namespace WHERE nspname LIKE %s"
    assert postgres.execute_sql(query, [f"{schema}%"]) == []
    rj.index(ITEMS, url)
    for existing_url in (url, f"{postgres.url}#public"):
        with pytest.raises(rj.UserError, match="already exists"):
            rj.index(few_items, existing_url)
    with pytest.raises(rj.UserError, match="#NAME"):
        rj.index(ITEMS, f"{url} (our draft)")
    assert len(rj.Gallery(url)) == 300


def test_no_output_contains_the_password_and_pgpassword_works(
    postgres, url, tmp_path, monkeypatch, capsys
):
    ITEMS.save(tmp_path / "v.parquet")
    main(["index", f"--data={tmp_path}/v.parquet", f"--out={url}"])
    main(["reindex", f"--gallery={url}"])
    outputs = list(capsys.readouterr())
    url_without_password = url.replace(f":{PASSWORD}", "")
    invalid_urls = [
        postgres.url,
        f"{url}x",
        url.replace("/postgres#", "/none#"),
        url.replace("tester", "x"),
        url.replace("tester", "me@example"),
        url_without_password.replace("#", f"?password=a@{PASSWORD}&{PASSWORD}#"),
        *(url.replace(PASSWORD, f"{PASSWORD}{character}{PASSWORD}") for character in "%@/#?"),
    ]
    for invalid_url in invalid_urls:
        with pytest.raises(rj.UserError) as error:
            rj.Gallery(invalid_url)
        outputs.append(str(error.value))
    with pytest.raises(SystemExit) as error:
        main(["search", f"--gallery={url}", f"--queries={url}"])
    outputs += [str(error.value), str(open_database(url).read_state())]
    assert PASSWORD not in str(outputs)
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert len(rj.Gallery(url_without_password)) == 300


def test_a_reader_sees_a_slow_write_that_a_later_one_waited_for(postgres, url):
    def write_when_allowed():
        with open_database(url).begin_write() as transaction:
            transaction.upsert_items([first_item], FieldColumns(), origin=None, uploads={})
            write_started.set()
            commit_allowed.wait(60)

    write_started = threading.Event()
    commit_allowed = threading.Event()
    first_item = make_embeddings(make_clustered_vectors(1, seed=1), prefix="1-")
    second_item = make_embeddings(make_clustered_vectors(1, seed=2), prefix="2-")
    reader = rj.index(ITEMS, url)
    with ThreadPoolExecutor(2) as executor:
        first_write = executor.submit(write_when_allowed)
        assert write_started.wait(60)
        second_write = executor.submit(rj.Gallery(url).add, second_item)
        wait_until(lambda: postgres.execute_sql("SELECT pid FROM pg_locks WHERE NOT granted"), 30)
        assert len(reader.search(first_item, k=1000)[0]) == 300
        commit_allowed.set()
        first_write.result()
        second_write.result()
    assert reader.search(first_item)[0][0].id == "1-0000"
    assert reader.search(second_item)[0][0].id == "2-0000"


def test_a_commit_whose_response_is_lost_is_retried_or_reported(url, monkeypatch):
    def commit_and_lose_response(transaction, *exception_info):
        nonlocal responses_to_lose
        query = "SELECT pg_current_xact_id_if_assigned()"
        (transaction_id,) = transaction.connection.execute(query).fetchone()
        exit_transaction(transaction, *exception_info)
        if transaction_id and responses_to_lose:
            responses_to_lose -= 1
            raise psycopg.OperationalError("the connection was lost")

    gallery = rj.index(ITEMS, url)
    exit_transaction = psycopg.Transaction.__exit__
    monkeypatch.setattr(psycopg.Transaction, "__exit__", commit_and_lose_response)
    responses_to_lose = 1
    gallery.delete("0000")
    assert responses_to_lose == 0
    responses_to_lose = 1
    gallery.add(rj.Embeddings(None, None, make_clustered_vectors(1), ITEMS.encoder))
    assert responses_to_lose == 0
    assert len(gallery) == 300
    responses_to_lose = 100
    monkeypatch.setattr("retrieval_jax.gallery.storage.database.RETRY_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(rj.UserError, match="unknown whether the change was stored"):
        gallery.delete("0001")


def test_a_server_keeps_searching_through_a_database_restart(
    postgres, url, shapes_directory, trained_workdir
):
    rj.index(shapes_directory, url, trained_workdir)
    client = TestClient(compat_jax.make_app(url))
    image = (shapes_directory / "red/03.png").read_bytes()
    expected = client.post("/search", content=image).json()
    writer = rj.Gallery(url)
    with ThreadPoolExecutor(1) as executor:
        postgres.simulate_crash()
        try:
            deletion = executor.submit(writer.delete, "red/03.png")
            degraded = {"status": "degraded", "database": "unreachable"}
            wait_until(lambda: client.get("/health").json() == degraded, 15)
            assert client.post("/search", content=image).json() == expected
            assert client.get("/status").json()["items"] == 48
        finally:
            postgres.start_server()
        deletion.result()
    wait_until(lambda: client.get("/health").json()["status"] == "ok")
    assert client.post("/search?k=9", content=image).json()["matches"] == expected["matches"][1:]


def test_workers_share_a_backfill_and_take_over_a_dead_workers_range(
    url, shapes_directory, trained_workdir
):
    def is_only_locked_range_pending():
        assert not any(worker.done() and worker.result() for worker in workers)
        return compat_jax.refresh_status(url).get("waiting") == 16

    gallery = rj.index(shapes_directory, url, trained_workdir)
    new_model = rj.multi_scale(rj.load_encoder(trained_workdir), [1, 2])
    with ThreadPoolExecutor(2) as executor:
        # This lock simulates a worker that hangs, and then dies.
        with open_database(url).acquire_lock("queue 32"):
            workers = [
                executor.submit(compat_jax.run_refresh, url, new_model, force=True, batch_size=4)
                for _ in range(2)
            ]
            wait_until(is_only_locked_range_pending)
            with pytest.raises(rj.UserError, match="Another refresh"):
                compat_jax.finish(url)
        assert [worker.result()["state"] for worker in workers] == ["ready to finish"] * 2
    compat_jax.finish(url)
    expected_vectors = rj.Embedder(new_model).disable_cropping()(shapes_directory).vectors
    np.testing.assert_allclose(gallery.embeddings().vectors, expected_vectors, atol=0.02)
