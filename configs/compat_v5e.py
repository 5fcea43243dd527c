"""compat_r50 on Food-101, with an embedding adapter. Run it without old_model, then with it.

It is sized by `plan` for a few hours on one v5e chip, and has not been trained.
"""

from ml_collections import ConfigDict

from retrieval_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("compat_r50")
    config.update(batch_size=128, epochs=90)
    config.compat.update(loss="none", bridge=True)
    config.data.source = "tfds:food101/train"
    config.eval.gallery = "tfds:food101/validation[20%:]"
    config.eval.queries = "tfds:food101/validation[:20%]"
    config.plan.update(tpu="v5e-1", images=75_750, classes=101)
    return config
