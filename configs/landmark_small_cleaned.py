"""landmark_small with random crops, and with a clean subset that it detects itself.

It needs no clean manifest, and writes suspected label noise to stages/2_found/suspects.csv.
"""

from ml_collections import ConfigDict

from landmark_jax import stage
from retrieval_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("landmark_small")
    config.augment.min_area = 0.4
    first_stage = config.stages["1_clean"]
    first_stage.update(find_clean=True, class_weight="log1p")
    config.stages = {
        "1_all": first_stage,
        "2_found": stage(find_clean=True, subset="clean", size_factor=0.715, epochs=2),
        "3_larger": stage(subset="clean", epochs=1, rate_factor=0.5),
        "4_largest": stage(subset="clean", epochs=1, rate_factor=0.5),
    }
    return config
