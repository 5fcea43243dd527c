"""The modules that follow the backbone during pre-training."""

from flax import linen as nn
from jax import Array

from moco_jax.objectives.losses import compute_cosine_matrix
from retrieval_jax.models.layers import BatchNorm, Dense, Mode
from retrieval_jax.ops.reference import promote_to_float32


class Head(nn.Module):
    """An MLP with batch norm and ReLU. Its layers are numbered as in the official checkpoints.

    Attributes:
      widths: The output dimension of each linear layer.
      use_norm: Whether to use batch norm. Without it, the linear layers have biases.
      use_last_norm: Whether batch norm, without affine parameters, follows the last layer too.
    """

    widths: tuple[int, ...]
    use_norm: bool = True
    use_last_norm: bool = False

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        for index, width in enumerate(self.widths):
            is_hidden = index < len(self.widths) - 1
            x = Dense(width, use_bias=not self.use_norm, name=f"{3 * index}")(x, mode)
            x = promote_to_float32(x)
            if self.use_norm and (is_hidden or self.use_last_norm):
                x = BatchNorm(affine=is_hidden, name=f"{3 * index + 1}")(x, mode)
            if is_hidden:
                x = nn.relu(x)
        return x


class Prototypes(nn.Module):
    """SwAV's head: the cosine similarity of each input to each learned prototype."""

    prototype_count: int

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        dimension = x.shape[-1]
        initializer = nn.initializers.normal(dimension**-0.5)
        prototypes = self.param("prototypes", initializer, (self.prototype_count, dimension))
        return compute_cosine_matrix(x, prototypes)
