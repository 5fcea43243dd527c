"""The stored names of a checkpoint, and the migration of its `meta` item.

The items `encoder`, `classifier` and `train` map names to arrays; `meta` and `classes` are JSON.
Inference reads only `encoder` and `meta`. Changing a string here breaks existing checkpoints.
"""

from collections.abc import Collection, Mapping
from typing import Any

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import CHECKPOINT

ENCODER_ITEM = "encoder"
CLASSIFIER_ITEM = "classifier"
TRAIN_ITEM = "train"
META_ITEM = "meta"
CLASSES_ITEM = "classes"

CENTERS_PARAM = "centres"
CENTERS_ARRAY = f"params/{CENTERS_PARAM}"
SCALE_ARRAY = "batch_stats/scale"

META_KEYS = (
    "format",
    "version",
    "architecture",
    "preprocessing",
    "fingerprint",
    "compatible_with",
    "step",
    "trainer",
    "config",
    "inputs",
    "locations",
    "stage",
    "examples",
    "broken_images",
    "libraries",
)


def migrate_meta(stored_meta: Mapping[str, Any], location: object) -> dict[str, Any]:
    """Returns a checkpoint's `meta` with exactly `META_KEYS`.

    Its `config` is migrated on resume, when the trainer is known: see `config.resume`.

    Raises:
      UserError: the version is newer than this release's, or a key is unknown or missing.
    """
    CHECKPOINT.check_header(stored_meta, location)
    meta = dict(stored_meta)
    meta.setdefault("stage", None)  # Only staged runs store it.
    if meta.get("step") == 0:  # An untrained copy of `init`, for which no image was read.
        meta.setdefault("examples", 0)
        meta.setdefault("broken_images", {})
    check_stored_keys(meta, META_KEYS, f"The metadata of {location}")
    return meta


def check_stored_keys(keys: Collection[str], expected_keys: Collection[str], subject: str) -> None:
    """Raises a `UserError` that starts with `subject` if the two sets of keys differ."""
    unknown_keys = sorted(set(keys) - set(expected_keys))
    if unknown_keys:
        raise UserError(
            f"{subject} has unknown keys: {', '.join(unknown_keys)}. Use the release of "
            "retrieval-jax that wrote it, or restore an unedited copy."
        )
    missing_keys = sorted(set(expected_keys) - set(keys))
    if missing_keys:
        raise UserError(
            f"{subject} has missing keys: {', '.join(missing_keys)}. Use the release of "
            "retrieval-jax that wrote it, or restore an unedited copy."
        )
