"""Converts a pretrained model's tensors to an `Encoder`.

Each library has a table of rules that rename its tensors to timm's names, which the built-in layers
use. Sizes are inferred from the tensors, so a config need only supply what they do not show.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.encoder import Encoder, get_weight_shapes
from retrieval_jax.encoders.external.pytorch import from_torch_tensors
from retrieval_jax.models.architectures import (
    Architecture,
    make_convnext_architecture,
    make_vit_architecture,
)
from retrieval_jax.models.position_embeddings import resize_position_embedding

Tensors = dict[str, np.ndarray]
RenameRules = Sequence[tuple[str, str | None]]  # (pattern, replacement); None drops the tensor.

_ONNX_HINT = "export it to ONNX and pass the .onnx file, as docs/models.md shows"
_FUSED_LAYERS = (  # A fused layer, and the separate layers that some libraries store instead.
    ("qkv", ("q", "k", "v")),
    ("qkv", ("q", "kv")),
    ("fc1", ("gate", "value")),
)
_WEIGHT_WITH_OPTIONAL_BIAS = r"(patch_embed\.proj|projection|.*\.qkv)\.weight"


class ModelSpec(NamedTuple):
    """What a pretrained model's config files specify.

    Attributes:
      name: the library's name for the architecture, for error messages.
      architecture: for a ViT or a ConvNeXt, only the keys that the tensors do not determine.
      preprocessing: how images are resized and normalized.
      rename_rules: applied in order to each tensor's name.
      antialias: whether the library antialiases when it resizes a position embedding.
    """

    name: str
    architecture: Architecture
    preprocessing: Preprocessing
    rename_rules: RenameRules
    antialias: bool = True

    def convert_name(self, tensor_name: str) -> str | None:
        """Returns timm's name for a tensor, or None if the encoder does not use the tensor."""
        for pattern, replacement in self.rename_rules:
            if replacement is not None:
                tensor_name = re.sub(pattern, replacement, tensor_name)
            elif re.search(pattern, tensor_name):
                return None
        return None if tensor_name.endswith(".num_batches_tracked") else tensor_name

    def build_encoder(self, tensors: Tensors, location: str) -> Encoder:
        """Builds the encoder from `tensors`, whose names `convert_name` has converted."""
        architecture = self.architecture
        image_size = self.preprocessing.size
        try:
            if architecture["family"] == "vit" and "depth" not in architecture:
                tensors = _fuse_layers(tensors)
                architecture = _infer_vit_architecture(tensors) | architecture
                grid_side = image_size // architecture["patch_size"]
                tensors |= _convert_token_tensors(tensors, grid_side, self.antialias)
            elif architecture["family"] == "convnext":
                architecture = _infer_convnext_architecture(tensors) | architecture
        except (KeyError, ValueError) as error:
            raise UserError(
                f"The tensors of {location} are not those of a {self.name} ({error}); {_ONNX_HINT}."
            ) from error
        weights = from_torch_tensors(tensors, get_weight_shapes(architecture, image_size), location)
        return Encoder(architecture, self.preprocessing, weights, location=location)


def make_unsupported_error(model_name: str, option: str = "") -> UserError:
    """Returns the error for a model, or for one `option` of it, that cannot be converted."""
    subject = f"{model_name} with {option}" if option else model_name
    return UserError(f"{subject} is not supported; {_ONNX_HINT}.")


def _fuse_layers(tensors: Tensors) -> Tensors:
    """Concatenates the layers in `_FUSED_LAYERS`, and adds zeros for biases that a model omits."""
    tensors = dict(tensors)
    for name in list(tensors):
        if name.endswith(".v.bias"):
            tensors.setdefault(name.replace(".v.", ".k."), np.zeros_like(tensors[name]))
    for fused_layer, separate_layers in _FUSED_LAYERS:
        for name in list(tensors):
            parent, _, parameter = name.rpartition(f".{separate_layers[0]}.")
            separate_names = [f"{parent}.{layer}.{parameter}" for layer in separate_layers]
            if all(separate_name in tensors for separate_name in separate_names):
                arrays = [tensors.pop(separate_name) for separate_name in separate_names]
                tensors[f"{parent}.{fused_layer}.{parameter}"] = np.concatenate(arrays)
    for name in list(tensors):
        if re.fullmatch(_WEIGHT_WITH_OPTIONAL_BIAS, name):
            bias_name = name.removesuffix("weight") + "bias"
            tensors.setdefault(bias_name, np.zeros(len(tensors[name]), np.float32))
    return tensors


def _infer_vit_architecture(tensors: Mapping[str, np.ndarray]) -> Architecture:
    """Infers all but the number of heads, which the tensors do not determine.

    An option at its default is omitted, because adding its key would change the fingerprint.
    """
    width, _, _, patch_size = tensors["patch_embed.proj.weight"].shape
    depth = count_transformer_blocks(tensors)
    mlp_width = tensors["blocks.0.mlp.fc2.weight"].shape[1]
    register_count = tensors["reg_token"].shape[1] if "reg_token" in tensors else 0
    projection_dimension = len(tensors.get("projection.weight", ()))
    architecture = make_vit_architecture(
        width, depth, heads=0, patch_size=patch_size, stem="patches"
    )
    if register_count:
        architecture["registers"] = register_count
    if "norm_pre.weight" in tensors:
        architecture["first_norm"] = True
    if "blocks.0.ls1.gamma" in tensors:
        architecture["layer_scale"] = True
    if mlp_width != 4 * width:
        architecture["mlp_width"] = mlp_width
    if len(tensors["blocks.0.mlp.fc1.weight"]) == 2 * mlp_width:
        architecture["activation"] = "swiglu"
    if projection_dimension:
        architecture["projection"] = projection_dimension
    if "cls_token" not in tensors:
        architecture["class_token"] = False
    return architecture


def count_transformer_blocks(tensors: Mapping[str, np.ndarray]) -> int:
    return len([name for name in tensors if name.endswith(".norm1.weight")])


def _convert_token_tensors(tensors: Tensors, grid_side: int, antialias: bool) -> Tensors:
    """Returns the class token, and a position embedding for it and for the given square grid."""
    width = len(tensors["patch_embed.proj.weight"])
    converted: Tensors = {}
    if "cls_token" in tensors:
        converted["cls_token"] = tensors["cls_token"].reshape(1, -1, width)
    if "pos_embed" in tensors:
        table = tensors["pos_embed"].reshape(1, -1, width)
        has_only_patch_rows = math.isqrt(table.shape[1]) ** 2 == table.shape[1]
        if "cls_token" in tensors and has_only_patch_rows:
            table = np.pad(table, ((0, 0), (1, 0), (0, 0)))
        grid = (grid_side, grid_side)
        converted["pos_embed"] = resize_position_embedding(
            table.astype(np.float32), grid, antialias
        )
    return converted


def _infer_convnext_architecture(tensors: Mapping[str, np.ndarray]) -> Architecture:
    block_stages = [int(name.split(".")[1]) for name in tensors if name.endswith(".conv_dw.weight")]
    block_counts = np.bincount(block_stages).tolist()
    return make_convnext_architecture(block_counts, width=len(tensors["stem.0.weight"]))
