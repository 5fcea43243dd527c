"""A trainer's step without data, weights or real devices, which is sufficient for tracing it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.export
from jax.interpreters.partial_eval import dce_jaxpr

from retrieval_jax.base.mesh import Devices
from retrieval_jax.training.memory import count_dense_bytes, count_tiled_bytes, estimate_peak_bytes
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import TrainState, jit_step
from retrieval_jax.training.task import Task, get_batch_shapes, get_state_shapes


class DataSize(NamedTuple):
    """The size of the training data."""

    image_count: int
    class_count: int


@dataclass(frozen=True)
class PlannedStep:
    """The train step of one stage, which can be traced, lowered and measured without running it.

    Attributes:
      make_task: Builds the task for any devices and global batch size.
      devices: The real or abstract devices to plan for.
      schedule: The stage's schedule.
      metadata: Entries for the stage's row in the plan. "may_be_shorter" is not shown; it marks a
        stage that may end before `schedule.total_steps`.
    """

    make_task: Callable[[Devices, int], Task]
    devices: Devices
    schedule: Schedule
    metadata: dict[str, Any]

    @functools.cached_property
    def task(self) -> Task:
        return self.make_task(self.devices, self.schedule.batch_size)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        return get_state_shapes(self.task, self.devices)

    @property
    def abstract_arguments(self) -> tuple[TrainState, dict[str, Any]]:
        """The shapes, dtypes and shardings of the step's state and batch."""
        batch = get_batch_shapes(self.task, self.schedule.batch_size, self.devices)
        return self.abstract_state, batch

    @property
    def step(self) -> Any:
        """The jitted train step."""
        return jit_step(self.task.train_step, self.abstract_state, self.devices)

    @functools.cached_property
    def per_device_jaxpr(self) -> Any:
        """The step on a single device, with its shard of the batch and all of the weights."""
        single_device = Devices.create_abstract(self.devices.platform, 1, self.devices.memory)
        rows_per_device = self.schedule.batch_size // self.devices.mesh.size
        task = self.make_task(single_device, rows_per_device)
        state = get_state_shapes(task, single_device)
        batch = get_batch_shapes(task, rows_per_device, single_device)
        closed_jaxpr = jax.make_jaxpr(task.train_step)(state, batch)
        used_outputs = [True] * len(closed_jaxpr.out_avals)
        jaxpr, _ = dce_jaxpr(closed_jaxpr.jaxpr, used_outputs, instantiate=True)
        return jaxpr

    def lower(self) -> jax.export.Exported:
        """Lowers the step for the platform of `devices`, which need not be attached."""
        export_step = jax.export.export(self.step, platforms=[self.devices.platform])
        return export_step(*self.abstract_arguments)

    def estimate_peak_bytes(self, tiled: bool = False) -> float:
        """Estimates the peak memory per device. `tiled` pads arrays to a TPU's 8 x 128 tiles.

        An array with as many elements as a sharded weight is assumed to be sharded too.
        """
        count_bytes = count_tiled_bytes if tiled else count_dense_bytes
        sharded_sizes = self._get_sharded_weight_sizes()

        def count_device_bytes(array: Any) -> float:
            if array.size in sharded_sizes:
                return count_bytes(array) / self.devices.mesh.size
            return count_bytes(array)

        donated_count = len(jax.tree.leaves(self.abstract_state))
        return estimate_peak_bytes(self.per_device_jaxpr, count_device_bytes, donated_count)

    def _get_sharded_weight_sizes(self) -> set[int]:
        """Returns the element counts that a sharded weight can have in `per_device_jaxpr`."""
        sizes = set()
        for weight in jax.tree.leaves(self.abstract_state.params):
            if not any(weight.sharding.spec):
                continue
            # The class centers (3-D) have no padding rows on a single device. They also occur
            # flattened and transposed, so sizes are compared and not shapes.
            max_padding = self.devices.mesh.size - 1 if weight.ndim == 3 else 0
            for padding in range(max_padding + 1):
                sizes.add((weight.shape[0] - padding) * math.prod(weight.shape[1:]))
        return sizes
