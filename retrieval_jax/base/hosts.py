"""Collective operations between the hosts of a multi-host run, outside the training step.

Every host must call each collective, in the same order. With one host they do not communicate.
"""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.mesh import create_global_mesh, make_replicated_sharding

_MIN_BUFFER_BYTES = 256


def get_host_count() -> int:
    return jax.process_count()


def get_host_index() -> int:
    return jax.process_index()


def gather_bytes(data: bytes) -> list[bytes]:
    """Returns the `data` of all hosts, in host order, on every host."""
    if get_host_count() == 1:
        return [data]
    sizes = multihost_utils.process_allgather(np.array(len(data)))
    # Each buffer size is compiled separately, so sizes are rounded up to a power of two.
    buffer_size = 1 << (max(int(sizes.max()), _MIN_BUFFER_BYTES) - 1).bit_length()
    buffers = multihost_utils.process_allgather(np.frombuffer(data.ljust(buffer_size), np.uint8))
    return [buffer[:size].tobytes() for buffer, size in zip(buffers, sizes, strict=True)]


def gather_json(value: Any) -> list[Any]:
    """Returns the JSON-serializable `value` of all hosts, in host order, on every host."""
    if get_host_count() == 1:
        return [value]
    return [json.loads(data) for data in gather_bytes(json.dumps(value).encode())]


def run_on_primary_host(function: Callable[[], Any]) -> Any:
    """Calls `function` on host 0, and returns its JSON-serializable result on every host.

    Raises:
      UserError: on every host of a multi-host run, if `function` raised UserError or OSError.
    """
    if get_host_count() == 1:
        return function()
    result = None
    error_message = None
    if get_host_index() == 0:
        try:
            result = function()
        except (UserError, OSError) as error:
            error_message = str(error)
    result, error_message = gather_json([result, error_message])[0]
    if error_message:
        raise UserError(error_message)
    return result


def fetch_to_host(tree: Any) -> Any:
    """Copies a pytree of arrays to host memory, including the shards on other hosts' devices."""
    leaves = jax.tree.leaves(tree)
    if any(getattr(leaf, "is_fully_addressable", True) is False for leaf in leaves):
        sharding = make_replicated_sharding(create_global_mesh())
        tree = jax.jit(_return_input, out_shardings=sharding)(tree)
    return jax.device_get(tree)


def _return_input(tree: Any) -> Any:
    return tree
