"""MoCo v3, ViT-B/16, 300 epochs of ImageNet at batch 4096.

The official recipe. Published top-1: 76.7 by linear probe, 83.2 fine-tuned.
"""

from ml_collections import ConfigDict

import moco_jax


def get_config() -> ConfigDict:
    config = moco_jax.default_config()
    config.model.name = "vit_base"
    config.epochs = 300
    config.optimizer.base_learning_rate = 1.5e-4
    config.optimizer.weight_decay = 0.1
    config.optimizer.warmup_epochs = 40
    config.plan.tpu = "v5e-1"
    return config
