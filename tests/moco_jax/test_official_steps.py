"""Compares six train steps with values that the official MoCo v3 code computed in float64."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from flax import traverse_util
from safetensors.numpy import load_file

from moco_jax.settings import MocoSettings, ObjectiveSettings
from moco_jax.step import Moco, make_moco
from retrieval_jax.base.mesh import Devices
from retrieval_jax.config.settings import ModelSettings, OptimizerSettings
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.external.pytorch import to_torch_name
from retrieval_jax.models.layers import Mode
from retrieval_jax.models.position_embeddings import compute_sincos_positions
from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.training.model_init import resolve_architecture
from retrieval_jax.training.schedules import Schedule
from retrieval_jax.training.state import TrainState


class Recipe(NamedTuple):
    backbone: str
    image_size: int
    patch_size: int
    optimizer: str
    peak_learning_rate: float
    weight_decay: float


class ReferenceRun(NamedTuple):
    """Our trainer for a recipe, and the official values in the layout of its pytrees."""

    moco: Moco
    pixels: np.ndarray
    initial_state: TrainState
    final_state: TrainState
    first_gradients: Any
    expected: Any


RECIPES = {
    "vit_adamw": Recipe("vit_small", 32, 8, "adamw", 2e-3, 0.1),
    "vit_lars": Recipe("vit_small", 32, 8, "lars", 4.0, 0.01),
    "convstem_adamw": Recipe("vit_conv_small", 64, 16, "adamw", 2e-3, 0.1),
}


def convert_official_tensors(tensors, abstract_tree, encoder_name="base_encoder"):
    """Returns the official tensors in the layout of `abstract_tree`. A missing gradient is zero."""
    prefixes = {
        "encoder": encoder_name,
        "projector": f"{encoder_name}.head",
        "predictor": "predictor",
    }

    def convert_tensor(path, abstract_array):
        module_name, *keys = (entry.key for entry in path)
        name = to_torch_name("/".join(["params", "module", prefixes[module_name], *keys]))
        tensor = tensors.get(name, np.zeros(abstract_array.size, np.float32))
        if keys[-1] == "kernel" and tensor.ndim > 1:
            tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
        return tensor.reshape(abstract_array.shape)

    return jax.tree.map_with_path(convert_tensor, abstract_tree)


def load_official_state(path, abstract_state):
    tensors = load_file(path)
    return TrainState(
        step=None,
        params=convert_official_tensors(tensors, abstract_state.params),
        batch_stats=convert_official_tensors(tensors, abstract_state.batch_stats),
        optimizer=None,
        extra={
            collection: convert_official_tensors(tensors, tree, "momentum_encoder")
            for collection, tree in abstract_state.extra.items()
        },
    )


@functools.cache
def load_reference_run(shared_directory, name):
    recipe = RECIPES[name]
    model = ModelSettings(
        recipe.backbone,
        image_size=recipe.image_size,
        patch_size=recipe.patch_size,
        width=48,
        depth=2,
        heads=4,
    )
    settings = MocoSettings(
        precision="float32",
        model=model,
        moco=ObjectiveSettings(hidden_width=64, output_width=16, momentum=0.9),
        optimizer=OptimizerSettings(recipe.optimizer, weight_decay=recipe.weight_decay),
    )
    moco = make_moco(
        settings,
        resolve_architecture(model),
        Preprocessing(recipe.image_size, 1.0),
        Schedule(16, total_steps=6, warmup_steps=2, peak_learning_rate=recipe.peak_learning_rate),
        Devices.from_runtime(),
    )
    abstract_state = jax.eval_shape(moco.init_state, jax.random.key(0), {})
    path_prefix = shared_directory / "reference" / f"moco_{name}"
    expected = dict(np.load(f"{path_prefix}.npz"))
    gradient_tensors = load_file(f"{path_prefix}_first_gradient.safetensors")
    return ReferenceRun(
        moco=moco,
        pixels=expected["views"].swapaxes(0, 1),
        initial_state=load_official_state(f"{path_prefix}_before.safetensors", abstract_state),
        final_state=load_official_state(f"{path_prefix}_after.safetensors", abstract_state),
        first_gradients=convert_official_tensors(gradient_tensors, abstract_state.params),
        expected=expected,
    )


def flatten_arrays(tree):
    return traverse_util.flatten_dict(jax.device_get(tree), sep="/")


def flatten_variables(state):
    return flatten_arrays({"params": state.params, "stats": state.batch_stats, "f_k": state.extra})


def assert_gradients_match(actual_tree, expected_tree, tolerance):
    actual = flatten_arrays(actual_tree)
    expected = flatten_arrays(expected_tree)
    for name in actual.keys() - {"encoder/norm/bias"}:  # That one is zero in exact arithmetic.
        error = np.abs(actual[name] - expected[name]).max()
        assert error <= tolerance * np.abs(expected[name]).max(), name


@pytest.fixture(params=RECIPES)
def reference(shared_directory, request):
    return load_reference_run(shared_directory, request.param)


def test_first_loss_and_gradients_match_in_float32(reference):
    moco = reference.moco

    @jax.jit
    def compute_loss_and_gradients(state, views):
        keys = moco.encode_views(state.extra["params"], state.extra["batch_stats"], views).outputs
        return jax.value_and_grad(moco.compute_loss, has_aux=True)(state.params, state, views, keys)

    state = reference.initial_state._replace(step=0)
    (loss, _), gradients = compute_loss_and_gradients(state, reference.pixels)
    assert loss == pytest.approx(reference.expected["loss"][0], abs=1e-4)
    assert_gradients_match(gradients, reference.first_gradients, tolerance=1e-4)


def test_six_steps_match_in_float64(reference, request):
    """In float32, Adam amplifies the rounding error of a near-zero gradient to a full step."""
    jax.config.update("jax_enable_x64", True)
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))
    mode = dataclasses.replace(reference.moco.mode, numerics=Numerics("float64"))
    moco = dataclasses.replace(reference.moco, mode=mode, normalize_pixels=lambda x: x)
    views = (reference.pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    state = jax.tree.map(lambda array: array.astype(np.float64), reference.initial_state)
    state = state._replace(step=np.int64(0), optimizer=jax.jit(moco.optimizer.init)(state.params))

    train_step = jax.jit(moco.train_step)
    for step in range(6):
        # With NumPy inputs every call has the same signature, so the step is compiled once.
        state, metrics, outputs = jax.device_get(train_step(jax.device_get(state), views))
        for name in ("loss", "learning_rate", "momentum"):
            assert metrics[name] == pytest.approx(reference.expected[name][step], abs=5e-6)
        if step == 0:
            assert_gradients_match(outputs.gradients, reference.first_gradients, tolerance=5e-6)

    @jax.jit
    def compute_features(params, batch_stats, images):
        variables = {"params": params["encoder"], "batch_stats": batch_stats["encoder"]}
        return moco.modules["encoder"].apply(variables, images, Mode())

    features = compute_features(state.params, state.batch_stats, views[:, 0])
    np.testing.assert_allclose(features, reference.expected["features_after"], atol=5e-5, rtol=0)
    expected_variables = flatten_variables(reference.final_state)
    for name, array in flatten_variables(state).items():
        np.testing.assert_allclose(array, expected_variables[name], atol=5e-5, rtol=0, err_msg=name)


def test_sincos_positions_match_the_official_table(shared_directory):
    tensors = load_file(shared_directory / "reference" / "moco_vit_adamw_before.safetensors")
    expected = tensors["module.base_encoder.pos_embed"]
    np.testing.assert_allclose(compute_sincos_positions(4, 4, 48), expected, atol=1e-6)
