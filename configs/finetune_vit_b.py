"""ViT-B fine-tuned on ImageNet with DeiT's recipe. Set init to the pre-trained encoder.

Published top-1: 83.2 from MoCo v3.
"""

from ml_collections import ConfigDict

import moco_jax


def get_config() -> ConfigDict:
    config = moco_jax.finetune_config()
    config.plan.tpu = "v4-32"
    return config
