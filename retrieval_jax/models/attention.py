"""Multi-head self-attention, for all tokens or for a single query token."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.nn.initializers import variance_scaling, xavier_uniform

from retrieval_jax.models.layers import Dense, Mode
from retrieval_jax.models.position_embeddings import Grid, apply_rotary_embedding
from retrieval_jax.ops.reference import promote_to_float32


class Attention(nn.Module):
    """Multi-head self-attention.

    Attributes:
      rotary_grid: the grid of patches, if rotary position embeddings are applied.
      token_count: tokens from this index on are padding, which no query attends to.
    """

    width: int
    heads: int
    rotary_grid: Grid | None = None
    token_count: int | None = None

    def setup(self) -> None:
        # This is Xavier initialization of three square matrices, not of their concatenation.
        self.qkv = Dense(3 * self.width, kernel_init=variance_scaling(1, "fan_in", "uniform"))
        self.proj = Dense(self.width, kernel_init=xavier_uniform())

    def __call__(self, x: Array, mode: Mode) -> Array:
        """Maps [B, T, D] to [B, T, D]."""
        qkv = self.qkv(x, mode).reshape(*x.shape[:2], 3, self.heads, -1)
        q, k, v = jnp.unstack(qkv, axis=2)
        if self.rotary_grid:
            q = apply_rotary_embedding(q, self.rotary_grid, self.token_count)
            k = apply_rotary_embedding(k, self.rotary_grid, self.token_count)
        output = mode.numerics.compute_attention(q, k, v, self.token_count)
        return self.proj(output.reshape(x.shape), mode)

    def attend_single_query(self, query: Array, x: Array, mode: Mode) -> Array:
        """Computes the output [B, 1, D] for `query` [B, D] over `x` [B, T, D], at 1/T of the cost.

        With one query it is cheaper to multiply the query by the key matrix, and to apply the
        value matrix to the weighted sum of the tokens, than to compute any key or value. The key
        bias shifts all scores equally, so it cancels in the softmax.
        """
        einsum = mode.numerics.compute_einsum
        x = x[:, : self.token_count]
        q = self.qkv(query, mode)[:, : self.width].reshape(len(x), self.heads, -1)
        qkv_params = self.qkv.variables["params"]
        kernels = mode.numerics.gather_kernel(qkv_params["kernel"])
        kernels = kernels.reshape(self.width, 3, self.heads, -1)
        _, key_kernel, value_kernel = jnp.unstack(kernels, axis=1)
        scores = einsum("bhd,btd->bht", einsum("bhc,dhc->bhd", q, key_kernel), x)
        weights = jax.nn.softmax(promote_to_float32(scores) * q.shape[-1] ** -0.5)
        output = einsum("bhd,dhc->bhc", einsum("bht,btd->bhd", weights, x), value_kernel)
        output = output.reshape(len(x), 1, -1)
        value_bias = qkv_params["bias"][-self.width :]
        return self.proj(output + value_bias, mode)
