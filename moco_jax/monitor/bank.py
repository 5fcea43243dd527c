"""kNN accuracy from a memory bank of the features that the train step computes anyway.

The bank is a ring buffer of arrays [B, slots, ...]. Each step fills one slot, so no row changes
its device. It is checkpointed, so its keys are stored names:

  features: float32 [B, slots, D], L2-normalized.
  names: int32 [B, slots, 2], the hashes of each image's id and label. -1 is empty or unlabeled.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from retrieval_jax.base import hosts
from retrieval_jax.evaluation.metrics import KNN_NEIGHBOR_COUNT, predict_knn_classes
from retrieval_jax.models.layers import l2_normalize
from retrieval_jax.training.state import TrainState

STATE_KEY = "by_batch"  # The entry of `TrainState.extra` that is sharded like a batch.
_QUERY_COUNT = 1024
_DEFAULT_DATA_FRACTION = 0.1
_MIN_DEFAULT_SIZE = 4096
_MAX_DEFAULT_SIZE = 131_072
Bank = dict[str, Array]


def compute_slot_count(bank_size: int | None, image_count: int, batch_size: int) -> int:
    """Returns how many batches the bank holds. `bank_size` defaults to a tenth of the data."""
    min_size = min(image_count, _MIN_DEFAULT_SIZE)
    default_size = np.clip(_DEFAULT_DATA_FRACTION * image_count, min_size, _MAX_DEFAULT_SIZE)
    return max(2, math.ceil((bank_size or default_size) / batch_size))


def create_bank(batch_size: int, slot_count: int, dimension: int) -> Bank:
    """Returns an empty bank."""
    return {
        "features": jnp.zeros((batch_size, slot_count, dimension)),
        "names": jnp.full((batch_size, slot_count, 2), -1, jnp.int32),
    }


def insert_batch(bank: Bank, step: Array, features: Array, name_hashes: Array) -> Bank:
    """Returns the bank with `features` [B, D] and `name_hashes` [B, 2] in the slot of `step`."""
    entries = {"features": l2_normalize(features), "names": name_hashes}
    slot = step % bank["names"].shape[1]
    return {key: lax.dynamic_update_index_in_dim(bank[key], entries[key], slot, 1) for key in bank}


def evaluate_knn(state: TrainState) -> dict[str, float]:
    """Classifies the bank's newest features by all the others. Without labels, returns {}."""
    neighbors = _find_neighbors(state.extra[STATE_KEY], state.step)
    query_labels, neighbor_labels, scores = hosts.fetch_to_host(neighbors)
    valid_mask = (query_labels >= 0) & (neighbor_labels[:, 0] >= 0)
    if not valid_mask.any():
        return {}
    predictions = predict_knn_classes(
        neighbor_labels[valid_mask].astype(np.int64), scores[valid_mask]
    )
    is_correct = predictions == query_labels[valid_mask]
    return {"knn_accuracy": float(is_correct.mean()), "queries": len(is_correct)}


@jax.jit
def _find_neighbors(bank: Bank, step: Array) -> tuple[Array, Array, Array]:
    """Returns the queries' labels [Q], and their neighbors' labels [Q, K] and scores [Q, K]."""
    batch_size, slot_count, dimension = bank["features"].shape
    query_slot_count = min(slot_count, math.ceil(_QUERY_COUNT / batch_size))
    query_slots = (step - 1 - jnp.arange(query_slot_count)) % slot_count
    stride = math.ceil(batch_size / _QUERY_COUNT)
    queries = bank["features"][::stride, query_slots].reshape(-1, dimension)
    query_ids, query_labels = bank["names"][::stride, query_slots].reshape(-1, 2).T
    bank_ids, bank_labels = bank["names"].reshape(-1, 2).T

    scores = jnp.matmul(queries, bank["features"].reshape(-1, dimension).T, precision="highest")
    # Earlier views of the query's image would always vote for its label.
    is_excluded = (query_ids[:, None] == bank_ids) | (bank_labels < 0)
    scores = jnp.where(is_excluded, -jnp.inf, scores)
    scores, indices = lax.top_k(scores, min(KNN_NEIGHBOR_COUNT, batch_size * slot_count))
    return query_labels, jnp.where(scores > -jnp.inf, bank_labels[indices], -1), scores
