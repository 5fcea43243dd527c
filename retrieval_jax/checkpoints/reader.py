"""Reads the items of a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.mesh import create_global_mesh, make_replicated_sharding
from retrieval_jax.base.paths import to_absolute_path
from retrieval_jax.checkpoints import schema
from retrieval_jax.checkpoints.orbax_library import ocp, summarize_error


class ClassifierWeights(NamedTuple):
    """A cosine classifier: class c's logit is `scale` times the largest cosine to `centers[c]`.

    Attributes:
      labels: the label of each of the C classes.
      centers: float32 [C, K, D], with K sub-centers per class.
      scale: the inverse temperature.
    """

    labels: list[str]
    centers: np.ndarray
    scale: float


def read_meta(checkpoint: Path) -> dict[str, Any]:
    """Reads the `meta` item, migrated to `schema.META_KEYS`."""
    stored_meta = _restore_item(checkpoint, schema.META_ITEM, ocp.args.JsonRestore())
    return schema.migrate_meta(stored_meta, checkpoint)


def read_arrays(checkpoint: Path, item: str, targets: Mapping[str, Any]) -> dict[str, Any]:
    """Reads all arrays of `item` in the shapes and shardings of `targets`, on any mesh."""
    # Class centers and their optimizer state are padded to a multiple of the device count, which
    # may have changed since the save.
    strict = item == schema.ENCODER_ITEM or not _has_classifier(checkpoint)
    return dict(_restore_item(checkpoint, item, ocp.args.StandardRestore(targets, strict=strict)))


def read_array_subset(
    checkpoint: Path, item: str, targets: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Reads only the arrays in `targets`, or returns None if any of them cannot be read."""
    array_args = ocp.checkpoint_utils.construct_restore_args(targets)
    restore_args = ocp.args.PyTreeRestore(targets, array_args, partial_restore=True)
    try:
        arrays = _restore_item(checkpoint, item, restore_args)
    except UserError:
        return None
    if not all(isinstance(array, jax.Array) for array in arrays.values()):
        return None
    return dict(arrays)


def read_classifier(checkpoint: Path) -> ClassifierWeights | None:
    """Reads the classifier into host memory, or returns None if the checkpoint has none."""
    if not _has_classifier(checkpoint):
        return None
    classes = _restore_item(checkpoint, schema.CLASSES_ITEM, ocp.args.JsonRestore())
    labels = classes["labels"]
    centers_shape = (len(labels), *classes["shape"])
    sharding = make_replicated_sharding(create_global_mesh())
    targets = {
        schema.CENTERS_ARRAY: jax.ShapeDtypeStruct(centers_shape, np.float32, sharding=sharding),
        schema.SCALE_ARRAY: jax.ShapeDtypeStruct((), np.float32, sharding=sharding),
    }
    arrays = jax.device_get(read_arrays(checkpoint, schema.CLASSIFIER_ITEM, targets))
    centers = arrays[schema.CENTERS_ARRAY][: len(labels)]
    return ClassifierWeights(labels, centers, scale=float(arrays[schema.SCALE_ARRAY]))


def _has_classifier(checkpoint: Path) -> bool:
    return (checkpoint / schema.CLASSIFIER_ITEM).exists()


def _restore_item(checkpoint: Path, item: str, restore_args: Any) -> Any:
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            composite_args = ocp.args.Composite(**{item: restore_args})
            return checkpointer.restore(to_absolute_path(checkpoint), composite_args)[item]
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore also raise the base class.
        raise UserError(
            f"{checkpoint / item} cannot be read ({summarize_error(error)}); copy it again, or "
            f"move {checkpoint} elsewhere to fall back to the previous checkpoint."
        ) from error
