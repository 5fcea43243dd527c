"""One landmark stage of EfficientNet-B0 at 224 pixels, from random weights."""

from pathlib import Path

import landmark_jax
import retrieval_jax as rj


def get_config():
    config = rj.load_config(Path(__file__).with_name("four_steps.py"), {"init": None})
    config.stages = {"1_all": landmark_jax.stage(image_size=224)}
    return config
