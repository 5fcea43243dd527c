"""The paper's transfer of ViT-B to Flowers-102. It needs init. Published top-1: 97.7.

The official command enables random erasing, but its data pipeline never applies it, so it is off.
"""

from ml_collections import ConfigDict

from retrieval_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("transfer_cifar10")
    config.data.source = "tfds:oxford_flowers102/train+validation"
    config.data.validation = "tfds:oxford_flowers102/test"
    config.augment.update(mixup=0, cutmix=0)
    config.optimizer.weight_decay = 0.3
    config.plan.update(images=2040, classes=102)
    return config
