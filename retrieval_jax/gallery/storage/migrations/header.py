"""Converts the header of each earlier version to the current one, a version at a time.

These functions spell out every key, so that a change to the dataclasses cannot alter them.
"""

import json
from typing import Any

from retrieval_jax.gallery.storage.connection import Connection
from retrieval_jax.gallery.storage.migrations.refresh import migrate_refresh_header

_VERSION_1_SHARD_ROWS = 2**19

Header = dict[str, Any]


class RefreshDetector:
    """Detects whether one unmigrated gallery has finished a refresh. Threads may share it.

    The query scans the change log, and an unmigrated gallery would run it in every transaction. So
    its result is cached with the header, which changes with every write.
    """

    def __init__(self) -> None:
        self._cache_entry = ("", False)

    def has_finished_refresh(self, header: Header, connection: Connection) -> bool:
        """Searches for a change under the encoder's id, which only a refresh logs."""
        header_json = json.dumps(header)
        cached_header_json, was_refreshed = self._cache_entry
        if header_json != cached_header_json:
            query = "SELECT 1 FROM changes WHERE encoder = ? LIMIT 1"
            was_refreshed = bool(connection.execute(query, [header["encoder"]]).fetchone())
            self._cache_entry = (header_json, was_refreshed)
        return was_refreshed


def migrate_header(
    header: Header, connection: Connection, refresh_detector: RefreshDetector
) -> Header:
    """Returns a header of version 1, 2 or 3 as version 4, with every key. It only reads."""
    stored_version = header["version"]
    if stored_version == 1:
        header = {"shard_rows": _VERSION_1_SHARD_ROWS} | header
    if stored_version <= 2:
        header = _migrate_header_to_version_3(header, connection)
    header = _migrate_header_to_version_4(header, connection, refresh_detector)
    if header["refresh"]:
        header["refresh"] = migrate_refresh_header(header["refresh"], stored_version)
    return header


def _migrate_header_to_version_3(header: Header, connection: Connection) -> Header:
    query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence"
    (last_change,) = connection.execute(query).fetchone()
    encoders = {
        encoder_id: _remove_keys(encoder, "unit_length") | {"packed": None}
        for encoder_id, encoder in header["encoders"].items()
    }
    snapshots = {
        space_name: {
            shard: snapshot | {"edits": 0, "tuning": {"method": "scann"} | snapshot["tuning"]}
            for shard, snapshot in snapshots_by_shard.items()
        }
        for space_name, snapshots_by_shard in header["snapshots"].items()
    }
    # `Version2Transaction` moves the removed values into tables, and counts the shards' items.
    return _remove_keys(header, "broken", "stand_ins") | {
        "version": 3,
        "encoders": encoders,
        "metric": "dot",
        "epoch": str(header["epoch"]),
        "last_change": last_change,
        "shards": {},
        "snapshots": snapshots,
        "fields": {},
    }


def _migrate_header_to_version_4(
    header: Header, connection: Connection, refresh_detector: RefreshDetector
) -> Header:
    # Version 3 gained `applies_icc_profile` and `former_encoders` without a new version number.
    # The releases that did not write the former ignored ICC profiles.
    encoders = {
        encoder_id: {"applies_icc_profile": False}
        | _rename_keys(encoder, width="dimension", packed="model_spec")
        | {"model_name": None, "text_encoder": None}
        for encoder_id, encoder in header["encoders"].items()
    }
    former_encoders = header.get("former_encoders")
    if former_encoders is None:
        was_refreshed = refresh_detector.has_finished_refresh(header, connection)
        former_encoders = {"unknown": None} if was_refreshed else {}
    shards = {
        shard: _rename_keys(counts, edits="edit_count")
        for shard, counts in header["shards"].items()
    }
    snapshots: Header = {
        space_name: {
            shard: _rename_keys(snapshot, folder="name", change="last_change", edits="edit_count")
            | {"parameters": {}}
            for shard, snapshot in snapshots_by_shard.items()
        }
        for space_name, snapshots_by_shard in header["snapshots"].items()
    }
    return _rename_keys(header, epoch="generation") | {
        "version": 4,
        "encoders": encoders,
        "shards": shards,
        "snapshots": snapshots,
        "former_encoders": former_encoders,
        "index_parameters": {},
        "query_preprocessing": None,
        "image_root": None,
        "local_features": None,
        "calibrations": {},
        "sync_sources": {},
    }


def _rename_keys(values: Header, **new_keys: str) -> Header:
    return {new_keys.get(key, key): value for key, value in values.items()}


def _remove_keys(values: Header, *keys: str) -> Header:
    return {key: value for key, value in values.items() if key not in keys}
