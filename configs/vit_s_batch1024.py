"""MoCo v3, ViT-S/16, 300 epochs of ImageNet at batch 1024.

The official recipe for one machine. No accuracy is published for it.
"""

from ml_collections import ConfigDict

import moco_jax


def get_config() -> ConfigDict:
    config = moco_jax.default_config()
    config.model.name = "vit_small"
    config.batch_size = 1024
    config.epochs = 300
    config.optimizer.base_learning_rate = 1.5e-4
    config.optimizer.weight_decay = 0.1
    config.optimizer.warmup_epochs = 40
    config.plan.tpu = "v5e-8"
    return config
