"""ConvNeXt (Liu et al., arXiv 2201.03545), with timm's layer names."""

from flax import linen as nn
from jax import Array
from jax.nn.initializers import constant

from retrieval_jax.models.backbone import Backbone
from retrieval_jax.models.layers import (
    DepthwiseConv,
    Mode,
    XavierDense,
    apply_layer_norm,
    apply_mlp,
    extract_patches,
)
from retrieval_jax.ops.reference import promote_to_float32


class ConvNeXtBlock(nn.Module):
    """A residual branch of a 7 x 7 depthwise convolution, layer norm, an MLP and LayerScale."""

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        channels = x.shape[-1]
        y = DepthwiseConv(kernel_size=7, use_bias=True, name="conv_dw")(x, mode)
        y = apply_layer_norm(y, "norm")
        gamma = self.param("gamma", constant(1e-6), (channels,))
        return x + gamma * apply_mlp(y, mode, hidden_dim=4 * channels)


class Downsample(nn.Module):
    """Halves the height and width, and doubles the channels."""

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        patches = extract_patches(apply_layer_norm(x, "0"), patch_size=2)
        return XavierDense(2 * x.shape[-1], name="1")(patches, mode)


class ConvNeXt(Backbone):
    """ConvNeXt.

    Attributes:
      stages: the number of blocks in each stage.
      width: the number of channels in the first stage.
      epsilon: the epsilon of the final layer norm.
    """

    stages: tuple[int, ...]
    width: int
    epsilon: float = 1e-6

    def features(self, images: Array, mode: Mode) -> Array:
        def apply_stem(x: Array) -> Array:
            x = XavierDense(self.width, name="stem.0")(extract_patches(x, patch_size=4), mode)
            return apply_layer_norm(x, "stem.1")

        blocks: list[nn.Module] = []
        for stage, block_count in enumerate(self.stages):
            if stage > 0:
                blocks.append(Downsample(name=f"stages.{stage}.downsample"))
            for index in range(block_count):
                blocks.append(mode.wrap_block(ConvNeXtBlock)(name=f"stages.{stage}.blocks.{index}"))
        x = promote_to_float32(self.apply_blocks(apply_stem, blocks, images, mode))
        if not self.pooling:
            x = x.mean(axis=(1, 2), keepdims=True)
        return apply_layer_norm(x, "head.norm", self.epsilon)
