"""The train state, its sharding, and its mapping to the items of a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from retrieval_jax.base.mesh import (
    Devices,
    make_axis_sharding,
    make_batch_sharding,
    make_replicated_sharding,
)
from retrieval_jax.checkpoints.schema import (
    CENTERS_PARAM,
    CLASSIFIER_ITEM,
    ENCODER_ITEM,
    TRAIN_ITEM,
)
from retrieval_jax.ops.compiler import get_compiler_options

Metrics = dict[str, jax.Array]
_MODEL_ARRAY_PATTERN = re.compile(
    rf"(?P<collection>params|batch_stats)/(?P<item>{ENCODER_ITEM}|{CLASSIFIER_ITEM})/(?P<name>.*)"
)


class TrainState(NamedTuple):
    """All arrays that a train step updates. The field names are stored in checkpoints.

    Attributes:
      step: the number of completed steps.
      params: the trained parameters. Those under "encoder" are the encoder that the run produces,
        and those under "classifier" its classifier.
      batch_stats: the running statistics, under the same keys.
      optimizer: the Optax state.
      extra: trainer-specific arrays, such as a momentum encoder.
    """

    step: jax.Array
    params: Any
    batch_stats: Any
    optimizer: Any
    extra: Any


TrainStep = Callable[[TrainState, Any], tuple[TrainState, Metrics]]


def infer_shardings(tree: Any, devices: Devices) -> Any:
    """Returns the sharding of each array of a train state, inferred from its name.

    Class centers are sharded by class, and `extra["by_batch"]` like a batch. With `shard_weights`,
    each kernel is sharded along its longest divisible axis. Optimizer state is sharded like its
    parameter. All other arrays are replicated.
    """
    mesh = devices.mesh

    def infer_sharding(path: Any, array: Any) -> Any:
        name = _format_path(path)
        if name.endswith(f"/{CENTERS_PARAM}") or name.startswith("extra/by_batch/"):
            return make_batch_sharding(mesh)
        divisible_axes = [axis for axis, size in enumerate(array.shape) if size % mesh.size == 0]
        if devices.shard_weights and name.endswith("/kernel") and divisible_axes:
            return make_axis_sharding(mesh, max(divisible_axes, key=lambda axis: array.shape[axis]))
        return make_replicated_sharding(mesh)

    return jax.tree.map_with_path(infer_sharding, tree)


def jit_step(train_step: TrainStep, abstract_state: TrainState, devices: Devices) -> Any:
    """Returns `train_step` jitted over the mesh. Its state argument is donated."""
    state_shardings = infer_shardings(abstract_state, devices)
    return jax.jit(
        train_step,
        in_shardings=(state_shardings, make_batch_sharding(devices.mesh)),
        out_shardings=(state_shardings, make_replicated_sharding(devices.mesh)),
        donate_argnums=0,
        compiler_options=get_compiler_options(devices.platform),
    )


def replace_arrays(variables: Any, arrays_by_name: Mapping[str, Any]) -> Any:
    """Returns `variables` with some arrays replaced, by names such as "params/encoder/..."."""
    return jax.tree.map_with_path(
        lambda path, array: arrays_by_name.get(_format_path(path), array), variables
    )


def split_state(state: TrainState) -> dict[str, dict[str, Any]]:
    """Returns the state as checkpoint items, each of which maps names to arrays."""
    arrays_by_item: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, array in jax.tree.leaves_with_path(state):
        item, name = _locate_array(path)
        arrays_by_item[item][name] = array
    return dict(arrays_by_item)


def join_state(
    abstract_state: TrainState, arrays_by_item: Mapping[str, Mapping[str, Any]]
) -> TrainState:
    """Inverts `split_state`, given a state with the same tree structure."""

    def get_array(path: Any, _: Any) -> Any:
        item, name = _locate_array(path)
        return arrays_by_item[item][name]

    return jax.tree.map_with_path(get_array, abstract_state)


def _format_path(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _locate_array(path: Any) -> tuple[str, str]:
    """Returns the checkpoint item and the stored name of the state's array at `path`."""
    name = _format_path(path)
    match = _MODEL_ARRAY_PATTERN.fullmatch(name)
    if match:
        return match["item"], f"{match['collection']}/{match['name']}"
    return TRAIN_ITEM, name
