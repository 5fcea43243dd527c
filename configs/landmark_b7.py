"""The winning recipe of Google Landmark Retrieval 2020 with EfficientNet-B7, for a TPU v2-8.

Set data.source to a GLDv2 directory. Each stage ends when its validation loss stops decreasing.
Published mAP@100 on the contest's private set, by stage: 0.303, 0.337, 0.354, 0.364, 0.366.
"""

from ml_collections import ConfigDict

import landmark_jax
from landmark_jax import stage


def get_config() -> ConfigDict:
    config = landmark_jax.default_config()
    config.init = "hf:timm/tf_efficientnet_b7.ns_jft_in1k"
    config.model.update(name="tf_efficientnet_b7", image_size=512, remat=True)
    config.update(batch_size=64, epochs=40, frozen_norm=True)
    config.head.swish = True
    config.plan.update(tpu="v2-8", images=4_132_914, classes=203_094)
    config.optimizer.update(learning_rate=1e-3, decay="inverse_time")
    config.validation.every_epochs = 0.25
    config.stages = {
        "1_clean": stage(subset="clean", class_weight="log", patience=4),
        "2_all": stage(carry="backbone", patience=2),
        "3_640": stage(image_size=640, batch_size=32, patience=2),
        "3_736": stage(image_size=736, batch_size=32, patience=2),
        "4_clean_x2": stage(noisy_weight=0.5, image_size=736, batch_size=32, patience=2),
    }
    return config
