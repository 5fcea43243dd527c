"""Parses Transformers' `config.json` and image processor config.

Those files omit values that equal the library's defaults, so the tables here hold the defaults.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.external.conversion import (
    ModelSpec,
    RenameRules,
    make_unsupported_error,
)
from retrieval_jax.models.architectures import Architecture, make_resnet_architecture
from retrieval_jax.models.position_embeddings import ROTARY_BASE

Config = Mapping[str, Any]

# These drop the tensors that are not part of the backbone, and strip the prefixes of the others.
_COMMON_RULES: RenameRules = (
    (r"^(text_model|text_projection|logit_|classifier\.)|pooler\.|mask_token", None),
    (r"^(vision_model|vit|dinov2\w*|dinov3_\w+|convnext|resnet|model)\.", ""),
    (r"^encoder\.", ""),
)
_VIT_RULES: RenameRules = (
    (r"^embeddings\.(cls_token|class_embedding)", "cls_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_ids", None),
    (r"^embeddings\.position_embedding(s|\.weight)", "pos_embed"),
    (r"^embeddings\.patch_embeddings?(\.projection)?\.", "patch_embed.proj."),
    (r"^pre_layrnorm\.", "norm_pre."),
    (r"^(post_)?layernorm\.", "norm."),
    (r"^visual_projection\.", "projection."),
    (r"^layers?\.", "blocks."),
    (r"\.(layernorm_before|layer_norm1)\.", ".norm1."),
    (r"\.(layernorm_after|layer_norm2)\.", ".norm2."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"\.(attention(\.attention)?|self_attn)\.([qkv])(uery|ey|alue|_proj)\.", r".attn.\3."),
    (r"\.(attention|self_attn)\.(output\.dense|o_proj|out_proj)\.", ".attn.proj."),
    (r"\.(intermediate\.dense|mlp\.weights_in)\.", ".mlp.fc1."),
    (r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.", ".mlp.fc2."),
    (r"\.gate_proj\.", ".gate."),
    (r"^head\.probe", "head.latent"),
    (r"^head\.attention\.in_proj_", "head.attn.qkv."),
    (r"^head\.layernorm\.", "head.norm."),
    (r"^head\.", "attn_pool."),
)
_CONVNEXT_RULES: RenameRules = (
    (r"^(embeddings\.patch_embeddings|stages\.0\.downsample_layers\.0)\.", "stem.0."),
    (r"^(embeddings\.layernorm|stages\.0\.downsample_layers\.1)\.", "stem.1."),
    (r"^layer_?norm\.", "head.norm."),
    (r"\.downsampl(ing_layer|e_layers)\.", ".downsample."),
    (r"\.layers\.", ".blocks."),
    (r"\.(dwconv|depthwise_conv)\.", ".conv_dw."),
    (r"\.layer_?norm\.", ".norm."),
    (r"\.(pwconv|pointwise_conv)(\d)\.", r".mlp.fc\2."),
    (r"\.layer_scale_parameter", ".gamma"),
)
_RESNET_RULES: RenameRules = (
    (r"^embedder\.embedder\.", "layer.0."),
    *((rf"^stages\.{index}\.layers\.", f"layer{index + 1}.") for index in range(4)),
    *((rf"\blayer\.{index}\.convolution\.", f"conv{index + 1}.") for index in range(3)),
    *((rf"\blayer\.{index}\.normalization\.", f"bn{index + 1}.") for index in range(3)),
    (r"\.shortcut\.convolution\.", ".downsample.0."),
    (r"\.shortcut\.normalization\.", ".downsample.1."),
)


class _ViTDefaults(NamedTuple):
    activation: str
    epsilon: float
    heads: int
    processor_type: str


_VIT_DEFAULTS = {
    "vit": _ViTDefaults("gelu", 1e-12, 12, "ViT"),
    "dinov2": _ViTDefaults("gelu", 1e-6, 12, "Bit"),
    "dinov2_with_registers": _ViTDefaults("gelu", 1e-6, 12, "Bit"),
    "dinov3_vit": _ViTDefaults("gelu", 1e-5, 6, "DINOv3ViT"),
    "siglip": _ViTDefaults("gelu_pytorch_tanh", 1e-6, 12, "Siglip"),
    "clip": _ViTDefaults("quick_gelu", 1e-5, 12, "CLIP"),
}
_ACTIVATIONS = {
    "gelu": "gelu",
    "quick_gelu": "quick_gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}

_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # By the values of Pillow's `Resampling`.
_SYMMETRIC_NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET_NORMALIZATION = {"image_mean": Preprocessing.mean, "image_std": Preprocessing.std}
_CLIP_DEFAULTS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "do_center_crop": True,
    "crop_size": 224,
}
_PROCESSOR_DEFAULTS: dict[str, Config] = {
    "ViT": {"size": 224, "resample": 2, **_SYMMETRIC_NORMALIZATION},
    "DINOv3ViT": {"size": 224, "resample": 2, **_IMAGENET_NORMALIZATION},
    "Siglip": {"size": 224, "resample": 3, **_SYMMETRIC_NORMALIZATION},
    "CLIP": {"size": 224, "resample": 3, **_CLIP_DEFAULTS},
    "Bit": {"size": 224, "resample": 3, **_CLIP_DEFAULTS},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 0.875, **_SYMMETRIC_NORMALIZATION},
}
_CONVNEXT_MIN_UNCROPPED_SIZE = 384  # From this size on, ConvNeXt's processor ignores crop_pct.


def parse_config(config: Config, read_processor: Callable[[], Config]) -> ModelSpec:
    """Returns the spec of a Transformers model, or raises UserError if it is not supported.

    Args:
      config: the content of `config.json`.
      read_processor: returns the image processor's config. It is called only for a supported
        model, so that an unsupported one is not reported as a missing file.
    """
    model_type = config["model_type"].removesuffix("_vision_model")
    class_names = config.get("architectures") or [model_type]
    name = f"Transformers' {class_names[0]}"
    config = config.get("vision_config") or config
    rename_rules: RenameRules
    if model_type in _VIT_DEFAULTS:
        is_gated = bool(config.get("use_gated_mlp") or config.get("use_swiglu_ffn"))
        architecture = _parse_vit_options(name, model_type, config, is_gated)
        rename_rules = (*_VIT_RULES, (r"\.up_proj\.", ".value." if is_gated else ".fc1."))
        default_processor = _VIT_DEFAULTS[model_type].processor_type
    elif model_type in ("convnext", "dinov3_convnext"):
        _require_values(name, config, hidden_act="gelu")
        epsilon = config.get("layer_norm_eps", 1e-12 if model_type == "convnext" else 1e-6)
        architecture = {"family": "convnext", "epsilon": epsilon}
        rename_rules = _CONVNEXT_RULES
        default_processor = "ConvNext" if model_type == "convnext" else "DINOv3ViT"
    elif model_type == "resnet":
        _require_values(
            name,
            config,
            hidden_act="relu",
            downsample_in_first_stage=False,
            downsample_in_bottleneck=False,
        )
        block_counts = config["depths"]
        architecture = make_resnet_architecture(block_counts, config["layer_type"] == "bottleneck")
        rename_rules = _RESNET_RULES
        default_processor = "ConvNext"
    else:
        raise make_unsupported_error(name)
    return ModelSpec(
        name=name,
        architecture=architecture,
        preprocessing=_parse_preprocessing(name, read_processor(), default_processor),
        rename_rules=(*_COMMON_RULES, *rename_rules),
        antialias=model_type == "dinov2_with_registers",
    )


def _parse_vit_options(
    model_name: str, model_type: str, config: Config, is_gated: bool
) -> Architecture:
    defaults = _VIT_DEFAULTS[model_type]
    activation = config.get("hidden_act", defaults.activation)
    _require_values(model_name, config, rope_theta=ROTARY_BASE, vision_use_head=True)
    if config.get("use_gated_mlp"):
        _require_values(model_name, config, hidden_act="silu")
    elif activation not in _ACTIVATIONS:
        raise make_unsupported_error(model_name, f"hidden_act {activation}")
    return {
        "family": "vit",
        "heads": config.get("num_attention_heads", defaults.heads),
        "positions": "rotary" if model_type == "dinov3_vit" else "learned",
        "epsilon": config.get("layer_norm_eps", defaults.epsilon),
        "activation": "swiglu" if is_gated else _ACTIVATIONS[activation],
    }


def _parse_preprocessing(model_name: str, processor: Config, default_type: str) -> Preprocessing:
    class_name = processor.get("image_processor_type") or processor.get("feature_extractor_type")
    processor_type = (class_name or default_type).partition("ImageProcessor")[0]
    processor_type = processor_type.partition("FeatureExtractor")[0]
    if processor_type not in _PROCESSOR_DEFAULTS:
        raise make_unsupported_error(model_name, f"the image processor of {processor_type}")
    explicit_settings = {key: value for key, value in processor.items() if value is not None}
    settings = {**_PROCESSOR_DEFAULTS[processor_type], **explicit_settings}
    _require_values(model_name, settings, do_resize=True, do_rescale=True, rescale_factor=1 / 255)
    if settings["resample"] not in _INTERPOLATIONS:
        raise make_unsupported_error(model_name, f"resample {settings['resample']}")
    size, crop_fraction = _parse_crop(model_name, settings, processor_type)
    do_normalize = settings.get("do_normalize", True)
    return Preprocessing(
        size=size,
        crop_fraction=crop_fraction,
        mean=tuple(settings["image_mean"]) if do_normalize else (0.0, 0.0, 0.0),
        std=tuple(settings["image_std"]) if do_normalize else (1.0, 1.0, 1.0),
        interpolation=_INTERPOLATIONS[settings["resample"]],
    )


def _parse_crop(model_name: str, settings: Config, processor_type: str) -> tuple[int, float | None]:
    """Returns the `size` and `crop_fraction` of `Preprocessing`."""
    resized_size = _parse_square_size(model_name, settings["size"])
    if processor_type == "ConvNext":
        is_cropped = resized_size < _CONVNEXT_MIN_UNCROPPED_SIZE
        return resized_size, settings["crop_pct"] if is_cropped else None
    if not settings.get("do_center_crop"):
        return resized_size, None
    crop_size = _parse_square_size(model_name, settings["crop_size"])
    crop_fraction = crop_size / resized_size
    resizes_to_square = isinstance(settings["size"], dict) and "height" in settings["size"]
    if crop_fraction > 1 or (resizes_to_square and crop_fraction != 1):
        option = f"size {settings['size']} and crop_size {settings['crop_size']}"
        raise make_unsupported_error(model_name, option)
    return crop_size, None if resizes_to_square else crop_fraction


def _parse_square_size(model_name: str, size: Any) -> int:
    """Returns the side length of `size`, which is a number or a dict of equal lengths."""
    lengths = {length for length in size.values() if length} if isinstance(size, dict) else {size}
    if len(lengths) != 1:
        raise make_unsupported_error(model_name, f"the image size {size}")
    return int(lengths.pop())


def _require_values(model_name: str, config: Config, **required_values: Any) -> None:
    """Raises UserError if `config` sets one of the given keys to another value."""
    for key, expected in required_values.items():
        actual = config.get(key, expected)
        if actual == expected or (isinstance(expected, float) and math.isclose(actual, expected)):
            continue
        raise make_unsupported_error(model_name, f"{key} {actual}")
