"""A backbone and an objective of one's own, and a config that names them.

python -m moco_jax.main --config=examples/my_method.py --config.data.source=photos
"""

import jax.numpy as jnp
from flax import linen as nn

import moco_jax
import retrieval_jax as rj


class PatchMlp(rj.Backbone):
    def features(self, images, mode):
        """[B, H, W, 3] -> [B, h, w, D]. `rj.Backbone` pools these."""
        x = nn.Conv(64, (4, 4), strides=4)(images)
        return nn.LayerNorm()(x + nn.Dense(64)(nn.gelu(nn.Dense(256)(x))))


class BarlowTwins(moco_jax.Objective):
    uses_momentum = False

    def predictor(self):
        return None

    def loss(self, q, k):
        """[B, C] for each view. The projector ends in batch norm, so these are standardised."""
        correlation, same = q.T @ k / len(q), jnp.eye(q.shape[1])
        return jnp.sum(jnp.where(same, 1, 0.005) * (correlation - same) ** 2)


def get_config():
    config = rj.load_config("moco_small", {"model.name": f"{__file__}:PatchMlp"})
    config.moco.objective = f"{__file__}:BarlowTwins"
    return config
