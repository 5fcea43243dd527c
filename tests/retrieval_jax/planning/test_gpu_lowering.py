"""Traces and lowers for an H100 with the GPU implementations selected. No GPU is needed."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import retrieval_jax as rj
from benchmarks import h100
from benchmarks.plans import PRESETS
from retrieval_jax.base.mesh import Devices
from retrieval_jax.encoders.encoder import get_weight_shapes
from retrieval_jax.models import architectures, efficientnet
from retrieval_jax.models.factory import build_network, make_inference_function
from retrieval_jax.models.layers import Mode
from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.planning.plan import build_planned_steps
from tests.retrieval_jax.encoders.reference_models import CASES, save_reference_model

# cuDNN's operations cannot be lowered over an abstract mesh.
GPU = Devices("gpu", jax.sharding.Mesh(jax.devices()[:1], "batch"), math.inf)
NUMERICS = Numerics.from_precision("auto", "gpu")
CUDNN_FORWARD = "__cudnn$fmhaSoftmax("
CUDNN_BACKWARD = "__cudnn$fmhaSoftmaxBackward("


@pytest.fixture(autouse=True)
def _h100_implementations():
    with h100.select_h100_implementations():
        yield


@pytest.fixture
def shallow_backbones(monkeypatch):
    """Drops repeated blocks, which add tracing time and no other kind of operation."""
    monkeypatch.setattr(efficientnet, "_B0", efficientnet._B0[:2])
    depth_overrides = {"depth": 2, "stages": [1, 1], "depth_factor": 0.25}
    for name, architecture in architectures.BACKBONES.items():
        overrides = {key: value for key, value in depth_overrides.items() if key in architecture}
        monkeypatch.setitem(architectures.BACKBONES, name, architecture | overrides)


def lower_inference(architecture, image_size):
    images = jax.ShapeDtypeStruct((8, image_size, image_size, 3), np.float32)
    function = jax.jit(make_inference_function(architecture, NUMERICS, raw=False))
    traced = function.trace(get_weight_shapes(architecture, image_size), images)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def lower_step(planned_step):
    traced = planned_step.step.trace(*planned_step.abstract_arguments)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.usefixtures("shallow_backbones")
@pytest.mark.parametrize("preset", PRESETS)
def test_each_step_of_a_preset_lowers(preset, tmp_path):
    config = rj.load_config(preset, {"plan.images": 10**5, "plan.classes": 100})
    if preset in ("adapt", "upgrade"):  # DINOv2 has an odd token count.
        config.init = str(save_reference_model(tmp_path, "dinov2"))
    else:
        config.init = None  # `model.name` has the same architecture, and needs no download.
    if "chunk_size" in config:
        config.chunk_size = config.batch_size // 2
    for planned_step in build_planned_steps(config, GPU):
        is_vit = planned_step.task.model_init.architecture["family"] == "vit"
        assert (CUDNN_FORWARD in lower_step(planned_step)) == is_vit


@pytest.mark.usefixtures("shallow_backbones")
@pytest.mark.parametrize("name", architectures.BACKBONES)
def test_built_in_backbone_lowers_for_inference(name):
    stablehlo = lower_inference(architectures.BACKBONES[name], 224)
    assert (CUDNN_FORWARD in stablehlo) == name.startswith("vit")


@pytest.mark.parametrize("case", CASES)
def test_pretrained_family_lowers_for_inference(case, tmp_path):
    encoder = rj.load_encoder(save_reference_model(tmp_path, case))
    stablehlo = lower_inference(encoder.architecture, encoder.preprocessing.size)
    assert (CUDNN_FORWARD in stablehlo) == (encoder.architecture["family"] == "vit")


@pytest.mark.usefixtures("shallow_backbones")
def test_vit_b_at_batch_4096_trains_with_cudnn_attention():
    (planned_step,) = build_planned_steps(rj.load_config("vit_b", {"chunk_size": 256}), GPU)
    stablehlo = lower_step(planned_step)
    assert CUDNN_BACKWARD in stablehlo
    assert "512x198x12x64xbf16" in stablehlo  # 197 tokens, padded.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pooling": "avg", "registers": 2},
        {"positions": "rotary"},
        {"mlp_norm": "batch"},
        {"class_token": False, "patch_size": 4},
    ],
    ids=str,
)
def test_padded_tokens_change_neither_features_nor_gradients(options, monkeypatch):
    architecture = architectures.make_vit_architecture(
        width=16, depth=2, heads=2, patch_size=6, stem="patches"
    )
    network = build_network(architecture | options)
    rng = np.random.default_rng(0)
    images = rng.normal(size=(3, 12, 12, 3)).astype(np.float32)
    # Sampling the weights with NumPy avoids compiling the initializers.
    variables = jax.tree.map(
        lambda array: rng.normal(0, 0.3, array.shape).astype(array.dtype),
        jax.eval_shape(lambda: network.init(jax.random.key(0), images, Mode())),
    )

    def compute_features_and_gradients():
        # A new function for each call, so that JAX traces it again after the monkeypatch.
        def compute_loss(params):
            features, _ = network.apply(
                variables | {"params": params}, images, Mode(train=True), mutable="batch_stats"
            )
            return jnp.sin(features).sum(), features

        return jax.tree.leaves(jax.jit(jax.grad(compute_loss, has_aux=True))(variables["params"]))

    unpadded_arrays = compute_features_and_gradients()
    monkeypatch.setattr(Numerics, "get_sequence_length", lambda _, count, __: count + 1)
    for actual, expected in zip(compute_features_and_gradients(), unpadded_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
