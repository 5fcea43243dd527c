"""Builds the Flax module for an architecture."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util

from retrieval_jax.base.user_code import UserClass
from retrieval_jax.models.architectures import Architecture
from retrieval_jax.models.backbone import Backbone
from retrieval_jax.models.convnet import ConvNet
from retrieval_jax.models.convnext import ConvNeXt
from retrieval_jax.models.efficientnet import EfficientNet
from retrieval_jax.models.layers import Mode, l2_normalize
from retrieval_jax.models.resnet import ResNet
from retrieval_jax.models.vit import ViT
from retrieval_jax.ops.numerics import Numerics

# The attributes of these classes are the keys of stored architectures, and cannot be renamed.
_BACKBONE_CLASSES = {
    "vit": ViT,
    "resnet": ResNet,
    "efficientnet": EfficientNet,
    "convnet": ConvNet,
    "convnext": ConvNeXt,
}


def build_network(architecture: Architecture) -> nn.Module:
    """Builds a module that maps (normalized images [B, H, W, 3], Mode) to float32 [B, D]."""
    attributes = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in architecture.items()
    }
    if attributes.pop("family") == "custom":
        user_class = UserClass(*attributes.pop("code"))
        return user_class.load_class(Backbone)(**attributes)
    return _BACKBONE_CLASSES[architecture["family"]](**attributes)


def infer_shapes(architecture: Architecture, image_size: int) -> tuple[int, dict[str, Any]]:
    """Returns the feature dimension, and the shape and dtype name of each weight by its name."""
    images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), np.float32)
    initialize = functools.partial(build_network(architecture).init_with_output, mode=Mode())
    features, variables = jax.eval_shape(initialize, jax.random.key(0), images)
    weights = traverse_util.flatten_dict(variables, sep="/")
    weight_specs = {name: (weight.shape, weight.dtype.name) for name, weight in weights.items()}
    return features.shape[1], weight_specs


def make_inference_function(
    architecture: Architecture, numerics: Numerics, raw: bool
) -> Callable[[dict[str, Any], jax.Array], jax.Array]:
    """Returns a function from (weights by name, normalized images) to vectors [B, D].

    The vectors are L2-normalized unless `raw` is set.
    """
    network = build_network(architecture)

    def encode_images(weights: dict[str, Any], images: jax.Array) -> jax.Array:
        variables = traverse_util.unflatten_dict(weights, sep="/")
        features: Any = network.apply(variables, images, Mode(numerics))
        return features if raw else l2_normalize(features)

    return encode_images
