"""Galleries of versions 1 to 3 are read unmodified, and migrated by their first write."""

import shutil
import tarfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psycopg
import pytest

import retrieval_jax as rj
from retrieval_jax.gallery.storage.backends import open_database
from tests.examples import make_clustered_vectors, make_embeddings
from tests.legacy_galleries import (
    VERSION_4_TABLES,
    downgrade_to_version_3,
    drop_version_4_tables,
    execute_sql,
    read_header,
    write_header,
)
from tests.postgres import PASSWORD

ITEMS = make_embeddings(make_clustered_vectors(20))
SAMPLES_DIRECTORY = Path(__file__).parents[3] / "release"


def extract_sample(version, directory):
    """Returns the directory of a gallery that the release of `version` wrote during a refresh."""
    with tarfile.open(SAMPLES_DIRECTORY / f"format_{version}.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return directory / "gallery"


def list_tables(uri):
    query = "SELECT name FROM sqlite_master WHERE type = 'table'"
    if "://" in str(uri):
        query = "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema"
    return {name for (name,) in execute_sql(uri, query)}


def commit_empty_write(uri):
    with open_database(uri).begin_write():
        pass


@pytest.fixture
def version_3_url(postgres):
    url = f"{postgres.url}#g{uuid.uuid4().hex}"
    rj.index(ITEMS, url)
    downgrade_to_version_3(url)
    return url


@pytest.fixture(params=["1", "2", "3", "3 in postgres"])
def sample_uri(request, tmp_path):
    directory = extract_sample(request.param[0], tmp_path)
    if not request.param.endswith("postgres"):
        return directory
    url = f"{request.getfixturevalue('postgres').url}#g{uuid.uuid4().hex}"
    rj.copy(directory, url)
    drop_version_4_tables(url)
    write_header(url, read_header(directory))
    return url


def test_reads_and_failed_writes_modify_nothing_and_the_first_write_migrates(sample_uri, tmp_path):
    stored_header = read_header(sample_uri)
    stored_tables = list_tables(sample_uri)
    queries = rj.embed(tmp_path / "embeddings.parquet").select_rows(np.arange(2))
    reader = rj.Gallery(sample_uri)
    expected_matches = reader.search(queries)
    copy = rj.copy(sample_uri, tmp_path / "copy")
    with pytest.raises(rj.UserError, match="nothing was deleted"):
        rj.Gallery(sample_uri).delete("unknown")
    assert read_header(sample_uri) == stored_header
    assert list_tables(sample_uri) == stored_tables
    assert read_header(tmp_path / "copy")["version"] == 4
    assert len(copy) == 264

    commit_empty_write(sample_uri)
    assert read_header(sample_uri)["version"] == 4
    assert list_tables(sample_uri) - {"files", "sqlite_sequence"} == list_tables(tmp_path / "copy")
    assert reader.search(queries) == expected_matches
    best_id = expected_matches[0][0].id
    rj.Gallery(sample_uri).delete(best_id)
    assert best_id not in [match.id for match in reader.search(queries)[0]]


@pytest.mark.parametrize(
    ("version", "metric", "shard_rows", "method"),
    [
        (1, "dot", 524_288, "scann"),
        (2, "dot", 1_048_576, "scann"),
        (3, "cosine", 1_048_576, "faiss"),
    ],
)
def test_each_version_migrates_to_these_values(tmp_path, version, metric, shard_rows, method):
    directory = extract_sample(version, tmp_path)
    stored_header = read_header(directory)
    encoder_id = stored_header["encoder"]
    stored_snapshot = stored_header["snapshots"][encoder_id]["0"]
    commit_empty_write(directory)
    header = read_header(directory)
    assert header["generation"] == str(stored_header["epoch"])
    assert header["metric"] == metric
    assert header["shard_rows"] == shard_rows
    assert header["shards"]["0"]["size"] == 264
    assert header["former_encoders"] == {}
    assert header["encoders"][encoder_id]["dimension"] == 8
    assert header["encoders"][encoder_id]["applies_icc_profile"] is False
    snapshot = header["snapshots"][encoder_id]["0"]
    assert snapshot["name"] == stored_snapshot["folder"]
    assert snapshot["tuning"] == stored_snapshot["tuning"] | {"method": method}


@pytest.mark.parametrize(
    ("stored_value", "has_refreshed", "expected"),
    [
        ({}, False, {}),
        ({}, True, {"unknown": None}),
        ({"former_encoders": None}, True, {"unknown": None}),
        ({"former_encoders": {}}, True, {}),
        ({"former_encoders": {"older": 16}}, False, {"older": 16}),
    ],
)
def test_version_3_keeps_its_optional_keys_and_infers_missing_former_encoders(
    tmp_path, stored_value, has_refreshed, expected
):
    rj.index(ITEMS, uri := tmp_path / "g")
    downgrade_to_version_3(uri)
    header = read_header(uri) | stored_value
    header["encoders"]["ours"]["applies_icc_profile"] = True
    write_header(uri, header)
    if has_refreshed:
        execute_sql(uri, "INSERT INTO changes VALUES (0, 'ours', 0)")
    assert open_database(uri).read_state().former_encoders == expected
    commit_empty_write(uri)
    assert read_header(uri)["former_encoders"] == expected
    assert read_header(uri)["encoders"]["ours"]["applies_icc_profile"] is True


def test_an_unknown_key_in_an_earlier_version_is_rejected(tmp_path):
    directory = extract_sample(3, tmp_path)
    write_header(directory, read_header(directory) | {"extra": 1})
    with pytest.raises(rj.UserError, match="the key extra is unknown"):
        rj.Gallery(directory)


def test_migrating_version_2_stores_an_encoder_that_is_still_at_its_path(tmp_path, caplog):
    directory = extract_sample(2, tmp_path)
    header = read_header(directory)
    old_id = header["encoder"]
    new_id = header["refresh"]["encoder"]
    header["encoders"][old_id]["location"] = str(tmp_path / "old")
    header["encoders"][new_id]["location"] = str(tmp_path / "missing")
    write_header(directory, header)
    commit_empty_write(directory)
    shutil.rmtree(tmp_path / "old")
    with open_database(directory).begin_read() as transaction:
        assert transaction.read_encoder(old_id).identity.fingerprint == old_id
        assert transaction.state.encoders[new_id].location == str(tmp_path / "missing")
    assert f"Cannot load encoder {new_id}" in caplog.text


def test_concurrent_writers_migrate_beside_an_open_read_transaction(make_gallery_uri):
    rj.index(ITEMS, uri := make_gallery_uri("g")).delete("0019")
    downgrade_to_version_3(uri)
    writers = [rj.Gallery(uri) for _ in range(3)]
    with open_database(uri).begin_read() as transaction, ThreadPoolExecutor(3) as executor:
        assert len(transaction.read_rows()) == 19
        deletions = [
            executor.submit(writer.delete, item_id)
            for writer, item_id in zip(writers, ITEMS.ids, strict=False)
        ]
        for deletion in deletions:
            deletion.result(timeout=60)
        assert len(transaction.read_rows()) == 19
    assert rj.Gallery(uri).embeddings().ids == ITEMS.ids[3:19]


def test_a_users_open_query_on_the_view_does_not_block_the_migration(postgres, version_3_url):
    schema = version_3_url.rpartition("#")[2]
    with ThreadPoolExecutor(1) as executor, psycopg.connect(postgres.url) as connection:
        connection.execute(f"SELECT * FROM {schema}.gallery")
        executor.submit(commit_empty_write, version_3_url).result(timeout=30)
    assert list_tables(version_3_url) >= set(VERSION_4_TABLES)


def test_a_role_that_cannot_migrate_is_told_and_can_write_afterwards(postgres, version_3_url):
    role = version_3_url.rpartition("#")[2]
    postgres.execute_sql(
        f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; GRANT USAGE ON SCHEMA {role} TO {role}; "
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {role} TO {role}"
    )
    gallery = rj.Gallery(version_3_url.replace("tester", role))
    assert len(gallery) == 20
    with pytest.raises(rj.UserError, match=r"no CREATE privilege.*reindex"):
        gallery.delete("0000")
    rj.Gallery(version_3_url).reindex()
    gallery.delete("0000")
    assert len(gallery) == 19
