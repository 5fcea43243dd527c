"""Upgrades of a live gallery: compatible training and hot refresh (RACT, arXiv 2201.09724)."""

from typing import TYPE_CHECKING

from retrieval_jax.base.lazy import make_lazy_getattr

_MODULES_BY_NAME = {
    "default_config": "compat_jax.api",
    "finish": "retrieval_jax.gallery.refresh",
    "make_app": "retrieval_jax.serving.app",
    "plot_refresh": "compat_jax.refresh.plot",
    "refresh_status": "retrieval_jax.gallery.status",
    "rollback": "retrieval_jax.gallery.refresh",
    "run_refresh": "compat_jax.refresh.run",
    "simulate": "compat_jax.refresh.simulation",
    "train": "compat_jax.api",
}

__all__ = [
    "default_config",
    "finish",
    "make_app",
    "plot_refresh",
    "refresh_status",
    "rollback",
    "run_refresh",
    "simulate",
    "train",
]

if TYPE_CHECKING:
    from compat_jax.api import default_config, train
    from compat_jax.refresh.plot import plot_refresh
    from compat_jax.refresh.run import run_refresh
    from compat_jax.refresh.simulation import simulate
    from retrieval_jax.gallery.refresh import finish, rollback
    from retrieval_jax.gallery.status import refresh_status
    from retrieval_jax.serving.app import make_app
else:
    __getattr__ = make_lazy_getattr(__name__, _MODULES_BY_NAME)


def __dir__() -> list[str]:
    return list(__all__)
