"""A sequential stack of convolutions, for small images and CPUs."""

from flax import linen as nn
from jax import Array

from retrieval_jax.models.backbone import Backbone
from retrieval_jax.models.layers import BatchNorm, Conv, Mode


class ConvBlock(nn.Module):
    """A 3 x 3 convolution, batch norm and ReLU."""

    channels: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        x = Conv(self.channels, kernel_size=3, stride=self.stride, name="conv")(x, mode)
        return nn.relu(BatchNorm(name="bn")(x, mode))


class ConvNet(Backbone):
    """One `ConvBlock` for each entry of `channels` and `strides`."""

    channels: tuple[int, ...]
    strides: tuple[int, ...]

    def features(self, images: Array, mode: Mode) -> Array:
        x = images
        for index, (channels, stride) in enumerate(zip(self.channels, self.strides, strict=True)):
            x = mode.wrap_block(ConvBlock)(channels, stride, name=f"blocks.{index}")(x, mode)
        return x
