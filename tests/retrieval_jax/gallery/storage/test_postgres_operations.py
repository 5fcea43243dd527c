"""PostgreSQL as it is administered: encodings, roles, failovers, hangs and passwords."""

import hashlib
import signal
import time
import uuid

import pytest
from fastapi.testclient import TestClient

import compat_jax
import retrieval_jax as rj
from retrieval_jax.cli.main import main
from retrieval_jax.gallery.storage import postgres_connections
from retrieval_jax.gallery.storage.backends import create_database, open_database
from tests.examples import make_clustered_vectors, make_embeddings, wait_until
from tests.postgres import PASSWORD, PostgresServer
from tests.retrieval_jax.serving.process import start_server

ITEMS = make_embeddings(make_clustered_vectors(30), labels=["café", "bag", "hat"] * 10)


@pytest.fixture
def schema():
    return f"g{uuid.uuid4().hex}"


@pytest.fixture
def url(postgres, schema):
    """The URL of a gallery of `ITEMS`."""
    url = f"{postgres.url}#{schema}"
    rj.index(ITEMS, url)
    return url


@pytest.fixture(scope="module")
def second_server(postgres):
    with PostgresServer("fsync=off") as server:
        yield server


@pytest.fixture
def short_probe_interval(monkeypatch):
    monkeypatch.setattr(postgres_connections, "_PROBE_INTERVAL_SECONDS", 0.1)


def create_role(postgres, name, attributes=""):
    """Returns the role's URL for the schema of the same name."""
    postgres.execute_sql(f"CREATE ROLE {name} LOGIN {attributes} PASSWORD '{PASSWORD}'")
    return f"{postgres.url.replace('tester', name)}#{name}"


def test_a_sql_ascii_database_returns_strings(postgres, schema):
    postgres.execute_sql(
        f"CREATE DATABASE {schema} ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0"
    )
    gallery = rj.index(ITEMS, f"{postgres.url.removesuffix('postgres')}{schema}#g")
    gallery.delete("0000")
    assert gallery.items("label=café")[0] == ("0003", "café", {})


def test_a_roles_timeouts_abort_no_transaction_and_release_no_lock(postgres, schema, url):
    role_url = create_role(postgres, schema, "SUPERUSER")
    for setting in ("idle_in_transaction_session_timeout", "idle_session_timeout"):
        postgres.execute_sql(f"ALTER ROLE {schema} SET {setting} = '200ms'")
    database = open_database(role_url)
    with (
        create_database(f"{role_url}_staged") as staged_database,
        staged_database.begin_bulk_load(database.read_state()),
        database.acquire_lock("refresh"),
        database.begin_read() as transaction,
    ):
        time.sleep(0.4)
        assert len(transaction.read_rows()) == 30
        with database.acquire_lock("refresh", wait=False) as is_acquired:
            assert not is_acquired
    open_database(f"{role_url}_staged")


def test_a_missing_schema_privilege_is_named(postgres, schema, url):
    with pytest.raises(rj.UserError, match=f"role {schema} has no USAGE privilege"):
        rj.Gallery(create_role(postgres, schema))


def test_an_id_past_the_index_size_limit_gets_422(url):
    client = TestClient(compat_jax.make_app(url, token="t"), headers={"Authorization": "Bearer t"})
    noise = hashlib.shake_128().digest(1000)  # PostgreSQL would compress a repetitive id.
    item_id = "".join(chr(0x20000 + 97 * byte + index) for index, byte in enumerate(noise))
    response = client.put(f"/items/{item_id}", json={"vector": [1] * 32})
    assert response.status_code == 422
    assert "too long" in response.text


def test_a_reader_drops_the_commits_that_a_failover_lost(second_server):
    def read_ids():
        return {item.id for item in reader.items()}

    url = f"{second_server.url}#g"
    reader = rj.index(ITEMS, url)
    with second_server.lose_commits():
        reader.add(make_embeddings(make_clustered_vectors(1), prefix="lost"))
        assert "lost0000" in read_ids()
    rj.Gallery(url).add(make_embeddings(make_clustered_vectors(1), prefix="new"))
    wait_until(lambda: read_ids() == {*ITEMS.ids, "new0000"}, timeout_seconds=10)


def test_a_server_keeps_searching_while_the_database_hangs_and_stops_on_sigterm(postgres, url):
    with start_server(url) as (process, client):
        expected = client.post("/search", json={"id": "0000"}).json()
        with postgres.suspend_processes():
            wait_until(lambda: client.get("/health").json()["status"] == "degraded", 15)
            response = client.post("/search", json={"id": "0000"})
            assert response.json() == expected
            assert response.elapsed.total_seconds() < 2
            assert client.get("/status").json()["items"] == 30
            process.terminate()
            assert process.wait(15) == -signal.SIGTERM


@pytest.mark.usefixtures("short_probe_interval")
def test_a_hung_backend_fails_its_query_and_a_slow_query_does_not(postgres, url):
    database = open_database(url)
    with database.begin_read() as transaction:
        transaction._connection.execute("SELECT pg_sleep(0.8)")
    with (
        pytest.raises(rj.UserError, match="does not respond"),
        database.begin_read() as transaction,
        postgres.suspend_processes(
            transaction._connection.execute("SELECT pg_backend_pid()").fetchone()
        ),
    ):
        transaction.read_rows()
    assert database.read_state().size == 30


@pytest.mark.usefixtures("short_probe_interval", "url")
def test_a_hang_is_detected_when_the_url_lists_a_second_host(postgres, second_server, schema):
    hosts = f"{postgres.port},127.0.0.1:{second_server.port}"
    server_url = postgres.url.replace(str(postgres.port), hosts)
    database = open_database(f"{server_url}?connect_timeout=2#{schema}")
    database.get_version()
    with (
        pytest.raises(rj.UserError, match="does not respond"),
        database.begin_read() as transaction,
        postgres.suspend_processes(),
    ):
        transaction.read_rows()
    wait_until(lambda: database.is_reachable, timeout_seconds=10)  # It reconnects by itself.


@pytest.mark.parametrize(
    "arguments",
    [
        ["{url}"],
        ["reindex", "--gallery=g", "postgresql://me:x {password}@127.0.0.1/shop#g"],
        ["copy", "--gallery=g", "--out=me:{password}@127.0.0.1/shop#g"],
        ["refresh", "status", "--gallery=g", "{url}"],
        ["reindex", "--gallery=g", "--out={url}"],
        ["pretrain", "--config=moco_small", "--gallery={url}"],
        ["export", "--gallery=g", "--out={url}"],
        ["copy", "--gallery=g", "--out=host=127.0.0.1 password={password}"],
        ["copy", "--gallery=g", "--out=host=127.0.0.1 dbname=shop"],
        ["copy", "--gallery=g", "--out=postgresql:/me:{password}@127.0.0.1/shop"],
        ["copy", "--gallery=user=me password='x {password}'", "--out=copy"],
    ],
    ids=" ".join,
)
def test_a_misplaced_password_is_neither_printed_nor_stored(
    arguments, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    rj.index(ITEMS, "g")
    url = f"postgresql://me:{PASSWORD}@127.0.0.1/shop#g"
    with pytest.raises(SystemExit) as error:
        main([argument.format(url=url, password=PASSWORD) for argument in arguments])
    assert PASSWORD not in f"{error.value} {capsys.readouterr()}"
    assert [path.name for path in tmp_path.iterdir()] == ["g"]
