"""The layers that all networks share. They follow PyTorch wherever Flax's own differ from it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax
from jax.nn.initializers import Initializer, ones, variance_scaling, xavier_uniform, zeros

from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.ops.reference import promote_to_float32

SPLIT_COLLECTION = "cut"  # The Flax collection that receives the activations at a split point.
# U(±1/sqrt(fan_in)), PyTorch's default for linear layers and convolutions.
_FAN_IN_UNIFORM = variance_scaling(1 / 3, "fan_in", "uniform")


@dataclass(frozen=True)
class Mode:
    """The options of a forward pass. None of them changes a network's parameters.

    Attributes:
      numerics: the activation dtype and the platform's implementations.
      train: whether batch norm uses the batch statistics and updates its running statistics.
      views: row i of the batch is view i % views of an image. Batch norm has separate statistics
        for each view, so one pass is equivalent to one pass per view.
      remat: whether to save only each block's input, and recompute the rest in the backward pass.
      drop_path: the stochastic depth rate of a ViT's last block, per image and branch. It falls
        linearly to 0 at the first block, and needs the RNG stream "drop_path".
      blocks_after_split: a split point, as the number of blocks that follow it. 0 is just before
        the embedding layer. The activations there go to `SPLIT_COLLECTION`, under that number.
      starts_at_split: whether the input is the activations at the split point instead of images.
    """

    numerics: Numerics = field(default_factory=Numerics)
    train: bool = False
    views: int = 1
    remat: bool = False
    drop_path: float = 0.0
    blocks_after_split: int = 0
    starts_at_split: bool = False

    def wrap_block(self, block_class: type[nn.Module]) -> Any:
        """Applies `nn.remat`, if `remat` is set, to a module class that takes (x, mode)."""
        return nn.remat(block_class, static_argnums=(2,)) if self.remat else block_class


class Dense(nn.Module):
    """A linear layer that computes in the mode's activation dtype."""

    features: int
    use_bias: bool = True
    kernel_init: Initializer = _FAN_IN_UNIFORM
    bias_init: Callable[..., Array] = zeros

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        y = mode.numerics.compute_matmul(x, kernel)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,))
            # Broadcasting before the cast makes the backward pass sum the gradient in float32.
            y += mode.numerics.to_activation_dtype(jnp.broadcast_to(bias, y.shape))
        return y


XavierDense = functools.partial(Dense, kernel_init=xavier_uniform())


class Conv(nn.Module):
    """A convolution with a square kernel and no bias."""

    features: int
    kernel_size: int
    stride: int = 1
    kernel_init: Initializer = _FAN_IN_UNIFORM
    tf_padding: bool = False

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        kernel_shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, kernel_shape)
        return mode.numerics.compute_convolution(x, kernel, self.stride, self.tf_padding)


class DepthwiseConv(nn.Module):
    """A convolution with one square filter per channel."""

    kernel_size: int
    stride: int = 1
    tf_padding: bool = False
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        channels = x.shape[-1]
        # Each filter has one output channel, so its fan-in equals its fan-out.
        kernel_init = variance_scaling(2, "fan_in", "normal")
        kernel_shape = (self.kernel_size, self.kernel_size, 1, channels)
        kernel = self.param("kernel", kernel_init, kernel_shape)
        y = mode.numerics.compute_convolution(x, kernel, self.stride, self.tf_padding)
        return y + self.param("bias", zeros, (channels,)) if self.use_bias else y


class BatchNorm(nn.Module):
    """Batch norm over the global batch, however that is sharded.

    It normalizes with the biased variance, and updates its running variance with the unbiased one.
    """

    affine: bool = True
    scale_init: Initializer = ones
    momentum: float = 0.9
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        channels = x.shape[-1]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, (channels,))
        running_var = self.variable("batch_stats", "var", jnp.ones, channels)
        scale = jnp.ones(channels)
        bias = jnp.zeros(channels)
        if self.affine:
            scale = self.param("scale", self.scale_init, (channels,))
            bias = self.param("bias", zeros, (channels,))
        if not mode.train:
            # Folding the per-channel terms first leaves one pass over the activations.
            gain = scale * lax.rsqrt(running_var.value + self.epsilon)
            return (x * gain + (bias - running_mean.value * gain)).astype(x.dtype)
        x_by_view = x.reshape(len(x) // mode.views, mode.views, -1, channels)
        y, mean, variance = mode.numerics.compute_batch_norm(x_by_view, scale, bias, self.epsilon)
        sample_count = x.size // mean.size
        for view in range(mode.views):
            unbiased_variance = variance[0, view, 0] * sample_count / (sample_count - 1)
            running_mean.value += (1 - self.momentum) * (mean[0, view, 0] - running_mean.value)
            running_var.value += (1 - self.momentum) * (unbiased_variance - running_var.value)
        return y.reshape(x.shape)


def _wrap_in_float32(activation: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Makes `activation` compute in float32, and save only its input for the backward pass."""
    return jax.checkpoint(lambda x: activation(promote_to_float32(x)).astype(x.dtype))


@_wrap_in_float32
def compute_gelu(x: Array) -> Array:
    """Computes the exact GELU. `jax.nn.gelu` uses erfc, which is several times slower than erf."""
    return 0.5 * x * (1 + lax.erf(x * 2**-0.5))


@_wrap_in_float32
def _compute_quick_gelu(x: Array) -> Array:
    return x * jax.nn.sigmoid(1.702 * x)


@_wrap_in_float32
def _compute_swiglu(x: Array) -> Array:
    gate, value = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * value


_ACTIVATIONS = {
    "gelu": compute_gelu,
    "gelu_tanh": _wrap_in_float32(jax.nn.gelu),
    "quick_gelu": _compute_quick_gelu,
    "swiglu": _compute_swiglu,
}


def apply_mlp(x: Array, mode: Mode, hidden_dim: int, activation: str = "gelu") -> Array:
    """Applies a two-layer MLP, whose parameters belong to the calling module."""
    first_layer_dim = 2 * hidden_dim if activation == "swiglu" else hidden_dim
    y = XavierDense(first_layer_dim, name="mlp.fc1")(x, mode)
    return XavierDense(x.shape[-1], name="mlp.fc2")(_ACTIVATIONS[activation](y), mode)


def apply_layer_norm(x: Array, name: str, epsilon: float = 1e-6) -> Array:
    """Applies a layer norm, whose parameters belong to the calling module. The result is float32.

    XLA's oneDNN pass crashes on the one-pass variance of a bfloat16 input. This function detects
    such an input by its dtype, so do not cast it to float32 first.
    """
    return nn.LayerNorm(epsilon, use_fast_variance=x.dtype != jnp.bfloat16, name=name)(x)


def extract_patches(x: Array, patch_size: int) -> Array:
    """Maps [B, H, W, C] to [B, H // P, W // P, P * P * C], dropping incomplete patches.

    A dense layer on the result is a convolution whose stride equals its kernel size.
    """
    batch_size = len(x)
    row_count = x.shape[1] // patch_size
    column_count = x.shape[2] // patch_size
    x = x[:, : row_count * patch_size, : column_count * patch_size]
    x = x.reshape(batch_size, row_count, patch_size, column_count, -1)
    return x.swapaxes(2, 3).reshape(batch_size, row_count, column_count, -1)


def l2_normalize(x: Array) -> Array:
    """Scales each row to unit norm, in float32. A zero row stays zero, with a finite gradient."""
    x = promote_to_float32(x)
    return x * lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1, keepdims=True), 1e-24))
