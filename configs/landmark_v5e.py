"""Landmark training of EfficientNet-B4 on Food-101, whose training labels are noisy.

It is sized by `plan` for a few hours on one v5e chip, and has not been trained.
"""

from ml_collections import ConfigDict

import landmark_jax
from landmark_jax import stage


def get_config() -> ConfigDict:
    config = landmark_jax.default_config()
    config.init = "hf:timm/tf_efficientnet_b4.ns_jft_in1k"
    config.model.update(name="tf_efficientnet_b4", remat=True)
    config.augment.min_area = 0.3
    config.optimizer.update(learning_rate=0.02, warmup_steps=200)
    config.validation.per_class = 10
    config.stages = {
        "1_all": stage(image_size=224, epochs=30),
        "2_found": stage(find_clean=True, noisy_weight=0.5, image_size=320, epochs=15),
        "3_larger": stage(noisy_weight=0.5, image_size=384, epochs=10, rate_factor=0.3),
    }
    config.data.source = "tfds:food101/train"
    config.eval.gallery = "tfds:food101/validation[20%:]"
    config.eval.queries = "tfds:food101/validation[:20%]"
    config.plan.update(tpu="v5e-1", images=75_750, classes=101)
    return config
