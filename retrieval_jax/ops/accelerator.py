"""The TPU and GPU implementations of operations, where they differ from the reference ones."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

_MAX_CUDNN_HEAD_DIM = 128


def compute_attention(q: Array, k: Array, v: Array, key_count: int, platform: str) -> Array:
    """Computes scaled dot-product attention with a float32 softmax, for bfloat16 [B, T, heads, D].

    Keys from index `key_count` on are padding, and are masked.
    """
    if not uses_cudnn_attention(platform, head_dim=q.shape[-1]):
        # The backward pass recomputes the weights, as they are far larger than q, k and v.
        return jax.checkpoint(jax.nn.dot_product_attention)(q, k[:, :key_count], v[:, :key_count])
    key_counts = jnp.full(len(k), key_count, jnp.int32) if key_count < k.shape[1] else None
    return jax.nn.dot_product_attention(
        q, k, v, key_value_seq_lengths=key_counts, implementation="cudnn"
    )


def uses_cudnn_attention(platform: str, head_dim: int) -> bool:
    """Returns whether bfloat16 attention with heads of size `head_dim` runs in cuDNN."""
    is_supported = head_dim % 8 == 0 and head_dim <= _MAX_CUDNN_HEAD_DIM
    return platform == "gpu" and is_supported and has_bfloat16_gpu()


@functools.cache
def has_bfloat16_gpu() -> bool:
    """Returns whether the first device is an NVIDIA GPU of the Ampere generation or later."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
