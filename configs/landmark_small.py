"""The four steps of the landmark recipe with EfficientNet-B0, sized for two CPU cores.

It needs a labeled data.source, and downloads its initial weights. The first step trains only the
embedding layer, so that the others start from a good model and can use a low learning rate. The
result is the best model on held-out data. docs/performance.md has its accuracy.
"""

from ml_collections import ConfigDict

import landmark_jax
from landmark_jax import stage


def get_config() -> ConfigDict:
    config = landmark_jax.default_config()
    config.init = "hf:timm/tf_efficientnet_b0.ns_jft_in1k"
    config.update(batch_size=32, shrink_batch_to_data=True, log_every_steps=20)
    config.update(checkpoint_every_steps=1000, keep_best=True, revision=2)
    config.model.image_size = None
    config.head.update(width=None, fitted=True)  # A lower dimension is worse on unseen classes.
    config.classifier.scale = 8
    config.full_rate_classes = 30
    config.optimizer.update(name="adamw", learning_rate=3e-4, warmup_steps=5)
    config.validation.per_class = 3
    layer_options = {
        "blocks": 0,
        "batch_size": 128,
        "epochs": 10,
        "min_steps": 300,
        "max_steps": 3000,
    }
    config.stages = {
        "1_clean": stage(subset="clean", class_weight="log", **layer_options),
        "2_all": stage(size_factor=0.715, epochs=2),
        "3_larger": stage(epochs=1, rate_factor=0.5),
        "4_clean_x2": stage(noisy_weight=0.5, epochs=1, rate_factor=0.5),
    }
    return config
