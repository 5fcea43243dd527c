import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from retrieval_jax.base.errors import UserError
from retrieval_jax.config.settings import ModelSettings
from retrieval_jax.encoders.encoder import get_weight_shapes
from retrieval_jax.models.architectures import BACKBONES, make_vit_architecture
from retrieval_jax.models.attention import Attention
from retrieval_jax.models.factory import build_network
from retrieval_jax.models.layers import BatchNorm, Mode
from retrieval_jax.models.position_embeddings import compute_sincos_positions
from retrieval_jax.ops.compiler import get_compiler_options
from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.training.model_init import resolve_architecture
from tests.retrieval_jax.encoders.reference_models import make_seeded_encoder


def sample_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def initialize_params(architecture):
    network = build_network(architecture)
    initialize = jax.jit(functools.partial(network.init, mode=Mode()))
    variables = initialize(jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    return jax.device_get(variables["params"])


def make_seeded_variables(architecture, image_size):
    """Returns random variables in which no residual branch has a scale of zero."""
    weights = make_seeded_encoder(architecture, image_size).weights
    return traverse_util.unflatten_dict(weights, sep="/")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vit_small", 21_665_664),
        ("vit_base", 85_798_656),
        ("vit_large", pytest.approx(304e6, rel=0.005)),
        ("vit_huge", pytest.approx(632e6, rel=0.005)),
        # torchvision's totals, minus its 1000-class layer.
        ("resnet18", 11_689_512 - 513_000),
        ("resnet50", 25_557_032 - 2_049_000),
        ("resnet101", 44_549_160 - 2_049_000),
    ],
)
def test_parameter_count_matches_the_reference(name, expected):
    shapes = get_weight_shapes(BACKBONES[name], 224)
    assert sum(spec.size for key, spec in shapes.items() if key.startswith("params")) == expected


def test_sincos_positions_encode_the_row_before_the_column():
    table = compute_sincos_positions(2, 3, 16)[0]
    assert not table[0].any()
    assert table[2, ::4] == pytest.approx([0, 1, 0.841471, 0.540302], abs=1e-6)
    assert table[4, ::4] == pytest.approx([0.841471, 0.540302, 0, 1], abs=1e-6)


def test_single_query_attention_equals_the_first_row_of_full_attention():
    rng = np.random.default_rng(1)
    params = {
        name: {"kernel": 0.2 * rng.normal(size=(24, features)), "bias": rng.normal(size=features)}
        for name, features in [("qkv", 72), ("proj", 24)]
    }

    @jax.jit
    def compute_both_outputs(variables, x):
        attention = Attention(width=24, heads=3).bind(variables)
        return attention.attend_single_query(x[:, 0], x, Mode()), attention(x, Mode())

    actual, full_output = compute_both_outputs({"params": params}, sample_normal(2, 7, 24))
    np.testing.assert_allclose(actual, np.asarray(full_output)[:, :1], atol=1e-5)


def test_batch_norm_treats_interleaved_views_as_separate_passes():
    x = sample_normal(6, 2, 3, 4)
    x[:, 1] = 5 + 3 * x[:, 1]
    expected_mean = np.zeros(4)
    expected_variance = np.ones(4)
    for view in range(2):
        expected_mean = 0.9 * expected_mean + 0.1 * x[:, view].mean((0, 1))
        expected_variance = 0.9 * expected_variance + 0.1 * x[:, view].var((0, 1), ddof=1)
    expected = (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1e-5)

    @jax.jit
    def apply_batch_norm(batch):
        variables = BatchNorm().init(jax.random.key(0), batch, Mode())
        return BatchNorm().apply(variables, batch, Mode(train=True, views=2), mutable=True)

    y, variables = apply_batch_norm(x.reshape(12, 3, 4))
    np.testing.assert_allclose(np.reshape(y, x.shape), expected, atol=1e-5)
    np.testing.assert_allclose(variables["batch_stats"]["mean"], expected_mean, rtol=1e-5)
    np.testing.assert_allclose(variables["batch_stats"]["var"], expected_variance, rtol=1e-5)


def test_vit_initialization_has_the_official_bounds():
    params = initialize_params(resolve_architecture(ModelSettings(width=96, depth=1)))
    block = params["blocks.0"]
    for layer, fan_sum in [
        (block["attn"]["qkv"], 2 * 96),
        (block["attn"]["proj"], 2 * 96),
        (block["mlp.fc1"], 5 * 96),
        (params["patch_embed"]["proj"], 768 + 96),
    ]:
        assert np.abs(layer["kernel"]).max() == pytest.approx(math.sqrt(6 / fan_sum), rel=0.01)
        assert not layer["bias"].any()
    assert np.std(params["cls_token"]) == pytest.approx(1e-6, rel=0.3)


def test_resnet_initialization_zeroes_the_last_scale_and_uses_fan_out():
    block = initialize_params({"family": "resnet", "stages": [1], "bottleneck": True})["layer1.0"]
    assert not block["bn3"]["scale"].any()
    assert block["bn2"]["scale"].all()
    assert np.std(block["conv3"]["kernel"]) == pytest.approx(math.sqrt(2 / 256), rel=0.03)


@functools.cache
def compute_vit_features_and_gradient(numerics):
    architecture = make_vit_architecture(32, depth=2, heads=2, patch_size=4, stem="conv")
    network = build_network(architecture)

    def compute_outputs(variables, images, cotangent):
        features, pullback = jax.vjp(lambda v: network.apply(v, images, Mode(numerics)), variables)
        (gradients,) = pullback(cotangent)
        return features, gradients["params"]["blocks.0"]["mlp.fc1"]["kernel"]

    function = jax.jit(compute_outputs, compiler_options=get_compiler_options(numerics.platform))
    variables = make_seeded_variables(architecture, 16)
    return jax.device_get(function(variables, sample_normal(4, 16, 16, 3), sample_normal(4, 32)))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_bfloat16_returns_float32_features_and_gradients_close_to_the_reference(platform):
    outputs = compute_vit_features_and_gradient(Numerics.from_precision("bfloat16", platform))
    expected_outputs = compute_vit_features_and_gradient(Numerics())
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert actual.dtype == np.float32
        assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.03


@pytest.mark.parametrize(
    "architecture",
    [
        make_vit_architecture(128, depth=2, heads=4, patch_size=4, stem="patches"),
        {"family": "resnet", "stages": [1, 1], "bottleneck": True},
    ],
    ids=["vit", "resnet"],
)
def test_cpu_implementations_and_compiler_options_give_the_reference_gradients(architecture):
    network = build_network(architecture)
    variables = make_seeded_variables(architecture, 32)
    images = sample_normal(8, 32, 32, 3)

    def compute_gradients(numerics):
        def compute_loss(params, images):
            mode = Mode(numerics, train=True, views=2)
            inputs = variables | {"params": params}
            features, _ = network.apply(inputs, images, mode, mutable="batch_stats")
            return jnp.sum(features * np.sin(np.arange(features.size)).reshape(features.shape))

        options = get_compiler_options(numerics.platform)
        function = jax.jit(jax.grad(compute_loss), compiler_options=options)
        gradients = jax.device_get(function(variables["params"], images))
        return np.concatenate([gradient.ravel() for gradient in jax.tree.leaves(gradients)])

    expected = compute_gradients(Numerics())
    actual = compute_gradients(Numerics.from_precision("float32", "cpu"))
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (ModelSettings("resnet18", depth=3), "model.depth"),
        (ModelSettings(heads=7), "model.heads 7"),
        (ModelSettings(image_size=100), "model.image_size 100"),
        (ModelSettings("vit_conv_base", patch_size=14), "conv stem"),
    ],
)
def test_invalid_sizes_are_rejected_with_their_config_key(settings, message):
    with pytest.raises(UserError, match=message):
        resolve_architecture(settings)
