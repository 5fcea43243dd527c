"""The config keys that every trainer shares, with their defaults and bounds.

They are plain dataclasses, so that models and train steps import only JAX, Flax and Optax.
`files.parse_config` enforces their types and bounds. Field names are stored in checkpoints.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Literal

from retrieval_jax.base.machine import Precision
from retrieval_jax.base.user_code import is_user_class_reference
from retrieval_jax.data.decode_errors import DEFAULT_MAX_CORRUPT_FRACTION
from retrieval_jax.models.architectures import BACKBONES

# Stored keys of `inputs` in run.json and in a checkpoint's `meta`. Do not reword them.
SOURCE_INPUT = "images or labels in data.source"
BACKBONE_FILE_INPUT = "contents of the backbone's file"

# Each imported subclass of `TrainSettings`, by the default of its key `trainer`.
SETTINGS_CLASSES: dict[str, type["TrainSettings"]] = {}


def define_key(default: Any, **bounds: float) -> Any:
    """Returns a numeric dataclass field with any of the bounds `gt`, `ge`, `lt` and `le`."""
    return field(default=default, metadata=bounds)


@dataclass(frozen=True)
class ConfigSection:
    """A group of config keys."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True)
class DataSettings(ConfigSection):
    """The keys `data.*`: the training images and the input pipeline."""

    source: str | None = None
    workers: int | None = define_key(None, ge=0)
    max_broken_share: float = define_key(DEFAULT_MAX_CORRUPT_FRACTION, ge=0, le=1)


@dataclass(frozen=True)
class ModelSettings(ConfigSection):
    """The keys `model.*`: a backbone from `BACKBONES` or from a user's file.

    A value that is not None overrides that of `BACKBONES`. If `image_size` is None, `init` keeps
    its image size and crop fraction.
    """

    name: str = "vit_small"
    image_size: int | None = define_key(224, gt=0, le=4096)
    crop_fraction: float | None = define_key(0.875, gt=0, le=1)
    patch_size: int | None = define_key(None, gt=0)
    width: int | None = define_key(None, gt=0)
    depth: int | None = define_key(None, gt=0)
    heads: int | None = define_key(None, gt=0)
    positions: Literal["sincos", "learned", "none"] | None = None
    last_norm: bool | None = None
    mlp_norm: Literal["layer", "batch"] | None = None
    pooling: Literal["avg", "gem"] | None = None
    remat: bool = False

    def __post_init__(self) -> None:
        if self.name not in BACKBONES and not is_user_class_reference(self.name):
            raise ValueError(
                f"model.name cannot be {self.name!r}; choose from {', '.join(BACKBONES)}, or pass "
                "a custom backbone as file.py:Class"
            )


@dataclass(frozen=True)
class OptimizerSettings(ConfigSection):
    """The keys `optimizer.*`: the update rule and the learning rate schedule."""

    name: Literal["adamw", "lamb", "lars", "sgd"] = "adamw"
    base_learning_rate: float = define_key(1.5e-4, gt=0)
    learning_rate: float | None = define_key(None, gt=0)
    decay: Literal["cosine", "inverse_time", "thirds"] = "cosine"
    weight_decay: float = define_key(0.1, ge=0)
    decay_kernels_only: bool = False
    warmup_epochs: float = define_key(40.0, ge=0)
    warmup_steps: int | None = define_key(None, ge=0)
    clip_norm: float | None = define_key(None, gt=0)


@dataclass(frozen=True)
class EvalSettings(ConfigSection):
    """The keys `eval.*`: retrieval evaluation during training."""

    gallery: str | None = None
    queries: str | None = None
    data: str | None = None
    every_steps: int | None = define_key(None, gt=0)

    def __post_init__(self) -> None:
        source_keys = {name for name in ("gallery", "queries", "data") if getattr(self, name)}
        is_enabled = source_keys or self.every_steps
        if is_enabled and source_keys not in ({"gallery", "queries"}, {"data"}):
            raise ValueError(
                "Evaluation needs either both eval.gallery and eval.queries, or only a benchmark "
                f"directory as eval.data; got eval.gallery={self.gallery!r}, "
                f"eval.queries={self.queries!r} and eval.data={self.data!r}"
            )


@dataclass(frozen=True)
class PlanSettings(ConfigSection):
    """The keys `plan.*`: the assumptions of `plan`. If `images` is None, it counts data.source."""

    tpu: str | None = None
    images: int | None = define_key(None, gt=0)
    classes: int | None = define_key(None, ge=2, le=10**8)


@dataclass(frozen=True)
class TrainSettings(ConfigSection):
    """The base class of each trainer's settings.

    A subclass extends the class attributes below for the keys that it adds. In a key pattern, `*`
    is a wildcard.

    Attributes:
      CLEARED_BY_OVERRIDE: pairs of a key and the pattern of keys that take precedence over it.
        Overriding the key resets those to None, so that a preset cannot mask the override.
      MUTABLE_ON_RESUME: patterns of the keys that may change when a run resumes.
      ADDED_KEYS: the migration of stored configs. For each key that an earlier release lacked, the
        value that reproduces that release's behavior, which need not be today's default.
      INPUT_KEYS: the names of all the input fingerprints that a run can store.
      OPTIONAL_INPUT_KEYS: those that a resumed run may lack although its checkpoint has them.
    """

    CLEARED_BY_OVERRIDE: ClassVar[tuple[tuple[str, str], ...]] = (
        ("epochs", "total_steps"),
        ("data.source", "plan.images"),
        ("data.source", "plan.classes"),
        ("model.name", "init"),
        ("model.name", "model.patch_size"),
        ("model.name", "model.width"),
        ("model.name", "model.depth"),
        ("model.name", "model.heads"),
        ("optimizer.base_learning_rate", "optimizer.learning_rate"),
        ("optimizer.warmup_epochs", "optimizer.warmup_steps"),
    )
    MUTABLE_ON_RESUME: ClassVar[tuple[str, ...]] = (
        "data.source",  # Its contents are compared by fingerprint, so its path may change.
        "data.workers",
        "data.max_broken_share",
        "log_every_steps",
        "checkpoint_every_steps",
        "checkpoint_every_minutes",
        "keep_checkpoints",
        "profile_at_step",
        "precision",
        "model.remat",
        "shard_weights",
        "eval.*",
        "plan.*",
    )
    ADDED_KEYS: ClassVar[Mapping[str, Any]] = {}
    INPUT_KEYS: ClassVar[tuple[str, ...]] = (SOURCE_INPUT, BACKBONE_FILE_INPUT)
    OPTIONAL_INPUT_KEYS: ClassVar[tuple[str, ...]] = ()

    trainer: str = ""  # The module that runs this config.
    seed: int = define_key(0, ge=0, lt=2**31)
    batch_size: int = define_key(4096, ge=2)
    shrink_batch_to_data: bool = False
    epochs: float = define_key(300, gt=0)
    total_steps: int | None = define_key(None, gt=0, lt=2**31)
    init: str | None = None
    precision: Precision = "auto"
    log_every_steps: int = define_key(50, gt=0)
    checkpoint_every_steps: int = define_key(1000, gt=0)
    checkpoint_every_minutes: float = define_key(15.0, gt=0)
    keep_checkpoints: int = define_key(3, gt=0)
    shard_weights: bool = False
    profile_at_step: int | None = define_key(None, gt=0)
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    eval: EvalSettings = EvalSettings()
    plan: PlanSettings = PlanSettings()

    def __init_subclass__(cls) -> None:
        if "trainer" in vars(cls):
            SETTINGS_CLASSES[cls.trainer] = cls

    def __post_init__(self) -> None:
        if self.optimizer.warmup_steps is None and self.optimizer.warmup_epochs >= self.epochs:
            raise ValueError(
                f"All {self.epochs:g} epochs would be warm-up; lower optimizer.warmup_epochs "
                f"({self.optimizer.warmup_epochs:g}), or shorten the run with total_steps"
            )

    @classmethod
    def is_mutable_on_resume(cls, key: str) -> bool:
        """Returns whether the dotted `key` matches `MUTABLE_ON_RESUME`."""
        return any(fnmatchcase(key, pattern) for pattern in cls.MUTABLE_ON_RESUME)

    @classmethod
    def is_change_allowed(
        cls, key: str, stored_config: Mapping[str, Any], current_config: Mapping[str, Any]
    ) -> bool:
        """Returns whether a run may resume although `key` differs between two flat configs."""
        return cls.is_mutable_on_resume(key)

    @classmethod
    def list_unrecorded_inputs(cls, stored_run: Mapping[str, Any]) -> tuple[str, ...]:
        """Returns the `INPUT_KEYS` that this stored run description may legitimately lack."""
        return ()
