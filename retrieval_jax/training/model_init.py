"""Resolves the architecture, preprocessing and pretrained weights that a run starts from."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.user_code import UserClass, is_user_class_reference
from retrieval_jax.base.workdirs import find_latest_checkpoint
from retrieval_jax.checkpoints.reader import read_meta
from retrieval_jax.config.settings import ModelSettings
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.encoder import Encoder, resize_encoder
from retrieval_jax.encoders.loading import ModelLike, load_encoder
from retrieval_jax.models.architectures import BACKBONES, EMBEDDING_LAYER, Architecture

_VIT_KEYS = ("patch_size", "width", "depth", "heads", "positions", "last_norm", "mlp_norm")
_HEAD_KEYS = ("embedding", "swish")
_DEFAULT_IMAGE_SIZE = 224
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelInit:
    """The encoder at the start of a run.

    Attributes:
      architecture: its backbone and embedding layer.
      preprocessing: its input size and normalization.
      pretrained_arrays: the arrays that replace the random initialization, by their names in the
        train state, such as "params/encoder/norm/bias".
    """

    architecture: Architecture
    preprocessing: Preprocessing
    pretrained_arrays: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_scratch(cls, model: ModelSettings, head: Architecture | None = None) -> "ModelInit":
        """Returns a random initialization of `model`, with `head` as its embedding layer."""
        preprocessing = Preprocessing(model.image_size or _DEFAULT_IMAGE_SIZE, model.crop_fraction)
        return cls(resolve_architecture(model) | (head or {}), preprocessing)

    @classmethod
    def create_abstract(
        cls, model: ModelSettings, init: str | None, head: Architecture | None
    ) -> "ModelInit":
        """Returns the architecture and preprocessing without weights, for `plan`."""
        if init and init.startswith("hf:") and model.image_size:
            init = None  # `model` specifies everything, so the download is unnecessary.
        model_init = cls.from_workdir_or_init(None, model, init, head)
        return dataclasses.replace(model_init, pretrained_arrays={})

    @classmethod
    def from_workdir_or_init(
        cls,
        workdir: Path | None,
        model: ModelSettings,
        init: ModelLike | None,
        head: Architecture | None = None,
        keep_head: bool = True,
    ) -> "ModelInit":
        """Returns the first available of the workdir's encoder, `init` and a random `model`.

        Args:
          workdir: the run's workdir. If it has a checkpoint, the loop restores the weights.
          model: the config's model keys.
          init: the pretrained model whose backbone is used.
          head: the architecture keys of the embedding layer. None keeps those of `init`.
          keep_head: whether to use the weights of `init`'s embedding layer, if its dimension
            matches.

        Raises:
          UserError: `init` cannot be trained, or `model` is inconsistent.
        """
        checkpoint = find_latest_checkpoint(workdir) if workdir else None
        if checkpoint:
            meta = read_meta(checkpoint)
            return cls(meta["architecture"], Preprocessing.from_json(meta["preprocessing"]))
        if init:
            return cls._from_pretrained(model, init, head, keep_head)
        return cls.from_scratch(model, head)

    @classmethod
    def _from_pretrained(
        cls, model: ModelSettings, init: ModelLike, head: Architecture | None, keep_head: bool
    ) -> "ModelInit":
        encoder = load_trainable_encoder(init)
        preprocessing = encoder.preprocessing
        if model.image_size:
            encoder = resize_encoder(encoder, model.image_size)
            preprocessing = dataclasses.replace(
                encoder.preprocessing, crop_fraction=model.crop_fraction
            )
        backbone = remove_head(encoder.architecture)
        if model.pooling:
            backbone["pooling"] = model.pooling
        if head is None:
            head = {key: value for key, value in encoder.architecture.items() if key in _HEAD_KEYS}
        _log.info("Starting from the backbone (%s) of %s.", backbone["family"], init)
        for key, value in _get_vit_overrides(model).items():
            if backbone.get(key) != value:
                _log.warning("model.%s=%r is ignored, as init determines the backbone.", key, value)
                break

        use_head = keep_head and encoder.architecture.get("embedding") == head.get("embedding")
        pretrained_arrays = {
            name.replace("/", "/encoder/", 1): array
            for name, array in encoder.weights.items()
            if use_head or not is_head_weight(name)
        }
        return cls(backbone | head, preprocessing, pretrained_arrays)


def remove_head(architecture: Architecture) -> Architecture:
    """Returns a copy of `architecture` without its embedding layer."""
    return {key: value for key, value in architecture.items() if key not in _HEAD_KEYS}


def is_head_weight(name: str) -> bool:
    """Returns whether a key of `Encoder.weights` belongs to the embedding layer."""
    return name.startswith(f"params/{EMBEDDING_LAYER}/")


def load_trainable_encoder(init: ModelLike) -> Encoder:
    """Loads `init`, and raises a `UserError` unless it is a single Flax encoder."""
    encoder = load_encoder(init)
    if not isinstance(encoder, Encoder):
        raise UserError(f"init={init} combines several encoders; set init to one of them.")
    if encoder.is_onnx:
        raise UserError(f"init={init} is an ONNX model, which cannot be trained; set another init.")
    return encoder


def resolve_architecture(model: ModelSettings) -> Architecture:
    """Returns the architecture that `model.name` names, with the config's overrides applied.

    Raises:
      UserError: an override does not apply to the backbone, or the sizes are inconsistent.
    """
    overrides = _get_vit_overrides(model)
    if is_user_class_reference(model.name):
        architecture = {"family": "custom", "code": list(UserClass.from_reference(model.name))}
    else:
        architecture = BACKBONES[model.name] | overrides
    if architecture["family"] == "vit":
        _check_vit(architecture, model.image_size or _DEFAULT_IMAGE_SIZE)
    elif overrides:
        keys = ", ".join(f"model.{key}" for key in sorted(overrides))
        raise UserError(f"{model.name} has no use for {keys}; set each to None.")
    if model.pooling:
        return architecture | {"pooling": model.pooling}
    return architecture


def _get_vit_overrides(model: ModelSettings) -> Architecture:
    return {key: getattr(model, key) for key in _VIT_KEYS if getattr(model, key) is not None}


def _check_vit(architecture: Architecture, image_size: int) -> None:
    width = architecture["width"]
    head_count = architecture["heads"]
    patch_size = architecture["patch_size"]
    if width % head_count or width % 8:
        raise UserError(
            f"model.width {width} must be a multiple of 8 and of model.heads {head_count}."
        )
    if image_size % patch_size:
        raise UserError(
            f"model.image_size {image_size} must be a multiple of model.patch_size {patch_size}."
        )
    if architecture["stem"] == "conv" and patch_size not in (2, 4, 8, 16):
        raise UserError(
            "Each layer of a conv stem halves the resolution, so model.patch_size must be 2, 4, 8 "
            f"or 16, got {patch_size}."
        )
