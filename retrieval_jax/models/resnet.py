"""torchvision's ResNet, with its layer names."""

import functools

from flax import linen as nn
from jax import Array
from jax.nn.initializers import ones, variance_scaling, zeros

from retrieval_jax.models.backbone import Backbone
from retrieval_jax.models.layers import BatchNorm, Conv, Mode

_KaimingConv = functools.partial(Conv, kernel_init=variance_scaling(2, "fan_out", "normal"))


class ResidualBlock(nn.Module):
    """A basic or bottleneck block. Its last batch norm starts with a scale of zero."""

    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        if self.bottleneck:
            conv_specs = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            conv_specs = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for number, (features, kernel_size, stride) in enumerate(conv_specs, start=1):
            is_last = number == len(conv_specs)
            y = _KaimingConv(features, kernel_size, stride, name=f"conv{number}")(y, mode)
            y = BatchNorm(scale_init=zeros if is_last else ones, name=f"bn{number}")(y, mode)
            if not is_last:
                y = nn.relu(y)
        if self.stride > 1 or x.shape != y.shape:
            conv = _KaimingConv(y.shape[-1], kernel_size=1, stride=self.stride, name="downsample.0")
            x = BatchNorm(name="downsample.1")(conv(x, mode), mode)
        return nn.relu(x + y)


class ResNet(Backbone):
    """ResNet, with `stages` giving the number of blocks in each stage."""

    stages: tuple[int, ...]
    bottleneck: bool

    def features(self, images: Array, mode: Mode) -> Array:
        def apply_stem(x: Array) -> Array:
            x = _KaimingConv(64, kernel_size=7, stride=2, name="conv1")(x, mode)
            return mode.numerics.compute_max_pool(nn.relu(BatchNorm(name="bn1")(x, mode)))

        blocks = [
            mode.wrap_block(ResidualBlock)(
                width=64 * 2**stage,
                stride=2 if stage > 0 and index == 0 else 1,
                bottleneck=self.bottleneck,
                name=f"layer{stage + 1}.{index}",
            )
            for stage, block_count in enumerate(self.stages)
            for index in range(block_count)
        ]
        return self.apply_blocks(apply_stem, blocks, images, mode)
