"""Traces a run's train step, checks that it fits in memory, and compiles it in the background."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.machine import get_total_memory_bytes
from retrieval_jax.training.flops import count_flops
from retrieval_jax.training.memory import (
    USABLE_MEMORY_FRACTION,
    count_dense_bytes,
    estimate_peak_bytes,
)
from retrieval_jax.training.run import Run
from retrieval_jax.training.state import TrainState, jit_step
from retrieval_jax.training.task import get_batch_shapes, get_state_shapes

_MAX_OVERESTIMATE = 1.5  # The estimate has been measured at up to 1.44 times XLA's peak memory.


class CompiledStep(NamedTuple):
    """A train step that is being compiled. `flop_count` covers one step on all devices."""

    executable: Future[Any]
    flop_count: float


@contextmanager
def compile_step(run: Run) -> Iterator[CompiledStep]:
    """Starts the compilation, which overlaps with initializing the state and the input workers.

    Raises:
      UserError: the batch cannot fit in the devices' memory.
    """
    state = get_state_shapes(run.task, run.devices)
    batch = get_batch_shapes(run.task, run.schedule.batch_size, run.devices)
    traced = jit_step(run.task.train_step, state, run.devices).trace(state, batch)
    _check_memory(run, state, traced.jaxpr)
    with ThreadPoolExecutor(max_workers=1, thread_name_prefix="compile") as executor:
        executable = executor.submit(traced.lower().compile)
        yield CompiledStep(executable, count_flops(traced.jaxpr))


def _check_memory(run: Run, state: TrainState, jaxpr: Any) -> None:
    device_count = run.devices.mesh.size
    available_bytes = run.devices.memory
    if run.devices.platform == "cpu":  # There `memory` is only a budget for choosing chunks.
        available_bytes = get_total_memory_bytes() / jax.local_device_count()
    arrays = jax.tree.leaves(state)
    peak_bytes = estimate_peak_bytes(jaxpr, donated_count=len(arrays))
    temporary_bytes = peak_bytes - sum(map(count_dense_bytes, arrays))
    required_bytes = _count_bytes_per_device(state) + temporary_bytes / device_count
    if required_bytes <= _MAX_OVERESTIMATE * available_bytes:
        return

    # The gradients and the updates do not shrink with the batch.
    fixed_bytes = _count_bytes_per_device(state) + 2 * _count_bytes_per_device(state.params)
    bytes_per_image = temporary_bytes / run.schedule.batch_size
    images_per_device = (USABLE_MEMORY_FRACTION * available_bytes - fixed_bytes) / bytes_per_image
    fix = "Choose a smaller model, or use more devices with --config.shard_weights=True."
    if images_per_device >= 1:
        batch_size = device_count * 2 ** int(math.log2(images_per_device))
        fix = f"--config.batch_size={batch_size} fits"
        fix += "." if run.settings.model.remat else ", and more with --config.model.remat=True."
    raise UserError(
        f"A batch of {run.schedule.batch_size} needs about {required_bytes / 2**30:,.0f} GiB on "
        f"each of {device_count} device(s), and {available_bytes / 2**30:,.0f} GiB are available. "
        + fix
    )


def _count_bytes_per_device(tree: Any) -> int:
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(tree)
    )
