import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from safetensors.numpy import save_file

import retrieval_jax as rj
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.encoder import get_weight_shapes
from retrieval_jax.encoders.external.pytorch import from_torch_tensors
from retrieval_jax.models.architectures import BACKBONES
from tests.retrieval_jax.encoders.reference_models import (
    compute_relative_error,
    make_feature_function,
    requires_hub,
)
from tests.retrieval_jax.encoders.timm_reference import (
    HUB_IMAGE_SIZES,
    HUB_MODELS,
    LARGER_EFFICIENTNETS,
    REFERENCE_PATH,
    SEEDED_IMAGE_SIZES,
    make_input_batch,
    make_seeded_tensor,
)

with np.load(REFERENCE_PATH) as reference_file:
    TIMM_FEATURES = dict(reference_file)
TIMM_SHAPES = json.loads(TIMM_FEATURES.pop("shapes").item())


def save_timm_model(directory, name, tensors, **config_changes):
    """Writes `tensors` with a config for the model `name`, and returns the weights file."""
    save_file(tensors, directory / "model.safetensors")
    pretrained_config = {
        "input_size": [3, SEEDED_IMAGE_SIZES[name], SEEDED_IMAGE_SIZES[name]],
        "crop_pct": 0.9,
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
        "interpolation": "bicubic",
        "classifier": list(TIMM_SHAPES[name])[-1].removesuffix(".bias"),
    }
    config = {"architecture": name, "pretrained_cfg": pretrained_config, **config_changes}
    (directory / "config.json").write_text(json.dumps(config))
    return directory / "model.safetensors"


def make_zero_tensors(name):
    return {key: np.zeros(shape, np.float32) for key, shape in TIMM_SHAPES[name].items()}


@requires_hub
@pytest.mark.parametrize("name", HUB_MODELS)
def test_hub_models_match_timm_at_even_and_odd_sizes(name):
    compute_features = make_feature_function(rj.load_encoder(f"hf:timm/{name}"), "cpu")
    for image_size in HUB_IMAGE_SIZES:
        features = compute_features(make_input_batch(image_size))
        assert compute_relative_error(features, TIMM_FEATURES[f"{name}/{image_size}"]) < 1e-4


@pytest.mark.parametrize(("name", "image_size"), SEEDED_IMAGE_SIZES.items())
def test_a_weights_file_matches_timm_with_the_reference_operations(tmp_path, name, image_size):
    tensors = {key: make_seeded_tensor(key, shape) for key, shape in TIMM_SHAPES[name].items()}
    encoder = rj.load_encoder(save_timm_model(tmp_path, name, tensors))
    expected_preprocessing = Preprocessing(image_size, 0.9, (0.5,) * 3, (0.25,) * 3, "bicubic")
    assert encoder.preprocessing == expected_preprocessing
    features = make_feature_function(encoder, "tpu")(make_input_batch(image_size))
    assert compute_relative_error(features, TIMM_FEATURES[name]) < 1e-4


@pytest.mark.parametrize("name", LARGER_EFFICIENTNETS)
def test_larger_efficientnets_have_timms_tensor_names_and_shapes(name, monkeypatch):
    def create_zero_parameter(module, parameter_name, _initializer, shape):
        return module.variable("params", parameter_name, jnp.zeros, shape).value

    # Tracing the random initializers is slow, and they do not affect names or shapes.
    monkeypatch.setattr(nn.Module, "param", create_zero_parameter)
    tensors = {
        key: tensor
        for key, tensor in make_zero_tensors(name).items()
        if not key.startswith("classifier") and not key.endswith("tracked")
    }
    weights = from_torch_tensors(tensors, get_weight_shapes(BACKBONES[name], 32), name)
    assert len(weights) == len(tensors)


def test_error_lists_missing_unused_and_misshapen_tensors(tmp_path):
    tensors = make_zero_tensors("resnet18")
    tensors["extra.weight"] = tensors.pop("bn1.bias")
    tensors["conv1.weight"] = np.zeros((64, 7, 7, 3), np.float32)
    save_timm_model(tmp_path, "resnet18", tensors)
    message = "missing: bn1.bias; unused: extra.weight; wrong shape: conv1.weight"
    with pytest.raises(rj.UserError, match=message):
        rj.load_encoder(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "swin_t"}, "swin_t is not supported; export it to ONNX"),
        ({"global_pool": "max"}, "global_pool"),
        ({"pretrained_cfg": {}}, "not in timm's"),
    ],
)
def test_an_unsupported_config_is_rejected(tmp_path, changes, message):
    with pytest.raises(rj.UserError, match=message):
        rj.load_encoder(save_timm_model(tmp_path, "resnet18", tensors={}, **changes))
