"""Rewrites a gallery as an earlier release would have stored it."""

import json
import sqlite3
from contextlib import closing

import psycopg

VERSION_4_TABLES = (
    "integer_fields",
    "list_fields",
    "image_files",
    "synced_items",
    "traffic_counts",
    "local_features",
    "verified_pairs",
    "mined_rows",
)


def execute_sql(uri, query, parameters=()):
    """Runs one statement with `?` placeholders in a gallery of either backend."""
    if "://" not in str(uri):
        with closing(sqlite3.connect(f"{uri}/gallery.sqlite")) as connection, connection:
            return connection.execute(query, parameters).fetchall()
    server_url, _, schema = uri.rpartition("#")
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f'SET search_path = "{schema}", public')
        cursor = connection.execute(query.replace("?", "%s"), parameters or None)
        return cursor.fetchall() if cursor.description else []


def read_header(uri):
    ((header_json,),) = execute_sql(uri, "SELECT json FROM header")
    return json.loads(header_json)


def write_header(uri, header):
    execute_sql(uri, "UPDATE header SET json = ?", [json.dumps(header)])


def drop_version_4_tables(uri):
    for table in VERSION_4_TABLES:
        execute_sql(uri, f"DROP TABLE {table}")


def downgrade_to_version_3(uri):
    """Rewrites a gallery, which must not be in a refresh, as the first releases of version 3 did.

    The header then lacks `applies_icc_profile` and `former_encoders`.
    """
    header = read_header(uri)
    assert header["refresh"] is None
    unchanged_keys = (
        *("format", "encoder", "metric", "method", "target_recall", "source", "shard_rows"),
        *("size", "next_row", "last_change", "refresh", "fields"),
    )
    encoders = {
        encoder_id: {"width": each["dimension"], "packed": each["model_spec"], "location": None}
        for encoder_id, each in header["encoders"].items()
    }
    shards = {
        shard: {"size": counts["size"], "edits": counts["edit_count"]}
        for shard, counts in header["shards"].items()
    }
    snapshots = {
        space_name: {shard: _downgrade_snapshot(each) for shard, each in by_shard.items()}
        for space_name, by_shard in header["snapshots"].items()
    }
    changed_values = {
        "version": 3,
        "epoch": header["generation"],
        "encoders": encoders,
        "shards": shards,
        "snapshots": snapshots,
    }
    write_header(uri, {key: header[key] for key in unchanged_keys} | changed_values)
    drop_version_4_tables(uri)


def _downgrade_snapshot(snapshot):
    return {
        "folder": snapshot["name"],
        "change": snapshot["last_change"],
        "edits": snapshot["edit_count"],
        "tuning": snapshot["tuning"],
    }
