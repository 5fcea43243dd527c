"""Builds a pre-training run: its schedule, its chunk size and its evaluators."""

import dataclasses
import functools
import logging
from pathlib import Path

from moco_jax.monitor import bank
from moco_jax.monitor.alerts import detect_alerts
from moco_jax.settings import OBJECTIVE_FILE_INPUT, MocoSettings
from moco_jax.task import make_task
from retrieval_jax.base import hosts
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.mesh import Devices
from retrieval_jax.base.user_code import UserClass, is_user_class_reference
from retrieval_jax.encoders.encoder import get_weight_shapes
from retrieval_jax.planning.steps import DataSize, PlannedStep
from retrieval_jax.training.evaluators import Evaluator
from retrieval_jax.training.memory import USABLE_MEMORY_FRACTION
from retrieval_jax.training.model_init import ModelInit
from retrieval_jax.training.retrieval_evaluation import make_retrieval_evaluators
from retrieval_jax.training.run import Run, describe_run, open_training_data
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.task import Task

_MAX_CPU_CHUNK_SIZE = 16  # Larger chunks are no faster on a CPU.
_logger = logging.getLogger(__name__)


def build_run(settings: MocoSettings, workdir: Path) -> Run:
    """Builds the run for the training loop, on the devices of this process."""
    source = open_training_data(settings, workdir)
    devices = Devices.from_runtime(settings.shard_weights)
    # All hosts must choose the same chunk size.
    devices = devices._replace(memory=min(hosts.gather_json(devices.memory)))
    model_init = ModelInit.from_workdir_or_init(workdir, settings.model, settings.init, {})
    planned_step = _plan_chunked_step(settings, model_init, devices, len(source))
    schedule = planned_step.schedule
    chunk_size = planned_step.metadata["chunk_size"]
    if chunk_size < schedule.batch_size // devices.mesh.size:
        _logger.info("The backbone runs in chunks of %d images per device.", chunk_size)

    evaluators = make_retrieval_evaluators(settings, planned_step.task, at_start=True)
    input_fingerprints = {}
    if is_user_class_reference(settings.moco.objective):
        objective_class = UserClass.from_reference(settings.moco.objective)
        input_fingerprints[OBJECTIVE_FILE_INPUT] = objective_class.digest
    run = Run(
        settings=settings,
        workdir=workdir,
        source=source,
        devices=devices,
        schedule=schedule,
        task=planned_step.task,
        evaluators=evaluators,
        description=describe_run(settings, source, input_fingerprints),
    )
    if not settings.monitor.enabled:
        return run
    knn_evaluator = Evaluator(
        "monitor", bank.evaluate_knn, every_steps=settings.monitor.every_steps, quiet=True
    )
    return dataclasses.replace(
        run,
        evaluators=[knn_evaluator, *evaluators],
        detect_alerts=functools.partial(detect_alerts, schedule=schedule),
    )


def plan_steps(settings: MocoSettings, devices: Devices, size: DataSize) -> list[PlannedStep]:
    """Builds the abstract train step, for `retrieval-jax plan`."""
    model_init = ModelInit.create_abstract(settings.model, settings.init, {})
    return [_plan_chunked_step(settings, model_init, devices, size.image_count)]


def _plan_chunked_step(
    settings: MocoSettings, model_init: ModelInit, devices: Devices, image_count: int
) -> PlannedStep:
    """Builds the step with `settings.chunk_size`. "auto" is the largest that fits in memory."""
    schedule = Schedule.from_settings(settings, image_count, devices.mesh.size)
    rows_per_device = schedule.batch_size // devices.mesh.size
    slot_count = bank.compute_slot_count(
        settings.monitor.bank_size, image_count, schedule.batch_size
    )

    def plan_step(chunk_size: int) -> PlannedStep:
        def make_resized_task(task_devices: Devices, batch_size: int) -> Task:
            task_schedule = dataclasses.replace(schedule, batch_size=batch_size)
            return make_task(
                settings, model_init, task_schedule, task_devices, chunk_size, slot_count
            )

        return PlannedStep(make_resized_task, devices, schedule, {"chunk_size": chunk_size})

    if settings.chunk_size != "auto":
        chunk_size = min(rows_per_device, settings.chunk_size or rows_per_device)
        if rows_per_device % chunk_size:
            raise UserError(
                f"chunk_size {chunk_size} must divide the {rows_per_device} images per device; "
                "set a divisor, or auto."
            )
        return plan_step(chunk_size)

    unchunked_step = plan_step(rows_per_device)
    if _has_batch_norm(model_init):  # Chunking would change its statistics, and so the update.
        return unchunked_step
    memory_fraction = _estimate_memory_fraction(unchunked_step)
    if memory_fraction <= 1:
        return unchunked_step
    if devices.platform == "cpu":
        max_chunk_size = _MAX_CPU_CHUNK_SIZE
    else:
        max_chunk_size = int(rows_per_device / memory_fraction)
    for chunk_size in range(min(max_chunk_size, rows_per_device - 1), 1, -1):
        if rows_per_device % chunk_size == 0:
            chunked_step = plan_step(chunk_size)
            if _estimate_memory_fraction(chunked_step) <= 1:
                return chunked_step
    return plan_step(1)


def _has_batch_norm(model_init: ModelInit) -> bool:
    weight_shapes = get_weight_shapes(model_init.architecture, model_init.preprocessing.size)
    return any(name.startswith("batch_stats/") for name in weight_shapes)


def _estimate_memory_fraction(planned_step: PlannedStep) -> float:
    """Estimates the step's peak memory as a fraction of a device's usable memory."""
    devices = planned_step.devices
    peak_bytes = planned_step.estimate_peak_bytes(tiled=devices.platform == "tpu")
    return peak_bytes / (USABLE_MEMORY_FRACTION * devices.memory)
