"""A self-test of this host's devices: numerical correctness and throughput."""

import importlib.metadata
import platform
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from retrieval_jax.base.accelerators import get_peak_teraflops
from retrieval_jax.base.machine import get_total_memory_bytes, get_usable_core_count
from retrieval_jax.base.mesh import Devices, create_local_mesh, make_batch_sharding
from retrieval_jax.config.files import load_config
from retrieval_jax.data.readers.in_memory import InMemorySource
from retrieval_jax.data.stream import iterate_training_batches
from retrieval_jax.data.workers import estimate_worker_count
from retrieval_jax.indexes.exact import ExactIndex
from retrieval_jax.planning.plan import build_planned_steps
from retrieval_jax.planning.steps import PlannedStep
from retrieval_jax.training.flops import count_flops
from retrieval_jax.training.task import initialize_state, make_synthetic_record

# Each trainer's preset, with overrides that make its step compile in seconds.
_TRAINER_PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "pretrain": ("vit_b", {"model.depth": 2}),
    "train": ("landmark_small", {"model.name": "resnet18", "model.image_size": 96}),
    "train-compatible": ("compat_small", {"compat.loss": "ract"}),
}
# With this optimizer, the first update equals the negative gradient.
_PLAIN_SGD = {"name": "sgd", "learning_rate": 1.0, "warmup_steps": 0, "weight_decay": 0.0}
_MAX_LOSS_ERROR = 0.02  # Relative. bfloat16 has two to three significant digits.
_MIN_GRADIENT_COSINE = 0.9
_STEPS_PER_SYNC = 3
_MAX_SCORE_ERROR = 1e-5
_SEARCH_ITEM_COUNT = 100_000
_SEARCH_QUERY_COUNT = 1024
_SEARCH_DIMENSION = 256
_SEARCH_K = 100
_VERIFIED_QUERY_COUNT = 16
_LIBRARIES = ("retrieval-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain")


def check(seconds: float = 2.0) -> dict[str, Any]:
    """Tests and benchmarks each trainer's step, the input pipeline and exact search.

    Args:
      seconds: The duration of each timing.

    Returns:
      A report with the sections `machine`, `pretrain`, `train`, `train-compatible`, `input` and
      `search`, and the overall result `passed`. It contains none of the user's paths, names or
      images.
    """
    devices = Devices.from_runtime()._replace(mesh=create_local_mesh())
    rows_per_device = 16 if devices.platform == "cpu" else 128
    size_overrides = {"batch_size": devices.mesh.size * rows_per_device, "plan.images": 10**5}
    configs = {
        name: load_config(preset, overrides | size_overrides)
        for name, (preset, overrides) in _TRAINER_PRESETS.items()
    }
    sections = {name: check_step(config, devices, seconds) for name, config in configs.items()}
    pretraining_step = build_planned_steps(configs["pretrain"], devices)[0]
    sections["input"] = _benchmark_input(pretraining_step, seconds)
    sections["search"] = _check_search(seconds)
    passed = all(section.get("passed", True) for section in sections.values())
    return {"machine": _describe_machine(), **sections, "passed": passed}


def check_step(config: ConfigDict, devices: Devices, seconds: float) -> dict[str, Any]:
    """Compares a config's first step with the same step in float32, and benchmarks it.

    This changes the optimizer and the precision of `config` in place.
    """
    config.optimizer.update(_PLAIN_SGD)
    planned_step = build_planned_steps(config, devices)[0]
    config.precision = "float32"
    reference_step = build_planned_steps(config, devices)[0]
    with closing(_open_synthetic_batches(planned_step, worker_count=0)) as batches:
        batch = _put_next_batch(batches, devices)
    traced = planned_step.step.trace(*planned_step.abstract_arguments)
    executable = traced.lower().compile()

    loss, update = _compute_first_update(planned_step, executable, batch)
    _, repeated_update = _compute_first_update(planned_step, executable, batch)
    reference_loss, reference_update = _compute_first_update(
        reference_step, reference_step.step, batch
    )
    loss_error = abs(loss / reference_loss - 1)
    cosine = update @ reference_update / np.linalg.norm(update) / np.linalg.norm(reference_update)

    steps_per_second = _measure_step_rate(planned_step, executable, batch, seconds)
    teraflops = steps_per_second * count_flops(traced.jaxpr) / 1e12
    results = {
        "loss_error": loss_error,
        "gradient_cosine": float(cosine),
        "repeats_exactly": np.array_equal(update, repeated_update),
        "images_per_second": steps_per_second * planned_step.schedule.batch_size,
        "teraflops": teraflops,
    }
    peak_teraflops = get_peak_teraflops(jax.local_devices()[0].device_kind)
    if peak_teraflops:
        results["peak_share"] = teraflops / peak_teraflops / devices.mesh.size
    results["passed"] = bool(loss_error <= _MAX_LOSS_ERROR and cosine >= _MIN_GRADIENT_COSINE)
    return results


def _compute_first_update(
    planned_step: PlannedStep, train_step: Any, batch: Any
) -> tuple[float, np.ndarray]:
    """Returns the loss of step 0, and the change of all parameters as one vector."""
    state = initialize_state(planned_step.task, 0, planned_step.devices)
    initial_params = _flatten_params(state.params)  # The step donates `state`.
    state, metrics = train_step(state, batch)
    return float(metrics["loss"]), _flatten_params(state.params) - initial_params


def _flatten_params(params: Any) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in jax.tree.leaves(params)], dtype=np.float64)


def _measure_step_rate(
    planned_step: PlannedStep, train_step: Any, batch: Any, seconds: float
) -> float:
    state = initialize_state(planned_step.task, 0, planned_step.devices)

    def run_steps() -> int:
        nonlocal state
        for _ in range(_STEPS_PER_SYNC):
            state, _ = train_step(state, batch)
        jax.block_until_ready(state)
        return _STEPS_PER_SYNC

    return _measure_rate(run_steps, seconds)


def _benchmark_input(planned_step: PlannedStep, seconds: float) -> dict[str, Any]:
    """Measures the input pipeline, from JPEGs of ImageNet's size to arrays on the devices."""
    devices = planned_step.devices
    worker_count = 0
    if devices.platform != "cpu":
        worker_count = estimate_worker_count(planned_step.task.example_bytes)
    with closing(_open_synthetic_batches(planned_step, worker_count)) as batches:

        def load_batch() -> int:
            jax.block_until_ready(_put_next_batch(batches, devices))
            return planned_step.schedule.batch_size

        _measure_rate(load_batch, seconds)  # Starts the workers and drains their prefetched data.
        return {"workers": worker_count, "images_per_second": _measure_rate(load_batch, seconds)}


def _open_synthetic_batches(planned_step: PlannedStep, worker_count: int) -> Any:
    """Returns a generator of the task's training batches, made from synthetic JPEGs."""
    task = planned_step.task
    batch_size = planned_step.schedule.batch_size
    jpegs_by_id = {str(i): make_synthetic_record(i % 64).data for i in range(batch_size)}
    columns = {
        name: np.resize(column, (batch_size, *column.shape[1:]))
        for name, column in task.columns.items()
    }
    return iterate_training_batches(
        InMemorySource.from_bytes(jpegs_by_id),
        task.make_example,
        batch_size,
        seed=0,
        worker_count=worker_count,
        columns=columns,
    )


def _put_next_batch(batches: Any, devices: Devices) -> Any:
    arrays = next(batches)[0]
    return jax.device_put(arrays, make_batch_sharding(devices.mesh))


def _check_search(seconds: float) -> dict[str, Any]:
    """Compares exact search with NumPy in float64, and benchmarks it."""
    shape = (_SEARCH_ITEM_COUNT + _SEARCH_QUERY_COUNT, _SEARCH_DIMENSION)
    vectors = np.random.default_rng(0).standard_normal(shape, np.float32) / _SEARCH_DIMENSION**0.5
    items, queries = np.split(vectors, [_SEARCH_ITEM_COUNT])
    index = ExactIndex(items)
    all_scores = queries[:_VERIFIED_QUERY_COUNT].astype(np.float64) @ items.T
    expected_scores = np.sort(all_scores)[:, ::-1][:, :_SEARCH_K]
    scores = index.find_neighbors(queries, _SEARCH_K).scores[:_VERIFIED_QUERY_COUNT]
    score_error = float(np.abs(scores - expected_scores).max())
    query_rate = _measure_rate(lambda: len(index.find_neighbors(queries, _SEARCH_K).rows), seconds)
    return {
        "score_error": score_error,
        "queries_per_second": query_rate,
        "passed": score_error < _MAX_SCORE_ERROR,
    }


def _measure_rate(run_once: Callable[[], int], seconds: float) -> float:
    """Returns the sum of `run_once`'s results per second, after one warm-up call."""
    run_once()
    start_time = time.perf_counter()
    total_count = run_once()
    while time.perf_counter() - start_time < seconds:
        total_count += run_once()
    return total_count / (time.perf_counter() - start_time)


def _describe_machine() -> dict[str, Any]:
    return {
        "device": jax.local_devices()[0].device_kind,
        "devices": jax.local_device_count(),
        "cores": get_usable_core_count(),
        "memory_gib": get_total_memory_bytes() // 2**30,
        "system": platform.platform(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _LIBRARIES},
    }
