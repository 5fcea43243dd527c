"""The landmark paper's four steps at small size, as in `benchmarks.peer.recipes`."""

import landmark_jax
from landmark_jax import stage


def get_config():
    config = landmark_jax.default_config()
    config.update(init="hf:timm/tf_efficientnet_b0.ns_jft_in1k", batch_size=32)
    config.optimizer.update(learning_rate=0.1, warmup_steps=5)
    config.validation.per_class = 0
    config.stages = {
        "1_clean": stage(subset="clean", class_weight="log", image_size=96, epochs=2),
        "2_all": stage(carry="backbone", image_size=96, epochs=3),
        "3_larger": stage(image_size=128, epochs=1, rate_factor=0.5),
        "4_clean_x2": stage(noisy_weight=0.5, image_size=160, epochs=1, rate_factor=0.5),
    }
    return config
