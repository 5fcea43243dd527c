"""The losses, as pure functions of the outputs for two views of the global batch."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from retrieval_jax.models.layers import l2_normalize

_SINKHORN_ITERATIONS = 3
_SINKHORN_EPSILON = 0.05


def compute_info_nce(logits: Array, positive_logits: Array) -> Array:
    """Computes InfoNCE (MoCo v3, Eq. 1), averaged over the queries.

        L_q = -log(exp(q.k+ / tau) / (exp(q.k+ / tau) + sum over k- of exp(q.k- / tau)))

    Args:
      logits: [B, N], q.k / tau for all keys, the positive included.
      positive_logits: [B], q.k+ / tau.
    """
    return jnp.mean(jax.nn.logsumexp(logits, axis=1) - positive_logits)


def compute_ctr_loss(q: Array, k: Array, tau: float) -> Array:
    """Computes `ctr(q, k)` (MoCo v3, Algorithm 1): InfoNCE on q, k [B, C], scaled by 2 tau.

    Row i of `k` is the positive of row i of `q`, and all other rows are its negatives.
    """
    logits = compute_cosine_matrix(q, k) / tau
    positive_logits = _compute_row_cosines(q, k) / tau
    return 2 * tau * compute_info_nce(logits, positive_logits)


def compute_nt_xent(z: Array, z_other: Array, tau: float) -> Array:
    """Computes SimCLR's NT-Xent for the view `z` [B, C]. Both views provide negatives."""
    is_self = jnp.eye(len(z), dtype=bool)
    same_view_cosines = jnp.where(is_self, -jnp.inf, compute_cosine_matrix(z, z))
    logits = jnp.hstack([compute_cosine_matrix(z, z_other), same_view_cosines]) / tau
    return compute_info_nce(logits, _compute_row_cosines(z, z_other) / tau)


def compute_byol_loss(q: Array, k: Array) -> Array:
    """Computes BYOL's mean squared distance between the normalized rows of q, k [B, C]."""
    return jnp.mean(2 - 2 * _compute_row_cosines(q, k))


def compute_swav_loss(scores: Array, other_scores: Array, tau: float) -> Array:
    """Computes SwAV's cross-entropy of prototype scores [B, K] against the other view's codes."""
    codes = lax.stop_gradient(compute_sinkhorn_codes(other_scores))
    return -jnp.mean(jnp.sum(codes * jax.nn.log_softmax(scores / tau), axis=1))


def compute_sinkhorn_codes(scores: Array) -> Array:
    """Computes soft assignments [B, K] whose rows sum to 1 and whose column sums are near equal."""
    codes = jnp.exp(scores / _SINKHORN_EPSILON)
    for _ in range(_SINKHORN_ITERATIONS):
        codes /= codes.sum(axis=0)
        codes /= codes.sum(axis=1, keepdims=True)
    return codes


def compute_cosine_matrix(a: Array, b: Array) -> Array:
    """Computes all pairwise cosine similarities: [M, C], [N, C] -> [M, N]."""
    # A TPU's default of one bfloat16 pass is too imprecise at small temperatures.
    return jnp.matmul(l2_normalize(a), l2_normalize(b).T, precision=lax.Precision.HIGHEST)


def _compute_row_cosines(a: Array, b: Array) -> Array:
    """Computes the cosine similarity of corresponding rows: [B, C], [B, C] -> [B]."""
    return jnp.sum(l2_normalize(a) * l2_normalize(b), axis=1)
