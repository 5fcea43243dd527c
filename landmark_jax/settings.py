"""The config keys of landmark training."""

import dataclasses
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from retrieval_jax.base.errors import UserError
from retrieval_jax.config.settings import (
    ConfigSection,
    DataSettings,
    ModelSettings,
    OptimizerSettings,
    TrainSettings,
    define_key,
)
from retrieval_jax.models.architectures import Architecture

# Stored keys of `inputs` in run.json and in a checkpoint's `meta`. Do not reword them.
TRAINING_IMAGES_INPUT = "training images or their clean list"
STAGE_IMAGES_INPUT = "images of the stage"
PARENT_WEIGHTS_INPUT = "weights it started from"

# Stored: `keep_best` writes its model to a stage named as the last stage, plus this suffix.
RESULT_SUFFIX = "-result"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabeledDataSettings(DataSettings):
    """The keys `data.*`, with the subset of images whose labels are trusted."""

    clean: str | None = None


@dataclass(frozen=True)
class HeadSettings(ConfigSection):
    """The keys `head.*`: the embedding layer."""

    width: int | None = define_key(512, gt=0)
    swish: bool = False
    fitted: bool = False

    @property
    def architecture(self) -> Architecture | None:
        """The layer's architecture keys.

        None keeps the initial model's layer, or adds one with the dimension of its features.
        """
        return {"embedding": self.width, "swish": self.swish} if self.width else None

    def __post_init__(self) -> None:
        if self.swish and not self.width:
            raise ValueError("head.swish=True needs a head.width, got None")
        if self.swish and self.fitted:
            raise ValueError("head.swish=True needs head.fitted=False")


@dataclass(frozen=True)
class ClassifierSettings(ConfigSection):
    """The keys `classifier.*`: the scale, margin and sub-centers of the cosine softmax."""

    scale: float | None = define_key(None, gt=0)
    dynamic_scale: bool = False
    margin_kind: Literal["cosface", "arcface"] = "arcface"
    margin: float = define_key(0.0, ge=0, le=1)
    min_margin: float | None = define_key(None, ge=0)
    centres: int = define_key(1, gt=0, le=64)

    def __post_init__(self) -> None:
        if self.min_margin is not None and self.min_margin > self.margin:
            raise ValueError(
                f"classifier.min_margin must be at most classifier.margin ({self.margin}), got "
                f"{self.min_margin}"
            )


@dataclass(frozen=True)
class AugmentSettings(ConfigSection):
    """The keys `augment.*`: flip, random resized crop and affine warp."""

    flip: bool = True
    min_area: float = define_key(1.0, gt=0, le=1)
    warp: float = define_key(0.0, ge=0, le=0.4)


@dataclass(frozen=True)
class ValidationSettings(ConfigSection):
    """The keys `validation.*`: how many images are held out, and how often they are evaluated."""

    per_class: int = define_key(1, ge=0)
    every_epochs: float = define_key(1.0, gt=0)


@dataclass(frozen=True)
class StageSettings(ConfigSection):
    """The keys `stages.NAME.*`. A size or length that is None is inherited from the run."""

    subset: Literal["all", "clean"] = "all"
    find_clean: bool = False
    noisy_weight: float = define_key(1.0, gt=0)
    class_weight: Literal["equal", "log", "log1p"] = "log1p"
    image_size: int | None = define_key(None, gt=0)
    size_factor: float | None = define_key(None, gt=0, le=4)
    batch_size: int | None = define_key(None, ge=2)
    epochs: float | None = define_key(None, gt=0)
    total_steps: int | None = define_key(None, gt=0, lt=2**31)
    min_steps: int | None = define_key(None, gt=0, lt=2**31)
    max_steps: int | None = define_key(None, gt=0, lt=2**31)
    min_images: int = define_key(0, ge=0)
    blocks: int | None = define_key(None, ge=0)
    patience: int | None = define_key(None, gt=0)
    rate_factor: float = define_key(1.0, gt=0)
    start_from: str | None = None
    carry: Literal["backbone", "encoder", "all"] = "all"


@dataclass(frozen=True)
class LandmarkSettings(TrainSettings):
    """The config of staged fine-tuning."""

    CLEARED_BY_OVERRIDE = (
        *TrainSettings.CLEARED_BY_OVERRIDE,
        ("epochs", "stages.*.epochs"),
        ("epochs", "stages.*_steps"),
        ("total_steps", "stages.*.total_steps"),
        ("batch_size", "stages.*.batch_size"),
        ("model.image_size", "stages.*.image_size"),
        ("model.image_size", "stages.*.size_factor"),
    )
    # The clean list is compared by fingerprint, so its path may change.
    MUTABLE_ON_RESUME = (*TrainSettings.MUTABLE_ON_RESUME, "data.clean")
    ADDED_KEYS: ClassVar[Mapping[str, Any]] = {
        **TrainSettings.ADDED_KEYS,
        "full_rate_classes": 1,
        "keep_best": False,
        "mine_labels": False,
        "revision": 1,
        "whole_images": False,
        "head.fitted": False,
        "stages.*.size_factor": None,
        "stages.*.min_steps": None,
        "stages.*.max_steps": None,
        "stages.*.min_images": 0,
        "stages.*.blocks": None,
    }
    INPUT_KEYS = (
        *TrainSettings.INPUT_KEYS,
        TRAINING_IMAGES_INPUT,
        STAGE_IMAGES_INPUT,
        PARENT_WEIGHTS_INPUT,
    )
    # The whole run lacks these, and is compared with the checkpoint of its latest stage.
    OPTIONAL_INPUT_KEYS = (STAGE_IMAGES_INPUT, PARENT_WEIGHTS_INPUT)

    trainer: str = "landmark_jax.main"
    batch_size: int = define_key(64, ge=2)
    epochs: float = define_key(10, gt=0)
    frozen_norm: bool = False
    full_rate_classes: int = define_key(1, gt=0)
    keep_best: bool = False
    mine_labels: bool = False
    whole_images: bool = False
    revision: int = define_key(1, gt=0)
    data: LabeledDataSettings = LabeledDataSettings()
    model: ModelSettings = ModelSettings(name="tf_efficientnet_b0", crop_fraction=None)
    optimizer: OptimizerSettings = OptimizerSettings(
        name="sgd", base_learning_rate=0.08, weight_decay=0.0, warmup_epochs=0.0
    )
    head: HeadSettings = HeadSettings()
    classifier: ClassifierSettings = ClassifierSettings()
    augment: AugmentSettings = AugmentSettings()
    validation: ValidationSettings = ValidationSettings()
    stages: dict[str, StageSettings] = field(default_factory=lambda: {"1_all": StageSettings()})

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.stages:
            raise ValueError("stages is empty; add one with landmark_jax.stage()")
        for name, stage in self.stages.items():
            if not re.fullmatch(r"[\w-]+", name, re.ASCII):
                raise ValueError(
                    f"A stage's name may contain only letters, digits, - and _, got {name!r}"
                )
            parent = stage.start_from
            if parent and (parent not in self.stages or parent >= name):
                raise ValueError(
                    f"stages.{name}.start_from must name an earlier stage, got {parent!r}; they "
                    f"run in the order {', '.join(sorted(self.stages))}"
                )
            if stage.patience and not self.validation.per_class:
                raise ValueError(f"stages.{name}.patience needs validation.per_class above 0")

    @classmethod
    def list_unrecorded_inputs(cls, stored_run: Mapping[str, Any]) -> tuple[str, ...]:
        """Returns the key that earlier releases omitted from `keep_best`'s copy of `init`."""
        is_initial_model = stored_run.get("step") == 0
        return (TRAINING_IMAGES_INPUT,) if is_initial_model else ()

    def get_parent_stage(self, name: str) -> str | None:
        """Returns the stage that the stage `name` starts from, or None if it starts from `init`."""
        earlier_names = [other_name for other_name in self.stages if other_name < name]
        return self.stages[name].start_from or max(earlier_names, default=None)

    def filter_stages(self, image_count: int) -> Self:
        """Returns the settings without the stages whose `min_images` exceeds `image_count`."""
        stages = {
            name: stage for name, stage in self.stages.items() if image_count >= stage.min_images
        }
        parents = {stage.start_from for stage in stages.values() if stage.start_from is not None}
        if not stages or not parents.issubset(stages):
            raise UserError(
                f"There are only {image_count} training images; lower stages.*.min_images."
            )
        for name, stage in self.stages.items():
            if name not in stages:
                _log.info(
                    "Skipping stage %s: its min_images is %d, and %d images remain for training "
                    "after the validation split.",
                    name,
                    stage.min_images,
                    image_count,
                )
        return dataclasses.replace(self, stages=stages)

    def drop_stages_after(self, last_name: str) -> Self:
        """Returns the settings that a stage's result depends on, which exclude later stages."""
        stages = {name: stage for name, stage in self.stages.items() if name <= last_name}
        return dataclasses.replace(self, stages=stages)

    def resolve_stage(self, name: str, image_count: int = 0, class_count: int = 0) -> Self:
        """Returns the settings with the run's values replaced by those of the stage `name`.

        Args:
          name: a key of `stages`.
          image_count: the stage's training images, for `min_steps` and `max_steps`.
          class_count: the stage's classes, for `full_rate_classes`. 0 keeps the full rate.
        """
        stage = self.stages[name]
        epochs = stage.epochs or self.epochs
        batch_size = stage.batch_size or self.batch_size
        total_steps = stage.total_steps or self.total_steps
        if not total_steps and (stage.min_steps or stage.max_steps):
            total_steps = math.ceil(epochs * max(1, image_count // batch_size))
            total_steps = min(max(total_steps, stage.min_steps or 0), stage.max_steps or 2**31)

        image_size = stage.image_size
        if not image_size and self.model.image_size:
            image_size = round(self.model.image_size * (stage.size_factor or 1))

        rate_factor = stage.rate_factor
        if class_count:
            # Features that separate few classes generalize poorly, so the rate is scaled down.
            rate_factor *= min(1, class_count / self.full_rate_classes)
        learning_rate = self.optimizer.learning_rate
        optimizer = dataclasses.replace(
            self.optimizer,
            base_learning_rate=rate_factor * self.optimizer.base_learning_rate,
            learning_rate=None if learning_rate is None else rate_factor * learning_rate,
            warmup_epochs=self.optimizer.warmup_epochs * epochs / self.epochs,
        )
        stage_index = sorted(self.stages).index(name)
        return dataclasses.replace(
            self,
            seed=(self.seed * 1009 + stage_index) % 2**31,
            batch_size=batch_size,
            epochs=epochs,
            total_steps=total_steps,
            model=dataclasses.replace(self.model, image_size=image_size),
            optimizer=optimizer,
        )
