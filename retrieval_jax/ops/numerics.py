"""Dispatches a network's operations to the dtype and the implementation for a platform."""

import typing
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.machine import Precision
from retrieval_jax.base.mesh import Devices, make_replicated_sharding
from retrieval_jax.ops import accelerator, cpu_convolutions, cpu_layers, reference
from retrieval_jax.ops.compiler import has_onednn, uses_onednn
from retrieval_jax.ops.cpu_convolutions import DIMENSION_NUMBERS, Padding
from retrieval_jax.ops.reference import insert_barrier, promote_to_float32


@dataclass(frozen=True)
class Numerics:
    """The operations that layers use. Weights, norms, softmaxes and losses are always float32.

    Attributes:
      activation_dtype: the dtype of the arrays that pass between layers.
      platform: selects the implementations. Those for "tpu" are the reference, and run anywhere.
      gather_sharding: if weights are sharded, the sharding to which a kernel is gathered before it
        is applied. Without this constraint, XLA may move the activations instead.
    """

    activation_dtype: str = "float32"
    platform: str = "tpu"
    gather_sharding: NamedSharding | None = None

    @classmethod
    def from_devices(cls, precision: Precision, devices: Devices) -> "Numerics":
        """Returns the numerics for a training step, whose weights may be sharded on `devices`."""
        sharding = make_replicated_sharding(devices.mesh) if devices.shard_weights else None
        return replace(cls.from_precision(precision, devices.platform), gather_sharding=sharding)

    @classmethod
    def from_precision(cls, precision: Precision, platform: str) -> "Numerics":
        """Returns the numerics for `platform`. "auto" selects bfloat16 wherever that is fast."""
        if precision not in typing.get_args(Precision):
            raise UserError(f"precision cannot be {precision!r}; use auto, bfloat16 or float32.")
        if precision == "auto":
            precision = "bfloat16" if platform != "cpu" or has_onednn() else "float32"
        return cls(precision, platform)

    def to_activation_dtype(self, x: Array) -> Array:
        return x.astype(self.activation_dtype)

    def gather_kernel(self, kernel: Array) -> Array:
        """Replicates `kernel`, in the activation dtype, if weights are sharded."""
        if not self.gather_sharding:
            return kernel
        return lax.with_sharding_constraint(self.to_activation_dtype(kernel), self.gather_sharding)

    def compute_matmul(self, x: Array, kernel: Array) -> Array:
        """Computes [..., in] x [in, out] -> [..., out]."""
        if self.platform != "cpu":
            return self.compute_einsum("...i,io->...o", x, self.gather_kernel(kernel))
        # A 2-D matmul needs no transposes in the backward pass. The barriers keep oneDNN from
        # fusing a float32 sum that follows, such as the optimizer's, and rounding it to bfloat16.
        rows = x.reshape(-1, x.shape[-1])
        kernel = insert_barrier(self.to_activation_dtype(self.gather_kernel(kernel)))
        return insert_barrier(self.to_activation_dtype(rows) @ kernel).reshape(*x.shape[:-1], -1)

    def compute_einsum(self, subscripts: str, a: Array, b: Array) -> Array:
        """Computes `jnp.einsum` of two operands in the activation dtype."""
        a = self.to_activation_dtype(a)
        b = self.to_activation_dtype(b)
        return jnp.einsum(subscripts, a, b, precision=self._matmul_precision)

    def compute_attention(
        self, q: Array, k: Array, v: Array, key_count: int | None = None
    ) -> Array:
        """Computes scaled dot-product attention for arrays [B, T, heads, D].

        Keys from index `key_count` on are padding, and are ignored.
        """
        key_count = key_count or k.shape[1]
        if self.platform != "cpu" and self.activation_dtype == "bfloat16":
            q, k, v = map(self.to_activation_dtype, (q, k, v))
            return accelerator.compute_attention(q, k, v, key_count, self.platform)
        q = self.to_activation_dtype(promote_to_float32(q) * q.shape[-1] ** -0.5)
        q, k, v = (x.swapaxes(1, 2) for x in (q, k[:, :key_count], v[:, :key_count]))
        return reference.compute_attention(q, k, v, self._matmul_precision).swapaxes(1, 2)

    def get_sequence_length(self, token_count: int, head_dim: int) -> int:
        """Returns the length to which `token_count` tokens must be padded for attention.

        JAX cannot differentiate cuDNN's attention over a sequence of odd length.
        """
        is_bfloat16 = self.activation_dtype == "bfloat16"
        if is_bfloat16 and accelerator.uses_cudnn_attention(self.platform, head_dim):
            return token_count + token_count % 2
        return token_count

    def compute_convolution(self, x: Array, kernel: Array, stride: int, tf_padding: bool) -> Array:
        """Computes NHWC x HWIO -> NHWC. A kernel [k, k, 1, C] is depthwise."""
        x = self.to_activation_dtype(x)
        kernel = self.to_activation_dtype(self.gather_kernel(kernel))
        padding = _compute_padding(x, kernel, stride, tf_padding)
        group_count = x.shape[-1] // kernel.shape[2]
        if self.platform != "cpu":
            return lax.conv_general_dilated(
                x,
                kernel,
                (stride, stride),
                padding,
                feature_group_count=group_count,
                dimension_numbers=DIMENSION_NUMBERS,
                precision=self._matmul_precision,
            )
        if len(kernel) == 1:
            x = x[:, ::stride, ::stride]
            stride = 1
            padding = ((0, 0), (0, 0))
        if group_count > 1:
            kernel = kernel[:, :, 0]
        if not uses_onednn():
            x = promote_to_float32(x)
            kernel = promote_to_float32(kernel)
        output = cpu_convolutions.compute_convolution(x, kernel, stride, padding)
        return self.to_activation_dtype(output)

    def compute_max_pool(self, x: Array) -> Array:
        """Pools [B, H, W, C] over 3 x 3 windows at stride 2."""
        if self.platform == "cpu":
            return cpu_layers.compute_max_pool(x)
        padding = ((0, 0), (1, 1), (1, 1), (0, 0))
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    def compute_silu(self, x: Array) -> Array:
        return cpu_layers.compute_silu(x) if self.platform == "cpu" else jax.nn.silu(x)

    def compute_batch_norm(self, x: Array, scale: Array, bias: Array, epsilon: float) -> tuple:
        """Computes `reference.compute_batch_norm` with the platform's reductions."""
        if self.platform == "cpu":
            return reference.compute_batch_norm(x, scale, bias, epsilon, cpu_layers.compute_moments)
        return reference.compute_batch_norm(x, scale, bias, epsilon, reference.compute_moments)

    @property
    def _matmul_precision(self) -> lax.Precision | None:
        # By default, a TPU computes float32 matmuls in bfloat16.
        return lax.Precision.HIGHEST if self.activation_dtype == "float32" else None


def _compute_padding(x: Array, kernel: Array, stride: int, tf_padding: bool) -> Padding:
    """Returns PyTorch's symmetric padding, or TensorFlow's minimal one with more at the end."""
    if tf_padding:
        return tuple(lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], (stride, stride), "SAME"))
    return tuple((size // 2, size // 2) for size in kernel.shape[:2])
