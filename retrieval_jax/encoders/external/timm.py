"""Parses timm's `config.json`."""

import re
from collections.abc import Mapping
from typing import Any

from retrieval_jax.base.formats import TIMM
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.external.conversion import (
    ModelSpec,
    RenameRules,
    make_unsupported_error,
)
from retrieval_jax.models.architectures import BACKBONES, EMBEDDING_LAYER, Architecture

METADATA_KEY = "retrieval_jax"  # In a config from `export_timm`: architecture and preprocessing.

_VIT_NAME_PATTERN = (
    r"vit_(?P<size>[a-z0-9]+(_plus)?)_patch\d+(_reg\d)?(_(?P<variant>dinov[23]|siglip|clip))?"
    r"(_quickgelu)?(_qkvb)?(_\d+)?"
)
# timm's ViT-S has half as many heads as MoCo's, although their tensors have the same shapes.
_HEAD_COUNTS = {
    "tiny": 3,
    "xsmall": 4,
    "small": 6,
    "medium": 8,
    "betwixt": 10,
    "base": 12,
    "large": 16,
    "so400m": 16,
    "huge": 16,
    "giant": 16,
    "giantopt": 16,
    "gigantic": 16,
}
_DINO_HEAD_COUNTS = _HEAD_COUNTS | {"small_plus": 6, "huge_plus": 20, "giant": 24, "7b": 32}
_VARIANT_OPTIONS: dict[str | None, Architecture] = {
    "dinov2": {"positions": "learned"},
    "dinov3": {"positions": "rotary", "epsilon": 1e-5},
    "siglip": {"positions": "learned"},
    "clip": {"positions": "learned", "epsilon": 1e-5},
    None: {},
}
_VARIANT_POOLING = {"siglip": "map", "dinov3": "avg"}
_ACTIVATION_NAME_PATTERNS = {
    "quick_gelu": "quickgelu",
    "gelu_tanh": "patch32_siglip|giantopt|large_patch16_siglip_512|so400m_patch16",
}
_CLIP_PROJECTION_DIMS = (512, 640, 768, 1024, 1280)
# These weights were trained with QuickGELU, which timm applies only under its `_quickgelu` names.
_QUICK_GELU_WEIGHTS = (
    r"\.(openai|dfn5b|metaclip_400m|metaclip_2pt5b)$|large_patch14_clip_224\.dfn2b$"
    r"|patch32_clip_224\.laion400m_e32$|huge_patch14_clip_224\.metaclip2_worldwide$"
)
_RENAME_RULES: RenameRules = (
    (r"\.gamma_(\d)$", r".ls\1.gamma"),
    (r"\.attn\.([qv])_bias$", r".attn.\1.bias"),
    (r"\.fc1_g\.", ".gate."),
    (r"\.fc1_x\.", ".value."),
    (r"^attn_pool\.(q|kv|proj)\.", r"attn_pool.attn.\1."),
)
# Model arguments that are read here, are inferred from the tensors, or affect only training.
_SUPPORTED_ARGUMENTS = (
    r"img_size|patch_size|embed_dim|depths?|dims|mlp_ratio|(num_)?reg_tokens|init_values"
    r"|no_embed_class|dynamic_img_size|num_classes|.*drop.*|num_heads|global_pool"
)


def parse_config(config: Mapping[str, Any], config_path: object) -> ModelSpec:
    """Returns the spec of a timm model, or raises UserError if the model is not supported."""
    name = config["architecture"]
    pretrained_config = config["pretrained_cfg"]
    head_pattern = rf"^{re.escape(pretrained_config['classifier'])}\.(?=\w+$)"
    if metadata := config.get(METADATA_KEY):
        TIMM.check_header(metadata, config_path)
        return _parse_export_metadata(name, metadata, head_pattern)

    display_name = f"timm's {name}"
    arguments = config.get("model_args", {})
    for key in arguments:
        if not re.fullmatch(_SUPPORTED_ARGUMENTS, key):
            raise make_unsupported_error(display_name, key)
    pooling = arguments.get("global_pool", config.get("global_pool"))
    architecture = _parse_architecture(name, pooling)
    if "num_heads" in arguments:
        architecture["heads"] = arguments["num_heads"]
    tag = pretrained_config.get("tag", "")
    has_clip_head = "_clip_" in name and not _is_fine_tuned_classifier(config, tag)
    if has_clip_head and re.search(_QUICK_GELU_WEIGHTS, f"{name}.{tag}"):
        architecture["activation"] = "quick_gelu"
    return ModelSpec(
        name=display_name,
        architecture=architecture,
        preprocessing=_parse_preprocessing(display_name, pretrained_config),
        rename_rules=[*_RENAME_RULES, (head_pattern, "projection." if has_clip_head else None)],
    )


def _parse_export_metadata(name: str, metadata: Mapping[str, Any], head_pattern: str) -> ModelSpec:
    architecture = metadata["architecture"]
    head_replacement = f"{EMBEDDING_LAYER}." if "embedding" in architecture else None
    return ModelSpec(
        name=name,
        architecture=architecture,
        preprocessing=Preprocessing.from_json(metadata["preprocessing"]),
        rename_rules=[(head_pattern, head_replacement)],
    )


def _is_fine_tuned_classifier(config: Mapping[str, Any], tag: str) -> bool:
    """Returns whether a CLIP model's head is a classifier and no longer its projection.

    timm stores both in the same layer, and a user's fine-tuned model keeps the tag of its source.
    """
    output_dim = config.get("num_classes", config["pretrained_cfg"].get("num_classes", 0))
    is_other_size = output_dim not in (0, *_CLIP_PROJECTION_DIMS)
    return is_other_size or "ft_" in tag or "label_names" in config


def _parse_architecture(name: str, pooling: str | None) -> Architecture:
    if vit_match := re.fullmatch(_VIT_NAME_PATTERN, name):
        variant = vit_match["variant"]
        head_counts = _DINO_HEAD_COUNTS if variant in ("dinov2", "dinov3") else _HEAD_COUNTS
        head_count = head_counts.get(vit_match["size"])
        pooling = pooling or _VARIANT_POOLING.get(variant, "token")
        if head_count and pooling in ("map", "token", "avg"):
            return _make_vit_options(name, variant, head_count, pooling)
    elif pooling in (None, "avg"):
        if re.fullmatch(r"convnext_(tiny|small|base|x?large)", name):
            return {"family": "convnext"}
        if name in BACKBONES and BACKBONES[name]["family"] != "vit":
            return dict(BACKBONES[name])
    option = "" if pooling in (None, "token", "avg") else f"global_pool {pooling}"
    raise make_unsupported_error(f"timm's {name}", option)


def _make_vit_options(
    name: str, variant: str | None, head_count: int, pooling: str
) -> Architecture:
    architecture = {"family": "vit", "heads": head_count, **_VARIANT_OPTIONS[variant]}
    for activation, pattern in _ACTIVATION_NAME_PATTERNS.items():
        if re.search(pattern, name):
            architecture["activation"] = activation
            break
    if pooling == "avg":
        architecture["pooling"] = "avg"
    return architecture


def _parse_preprocessing(model_name: str, pretrained_config: Mapping[str, Any]) -> Preprocessing:
    _, height, width = pretrained_config["input_size"]
    crop_mode = pretrained_config.get("crop_mode", "center")
    crop_fraction = pretrained_config["crop_pct"]
    if height != width:
        raise make_unsupported_error(model_name, f"the input size {height} x {width}")
    is_center_crop = crop_mode == "center" and 0 < crop_fraction <= 1
    is_uncropped = crop_mode == "squash" and crop_fraction == 1
    if not is_center_crop and not is_uncropped:
        option = f"crop_mode {crop_mode} and crop_pct {crop_fraction}"
        raise make_unsupported_error(model_name, option)
    interpolation = pretrained_config["interpolation"]
    if interpolation not in ("bilinear", "bicubic"):
        raise make_unsupported_error(model_name, f"{interpolation} interpolation")
    return Preprocessing(
        size=width,
        crop_fraction=crop_fraction if is_center_crop else None,
        mean=tuple(pretrained_config["mean"]),
        std=tuple(pretrained_config["std"]),
        interpolation=interpolation,
    )
