"""The recipe of landmark_b7 with EfficientNet-B5, which the winning ensemble trained to step 3."""

from ml_collections import ConfigDict

from retrieval_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("landmark_b7")
    config.init = "hf:timm/tf_efficientnet_b5.ns_jft_in1k"
    config.model.name = "tf_efficientnet_b5"
    with config.unlocked():
        del config.stages["4_clean_x2"]
    return config
