"""Converts between an `Encoder` and the items of a checkpoint."""

from pathlib import Path
from typing import Any

import jax

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.mesh import create_global_mesh, make_replicated_sharding
from retrieval_jax.base.paths import to_absolute_path
from retrieval_jax.checkpoints.reader import (
    read_array_subset,
    read_arrays,
    read_meta,
)
from retrieval_jax.checkpoints.schema import ENCODER_ITEM, TRAIN_ITEM
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.encoder import MOMENTUM_PREFIX, Encoder, Weights, get_weight_shapes


def describe_encoder(encoder: Encoder) -> dict[str, Any]:
    """Returns the entries of a checkpoint's `meta` that `read_encoder` needs."""
    return {
        "architecture": encoder.architecture,
        "preprocessing": encoder.preprocessing.to_json(),
        "fingerprint": encoder.identity.fingerprint,
        "compatible_with": encoder.identity.compatible_with,
    }


def read_encoder(checkpoint: Path, momentum: bool = False) -> Encoder:
    """Reads a checkpoint's encoder into host memory; with `momentum`, MoCo's momentum encoder.

    Raises:
      UserError: the checkpoint is unreadable or modified, or lacks the momentum encoder.
    """
    meta = read_meta(checkpoint)
    architecture = meta["architecture"]
    preprocessing = Preprocessing.from_json(meta["preprocessing"])
    sharding = make_replicated_sharding(create_global_mesh())
    shapes = get_weight_shapes(architecture, preprocessing.size)
    targets = {name: shape.update(sharding=sharding) for name, shape in shapes.items()}
    location = str(to_absolute_path(checkpoint))
    if momentum:
        weights = jax.device_get(_read_momentum_weights(checkpoint, targets))
        return Encoder(architecture, preprocessing, weights, location=MOMENTUM_PREFIX + location)

    weights = jax.device_get(read_arrays(checkpoint, ENCODER_ITEM, targets))
    compatible_with = tuple(meta["compatible_with"])
    encoder = Encoder(architecture, preprocessing, weights, compatible_with, location)
    if encoder.identity.fingerprint != meta["fingerprint"]:
        raise UserError(
            f"The encoder in {checkpoint} was changed after saving: its fingerprint is "
            f"{encoder.identity.fingerprint}, not {meta['fingerprint']}. Use another copy."
        )
    return encoder


def _read_momentum_weights(checkpoint: Path, targets: Weights) -> Weights:
    stored_names = {name: "extra/" + name.replace("/", "/encoder/", 1) for name in targets}
    stored_targets = {stored_names[name]: target for name, target in targets.items()}
    arrays = read_array_subset(checkpoint, TRAIN_ITEM, stored_targets)
    if arrays is None:
        raise UserError(
            f"{checkpoint} holds no momentum encoder; remove the prefix {MOMENTUM_PREFIX}"
        )
    return {name: arrays[stored_names[name]] for name in targets}
