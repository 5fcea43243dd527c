"""Reads and edits checkpoints without the code under test."""

import json
from contextlib import contextmanager

import numpy as np
import orbax.checkpoint as ocp


def list_items(checkpoint):
    return {path.name for path in checkpoint.iterdir() if path.is_dir()}


def list_array_names(checkpoint, item):
    return set(ocp.PyTreeCheckpointer().metadata(checkpoint / item).item_metadata.tree)


def read_array_bytes(checkpoint, item):
    """Returns the bytes of each array of a checkpoint's item, by name."""
    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    restore_args = dict.fromkeys(list_array_names(checkpoint, item), as_numpy)
    arrays = ocp.PyTreeCheckpointer().restore(checkpoint / item, restore_args=restore_args)
    return {name: array.tobytes() for name, array in arrays.items()}


@contextmanager
def edit_json(path):
    """Yields the contents of a JSON file, and writes them back."""
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))
