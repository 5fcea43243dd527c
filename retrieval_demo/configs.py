"""The small presets, reduced further so that each trains in well under a minute."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import retrieval_jax as rj
from landmark_jax import stage


@dataclass(frozen=True)
class DemoConfigs:
    """Builds the config of each of the demo's three training runs.

    Attributes:
      split_directory: The output directory of `rj.split`.
      steps_per_stage: The length of each training stage.
      flip: Whether to augment by horizontal flips. Digits are not invariant to them.
    """

    split_directory: Path
    steps_per_stage: int
    flip: bool

    def make_pretraining_config(self) -> ConfigDict:
        """Returns the config of MoCo v3 pre-training."""
        config = self._load_preset("moco_small", batch_size=128, log_every_steps=20)
        config.model.update(image_size=28, patch_size=7, width=64, depth=2)
        config.moco.update(hidden_width=256, output_width=64, freeze_patches=False)
        config.augment.min_area = 0.5
        config.optimizer.base_learning_rate = 6e-3
        return config

    def make_finetuning_config(self, pretrained_workdir: Path) -> ConfigDict:
        """Returns the config that fine-tunes the pre-trained encoder in two stages."""
        config = self._load_preset("landmark_small", init=str(pretrained_workdir), batch_size=64)
        config.head.update(width=64, fitted=False)
        config.classifier.scale = None
        config.full_rate_classes = 1
        config.model.image_size = 28
        config.validation.per_class = 0
        config.optimizer.learning_rate = 3e-3
        config.stages = {
            "1_all": stage(),
            "2_cleaned": stage(find_clean=True, noisy_weight=0.5, rate_factor=0.5),
        }
        return config

    def make_upgrade_config(self, old_workdir: Path) -> ConfigDict:
        """Returns the config of the encoder that replaces the one in `old_workdir`."""
        config = self._load_preset("compat_small", old_model=str(old_workdir), batch_size=64)
        config.compat.from_old = False  # The new encoder is a convolutional network.
        return config

    def _load_preset(self, preset: str, **overrides: Any) -> ConfigDict:
        defaults = {"total_steps": self.steps_per_stage, "log_every_steps": 100}
        config = rj.load_config(preset, defaults | overrides)
        config.checkpoint_every_steps = self.steps_per_stage
        config.augment.flip = self.flip
        config.data.source = str(self.split_directory / "train.csv")
        config.eval.gallery = str(self.split_directory / "gallery.csv")
        config.eval.queries = str(self.split_directory / "queries.csv")
        return config
