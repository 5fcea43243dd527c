"""Adapts a pretrained encoder to your images, and keeps the best model on held-out data.

Each image passes through the frozen backbone once. Noisy labels are detected or, if there are no
labels, verified pairs are clustered. A linear layer is trained on the features. With enough images,
the last blocks are then fine-tuned from cached activations. The result is never a model that
evaluated worse than the initial one.
"""

from ml_collections import ConfigDict

import landmark_jax
from landmark_jax import stage
from retrieval_jax.base.defaults import DEFAULT_MODEL


def get_config() -> ConfigDict:
    config = landmark_jax.default_config()
    config.update(init=DEFAULT_MODEL, keep_best=True, shrink_batch_to_data=True)
    config.update(mine_labels=True, whole_images=True)
    config.log_every_steps = 100
    config.model.image_size = None
    config.head.update(width=None, fitted=True)
    config.classifier.scale = 8
    config.full_rate_classes = 30
    config.optimizer.update(name="adamw", learning_rate=3e-4, warmup_steps=5)
    config.validation.per_class = 3
    clean_subset = {"find_clean": True, "subset": "clean"}
    layer_options = {"batch_size": 128, "epochs": 10, "min_steps": 300, "max_steps": 3000}
    block_options = {"batch_size": 32, "epochs": 1, "min_steps": 40, "rate_factor": 0.2}
    config.stages = {
        "1_layer": stage(blocks=0, **clean_subset, **layer_options),
        "2_blocks": stage(blocks=2, min_images=150, **clean_subset, **block_options),
    }
    return config
