"""MoCo v3, ViT-B/16 with LAMB, 100 epochs of ImageNet at batch 4096.

The best LAMB run of the paper, which trains its patch embedding. Published top-1: 72.5 by linear
probe. The paper gives no betas, epsilon or exclusions; docs/moco.md has ours.
"""

from ml_collections import ConfigDict

import moco_jax


def get_config() -> ConfigDict:
    config = moco_jax.default_config()
    config.model.name = "vit_base"
    config.epochs = 100
    config.moco.freeze_patches = False
    config.optimizer.name = "lamb"
    config.optimizer.base_learning_rate = 5e-4
    config.optimizer.weight_decay = 1e-3
    config.optimizer.warmup_epochs = 40
    config.plan.tpu = "v5e-8"
    return config
