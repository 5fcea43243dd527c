"""Writes the files of a test source, and reads a source back."""

import pickle

import retrieval_jax as rj


def write_files(directory, contents_by_path):
    """Writes bytes or text to relative paths, and returns `directory`."""
    for name, content in contents_by_path.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def read_records(source):
    """Reads all records after a pickle round trip, as a worker process does."""
    source = pickle.loads(pickle.dumps(rj.open_source(source)))
    return [source[index] for index in range(len(source))]


def read_labels(source):
    """Returns each record's label by its id, in order."""
    return {record.id: record.label for record in read_records(source)}
