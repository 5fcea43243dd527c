"""The stability metrics that each train step computes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moco_jax.objectives.losses import compute_cosine_matrix
from moco_jax.step import StepOutputs
from retrieval_jax.models.layers import l2_normalize
from retrieval_jax.training.state import Metrics

MATCH_SAMPLE_SIZE = 256
MAX_GRADIENT_PREFIX = "max_gradient."


def compute_step_metrics(outputs: StepOutputs) -> Metrics:
    """Computes the match accuracy, the spreads and each layer's largest absolute gradient."""
    metrics = {
        "match_accuracy": compute_match_accuracy(outputs.queries[:, 0], outputs.keys[:, 1]),
        "feature_spread": compute_spread(outputs.features[:, 0]),
        "output_spread": compute_spread(outputs.queries[:, 0]),
    }
    # Each top-level layer of the backbone has an entry, and so does each head as a whole.
    head_gradients = {name: tree for name, tree in outputs.gradients.items() if name != "encoder"}
    for name, gradients in (outputs.gradients["encoder"] | head_gradients).items():
        if jax.tree.leaves(gradients):
            metrics[f"{MAX_GRADIENT_PREFIX}{name}"] = _compute_max_abs(gradients)
    return metrics


def compute_match_accuracy(q: Array, k: Array) -> Array:
    """Computes the fraction of sampled queries [B, C] whose nearest key [B, C] is the positive."""
    stride = max(1, len(q) // MATCH_SAMPLE_SIZE)
    nearest_keys = compute_cosine_matrix(q[::stride], k[::stride]).argmax(axis=1)
    return jnp.mean(nearest_keys == jnp.arange(len(nearest_keys)))


def compute_spread(features: Array) -> Array:
    """Computes the RMS distance of normalized features [B, D] from their mean, in [0, 1]."""
    return jnp.sqrt(l2_normalize(features).var(axis=0).sum())


def _compute_max_abs(tree: Any) -> Array:
    # `abs` would cost a second pass over each array on a CPU.
    maxima = [jnp.maximum(array.max(), -array.min()) for array in jax.tree.leaves(tree)]
    return jnp.stack(maxima).max()
