"""The config keys that compatible training adds to those of landmark training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from landmark_jax.settings import LandmarkSettings
from retrieval_jax.config.settings import ConfigSection, define_key

# A stored key of `inputs` in run.json and in a checkpoint's `meta`. Do not reword it.
OLD_MODEL_INPUT = "weights or vectors of old_model"


@dataclass(frozen=True)
class ObjectiveSettings(ConfigSection):
    """The keys `compat.*`: the compatibility loss and the embedding adapter."""

    loss: Literal["ract", "contrastive", "bct", "lce", "none"] = "ract"
    weight: float = define_key(1.0, gt=0)
    temperature: float = define_key(0.05, gt=0)
    negatives: int | None = define_key(None, gt=0)
    gradient_through_negatives: bool = False
    bridge: bool = True
    from_old: bool = True


@dataclass(frozen=True)
class SplitSettings(ConfigSection):
    """The keys `split.*`: how an experiment divides its data between the old and new models."""

    kind: Literal["expansion", "open_data", "open_class"] | None = None
    old_share: float = define_key(0.3, gt=0, lt=1)
    seed: int = define_key(666, ge=0)


@dataclass(frozen=True)
class CompatSettings(LandmarkSettings):
    """The config of compatible training."""

    # The old model is compared by fingerprint, so its path may change.
    MUTABLE_ON_RESUME = (*LandmarkSettings.MUTABLE_ON_RESUME, "old_model")
    ADDED_KEYS: ClassVar[Mapping[str, Any]] = {
        **LandmarkSettings.ADDED_KEYS,
        "compat.from_old": False,
    }
    INPUT_KEYS = (*LandmarkSettings.INPUT_KEYS, OLD_MODEL_INPUT)

    trainer: str = "compat_jax.main"
    old_model: str | None = None
    compat: ObjectiveSettings = ObjectiveSettings()
    split: SplitSettings = SplitSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.old_model == "":
            raise ValueError("old_model is empty; set it to a model, or to None for a first model")

    @classmethod
    def is_change_allowed(
        cls, key: str, stored_config: Mapping[str, Any], current_config: Mapping[str, Any]
    ) -> bool:
        if key == "init":
            # If `init` is the old model, it may move with it.
            configs = (stored_config, current_config)
            return all(config["init"] == config["old_model"] for config in configs)
        if key == "compat.from_old":
            # Runs from before this key existed migrate to False, and their presets now say True.
            # Enabling it has no effect on a run that has a checkpoint.
            return not stored_config[key]
        return super().is_change_allowed(key, stored_config, current_config)

    @classmethod
    def list_unrecorded_inputs(cls, stored_run: Mapping[str, Any]) -> tuple[str, ...]:
        landmark_keys = super().list_unrecorded_inputs(stored_run)
        return (*landmark_keys, OLD_MODEL_INPUT) if landmark_keys else ()
