"""The update of the momentum encoder, which is an EMA of the online encoder."""

from typing import Any

import optax
from jax import Array

from retrieval_jax.training.schedules import compute_cosine_decay


def compute_ema(key_params: Any, query_params: Any, m: Array) -> Any:
    """Computes `f_k = m * f_k + (1 - m) * f_q` (MoCo v3, Algorithm 1) on two matching pytrees."""
    return optax.incremental_update(query_params, key_params, step_size=1 - m)


def compute_momentum(base_momentum: float, progress: Array) -> Array:
    """Computes m, which rises from `base_momentum` to 1 on a half cosine of `progress` [0, 1]."""
    return 1 - (1 - base_momentum) * compute_cosine_decay(progress)
