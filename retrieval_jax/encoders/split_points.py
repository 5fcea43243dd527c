"""The activations at a network's split point (see `Mode`), and the weights that follow it."""

import functools
import json
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from retrieval_jax.encoders.encoder import get_weight_shapes
from retrieval_jax.models.architectures import Architecture
from retrieval_jax.models.factory import build_network
from retrieval_jax.models.layers import SPLIT_COLLECTION, Mode


def get_split_activation_shape(
    architecture: Architecture, image_size: int, blocks_after_split: int
) -> Any:
    """Returns the `jax.ShapeDtypeStruct` of one image's activations at the split point.

    Returns None if the network cannot be split there, because it does not declare its blocks.
    """
    activation_shape, _ = _trace_split(json.dumps(architecture), image_size, blocks_after_split)
    return activation_shape


def get_weight_names_after_split(
    architecture: Architecture, image_size: int, blocks_after_split: int
) -> frozenset[str]:
    """Returns the names of the weights that the layers after the split point use."""
    _, weight_names = _trace_split(json.dumps(architecture), image_size, blocks_after_split)
    return weight_names


@functools.lru_cache(maxsize=16)
def _trace_split(
    architecture_json: str, image_size: int, blocks_after_split: int
) -> tuple[Any, frozenset[str]]:
    architecture = json.loads(architecture_json)
    variables = traverse_util.unflatten_dict(get_weight_shapes(architecture, image_size), sep="/")
    network = build_network(architecture)
    images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), np.float32)

    mode = Mode(blocks_after_split=blocks_after_split)
    apply_network = functools.partial(network.apply, mode=mode, mutable=SPLIT_COLLECTION)
    _, collections = jax.eval_shape(apply_network, variables, images)
    recorded_activations = collections[SPLIT_COLLECTION].get(str(blocks_after_split))
    if not recorded_activations:
        return None, frozenset()
    activation_shape = recorded_activations[0]

    mode = Mode(blocks_after_split=blocks_after_split, starts_at_split=True)
    initialize = functools.partial(network.init, mode=mode)
    later_variables = jax.eval_shape(initialize, jax.random.key(0), activation_shape)
    return activation_shape, frozenset(traverse_util.flatten_dict(later_variables, sep="/"))
