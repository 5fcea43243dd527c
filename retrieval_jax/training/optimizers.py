"""AdamW, LAMB, LARS and SGD, with support for frozen parameters.

The nesting of the Optax transforms determines the names of the optimizer's arrays in checkpoints.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax

from retrieval_jax.config.settings import OptimizerSettings

type Transform = optax.GradientTransformation
Mask = Callable[[Any], Any]  # From a tree of parameters to a tree of bools.

# Stored: they are part of the names of the optimizer's arrays.
_TRAINED_PARTITION = "trained"
_FROZEN_PARTITION = "frozen"
_MOMENTUM = 0.9


def _mask_nothing(params: Any) -> Any:
    return jax.tree.map(lambda _: False, params)


def _mask_kernels(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


def _mask_matrices(params: Any) -> Any:
    return jax.tree.map(lambda param: param.ndim > 1, params)


def stop_frozen_gradients(params: Any, frozen_mask: Mask) -> Any:
    """Returns `params` with `stop_gradient` applied to the frozen ones."""
    return jax.tree.map(
        lambda param, is_frozen: jax.lax.stop_gradient(param) if is_frozen else param,
        params,
        frozen_mask(params),
    )


def make_optimizer(
    settings: OptimizerSettings,
    learning_rate: Callable[[Any], Any],
    frozen_mask: Mask = _mask_nothing,
) -> Transform:
    """Returns the configured optimizer. Frozen parameters get no update, weight decay or state."""
    decay_mask = _mask_kernels if settings.decay_kernels_only else None
    weight_decay = optax.add_decayed_weights(settings.weight_decay, decay_mask)
    optimizer = optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        _UPDATE_RULES[settings.name](weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )

    def assign_partitions(params: Any) -> Any:
        return jax.tree.map(
            lambda is_frozen: _FROZEN_PARTITION if is_frozen else _TRAINED_PARTITION,
            frozen_mask(params),
        )

    transforms = {_TRAINED_PARTITION: optimizer, _FROZEN_PARTITION: optax.set_to_zero()}
    return optax.multi_transform(transforms, assign_partitions)


def _make_adamw(weight_decay: Transform) -> Transform:
    return optax.chain(optax.scale_by_adam(), weight_decay)


def _make_lamb(weight_decay: Transform) -> Transform:
    layerwise_scaling = _make_layerwise_scaling(weight_decay, trust_coefficient=1.0)
    return optax.chain(optax.scale_by_adam(eps=1e-6), layerwise_scaling)


def _make_lars(weight_decay: Transform) -> Transform:
    """Returns LARS with the learning rate after the momentum; `optax.lars` applies it before."""
    layerwise_scaling = _make_layerwise_scaling(weight_decay, trust_coefficient=0.001)
    return optax.chain(layerwise_scaling, optax.trace(decay=_MOMENTUM))


def _make_sgd(weight_decay: Transform) -> Transform:
    return optax.chain(weight_decay, optax.trace(decay=_MOMENTUM))


def _make_layerwise_scaling(weight_decay: Transform, trust_coefficient: float) -> Transform:
    """Returns weight decay followed by the trust ratio. Biases and norm scales skip both."""
    trust_ratio = optax.scale_by_trust_ratio(trust_coefficient=trust_coefficient)
    return optax.masked(optax.chain(weight_decay, trust_ratio), _mask_matrices)


_UPDATE_RULES = {"adamw": _make_adamw, "lamb": _make_lamb, "lars": _make_lars, "sgd": _make_sgd}
