"""The RACT paper's backfill orders: first the items on which the new classifier is uncertain."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from compat_jax.refresh.choices import Order
from retrieval_jax.base.mesh import (
    compute_padded_batch_size,
    create_local_mesh,
    make_batch_sharding,
    make_replicated_sharding,
)
from retrieval_jax.checkpoints.reader import ClassifierWeights
from retrieval_jax.models.layers import l2_normalize

_MAX_LOGITS_PER_DEVICE = 2**24
_MAX_ITEMS_PER_DEVICE = 1024


def compute_uncertainty_order(
    order: Order,
    item_count: int,
    vector_chunks: Iterable[np.ndarray],
    classifier: ClassifierWeights,
) -> np.ndarray:
    """Returns a permutation of `item_count` items, the most uncertain first. It reads no image.

    Args:
      order: the measure of uncertainty.
      vector_chunks: the items' approximated new vectors, in chunks [N, E] of unit vectors.
    """
    mesh = create_local_mesh()
    centers = jax.device_put(classifier.centers, make_replicated_sharding(mesh))
    logits_per_item = classifier.centers[..., 0].size
    items_per_device = min(_MAX_ITEMS_PER_DEVICE, _MAX_LOGITS_PER_DEVICE // logits_per_item + 1)
    batch_size = compute_padded_batch_size(max(item_count, 1), mesh.size, items_per_device)
    uncertainties = [np.empty(0)]
    for vectors in vector_chunks:
        for batch in np.split(vectors, range(batch_size, len(vectors), batch_size)):
            padded_batch = np.pad(batch, ((0, batch_size - len(batch)), (0, 0)))
            device_batch = jax.device_put(padded_batch, make_batch_sharding(mesh))
            measures = _compute_classifier_uncertainties(device_batch, centers, classifier.scale)
            uncertainties.append(np.asarray(measures[order])[: len(batch)])
    return np.argsort(-np.concatenate(uncertainties), kind="stable")


def compute_uncertainties(logits: Array) -> dict[str, Array]:
    """Computes each order's measure of uncertainty [B] from `logits` [B, C]."""
    probabilities = jax.nn.softmax(logits)
    largest, second_largest = lax.top_k(probabilities, 2)[0].T
    return {
        "least_confidence": 1 - largest,
        "margin": 1 - (largest - second_largest),
        "entropy": jnp.sum(jax.scipy.special.entr(probabilities), axis=1),
    }


@jax.jit
def _compute_classifier_uncertainties(
    vectors: Array, centers: Array, scale: float
) -> dict[str, Array]:
    cosines = jnp.einsum(
        "bd,ckd->bck", vectors, l2_normalize(centers), precision=lax.Precision.HIGHEST
    )
    return compute_uncertainties(scale * cosines.max(axis=2))
