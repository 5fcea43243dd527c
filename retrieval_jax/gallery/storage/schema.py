"""The tables and indexes of a gallery. Their names are stored; docs/formats.md describes them."""

from collections.abc import Iterable
from typing import NamedTuple

from retrieval_jax.gallery.storage.connection import Connection


class Table(NamedTuple):
    """The SQL of a table's columns, and of its primary key, which may be empty."""

    columns: str
    primary_key: str


TABLES = {
    "header": Table("json TEXT NOT NULL", ""),
    # Items and their fields.
    "items": Table("row INTEGER, id TEXT NOT NULL UNIQUE, label TEXT", "row"),
    "free_rows": Table("row INTEGER", "row"),
    "changes": Table("row INTEGER, encoder TEXT, number BIGINT NOT NULL", "row, encoder"),
    "fields": Table("row INTEGER, name TEXT, text TEXT, number DOUBLE PRECISION", "row, name"),
    "integer_fields": Table("row INTEGER, name TEXT, value BIGINT NOT NULL", "row, name"),
    "list_fields": Table(
        "row INTEGER, name TEXT, ordinal INTEGER, value TEXT NOT NULL", "row, name, ordinal"
    ),
    # Encoders and their outputs.
    "vectors": Table("row INTEGER, encoder TEXT, vector VECTOR NOT NULL", "encoder, row"),
    "arrays": Table("owner TEXT, name TEXT, npy BLOB NOT NULL", "owner, name"),
    # Images.
    "digests": Table("row INTEGER, encoder TEXT, digest BLOB NOT NULL", "row, encoder"),
    "origins": Table("row INTEGER, source TEXT", "row"),
    "uploads": Table("row INTEGER, image BLOB NOT NULL", "row"),
    "image_files": Table(
        "row INTEGER, path TEXT NOT NULL, record_index BIGINT, size BIGINT, modified_ns BIGINT",
        "row",
    ),
    "left_out": Table("id TEXT, reason TEXT NOT NULL", "id"),
    "synced_items": Table(
        "source TEXT, id TEXT, digest BLOB, size BIGINT, modified_ns BIGINT, label TEXT, "
        "fields_json TEXT",
        "source, id",
    ),
    "traffic_counts": Table("row INTEGER, hit_count BIGINT NOT NULL", "row"),
    # Geometric verification.
    "local_features": Table("row INTEGER, features BLOB NOT NULL", "row"),
    "verified_pairs": Table(
        "row INTEGER, other_row INTEGER, inlier_count INTEGER NOT NULL, transform BLOB, "
        "mined_by TEXT",
        "row, other_row",
    ),
    "mined_rows": Table("row INTEGER, encoder TEXT", "row, encoder"),
    # The refresh.
    "queue": Table("place INTEGER, row INTEGER NOT NULL UNIQUE, fault TEXT", "place"),
    "stand_ins": Table("row INTEGER, fault TEXT NOT NULL", "row"),
}
# By table, and then by index name.
INDEXES = {
    "changes": {"latest": "(number)"},
    "queue": {"faults": "(row) WHERE fault IS NOT NULL"},
    "verified_pairs": {"verified_pairs_by_other_row": "(other_row)"},
}
# The (table, column) pairs that refer to an item's row, and are invalid once its image changes.
IMAGE_REFERENCES = (
    ("digests", "row"),
    ("origins", "row"),
    ("uploads", "row"),
    ("image_files", "row"),
    ("traffic_counts", "row"),
    ("local_features", "row"),
    ("verified_pairs", "row"),
    ("verified_pairs", "other_row"),
    ("mined_rows", "row"),
)
# Those that are invalid once the item is deleted, apart from its vectors and refresh state.
ITEM_REFERENCES = (
    *IMAGE_REFERENCES,
    ("fields", "row"),
    ("integer_fields", "row"),
    ("list_fields", "row"),
    ("items", "row"),
)


def create_tables(connection: Connection, names: Iterable[str] = TABLES) -> None:
    """Creates those of these tables, and of their indexes, that do not exist."""
    for name in names:
        table = TABLES[name]
        definition = table.columns
        if table.primary_key:
            definition += f", PRIMARY KEY ({table.primary_key})"
        connection.execute(f"CREATE TABLE IF NOT EXISTS {name} ({definition})")
        for index_name, columns in INDEXES.get(name, {}).items():
            connection.execute(f"CREATE INDEX IF NOT EXISTS {index_name} ON {name} {columns}")


def get_column_types(table: str) -> dict[str, str]:
    """Returns the first word of each column's SQL type, by column name."""
    definitions = (column.split() for column in TABLES[table].columns.split(", "))
    return {words[0]: words[1] for words in definitions}
