"""Fine-tunes the ViT of moco_small on two CPU cores, or without init trains it from scratch.

It needs data.source and data.validation.
"""

from ml_collections import ConfigDict

import moco_jax


def get_config() -> ConfigDict:
    config = moco_jax.finetune_config()
    config.update(batch_size=128, shrink_batch_to_data=True, epochs=2, drop_path=0.0)
    config.data.update(source=None, validation=None)
    config.model.update(image_size=32, crop_fraction=1.0, patch_size=4, width=128, depth=4, heads=4)
    config.augment.update(min_area=0.5, randaugment=0, erase=0, mixup=0, cutmix=0, repeats=1)
    config.optimizer.update(base_learning_rate=2e-3, warmup_epochs=0.2)
    config.plan.update(images=None, classes=None)
    return config
