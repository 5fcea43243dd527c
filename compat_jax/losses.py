"""The compatibility losses.

`new` and `old` are the two encoders' embeddings [B, D] of the same images, and `labels` is [B].
With `hard_negative_count`, only that many of the most similar negatives of each kind count.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from retrieval_jax.models.layers import l2_normalize

_LCE_ALIGNMENT_WEIGHT = 100


def compute_contrastive_loss(
    new: Array,
    old: Array,
    labels: Array,
    temperature: float,
    hard_negative_count: int | None = None,
) -> Array:
    """Computes InfoNCE with each image's old embedding as the positive.

    The negatives are the old embeddings of other classes.
    """
    new = l2_normalize(new)
    old = l2_normalize(old)
    negative_cosines = _compute_negative_cosines(new, old, labels, hard_negative_count)
    return _compute_info_nce(new, old, negative_cosines, temperature)


def compute_ract_loss(
    new: Array,
    old: Array,
    labels: Array,
    temperature: float,
    hard_negative_count: int | None = None,
    gradient_through_negatives: bool = False,
) -> Array:
    """Computes the regression-alleviating compatible training (RACT) loss.

    It is the contrastive loss with the new embeddings of other classes as additional negatives,
    because a query competes with those once they are refreshed. As in the authors' code, they get
    no gradient unless `gradient_through_negatives` is set.
    """
    new = l2_normalize(new)
    old = l2_normalize(old)
    new_keys = new if gradient_through_negatives else lax.stop_gradient(new)
    new_to_old = _compute_negative_cosines(new, old, labels, hard_negative_count)
    new_to_new = _compute_negative_cosines(new, new_keys, labels, hard_negative_count)
    return _compute_info_nce(new, old, jnp.hstack([new_to_old, new_to_new]), temperature)


def compute_lce_loss(
    new_centers: Array, old_centers: Array, cosines: Array, boundaries: Array
) -> Array:
    """Computes the LCE loss: class centers must align, and images stay within the old boundary.

    Args:
      new_centers: [C, K, D].
      old_centers: [C, 1, D], of unit length. Padding rows are zero.
      cosines: [B], between each new embedding and the old center of its class.
      boundaries: [B], the smallest such cosine among the old embeddings of that class.
    """
    is_class = jnp.any(old_centers != 0, axis=(1, 2), keepdims=True)
    alignment_loss = jnp.mean((l2_normalize(new_centers) - old_centers) ** 2, where=is_class)
    boundary_loss = jnp.mean(jax.nn.relu(boundaries - cosines))
    return _LCE_ALIGNMENT_WEIGHT * alignment_loss + boundary_loss


def _compute_negative_cosines(
    queries: Array, keys: Array, labels: Array, hard_negative_count: int | None
) -> Array:
    """Computes the cosines to the keys of other classes, with -inf for those of the same class."""
    # A TPU's default of one bfloat16 pass is too coarse at small temperatures.
    cosines = jnp.matmul(queries, keys.T, precision=lax.Precision.HIGHEST)
    cosines = jnp.where(labels[:, None] == labels, -jnp.inf, cosines)
    if hard_negative_count is None:
        return cosines
    hardest_cosines, _ = lax.top_k(cosines, min(hard_negative_count, len(keys)))
    return hardest_cosines


def _compute_info_nce(
    queries: Array, positives: Array, negative_cosines: Array, temperature: float
) -> Array:
    positive_cosines = jnp.sum(queries * positives, axis=1)
    logits = jnp.column_stack([positive_cosines, negative_cosines]) / temperature
    return jnp.mean(jax.nn.logsumexp(logits, axis=1) - positive_cosines / temperature)
