"""A custom backbone, a custom objective, and a config that uses both.

retrieval-jax pretrain --config=examples/my_method.py --config.data.source=photos
"""

import jax.numpy as jnp
from flax import linen as nn

import moco_jax
import retrieval_jax as rj


class PatchMlp(rj.Backbone):
    def features(self, images, mode):
        """Maps images [B, H, W, 3] to a feature map [B, h, w, D], which `rj.Backbone` pools."""
        x = nn.Conv(64, (4, 4), strides=4)(images)
        return nn.LayerNorm()(x + nn.Dense(64)(nn.gelu(nn.Dense(256)(x))))


class BarlowTwins(moco_jax.Objective):
    uses_momentum = False

    def predictor(self):
        return None

    def loss(self, q, k):
        """Computes the loss for q, k [B, C], which the projector's last batch norm standardizes."""
        correlation = q.T @ k / len(q)
        identity = jnp.eye(q.shape[1])
        return jnp.sum(jnp.where(identity, 1, 0.005) * (correlation - identity) ** 2)


def get_config():
    config = rj.load_config("moco_small", {"model.name": f"{__file__}:PatchMlp"})
    config.moco.objective = f"{__file__}:BarlowTwins"
    return config
