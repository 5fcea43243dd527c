"""landmark_b7 as a widely read summary describes it, which differs from the author's notebooks.

The stages at 640 and 736 px each branch from step 2, and step 4 returns to the clean subset.
"""

from ml_collections import ConfigDict

from landmark_jax import stage
from retrieval_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("landmark_b7")
    config.stages["3_736"].start_from = "2_all"
    with config.unlocked():
        del config.stages["4_clean_x2"]
        config.stages["4_clean"] = stage(subset="clean", image_size=736, batch_size=32, patience=4)
    return config
