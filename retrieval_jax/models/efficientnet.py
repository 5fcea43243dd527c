"""EfficientNet (Tan and Le, arXiv 1905.11946), with timm's layer names."""

import math
from typing import NamedTuple

from flax import linen as nn
from jax import Array
from jax.nn.initializers import variance_scaling

from retrieval_jax.models.backbone import Backbone
from retrieval_jax.models.layers import BatchNorm, Conv, Dense, DepthwiseConv, Mode
from retrieval_jax.ops.reference import promote_to_float32

_FAN_OUT_NORMAL = variance_scaling(2, "fan_out", "normal")


class StageConfig(NamedTuple):
    block_count: int
    kernel_size: int
    stride: int
    expansion: int
    channels: int


_B0 = (
    StageConfig(block_count=1, kernel_size=3, stride=1, expansion=1, channels=16),
    StageConfig(block_count=2, kernel_size=3, stride=2, expansion=6, channels=24),
    StageConfig(block_count=2, kernel_size=5, stride=2, expansion=6, channels=40),
    StageConfig(block_count=3, kernel_size=3, stride=2, expansion=6, channels=80),
    StageConfig(block_count=3, kernel_size=5, stride=1, expansion=6, channels=112),
    StageConfig(block_count=4, kernel_size=5, stride=2, expansion=6, channels=192),
    StageConfig(block_count=1, kernel_size=3, stride=1, expansion=6, channels=320),
)


class MBConv(nn.Module):
    """An inverted bottleneck: expansion, depthwise convolution, squeeze-excitation, projection."""

    config: StageConfig
    tf_weights: bool

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        # timm numbers the norms in order of use, so a block without expansion has no bn3.
        norm_names = iter(("bn1", "bn2", "bn3"))

        def apply_norm(y: Array) -> Array:
            return _make_batch_norm(self.tf_weights, next(norm_names))(y, mode)

        def apply_dense(y: Array, features: int, name: str, use_bias: bool = False) -> Array:
            return Dense(features, use_bias, _FAN_OUT_NORMAL, name=name)(y, mode)

        config = self.config
        silu = mode.numerics.compute_silu
        input_channels = x.shape[-1]
        hidden_channels = config.expansion * input_channels

        y = x
        if config.expansion > 1:
            y = silu(apply_norm(apply_dense(y, hidden_channels, "conv_pw")))
        conv = DepthwiseConv(config.kernel_size, config.stride, self.tf_weights, name="conv_dw")
        y = silu(apply_norm(conv(y, mode)))

        gate = promote_to_float32(y).mean((1, 2))
        gate = silu(apply_dense(gate, input_channels // 4, "se.conv_reduce", use_bias=True))
        gate = nn.sigmoid(apply_dense(gate, hidden_channels, "se.conv_expand", use_bias=True))
        y *= gate[:, None, None]

        projection_name = "conv_pwl" if config.expansion > 1 else "conv_pw"
        y = apply_norm(apply_dense(y, config.channels, projection_name))
        return x + y if config.stride == 1 and x.shape == y.shape else y


class EfficientNet(Backbone):
    """EfficientNet-B0, scaled in width and depth.

    Attributes:
      tf_weights: whether to use TensorFlow's padding and batch-norm epsilon, as timm's `tf_`
        models do.
    """

    width_factor: float
    depth_factor: float
    tf_weights: bool

    def features(self, images: Array, mode: Mode) -> Array:
        def apply_stem(x: Array) -> Array:
            conv = Conv(
                self._scale_channels(32),
                kernel_size=3,
                stride=2,
                kernel_init=_FAN_OUT_NORMAL,
                tf_padding=self.tf_weights,
                name="conv_stem",
            )
            x = _make_batch_norm(self.tf_weights, "bn1")(conv(x, mode), mode)
            return mode.numerics.compute_silu(x)

        blocks = []
        for stage, stage_config in enumerate(_B0):
            for index in range(math.ceil(self.depth_factor * stage_config.block_count)):
                config = stage_config._replace(
                    stride=stage_config.stride if index == 0 else 1,
                    channels=self._scale_channels(stage_config.channels),
                )
                name = f"blocks.{stage}.{index}"
                blocks.append(mode.wrap_block(MBConv)(config, self.tf_weights, name=name))
        x = self.apply_blocks(apply_stem, blocks, images, mode)
        head_channels = self._scale_channels(1280)
        head = Dense(head_channels, use_bias=False, kernel_init=_FAN_OUT_NORMAL, name="conv_head")
        x = _make_batch_norm(self.tf_weights, "bn2")(head(x, mode), mode)
        return mode.numerics.compute_silu(x)

    def _scale_channels(self, channels: int) -> int:
        """Scales by `width_factor` and rounds to a multiple of 8, down by at most 10%."""
        scaled = self.width_factor * channels
        rounded = int(scaled + 4) // 8 * 8
        return rounded + 8 if rounded < 0.9 * scaled else rounded


def _make_batch_norm(tf_weights: bool, name: str) -> BatchNorm:
    return BatchNorm(epsilon=1e-3 if tf_weights else 1e-5, name=name)
