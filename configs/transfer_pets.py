"""The paper's transfer of ViT-B to Oxford-IIIT Pets. It needs init. Published top-1: 93.2."""

from ml_collections import ConfigDict

from retrieval_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("transfer_cifar10")
    config.data.update(source="tfds:oxford_iiit_pet/train", validation="tfds:oxford_iiit_pet/test")
    config.drop_path = 0.0
    config.augment.cutmix = 0
    config.plan.update(images=3680, classes=37)
    return config
