"""The paper's transfer of ViT-B to CIFAR-100. It needs init. Published top-1: 90.5."""

from ml_collections import ConfigDict

from retrieval_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("transfer_cifar10")
    config.data.update(source="tfds:cifar100/train", validation="tfds:cifar100/test")
    config.augment.mixup = 0.5
    config.plan.classes = 100
    return config
