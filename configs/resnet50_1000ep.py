"""MoCo v3, ResNet-50, 1000 epochs of ImageNet at batch 4096.

The official recipe. Published top-1: 74.6 by linear probe.
"""

from ml_collections import ConfigDict

import moco_jax


def get_config() -> ConfigDict:
    config = moco_jax.default_config()
    config.model.name = "resnet50"
    config.epochs = 1000
    config.augment.min_area = 0.2
    config.moco.temperature = 1.0
    config.moco.momentum = 0.996
    config.optimizer.name = "lars"
    config.optimizer.base_learning_rate = 0.3
    config.optimizer.weight_decay = 1.5e-6
    config.optimizer.warmup_epochs = 10
    config.plan.tpu = "v4-128"
    return config
