"""MoCo v3, ViT-H/14, 300 epochs of ImageNet at batch 4096.

Published top-1: 78.1 by linear probe. The paper gives no learning rate or weight decay for it, so
these are those of vit_l.py.
"""

from ml_collections import ConfigDict

from retrieval_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("vit_l")
    config.model.name = "vit_huge"
    return config
