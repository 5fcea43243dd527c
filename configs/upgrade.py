"""`adapt`, starting from old_model: a new encoder that is trained on your newer labels.

If no stage outperforms old_model on held-out images, it logs that and returns old_model.
"""

from ml_collections import ConfigDict

import compat_jax
from retrieval_jax import load_config


def get_config() -> ConfigDict:
    config = compat_jax.default_config()
    adapt_config = load_config("adapt")
    for key in set(adapt_config) - {"trainer", "init"}:
        config[key] = adapt_config[key]
    config.compat.loss = "none"
    return config
