"""A linear probe for two CPU cores: without augmentation, so each image is embedded once.

It needs init, data.source and data.validation.
"""

from ml_collections import ConfigDict

import moco_jax


def get_config() -> ConfigDict:
    config = moco_jax.probe_config()
    config.update(batch_size=256, shrink_batch_to_data=True, epochs=60, validate_every_epochs=20)
    config.update(log_every_steps=1000, checkpoint_every_steps=100_000)
    config.data.update(source=None, validation=None)
    config.model.update(name="convnet", image_size=32, crop_fraction=1.0)
    config.augment.update(min_area=1.0, flip=False)
    config.optimizer.base_learning_rate = 0.3
    config.plan.update(images=None, classes=None)
    return config
