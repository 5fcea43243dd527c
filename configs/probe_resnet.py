"""The official linear probe of a ResNet-50 on ImageNet.

It needs init. Published top-1: 68.9, 72.8 and 74.6 after 100, 300 and 1000 epochs of MoCo v3.
"""

from ml_collections import ConfigDict

import moco_jax


def get_config() -> ConfigDict:
    config = moco_jax.probe_config()
    config.model.name = "resnet50"
    config.optimizer.base_learning_rate = 0.1
    config.plan.tpu = "v5e-8"
    return config
