"""One-dimensional device meshes for data parallelism, and shardings over them."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from retrieval_jax.base.machine import get_total_memory_bytes

BATCH_AXIS = "batch"
# A CPU device reports no memory limit, so the CPU devices of a host share this budget.
_CPU_MEMORY_FRACTION = 0.6
_MAX_CPU_MEMORY_BYTES = 14 * 2**30


def create_global_mesh() -> Mesh:
    """Returns a mesh of all devices, ordered so that each host feeds contiguous rows of a batch."""
    return _create_mesh(sorted(jax.devices(), key=lambda device: (device.process_index, device.id)))


def create_local_mesh() -> Mesh:
    """Returns a mesh of this host's devices, for computations that involve no other host."""
    return _create_mesh(jax.local_devices())


def _create_mesh(devices: list) -> Mesh:
    # With Explicit axes, a matmul of two arrays that are both sharded by batch is an error.
    return Mesh(np.array(devices), (BATCH_AXIS,), axis_types=(AxisType.Auto,))


class Devices(NamedTuple):
    """The devices that a step is compiled for.

    Attributes:
      platform: "cpu", "gpu" or "tpu".
      mesh: a mesh with the single axis BATCH_AXIS.
      memory: the memory of each device, in bytes.
      shard_weights: whether weights and optimizer state are sharded instead of replicated.
    """

    platform: str
    mesh: Mesh | AbstractMesh
    memory: float
    shard_weights: bool = False

    @classmethod
    def from_runtime(cls, shard_weights: bool = False) -> "Devices":
        """Describes the devices that are attached to this run."""
        mesh = create_global_mesh()
        return cls(jax.default_backend(), mesh, _get_device_memory_bytes(), shard_weights)

    @classmethod
    def create_abstract(
        cls, platform: str, device_count: int, memory: float = math.inf, shard_weights: bool = False
    ) -> "Devices":
        """Describes devices that need not be attached, for tracing and lowering."""
        mesh = AbstractMesh((device_count,), (BATCH_AXIS,), axis_types=(AxisType.Auto,))
        return cls(platform, mesh, memory, shard_weights)


def _get_device_memory_bytes() -> float:
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    if memory_stats.get("bytes_limit"):
        return memory_stats["bytes_limit"]
    budget_bytes = min(_CPU_MEMORY_FRACTION * get_total_memory_bytes(), _MAX_CPU_MEMORY_BYTES)
    return budget_bytes / jax.local_device_count()


def compute_padded_batch_size(row_count: int, device_count: int, max_rows_per_device: int) -> int:
    """Returns the batch size to use for `row_count` rows.

    The rows per device are rounded up to a power of two, so that few shapes are compiled, and
    capped at `max_rows_per_device`.
    """
    rows_per_device = math.ceil(row_count / device_count)
    padded_rows_per_device = 1 << (rows_per_device - 1).bit_length()
    return device_count * min(max_rows_per_device, padded_rows_per_device)


def make_axis_sharding(mesh: Mesh | AbstractMesh, axis: int) -> NamedSharding:
    """Returns the sharding that splits dimension `axis` of an array across the devices."""
    leading_axes = [None] * axis
    return NamedSharding(mesh, PartitionSpec(*leading_axes, BATCH_AXIS))


def make_batch_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    return make_axis_sharding(mesh, 0)


def make_replicated_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())
