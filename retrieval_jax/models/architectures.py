"""The named architectures, as JSON-compatible dicts.

Checkpoints store these dicts and fingerprints hash them, so their keys and values cannot change.
"""

from typing import Any

Architecture = dict[str, Any]
EMBEDDING_LAYER = "embedding"  # The name of any backbone's final dense layer.
_EFFICIENTNET_FACTORS = {  # (width factor, depth factor)
    "b0": (1.0, 1.0),
    "b1": (1.0, 1.1),
    "b2": (1.1, 1.2),
    "b3": (1.2, 1.4),
    "b4": (1.4, 1.8),
    "b5": (1.6, 2.2),
    "b6": (1.8, 2.6),
    "b7": (2.0, 3.1),
}


def make_vit_architecture(
    width: int, depth: int, heads: int, patch_size: int, stem: str
) -> Architecture:
    return {
        "family": "vit",
        "width": width,
        "depth": depth,
        "heads": heads,
        "patch_size": patch_size,
        "stem": stem,
    }


def make_resnet_architecture(stages: list[int], bottleneck: bool) -> Architecture:
    return {"family": "resnet", "stages": stages, "bottleneck": bottleneck}


def make_convnext_architecture(stages: list[int], width: int) -> Architecture:
    return {"family": "convnext", "stages": stages, "width": width}


def _make_efficientnet_architectures(prefix: str, tf_weights: bool) -> dict[str, Architecture]:
    return {
        f"{prefix}_{variant}": {
            "family": "efficientnet",
            "width_factor": width_factor,
            "depth_factor": depth_factor,
            "tf_weights": tf_weights,
        }
        for variant, (width_factor, depth_factor) in _EFFICIENTNET_FACTORS.items()
    }


# MoCo v3's ViT-S has 12 heads, where most others have 6. A conv stem replaces one block.
BACKBONES: dict[str, Architecture] = {
    "vit_small": make_vit_architecture(384, depth=12, heads=12, patch_size=16, stem="patches"),
    "vit_base": make_vit_architecture(768, depth=12, heads=12, patch_size=16, stem="patches"),
    "vit_large": make_vit_architecture(1024, depth=24, heads=16, patch_size=16, stem="patches"),
    "vit_huge": make_vit_architecture(1280, depth=32, heads=16, patch_size=14, stem="patches"),
    "vit_conv_small": make_vit_architecture(384, depth=11, heads=12, patch_size=16, stem="conv"),
    "vit_conv_base": make_vit_architecture(768, depth=11, heads=12, patch_size=16, stem="conv"),
    "vit_conv_large": make_vit_architecture(1024, depth=23, heads=16, patch_size=16, stem="conv"),
    "vit_conv_huge": make_vit_architecture(1280, depth=31, heads=16, patch_size=16, stem="conv"),
    "resnet18": make_resnet_architecture([2, 2, 2, 2], bottleneck=False),
    "resnet34": make_resnet_architecture([3, 4, 6, 3], bottleneck=False),
    "resnet50": make_resnet_architecture([3, 4, 6, 3], bottleneck=True),
    "resnet101": make_resnet_architecture([3, 4, 23, 3], bottleneck=True),
    "resnet152": make_resnet_architecture([3, 8, 36, 3], bottleneck=True),
    "convnext_tiny": make_convnext_architecture([3, 3, 9, 3], width=96),
    "convnext_small": make_convnext_architecture([3, 3, 27, 3], width=96),
    "convnext_base": make_convnext_architecture([3, 3, 27, 3], width=128),
    "convnext_large": make_convnext_architecture([3, 3, 27, 3], width=192),
    "convnext_xlarge": make_convnext_architecture([3, 3, 27, 3], width=256),
    "convnet": {"family": "convnet", "channels": [32, 64, 96, 192], "strides": [2, 2, 1, 2]},
    **_make_efficientnet_architectures("efficientnet", tf_weights=False),
    **_make_efficientnet_architectures("tf_efficientnet", tf_weights=True),
}
