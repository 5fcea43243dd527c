"""MoCo's config keys. The defaults are the paper's ViT-S hyperparameters."""

from dataclasses import dataclass
from typing import Literal

from retrieval_jax.base.user_code import is_user_class_reference
from retrieval_jax.config.settings import (
    ConfigSection,
    DataSettings,
    PlanSettings,
    TrainSettings,
    define_key,
)

# A stored key of `inputs` in run.json and in a checkpoint's `meta`. Do not reword it.
OBJECTIVE_FILE_INPUT = "contents of the objective's file"

_UNUSED_KEYS_BY_OBJECTIVE = {
    "moco": ("prototypes",),
    "simclr": ("prototypes", "momentum", "constant_momentum", "predictor"),
    "byol": ("prototypes", "temperature"),
    "swav": ("momentum", "constant_momentum", "predictor"),
}


@dataclass(frozen=True)
class ObjectiveSettings(ConfigSection):
    """The keys `moco.*`: the self-supervised objective and its heads."""

    objective: str = "moco"
    temperature: float | None = define_key(None, gt=0)
    momentum: float = define_key(0.99, ge=0, le=1)
    constant_momentum: bool = False
    hidden_width: int = define_key(4096, gt=0)
    output_width: int = define_key(256, gt=0)
    head_norm: bool = True
    predictor: bool = True
    prototypes: int = define_key(3000, ge=2)
    freeze_patches: bool = True

    def __post_init__(self) -> None:
        is_builtin = self.objective in _UNUSED_KEYS_BY_OBJECTIVE
        if not is_builtin and not is_user_class_reference(self.objective):
            raise ValueError(
                f"moco.objective cannot be {self.objective!r}; choose from "
                f"{', '.join(_UNUSED_KEYS_BY_OBJECTIVE)}, or pass a custom one as file.py:Class"
            )
        for key in _UNUSED_KEYS_BY_OBJECTIVE.get(self.objective, ()):
            default = getattr(ObjectiveSettings, key)
            if getattr(self, key) != default:
                raise ValueError(
                    f"{self.objective} has no use for moco.{key}={getattr(self, key)}; reset it to "
                    f"its default, {default}"
                )

    @property
    def tau(self) -> float:
        """The temperature, which defaults to that of the objective's paper."""
        return self.temperature or (0.1 if self.objective == "swav" else 0.2)


@dataclass(frozen=True)
class AugmentSettings(ConfigSection):
    """The keys `augment.*`: the augmentation of the two views."""

    min_area: float = define_key(0.08, gt=0, le=1)
    blur: bool = True
    flip: bool = True


@dataclass(frozen=True)
class MonitorSettings(ConfigSection):
    """The keys `monitor.*`: the kNN monitor and the collapse alerts."""

    enabled: bool = True
    every_steps: int = define_key(40, gt=0)
    bank_size: int | None = define_key(None, gt=0)


@dataclass(frozen=True)
class MocoSettings(TrainSettings):
    """The config of self-supervised pre-training."""

    MUTABLE_ON_RESUME = (*TrainSettings.MUTABLE_ON_RESUME, "chunk_size")
    INPUT_KEYS = (*TrainSettings.INPUT_KEYS, OBJECTIVE_FILE_INPUT)

    trainer: str = "moco_jax.main"
    chunk_size: int | Literal["auto"] | None = "auto"
    data: DataSettings = DataSettings(source="tfds:imagenet2012/train")
    moco: ObjectiveSettings = ObjectiveSettings()
    augment: AugmentSettings = AugmentSettings()
    monitor: MonitorSettings = MonitorSettings()
    plan: PlanSettings = PlanSettings(images=1_281_167)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.chunk_size, int) and self.chunk_size < 1:
            raise ValueError(f"chunk_size must be 1 or more, auto or None, got {self.chunk_size}")
