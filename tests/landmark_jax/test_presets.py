import functools
from unittest import mock

import numpy as np
import pytest

import retrieval_jax as rj
from landmark_jax.settings import LandmarkSettings
from retrieval_jax.config.files import parse_config
from retrieval_jax.models.architectures import BACKBONES
from retrieval_jax.planning.plan import build_planned_steps
from retrieval_jax.training.schedules import Schedule
from tests.examples import TPU

# The batch size and image size of each stage.
B7_STAGES = {
    "1_clean": (64, 512),
    "2_all": (64, 512),
    "3_640": (32, 640),
    "3_736": (32, 736),
    "4_clean_x2": (32, 736),
}


def load_settings(preset, overrides=None):
    return parse_config(rj.load_config(preset, overrides), LandmarkSettings)


@functools.cache
def lower_stage(batch_size, image_size):
    """Lowers the first stage of `landmark_b7` with these sizes; others differ only in their data.

    Tracing B7 is slow, so the smaller image sizes use only the first of its repeated blocks.
    """
    overrides = {} if image_size == 736 else {"depth_factor": 0.25}
    with mock.patch.dict(BACKBONES["tf_efficientnet_b7"], overrides):
        planned_steps = build_planned_steps(rj.load_config("landmark_b7"), TPU)
    stage_index = list(B7_STAGES.values()).index((batch_size, image_size))
    exported = planned_steps[stage_index].lower()
    return exported.platforms, exported.nr_devices, exported.mlir_module()


@pytest.mark.parametrize("stage_name", B7_STAGES)
def test_b7_stage_lowers_for_eight_tpu_devices(stage_name):
    batch_size, image_size = B7_STAGES[stage_name]
    settings = load_settings("landmark_b7").resolve_stage(stage_name)
    assert (settings.batch_size, settings.model.image_size) == (batch_size, image_size)
    platforms, device_count, mlir = lower_stage(batch_size, image_size)
    assert (platforms, device_count) == (("tpu",), 8)
    assert f"{batch_size}x{image_size}x{image_size}x3xui8" in mlir
    assert "203096x1x512xf32" in mlir
    assert "callback" not in mlir


def test_learning_rate_halves_after_100_000_steps():
    settings = load_settings("landmark_b7").resolve_stage("3_640")
    schedule = Schedule.from_settings(settings, image_count=4_060_592)
    assert schedule.compute_learning_rate(np.array([0, 100_000])) == pytest.approx([1e-3, 5e-4])


def test_clean_return_preset_branches_and_ends_on_the_clean_subset():
    settings = load_settings("landmark_b7_clean_return")
    parents = [settings.get_parent_stage(name) for name in sorted(settings.stages)]
    assert parents == [None, "1_clean", "2_all", "2_all", "3_736"]
    assert settings.stages["4_clean"].subset == "clean"


@pytest.mark.parametrize("variant", ["b5", "b6"])
def test_smaller_ensemble_members_end_with_the_third_stage(variant):
    settings = load_settings(f"landmark_{variant}")
    assert settings.model.name == f"tf_efficientnet_{variant}"
    assert max(settings.stages) == "3_736"


def test_override_applies_to_every_stage_that_is_not_overridden_itself():
    settings = load_settings("landmark_b7", {"batch_size": "8", "stages.3_640.batch_size": "16"})
    assert [settings.resolve_stage(name).batch_size for name in B7_STAGES] == [8, 8, 16, 8, 8]
