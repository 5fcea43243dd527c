"""`Encoder`, which every trainer produces and everything downstream accepts."""

import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from retrieval_jax.base.lazy import LazyModule
from retrieval_jax.base.trace_cache import cache_trace, get_or_compute
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.identity import Identity, compute_encoder_fingerprint
from retrieval_jax.models.architectures import Architecture
from retrieval_jax.models.position_embeddings import resize_position_embedding
from retrieval_jax.ops.compiler import get_compiler_options
from retrieval_jax.ops.numerics import Numerics

MOMENTUM_PREFIX = "momentum:"  # Selects a MoCo checkpoint's momentum encoder, not the online one.
Weights = dict[str, Any]  # Arrays by names such as "params/blocks.0/attn/qkv/kernel".
EmbedFunction = Callable[[Weights, jax.Array], jax.Array]
_POSITION_EMBEDDING = "params/pos_embed"
_factory: Any = LazyModule("retrieval_jax.models.factory")  # A cached trace needs no Flax import.


@dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """A network with its weights and its preprocessing. `load_encoder` returns one.

    Attributes:
      architecture: the backbone's family and sizes.
      preprocessing: how an image is resized and normalized.
      weights: the parameters and batch statistics, by name.
      compatible_with: the fingerprints of other encoders whose galleries this one can search.
      location: the MODEL string that loads this encoder from any working directory, if any.
      raw: whether the output is the unnormalized features, as a linear probe needs.
    """

    architecture: Architecture
    preprocessing: Preprocessing
    weights: Weights
    compatible_with: tuple[str, ...] = ()
    location: str | None = None
    raw: bool = False

    def __repr__(self) -> str:
        # The fingerprint is omitted because computing it reads all the weights.
        return (
            f"Encoder(family={self.architecture.get('family')!r}, "
            f"image_size={self.preprocessing.size}, weights=<{len(self.weights)} arrays>, "
            f"compatible_with={self.compatible_with!r}, location={self.location!r})"
        )

    @functools.cached_property
    def identity(self) -> Identity:
        """The fingerprint of this encoder, and those that it is compatible with."""
        fingerprint = compute_encoder_fingerprint(
            self.architecture, self.preprocessing, self.weights
        )
        return Identity(fingerprint, self.compatible_with)

    @property
    def is_onnx(self) -> bool:
        """Whether this is an ONNX model, which can embed but cannot be trained or exported."""
        return bool(self.architecture["family"] == "onnx")

    def get_embed_function(self, numerics: Numerics) -> EmbedFunction:
        """Returns a function from (weights, uint8 pixels [B, H, W, 3]) to unit vectors [B, D]."""
        architecture_json = json.dumps(self.architecture)
        return _make_embed_function(architecture_json, self.preprocessing, numerics, self.raw)

    def get_jitted_function(self, numerics: Numerics) -> EmbedFunction:
        """Returns the function of `get_embed_function`, jitted with the platform's options."""
        architecture_json = json.dumps(self.architecture)
        return _make_jitted_function(architecture_json, self.preprocessing, numerics, self.raw)


def get_weight_shapes(architecture: Architecture, image_size: int) -> Weights:
    """Returns a `jax.ShapeDtypeStruct` for each weight of `architecture`, by name."""
    _, weight_specs = _infer_shapes(json.dumps(architecture), image_size)
    return {
        name: jax.ShapeDtypeStruct(shape, dtype) for name, (shape, dtype) in weight_specs.items()
    }


def get_feature_dimension(architecture: Architecture, image_size: int) -> int:
    """Returns the dimension of the vectors that `architecture` outputs."""
    dimension, _ = _infer_shapes(json.dumps(architecture), image_size)
    return int(dimension)


def resize_encoder(encoder: Encoder, image_size: float) -> Encoder:
    """Returns `encoder` for the supported image size that is nearest to `image_size`.

    A ViT's size is a multiple of its patch size, and its position embedding is resized.
    """
    patch_size = encoder.architecture.get("patch_size", 1)
    size = patch_size * max(1, round(image_size / patch_size))
    if size == encoder.preprocessing.size:
        return encoder
    fixed_shape = encoder.preprocessing.fixed_shape
    if fixed_shape:
        scale = size / encoder.preprocessing.size
        fixed_shape = tuple(max(1, round(scale * length)) for length in fixed_shape)
    preprocessing = dataclasses.replace(encoder.preprocessing, size=size, fixed_shape=fixed_shape)
    weights = encoder.weights | get_resized_weights(encoder, (size, size))
    return Encoder(encoder.architecture, preprocessing, weights)


def get_resized_weights(encoder: Encoder, image_shape: tuple[int, int]) -> Weights:
    """Returns only the weights that depend on the (height, width) of the images, resized."""
    if encoder.architecture["family"] != "vit" or _POSITION_EMBEDDING not in encoder.weights:
        return {}
    height, width = image_shape
    patch_size = encoder.architecture["patch_size"]
    grid = (height // patch_size, width // patch_size)
    table = np.asarray(encoder.weights[_POSITION_EMBEDDING])
    return {_POSITION_EMBEDDING: resize_position_embedding(table, grid)}


# The cached functions below take the architecture as JSON, because a dict is not hashable.
@functools.lru_cache(maxsize=64)
def _infer_shapes(architecture_json: str, image_size: int) -> Any:
    def trace_shapes() -> bytes:
        shapes = _factory.infer_shapes(json.loads(architecture_json), image_size)
        return json.dumps(shapes).encode()

    if _is_trace_cacheable(architecture_json):
        return json.loads(get_or_compute((architecture_json, image_size), trace_shapes))
    return json.loads(trace_shapes())


@functools.lru_cache(maxsize=64)
def _make_embed_function(
    architecture_json: str, preprocessing: Preprocessing, numerics: Numerics, raw: bool
) -> EmbedFunction:
    encode_images = _factory.make_inference_function(json.loads(architecture_json), numerics, raw)

    def embed_pixels(weights: Weights, pixels: jax.Array) -> jax.Array:
        return encode_images(weights, preprocessing.normalize_pixels(pixels))

    return embed_pixels


@functools.lru_cache(maxsize=64)  # Encoders that differ only in weights then compile once.
def _make_jitted_function(
    architecture_json: str, preprocessing: Preprocessing, numerics: Numerics, raw: bool
) -> EmbedFunction:
    def embed_pixels(weights: Weights, pixels: jax.Array) -> jax.Array:
        # The network is built here so that a hit in the trace cache does not import Flax.
        function = _make_embed_function(architecture_json, preprocessing, numerics, raw)
        return function(weights, pixels)

    def embed_with_trace_cache(weights: Weights, pixels: jax.Array) -> jax.Array:
        # The compiler options are in the key because they also select the layers' implementations.
        options = get_compiler_options(numerics.platform)
        key = (architecture_json, preprocessing, numerics, raw, options)
        return cache_trace(key, embed_pixels)(weights, pixels)

    # `jax.export` may not support a GPU's custom kernels, and is tested only on a CPU.
    if _is_trace_cacheable(architecture_json) and jax.default_backend() == "cpu":
        function: EmbedFunction = embed_with_trace_cache
    else:
        function = _make_embed_function(architecture_json, preprocessing, numerics, raw)
    return jax.jit(function, compiler_options=get_compiler_options(numerics.platform))


def _is_trace_cacheable(architecture_json: str) -> bool:
    """Returns False for user code, which may depend on anything and needs a trust check."""
    return bool(json.loads(architecture_json)["family"] != "custom")
