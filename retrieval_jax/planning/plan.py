"""Estimates the memory and time that a config needs on a TPU that is not attached."""

import importlib.metadata
import math
import time
import typing
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from clu import parameter_overview
from ml_collections import ConfigDict

from retrieval_jax.base.accelerators import AcceleratorSpec, parse_tpu_name
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.mesh import Devices
from retrieval_jax.config.files import parse_config
from retrieval_jax.config.settings import TrainSettings
from retrieval_jax.planning.steps import DataSize, PlannedStep
from retrieval_jax.training.flops import count_flops
from retrieval_jax.training.run import open_training_data
from retrieval_jax.training.task import Task, make_synthetic_record

# Each trainer registers its planner in this group, because this package must not import trainers.
_ENTRY_POINT_GROUP = "retrieval_jax.planners"
_DEFAULT_CLASS_COUNT = 1000
_TIMED_EXAMPLE_COUNT = 30
_ESTIMATION_METHODS = {
    "parameters": "counted: the encoder and its heads or classifier",
    "teraflop_a_step": "estimate: the matmuls and convolutions of the traced step",
    "gib_a_device": "estimate: the peak of live traced arrays, padded to 8 x 128 tiles",
    "share_of_memory": "estimate: that as a fraction of device memory; keep it under 0.85",
    "chunk_size": "estimate: the images per device in one pass through the backbone",
    "min_seconds_a_step": "lower bound: the FLOPs at the chip's peak bfloat16 rate",
    "min_hours": "lower bound: that for all steps, or one epoch of a stage that may be shorter",
    "host_cores": "estimate: over all hosts, to sustain that rate; timed here on a 500 x 375 JPEG",
}
Planner = Callable[[Any, Devices, DataSize], Iterable[PlannedStep]]


def plan(config: ConfigDict, tpu: str | None = None, *, lower: bool = False) -> dict[str, Any]:
    """Estimates the memory, time and host cores that training needs on a TPU.

    Args:
      config: The config of any trainer.
      tpu: A TPU type such as "v5e-8". Defaults to `config.plan.tpu`.
      lower: Whether to also lower each stage's step for that TPU.

    Returns:
      A dict with `tpu`, the counts `devices`, `images` and `classes`, one row of estimates per
      stage in `stages`, and a description of each estimate in `methods`.

    Raises:
      UserError: If the config is invalid, if the TPU type is missing or unknown, or if neither
        `data.source` nor `plan.images` is set.
    """
    settings, plan_steps = _load_planner(config)
    tpu = tpu or settings.plan.tpu
    if not tpu:
        raise UserError("plan.tpu is not set; pass a TPU type, such as --tpu=v5e-8.")
    accelerator, device_count = parse_tpu_name(tpu)
    memory_bytes = accelerator.memory_gib * 2**30
    devices = Devices.create_abstract("tpu", device_count, memory_bytes, settings.shard_weights)
    data_size = _get_data_size(settings)
    stages = []
    for planned_step in plan_steps(settings, devices, data_size):
        row = _estimate_stage(planned_step, accelerator, data_size)
        if lower:
            row["lowered_for"] = planned_step.lower().nr_devices
        stages.append(row)
    return {
        "tpu": tpu,
        "devices": device_count,
        "images": data_size.image_count,
        "classes": data_size.class_count,
        "stages": stages,
        "methods": _ESTIMATION_METHODS,
    }


def build_planned_steps(config: ConfigDict, devices: Devices) -> list[PlannedStep]:
    """Builds the train step of each stage of `config`, for real or abstract `devices`."""
    settings, plan_steps = _load_planner(config)
    return list(plan_steps(settings, devices, _get_data_size(settings)))


def _load_planner(config: ConfigDict) -> tuple[TrainSettings, Planner]:
    """Returns the parsed config, and the planner of the trainer that it names."""
    trainer = config.get("trainer")
    entry_points = importlib.metadata.entry_points(group=_ENTRY_POINT_GROUP, name=trainer)
    if not entry_points:
        raise UserError(f"The trainer {trainer} is not installed; base the config on a preset.")
    plan_steps = entry_points[trainer].load()
    settings_class = typing.get_type_hints(plan_steps)["settings"]
    return parse_config(config, settings_class), plan_steps


def _get_data_size(settings: TrainSettings) -> DataSize:
    """Takes the size from the config section `plan` if it is set, and otherwise from the data."""
    if settings.plan.images:
        return DataSize(settings.plan.images, settings.plan.classes or _DEFAULT_CLASS_COUNT)
    if not settings.data.source:
        raise UserError("Set --config.data.source, or --config.plan.images and plan.classes.")
    source = open_training_data(settings)
    class_count = settings.plan.classes or max(2, len(source.get_labels().unique()))
    return DataSize(len(source), class_count)


def _estimate_stage(
    planned_step: PlannedStep, accelerator: AcceleratorSpec, data_size: DataSize
) -> dict[str, Any]:
    batch_size = planned_step.schedule.batch_size
    metadata = dict(planned_step.metadata)
    if metadata.pop("may_be_shorter", False):
        step_count = data_size.image_count // batch_size
    else:
        step_count = planned_step.schedule.total_steps
    flops_per_device = count_flops(planned_step.per_device_jaxpr)
    gib_per_device = planned_step.estimate_peak_bytes(tiled=True) / 2**30
    seconds_per_step = flops_per_device / (1e12 * accelerator.teraflops)
    host_seconds_per_step = batch_size * _measure_seconds_per_example(planned_step.task)
    return {
        **metadata,
        "batch_size": batch_size,
        "parameters": int(parameter_overview.count_parameters(planned_step.abstract_state.params)),
        "teraflop_a_step": flops_per_device * planned_step.devices.mesh.size / 1e12,
        "gib_a_device": gib_per_device,
        "share_of_memory": gib_per_device / accelerator.memory_gib,
        "min_seconds_a_step": seconds_per_step,
        "steps": step_count,
        "min_hours": seconds_per_step * step_count / 3600,
        "host_cores": math.ceil(host_seconds_per_step / seconds_per_step),
    }


def _measure_seconds_per_example(task: Task) -> float:
    """Times the task's decoding and augmentation of one image, on one core of this host."""
    record = make_synthetic_record()
    rng = np.random.default_rng(0)
    start_time = time.perf_counter()
    for _ in range(_TIMED_EXAMPLE_COUNT):
        if task.make_example:
            task.make_example(record, rng)
    return (time.perf_counter() - start_time) / _TIMED_EXAMPLE_COUNT
