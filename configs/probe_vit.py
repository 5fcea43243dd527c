"""The official linear probe of a ViT on ImageNet, plus three lower and three higher learning rates.

It needs init. Published top-1: 73.2 for ViT-S and 76.7 for ViT-B after 300 epochs of MoCo v3.
"""

from ml_collections import ConfigDict

import moco_jax


def get_config() -> ConfigDict:
    config = moco_jax.probe_config()
    config.optimizer.base_learning_rate = 3.0
    config.plan.tpu = "v5e-1"
    return config
