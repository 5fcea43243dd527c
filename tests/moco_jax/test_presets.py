"""The pre-training presets against the published recipes and models."""

import math
from pathlib import Path

import jax
import pytest

import retrieval_jax as rj
from moco_jax.settings import MocoSettings
from moco_jax.step import make_moco
from retrieval_jax.config.files import parse_config
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.models.architectures import BACKBONES
from retrieval_jax.planning.plan import build_planned_steps
from retrieval_jax.training.model_init import resolve_architecture
from retrieval_jax.training.schedules import Schedule
from tests.examples import TPU

IMAGENET_SIZE = 1_281_167
PUBLISHED_RECIPES = {  # Optimizer, epochs, peak learning rate, weight decay, tau, momentum.
    "vit_s": ("adamw", 300, 2.4e-3, 0.1, 0.2, 0.99),
    "vit_s_batch1024": ("adamw", 300, 6e-4, 0.1, 0.2, 0.99),
    "vit_b": ("adamw", 300, 2.4e-3, 0.1, 0.2, 0.99),
    "vit_b_lamb": ("lamb", 100, 8e-3, 1e-3, 0.2, 0.99),
    "resnet50": ("lars", 100, 9.6, 1e-6, 1.0, 0.99),
    "resnet50_300ep": ("lars", 300, 4.8, 1e-6, 1.0, 0.99),
    "resnet50_1000ep": ("lars", 1000, 4.8, 1.5e-6, 1.0, 0.996),
}


def load_settings(name):
    return parse_config(rj.load_config(name), MocoSettings)


@pytest.mark.parametrize("name", PUBLISHED_RECIPES)
def test_preset_has_the_published_hyperparameters(name):
    settings = load_settings(name)
    assert settings.data.source == "tfds:imagenet2012/train"
    hyperparameters = (
        settings.optimizer.name,
        settings.epochs,
        Schedule.from_settings(settings, IMAGENET_SIZE).peak_learning_rate,
        settings.optimizer.weight_decay,
        settings.moco.tau,
        settings.moco.momentum,
    )
    assert hyperparameters == pytest.approx(PUBLISHED_RECIPES[name])


@pytest.mark.parametrize(("name", "patch_size"), [("vit_l", 16), ("vit_h", 14), ("moco_small", 4)])
def test_preset_is_the_same_by_name_and_by_path(name, patch_size):
    settings = load_settings(Path(__file__).parents[2] / "configs" / f"{name}.py")
    assert settings == load_settings(name)
    assert resolve_architecture(settings.model)["patch_size"] == patch_size


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [("vit_s", 84_266_752), ("vit_b", 215_678_464), ("resnet50", 68_012_160)],
)
def test_both_encoders_and_the_predictor_have_the_official_parameter_count(name, expected_count):
    settings = load_settings(name)
    moco = make_moco(
        settings,
        resolve_architecture(settings.model),
        Preprocessing(settings.model.image_size, 1.0),
        Schedule.from_settings(settings, IMAGENET_SIZE),
        TPU,
    )
    state = jax.eval_shape(moco.init_state, jax.random.key(0), {})
    arrays = jax.tree.leaves([state.params, state.extra["params"]])
    assert sum(math.prod(array.shape) for array in arrays) == expected_count


@pytest.mark.parametrize(
    ("name", "backbone", "depth_overrides"),
    [("vit_b", "vit_base", {"depth": 2}), ("resnet50", "resnet50", {"stages": [2, 1]})],
)
def test_step_at_batch_4096_lowers_for_eight_tpu_devices(
    name, backbone, depth_overrides, monkeypatch
):
    # Further blocks add tracing time and no other kind of operation.
    monkeypatch.setitem(BACKBONES, backbone, BACKBONES[backbone] | depth_overrides)
    (planned_step,) = build_planned_steps(rj.load_config(name, {"chunk_size": 64}), TPU)
    exported = planned_step.lower()
    assert exported.platforms == ("tpu",)
    assert exported.nr_devices == 8
    stablehlo = exported.mlir_module()
    assert "4096x2x224x224x3xui8" in stablehlo
    assert "xbf16>" in stablehlo
    assert "callback" not in stablehlo
    assert {str(array.dtype) for array in exported.out_avals} == {"float32", "int32"}
