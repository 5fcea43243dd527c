"""Staged fine-tuning on noisy labels (Jeon, Google Landmark Retrieval 2020, arXiv 2009.05132)."""

from typing import TYPE_CHECKING

from retrieval_jax.base.lazy import make_lazy_getattr

_MODULES_BY_NAME = {
    "default_config": "landmark_jax.api",
    "stage": "landmark_jax.api",
    "train": "landmark_jax.api",
}

__all__ = ["default_config", "stage", "train"]

if TYPE_CHECKING:
    from landmark_jax.api import default_config, stage, train
else:
    __getattr__ = make_lazy_getattr(__name__, _MODULES_BY_NAME)


def __dir__() -> list[str]:
    return list(__all__)
