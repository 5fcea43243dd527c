"""A four-layer network at 32 px that trains on two CPU cores. It needs a labeled data.source.

Without old_model, it trains a first generation. With old_model, it continues from that model
without a compatibility loss, and then fits an embedding adapter (`compat.bridge`).
"""

from ml_collections import ConfigDict

import compat_jax


def get_config() -> ConfigDict:
    config = compat_jax.default_config()
    config.update(batch_size=128, shrink_batch_to_data=True, epochs=14)
    config.model.update(name="convnet", image_size=32)
    config.head.width = 128
    config.classifier.update(scale=16, margin_kind="cosface", margin=0.1)
    config.augment.update(flip=False, warp=0.15)
    config.optimizer.update(name="adamw", learning_rate=4e-3, weight_decay=0.05, warmup_epochs=0.2)
    config.validation.per_class = 0
    config.compat.loss = "none"
    return config
