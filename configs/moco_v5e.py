"""MoCo v3, ViT-S/16, 100 epochs of Food-101.

It is sized by `plan` for a few hours on one v5e chip, and has not been trained.
"""

from ml_collections import ConfigDict

from retrieval_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("vit_s_batch1024")
    config.epochs = 100
    config.optimizer.warmup_epochs = 10
    config.data.source = "tfds:food101/train"
    config.eval.gallery = "tfds:food101/validation[20%:]"
    config.eval.queries = "tfds:food101/validation[:20%]"
    config.plan.update(tpu="v5e-1", images=75_750, classes=101)
    return config
