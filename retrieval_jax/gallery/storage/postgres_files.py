"""The table `files`, which holds the snapshots so that a new server need not build them."""

import itertools
import operator
from collections.abc import Collection
from pathlib import Path

import psycopg

_CHUNK_BYTES = 2**24


def create_files_table(connection: psycopg.Connection) -> None:
    connection.execute(
        "CREATE TABLE files (snapshot TEXT, name TEXT, part INTEGER, data BYTEA, "
        "PRIMARY KEY (snapshot, name, part))"
    )
    connection.execute("ALTER TABLE files ALTER data SET STORAGE EXTERNAL")  # No compression.


def upload_files(connection: psycopg.Connection, snapshot_name: str, directory: Path) -> None:
    with connection.cursor().copy("COPY files FROM STDIN (FORMAT BINARY)") as copy:
        copy.set_types(["text", "text", "int4", "bytea"])
        for path in directory.iterdir():
            with path.open("rb") as file:
                chunk_index = 0
                while chunk := file.read(_CHUNK_BYTES):
                    copy.write_row((snapshot_name, path.name, chunk_index, chunk))
                    chunk_index += 1


def download_files(connection: psycopg.Connection, snapshot_name: str, directory: Path) -> None:
    query = "SELECT name, data FROM files WHERE snapshot = %s ORDER BY name, part"
    entries = connection.cursor(binary=True).stream(query, [snapshot_name])
    for file_name, file_entries in itertools.groupby(entries, key=operator.itemgetter(0)):
        with (directory / Path(file_name).name).open("wb") as file:
            file.writelines(chunk for _, chunk in file_entries)


def delete_files_except(connection: psycopg.Connection, snapshot_names: Collection[str]) -> None:
    connection.execute("DELETE FROM files WHERE snapshot <> ALL(%s)", [list(snapshot_names)])
