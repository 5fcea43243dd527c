"""Builds each stage's train step without data, for `plan`."""

from collections.abc import Callable

import numpy as np

from landmark_jax.labels import LabeledImages
from landmark_jax.settings import LandmarkSettings
from landmark_jax.step import AuxiliaryLoss, make_landmark_model
from landmark_jax.task import count_trainable_blocks, ensure_embedding_layer, make_task
from retrieval_jax.base.mesh import Devices
from retrieval_jax.data.readers.in_memory import InMemorySource
from retrieval_jax.planning.steps import DataSize, PlannedStep
from retrieval_jax.training.model_init import ModelInit
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.task import Task

MakeAuxiliaryLoss = Callable[[ModelInit, LabeledImages, Devices], AuxiliaryLoss]


def plan_steps(
    settings: LandmarkSettings,
    devices: Devices,
    size: DataSize,
    make_auxiliary_loss: MakeAuxiliaryLoss = lambda *_: AuxiliaryLoss(),
) -> list[PlannedStep]:
    """Returns one step per stage. As an upper bound, every stage has all the classes."""
    stage_names = sorted(settings.filter_stages(size.image_count).stages)
    return [_plan_stage(settings, name, devices, size, make_auxiliary_loss) for name in stage_names]


def _plan_stage(
    run_settings: LandmarkSettings,
    name: str,
    devices: Devices,
    size: DataSize,
    make_auxiliary_loss: MakeAuxiliaryLoss,
) -> PlannedStep:
    settings = run_settings.resolve_stage(name, size.image_count)
    stage = settings.stages[name]
    model_init = ensure_embedding_layer(
        ModelInit.create_abstract(settings.model, settings.init, settings.head.architecture)
    )
    is_pretrained = bool(settings.init or settings.get_parent_stage(name))
    trainable_block_count = count_trainable_blocks(stage, model_init, is_pretrained)
    schedule = Schedule.from_settings(settings, size.image_count, devices.mesh.size)
    images = _make_placeholder_images(size.class_count)

    def make_stage_task(task_devices: Devices, _batch_size: int) -> Task:
        model = make_landmark_model(
            settings,
            model_init.architecture,
            model_init.preprocessing,
            class_count=size.class_count,
            schedule=schedule,
            devices=task_devices,
            auxiliary_loss=make_auxiliary_loss(model_init, images, task_devices),
            trainable_block_count=trainable_block_count,
        )
        return make_task(settings, stage, images, model_init, model)

    metadata = {"stage": name, "may_be_shorter": bool(stage.patience or stage.subset == "clean")}
    return PlannedStep(make_stage_task, devices, schedule, metadata)


def _make_placeholder_images(class_count: int) -> LabeledImages:
    """Returns one image per class, without any pixels."""
    classes = np.arange(class_count, dtype=np.int32)
    return LabeledImages(
        parent=InMemorySource.from_bytes({}),
        rows=classes,
        class_names=[str(index) for index in range(class_count)],
        classes=classes,
        clean_mask=None,
    )
