"""Self-supervised pre-training with MoCo v3 (Chen, Xie and He, arXiv 2104.02057)."""

from typing import TYPE_CHECKING

from retrieval_jax.base.lazy import make_lazy_getattr

_MODULES_BY_NAME = {
    "Objective": "moco_jax.objectives.base",
    "default_config": "moco_jax.api",
    "fine_tune": "moco_jax.api",
    "finetune_config": "moco_jax.api",
    "linear_probe": "moco_jax.api",
    "probe_config": "moco_jax.api",
    "train": "moco_jax.api",
}

__all__ = [
    "Objective",
    "default_config",
    "fine_tune",
    "finetune_config",
    "linear_probe",
    "probe_config",
    "train",
]

if TYPE_CHECKING:
    from moco_jax.api import (
        default_config,
        fine_tune,
        finetune_config,
        linear_probe,
        probe_config,
        train,
    )
    from moco_jax.objectives.base import Objective
else:
    __getattr__ = make_lazy_getattr(__name__, _MODULES_BY_NAME)


def __dir__() -> list[str]:
    return list(__all__)
