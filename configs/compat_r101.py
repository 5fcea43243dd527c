"""compat_r50 with a ResNet-101 as the new model. Its old_model is compat_r50's first generation."""

from ml_collections import ConfigDict

from retrieval_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("compat_r50")
    config.init = "hf:timm/resnet101.a1_in1k"
    config.model.name = "resnet101"
    return config
