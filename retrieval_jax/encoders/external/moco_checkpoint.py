"""Loads encoders from the checkpoints of the official MoCo v3 code."""

import math
import re
from pathlib import Path

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import to_absolute_path
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.encoder import MOMENTUM_PREFIX, Encoder, get_weight_shapes
from retrieval_jax.encoders.external.conversion import Tensors, count_transformer_blocks
from retrieval_jax.encoders.external.pytorch import from_torch_tensors, read_torch_file
from retrieval_jax.models.architectures import BACKBONES, Architecture

SUFFIXES = (".pth.tar", ".pth")
_DEFAULT_IMAGE_SIZE = 224
_CROP_FRACTION = 0.875
# DistributedDataParallel and torch.compile each add a prefix to every tensor's name.
_WRAPPER_PREFIXES = r"^(module\.|_orig_mod\.)+"


def load_moco_checkpoint(path: Path, use_momentum: bool = False) -> Encoder:
    """Loads the backbone from a checkpoint of pre-training or of a linear probe."""
    checkpoint = read_torch_file(path)
    try:
        architecture = BACKBONES[checkpoint["arch"]]
        state_dict = dict(checkpoint["state_dict"])
    except (LookupError, TypeError, ValueError):
        raise UserError(
            f"{path} is not an official MoCo v3 checkpoint. It needs the keys state_dict and arch; "
            "arch, such as vit_small, determines the number of heads."
        ) from None
    tensors = _select_backbone_tensors(state_dict, use_momentum, path)
    architecture, image_size = _infer_sizes(architecture, tensors)
    weights = from_torch_tensors(tensors, get_weight_shapes(architecture, image_size), str(path))
    location = str(to_absolute_path(path))
    if use_momentum:
        location = MOMENTUM_PREFIX + location
    preprocessing = Preprocessing(image_size, _CROP_FRACTION)
    return Encoder(architecture, preprocessing, weights, location=location)


def _select_backbone_tensors(state_dict: Tensors, use_momentum: bool, path: Path) -> Tensors:
    tensors = {re.sub(_WRAPPER_PREFIXES, "", name): tensor for name, tensor in state_dict.items()}
    prefix = "momentum_encoder." if use_momentum else "base_encoder."
    encoder_tensors = {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
    if not encoder_tensors:
        if use_momentum:
            raise UserError(f"{path} holds no momentum encoder; omit the prefix {MOMENTUM_PREFIX}")
        encoder_tensors = tensors  # A linear probe's checkpoint has one encoder, with no prefix.
    return {
        name: tensor
        for name, tensor in encoder_tensors.items()
        if not name.startswith(("head.", "fc.")) and not name.endswith(".num_batches_tracked")
    }


def _infer_sizes(architecture: Architecture, tensors: Tensors) -> tuple[Architecture, int]:
    """Returns the architecture with a ViT's sizes taken from its tensors, and the image size."""
    if architecture["family"] != "vit" or "pos_embed" not in tensors:
        return architecture, _DEFAULT_IMAGE_SIZE
    _, token_count, width = tensors["pos_embed"].shape
    patch_kernel = tensors.get("patch_embed.proj.weight")
    patch_size = architecture["patch_size"] if patch_kernel is None else patch_kernel.shape[-1]
    sizes = {"width": width, "depth": count_transformer_blocks(tensors), "patch_size": patch_size}
    return architecture | sizes, patch_size * math.isqrt(token_count - 1)
