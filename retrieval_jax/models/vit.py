"""The Vision Transformer, with timm's layer names.

The defaults give MoCo v3's ViT. Options cover DINOv2, DINOv3, SigLIP and CLIP.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.nn.initializers import constant, normal

from retrieval_jax.models.attention import Attention
from retrieval_jax.models.backbone import Backbone
from retrieval_jax.models.layers import (
    BatchNorm,
    Conv,
    Dense,
    Mode,
    XavierDense,
    apply_layer_norm,
    apply_mlp,
    extract_patches,
)
from retrieval_jax.models.position_embeddings import Grid, compute_sincos_positions
from retrieval_jax.ops.reference import promote_to_float32


class PatchStem(nn.Module):
    """A linear projection of non-overlapping patches."""

    width: int
    patch_size: int

    @nn.compact
    def __call__(self, images: Array, mode: Mode) -> Array:
        return XavierDense(self.width, name="proj")(extract_patches(images, self.patch_size), mode)


class ConvStem(nn.Module):
    """Stride-2 convolutions that each double the channels: four for a patch size of 16."""

    width: int
    patch_size: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        stage_count = self.patch_size.bit_length() - 1
        for stage in range(stage_count):
            features = self.width // 2 ** (stage_count - 1 - stage)
            x = Conv(features, kernel_size=3, stride=2, name=f"proj.{3 * stage}")(x, mode)
            x = nn.relu(BatchNorm(name=f"proj.{3 * stage + 1}")(x, mode))

        def initialize_bias(key: Array, shape: tuple[int, ...]) -> Array:
            return jax.random.uniform(key, shape, minval=-1) * self.width**-0.5

        return Dense(self.width, bias_init=initialize_bias, name=f"proj.{3 * stage_count}")(x, mode)


class BlockConfig(NamedTuple):
    """The settings that all blocks of one ViT share. `ViT` documents most of the fields.

    Attributes:
      rotary_grid: the grid of patches, if rotary position embeddings are applied.
      token_count: tokens from this index on are padding, which must not affect the others.
    """

    heads: int
    mlp_width: int
    activation: str
    mlp_norm: str
    epsilon: float
    layer_scale: bool
    rotary_grid: Grid | None
    token_count: int


class TransformerBlock(nn.Module):
    """A pre-norm Transformer block.

    Attributes:
      first_token_only: whether to compute the output of only the class token.
      relative_depth: from 0 for the first block to 1 for the last. It scales `mode.drop_path`.
    """

    config: BlockConfig
    first_token_only: bool
    relative_depth: float

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        config = self.config
        attention = Attention(
            x.shape[-1], config.heads, config.rotary_grid, config.token_count, name="attn"
        )
        y = apply_layer_norm(x, "norm1", config.epsilon)
        if self.first_token_only:
            x = promote_to_float32(x[:, :1])
            y = attention.attend_single_query(y[:, 0], y, mode)
        else:
            x = promote_to_float32(x)
            y = attention(y, mode)
        x = x + self._scale_branch(y, "ls1", mode)

        if config.mlp_norm == "batch":
            y = BatchNorm(name="norm2")(x[:, : config.token_count], mode)
            y = _pad_tokens(y, x.shape[1])
        else:
            y = apply_layer_norm(x, "norm2", config.epsilon)
        y = apply_mlp(y, mode, config.mlp_width, config.activation)
        return x + self._scale_branch(y, "ls2", mode)

    def _scale_branch(self, y: Array, name: str, mode: Mode) -> Array:
        """Applies LayerScale and stochastic depth to the output of a residual branch."""
        if self.config.layer_scale:
            y *= self.param(f"{name}.gamma", constant(1e-5), y.shape[-1:])
        keep_probability = 1 - mode.drop_path * self.relative_depth
        if keep_probability == 1:
            return y
        key = self.make_rng("drop_path")
        keep_mask = jax.random.bernoulli(key, keep_probability, (len(y), 1, 1))
        return jnp.where(keep_mask, y / keep_probability, 0)


class AttentionPool(nn.Module):
    """SigLIP's head, in which a learned query attends to all tokens: [B, T, D] -> [B, 1, D]."""

    config: BlockConfig

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        config = self.config
        batch_size, _, width = x.shape
        latent = self.param("latent", normal(0.02), (1, 1, width))
        query = jnp.tile(latent[0], (batch_size, 1))
        x = Attention(width, config.heads, name="attn").attend_single_query(query, x, mode)
        y = apply_layer_norm(x, "norm", config.epsilon)
        return promote_to_float32(x) + apply_mlp(y, mode, config.mlp_width, config.activation)


class ViT(Backbone):
    """The Vision Transformer.

    Attributes:
      stem: "patches" or "conv".
      positions: the position embedding. "sincos" and "learned" (random) initialize a parameter,
        which the trainer may freeze. "rotary" is DINOv3's, and "none" omits it.
      class_token: whether there is a class token. Without one, `AttentionPool` pools the tokens.
      registers: the number of register tokens, which have no position and are not pooled.
      first_norm: whether a layer norm precedes the first block.
      last_norm: whether a layer norm follows the last block.
      mlp_norm: the norm before each MLP, "layer" or "batch".
      mlp_width: the hidden dimension of each MLP. The default is 4 * `width`.
      layer_scale: whether each residual branch ends in a per-channel scale (LayerScale).
      projection: the output dimension of CLIP's final linear projection, if there is one.
    """

    width: int
    depth: int
    heads: int
    patch_size: int
    stem: str
    positions: str = "sincos"
    class_token: bool = True
    registers: int = 0
    first_norm: bool = False
    last_norm: bool = True
    mlp_norm: str = "layer"
    epsilon: float = 1e-6
    mlp_width: int | None = None
    activation: str = "gelu"
    layer_scale: bool = False
    projection: int | None = None

    def features(self, images: Array, mode: Mode) -> Array:
        prefix_count = self.registers + 1 if self.class_token else self.registers
        if mode.starts_at_split:  # Then `images` holds the tokens of a square grid.
            side = math.isqrt(images.shape[1] - prefix_count)
            grid = (side, side)
        else:
            grid = (images.shape[1] // self.patch_size, images.shape[2] // self.patch_size)
        token_count = prefix_count + math.prod(grid)
        padded_length = mode.numerics.get_sequence_length(token_count, self.width // self.heads)
        config = BlockConfig(
            heads=self.heads,
            mlp_width=self.mlp_width or 4 * self.width,
            activation=self.activation,
            mlp_norm=self.mlp_norm,
            epsilon=self.epsilon,
            layer_scale=self.layer_scale,
            rotary_grid=grid if self.positions == "rotary" else None,
            token_count=token_count,
        )

        def apply_stem(x: Array) -> Array:
            return _pad_tokens(self._compute_tokens(x, mode), padded_length)

        blocks = self._make_blocks(config, mode)
        x = _pad_tokens(images, padded_length) if mode.starts_at_split else images
        x = self.apply_blocks(apply_stem, blocks, x, mode)

        pools_class_token = self.class_token and not self.pooling
        x = x[:, :1] if pools_class_token else x[:, prefix_count:token_count]
        if self.last_norm:
            x = apply_layer_norm(x, "norm", self.epsilon)
        if not self.class_token and not self.pooling:
            x = AttentionPool(config, name="attn_pool")(x, mode)
        if self.projection:
            x = Dense(self.projection, name="projection")(x, mode)
        return x

    @nn.nowrap
    def _make_blocks(self, config: BlockConfig, mode: Mode) -> list[nn.Module]:
        # If only the class token is used, the last block can skip the outputs of the other tokens.
        needs_all_tokens = self.pooling or config.rotary_grid or self.mlp_norm == "batch"
        can_skip_tokens = self.class_token and not needs_all_tokens
        block_class = mode.wrap_block(TransformerBlock)
        last_index = self.depth - 1
        return [
            block_class(
                config,
                first_token_only=can_skip_tokens and index == last_index,
                relative_depth=index / max(1, last_index),
                name=f"blocks.{index}",
            )
            for index in range(self.depth)
        ]

    def _compute_tokens(self, images: Array, mode: Mode) -> Array:
        """Returns the input of the first block, [B, T, D].

        The tokens stay float32 between blocks, as they do under PyTorch's autocast.
        """
        stem_class = {"patches": PatchStem, "conv": ConvStem}[self.stem]
        stem = stem_class(self.width, self.patch_size, name="patch_embed")
        x = promote_to_float32(stem(images, mode))
        batch_size, row_count, column_count, width = x.shape

        def make_learned_tokens(name: str, token_count: int) -> Array:
            tokens = self.param(name, normal(1e-6), (1, token_count, width))
            return jnp.tile(tokens, (batch_size, 1, 1))

        x = x.reshape(batch_size, -1, width)
        if self.class_token:
            x = jnp.concatenate([make_learned_tokens("cls_token", 1), x], axis=1)
        if self.positions == "sincos":
            table = compute_sincos_positions(row_count, column_count, width)[:, -x.shape[1] :]
            x += self.param("pos_embed", lambda _: jnp.asarray(table))
        elif self.positions == "learned":
            x += self.param("pos_embed", normal(0.02), (1, *x.shape[1:]))
        if self.registers:
            x = jnp.concatenate(
                [x[:, :1], make_learned_tokens("reg_token", self.registers), x[:, 1:]], axis=1
            )
        return apply_layer_norm(x, "norm_pre", self.epsilon) if self.first_norm else x


def _pad_tokens(x: Array, length: int) -> Array:
    """Appends zero tokens to [B, T, D] until T is `length`."""
    if x.shape[1] == length:
        return x
    return jnp.pad(x, ((0, 0), (0, length - x.shape[1]), (0, 0)))
