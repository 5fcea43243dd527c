"""The names that a gallery stores. Changing any expected value here needs a migration."""

import re

import filelock
import psycopg
import pytest

import compat_jax
import retrieval_jax as rj
from retrieval_jax.gallery.storage.backends import create_database, open_database
from tests.examples import make_clustered_vectors, make_embeddings
from tests.legacy_galleries import execute_sql, read_header, write_header

ITEMS = make_embeddings(make_clustered_vectors(256))
COLUMNS = {
    "arrays": "owner name npy",
    "changes": "row encoder number",
    "digests": "row encoder digest",
    "fields": "row name text number",
    "free_rows": "row",
    "header": "json",
    "image_files": "row path record_index size modified_ns",
    "integer_fields": "row name value",
    "items": "row id label",
    "left_out": "id reason",
    "list_fields": "row name ordinal value",
    "local_features": "row features",
    "mined_rows": "row encoder",
    "origins": "row source",
    "queue": "place row fault",
    "stand_ins": "row fault",
    "synced_items": "source id digest size modified_ns label fields_json",
    "traffic_counts": "row hit_count",
    "uploads": "row image",
    "vectors": "row encoder vector",
    "verified_pairs": "row other_row inlier_count transform mined_by",
}
INDEXES = {"faults", "latest", "verified_pairs_by_other_row"}


@pytest.fixture(scope="module")
def indexed_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored_names") / "gallery"
    rj.index(ITEMS, directory, method="faiss", fields={"brand": "acme", "price": 1})
    return directory


def test_the_header_has_exactly_these_keys(indexed_directory):
    header = read_header(indexed_directory)
    snapshot = header["snapshots"]["ours"]["0"]
    expected_snapshot = {
        "name": snapshot["name"],
        "last_change": 0,
        "edit_count": 0,
        "tuning": {
            "leaves": 16,
            "leaves_to_search": 16,
            "candidates": snapshot["tuning"]["candidates"],
            "recall": snapshot["tuning"]["recall"],
            "method": "faiss",
        },
        "parameters": {},
    }
    expected_encoder = {
        "dimension": 32,
        "model_spec": None,
        "location": None,
        "applies_icc_profile": True,
        "model_name": None,
        "text_encoder": None,
    }
    assert header == {
        "format": "retrieval_jax.gallery",
        "version": 4,
        "encoder": "ours",
        "encoders": {"ours": expected_encoder},
        "metric": "cosine",
        "method": "faiss",
        "target_recall": 0.95,
        "source": None,
        "shard_rows": 1_048_576,
        "generation": header["generation"],
        "size": 256,
        "next_row": 256,
        "last_change": 0,
        "shards": {"0": {"size": 256, "edit_count": 0}},
        "snapshots": {"ours": {"0": expected_snapshot}},
        "refresh": None,
        "fields": {"brand": "text", "price": "number"},
        "former_encoders": {},
        "index_parameters": {},
        "query_preprocessing": None,
        "image_root": None,
        "local_features": None,
        "calibrations": {},
        "sync_sources": {},
    }
    snapshot_directory = indexed_directory / "faiss" / snapshot["name"]
    assert {path.name for path in snapshot_directory.iterdir()} == {"index.faiss", "rows.npy"}


@pytest.mark.parametrize(
    "path", ["", "encoders.ours.", "shards.0.", "snapshots.ours.0.", "snapshots.ours.0.tuning."]
)
def test_a_missing_or_unknown_header_key_is_rejected(indexed_directory, tmp_path, path):
    rj.copy(indexed_directory, uri := tmp_path / "gallery")
    header = read_header(uri)
    section = header
    for key in path.split(".")[:-1]:
        section = section[key]

    for key in section.keys() - {"format"}:
        value = section.pop(key)
        write_header(uri, header)
        with pytest.raises(rj.UserError, match=re.escape(f"the key {path}{key} is missing")):
            open_database(uri)
        section[key] = value
    section["extra"] = 1
    write_header(uri, header)
    with pytest.raises(rj.UserError, match=re.escape(f"the key {path}extra is unknown")):
        open_database(uri)


def test_a_field_type_that_this_release_cannot_read_is_rejected(indexed_directory, tmp_path):
    rj.copy(indexed_directory, uri := tmp_path / "gallery")
    write_header(uri, read_header(uri) | {"fields": {"tags": "text_list"}})
    with pytest.raises(rj.UserError, match=r"the key fields\.tags is invalid"):
        open_database(uri)


def test_sqlite_has_exactly_these_tables_columns_and_indexes(indexed_directory):
    query = (
        "SELECT t.name, group_concat(c.name, ' ') FROM sqlite_master t, "
        "pragma_table_info(t.name) c WHERE t.type = 'table' GROUP BY 1"
    )
    assert dict(execute_sql(indexed_directory, query)) == COLUMNS
    query = "SELECT name FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL"
    assert {name for (name,) in execute_sql(indexed_directory, query)} == INDEXES


def test_postgres_has_exactly_these_tables_columns_and_indexes(postgres, indexed_directory):
    rj.copy(indexed_directory, url := f"{postgres.url}#stored_names")
    query = (
        "SELECT table_name::text, string_agg(column_name, ' ' ORDER BY ordinal_position) "
        "FROM information_schema.columns WHERE table_schema = 'stored_names' GROUP BY 1"
    )
    assert dict(execute_sql(url, query)) == COLUMNS | {
        "files": "snapshot name part data",
        "gallery": "id label embedding brand price",
    }
    query = (
        "SELECT indexname::text FROM pg_indexes "
        "WHERE schemaname = 'stored_names' AND indexdef !~ 'UNIQUE'"
    )
    assert {name for (name,) in execute_sql(url, query)} == INDEXES


def test_a_refresh_uses_these_array_owners_and_lock_files(
    shapes_directory, trained_workdir, tmp_path, monkeypatch
):
    lock_names = set()
    acquire = filelock.FileLock.acquire

    def record_lock_name(lock, *args, **kwargs):
        if str(lock.lock_file).startswith(f"{directory}/"):
            lock_names.add(str(lock.lock_file).removeprefix(f"{directory}/"))
        return acquire(lock, *args, **kwargs)

    directory = tmp_path / "gallery"
    old_model = rj.load_encoder(trained_workdir)
    new_model = rj.multi_scale(old_model, [1, 2])
    rj.index(shapes_directory, directory, old_model)
    monkeypatch.setattr(filelock.FileLock, "acquire", record_lock_name)
    compat_jax.run_refresh(directory, new_model, strategy="bridge", force=True)
    owners = {owner for (owner,) in execute_sql(directory, "SELECT DISTINCT owner FROM arrays")}
    encoder_ids = {old_model.identity.fingerprint, new_model.identity.fingerprint}
    assert owners == {"bridge", "course"} | encoder_ids
    assert lock_names == {
        ".index.lock",
        ".log.lock",
        ".queue.lock",
        ".refresh.lock",
        ".review.lock",
        ".start.lock",
    }


def test_postgres_advisory_locks_have_these_keys(postgres):
    def is_locked(key):
        with psycopg.connect(postgres.url) as connection:
            query = "SELECT NOT pg_try_advisory_xact_lock(hashtextextended(%s, 0))"
            return connection.execute(query, [key]).fetchone()[0]

    with create_database(url := f"{postgres.url}#lock_keys") as database:
        assert is_locked("lock_keys (our draft) draft")
    assert not is_locked("lock_keys queue 32")
    with type(database)(url).acquire_lock("queue 32"):
        assert is_locked("lock_keys queue 32")
