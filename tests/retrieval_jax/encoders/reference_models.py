"""Small models for tests, and functions that compare their output with a reference."""

import json
import os

# The library fixes its cache directory on import. Importing it during collection, before a fixture
# redirects XDG_CACHE_HOME, makes the download tests reuse the user's cache.
import huggingface_hub.constants  # noqa: F401
import jax
import numpy as np
import pytest

import retrieval_jax as rj
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.encoder import get_weight_shapes
from retrieval_jax.models.factory import make_inference_function
from retrieval_jax.ops.numerics import Numerics
from tests.retrieval_jax.encoders.pretrained_reference import REFERENCE_PATH, write_seeded_tensors
from tests.retrieval_jax.encoders.timm_reference import make_seeded_tensor

with np.load(REFERENCE_PATH) as reference_file:
    REFERENCE_FEATURES = dict(reference_file)
CASES = json.loads(REFERENCE_FEATURES.pop("cases").item())

requires_hub = pytest.mark.skipif(
    not os.environ.get("CI"), reason="downloads pretrained weights; set CI=1 to run it"
)


def save_reference_model(directory, case, **changes):
    """Writes the model `case` in its library's format, with `changes` to its config.json."""
    directory.mkdir(exist_ok=True)
    write_seeded_tensors(directory, CASES[case]["shapes"])
    for file_name, text in CASES[case]["files"].items():
        content = json.loads(text)
        if file_name == "config.json":
            content |= changes
        (directory / file_name).write_text(json.dumps(content))
    return directory


def make_seeded_encoder(architecture, image_size):
    """Returns an encoder with random weights, without compiling its initialization."""
    weights = {}
    for name, spec in get_weight_shapes(architecture, image_size).items():
        # Seeded tensors are scaled by their fan-in in PyTorch's layout, which is the transpose.
        weights[name] = make_seeded_tensor(name, spec.shape[::-1]).T.copy()
        if name.endswith(("/var", "/scale")):
            weights[name] += 1
    return rj.Encoder(architecture, Preprocessing(image_size, None), weights)


def make_feature_function(encoder, platform):
    """Returns a jitted function from normalized images to the unnormalized float32 features."""
    numerics = Numerics.from_precision("float32", platform)
    encode_images = jax.jit(make_inference_function(encoder.architecture, numerics, raw=True))
    return lambda images: np.asarray(encode_images(encoder.weights, images))


def compute_reference_vectors(encoder):
    """Returns three random images, and their float32 vectors from the reference operations."""
    size = encoder.preprocessing.size
    pixels = np.random.default_rng(0).integers(256, size=(3, size, size, 3), dtype=np.uint8)
    return pixels, np.asarray(
        jax.jit(encoder.get_embed_function(Numerics()))(encoder.weights, pixels)
    )


def compute_relative_error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()
