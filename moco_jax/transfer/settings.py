"""The config keys of the linear probe and of fine-tuning. The defaults are the paper's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from retrieval_jax.config.settings import (
    ConfigSection,
    DataSettings,
    ModelSettings,
    OptimizerSettings,
    PlanSettings,
    TrainSettings,
    define_key,
)

# Stored keys of `inputs` in run.json and in a checkpoint's `meta`. Do not reword them.
VALIDATION_INPUT = "images of data.validation"
INIT_WEIGHTS_INPUT = "weights of init"


@dataclass(frozen=True)
class SplitDataSettings(DataSettings):
    """The keys `data.*`, with a validation split."""

    source: str | None = "tfds:imagenet2012/train"
    validation: str | None = "tfds:imagenet2012/validation"


@dataclass(frozen=True)
class AugmentSettings(ConfigSection):
    """The keys `augment.*` of the linear probe: random resized crop and flip."""

    min_area: float = define_key(0.08, gt=0, le=1)
    flip: bool = True


@dataclass(frozen=True)
class StrongAugmentSettings(AugmentSettings):
    """The keys `augment.*` of fine-tuning."""

    randaugment: float = define_key(9.0, ge=0, le=10)
    erase: float = define_key(0.25, ge=0, le=1)
    mixup: float = define_key(0.8, ge=0)
    cutmix: float = define_key(1.0, ge=0)
    repeats: int = define_key(3, gt=0)


@dataclass(frozen=True)
class TransferSettings(TrainSettings):
    """The keys that the linear probe and fine-tuning share."""

    # The validation images are compared by fingerprint, so their path may change.
    MUTABLE_ON_RESUME = (*TrainSettings.MUTABLE_ON_RESUME, "data.validation")
    INPUT_KEYS = (*TrainSettings.INPUT_KEYS, VALIDATION_INPUT, INIT_WEIGHTS_INPUT)
    OPTIONAL_INPUT_KEYS = (INIT_WEIGHTS_INPUT,)  # A run can resume after its `init` was deleted.

    validate_every_epochs: float = define_key(1.0, gt=0)
    data: SplitDataSettings = SplitDataSettings()
    model: ModelSettings = ModelSettings(name="vit_base")
    augment: AugmentSettings = AugmentSettings()
    plan: PlanSettings = PlanSettings(images=1_281_167, classes=1000)

    @classmethod
    def list_unrecorded_inputs(cls, stored_run: Mapping[str, Any]) -> tuple[str, ...]:
        """Returns the key that a checkpoint lacks if it was saved while `init` was unavailable."""
        return (INIT_WEIGHTS_INPUT,)


@dataclass(frozen=True)
class ProbeSettings(TransferSettings):
    """The config of the linear probe.

    It trains `rates` classifiers at once. Their learning rates form a geometric series with ratio
    `rate_ratio`, centered on the optimizer's.
    """

    trainer: str = "moco_jax.probe"
    batch_size: int = define_key(1024, ge=2)
    epochs: float = define_key(90, gt=0)
    rates: int = define_key(7, gt=0, le=64)
    rate_ratio: float = define_key(3.0, gt=1, le=100)
    optimizer: OptimizerSettings = OptimizerSettings(
        name="sgd", base_learning_rate=3.0, weight_decay=0.0, warmup_epochs=0.0
    )


@dataclass(frozen=True)
class FinetuneSettings(TransferSettings):
    """The config of end-to-end fine-tuning."""

    trainer: str = "moco_jax.finetune"
    batch_size: int = define_key(1024, ge=2)
    epochs: float = define_key(150, gt=0)
    drop_path: float = define_key(0.1, ge=0, lt=1)
    label_smoothing: float = define_key(0.1, ge=0, lt=1)
    augment: StrongAugmentSettings = StrongAugmentSettings()
    optimizer: OptimizerSettings = OptimizerSettings(
        base_learning_rate=2.5e-4, weight_decay=0.05, decay_kernels_only=True, warmup_epochs=5
    )
