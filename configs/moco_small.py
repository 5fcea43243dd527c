"""MoCo v3 with a four-block ViT at 32 px, which trains on two CPU cores. It needs data.source.

585 steps are three epochs of CIFAR-10, where the official code raises this model's kNN accuracy
from 0.349 to 0.438.
"""

from ml_collections import ConfigDict

import moco_jax


def get_config() -> ConfigDict:
    config = moco_jax.default_config()
    config.data.source = None
    config.plan.images = None
    config.batch_size = 256
    config.chunk_size = None
    config.shrink_batch_to_data = True
    config.total_steps = 585
    config.log_every_steps = 10
    config.checkpoint_every_steps = 100
    config.model.update(image_size=32, crop_fraction=1.0, patch_size=4, width=128, depth=4, heads=4)
    config.moco.update(hidden_width=512, output_width=128)
    config.augment.update(min_area=0.2, blur=False)
    config.optimizer.update(base_learning_rate=1e-3, warmup_steps=40)
    return config
