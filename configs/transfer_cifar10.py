"""The paper's transfer of ViT-B to CIFAR-10. It needs init. Published top-1: 98.9."""

from ml_collections import ConfigDict

import moco_jax


def get_config() -> ConfigDict:
    config = moco_jax.finetune_config()
    config.update(epochs=100, validate_every_epochs=10, drop_path=0.1)
    config.data.update(source="tfds:cifar10/train", validation="tfds:cifar10/test")
    config.augment.update(min_area=0.05, randaugment=0, erase=0, mixup=0.8, cutmix=1, repeats=1)
    config.optimizer.update(base_learning_rate=1.5e-4, weight_decay=0.1, warmup_epochs=3)
    config.plan.update(tpu="v4-32", images=50_000, classes=10)
    return config
