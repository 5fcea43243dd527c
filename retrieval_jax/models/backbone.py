"""The base class of all backbones, which pools a feature map and applies the embedding layer."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from retrieval_jax.models.architectures import EMBEDDING_LAYER
from retrieval_jax.models.layers import SPLIT_COLLECTION, Mode, XavierDense
from retrieval_jax.ops.reference import promote_to_float32


def compute_gem_pool(x: Array, p: float = 3.0) -> Array:
    """Computes the generalized mean (GeM) over positions: [B, N, D] -> [B, D]."""
    return jnp.mean(jnp.maximum(x, 1e-6) ** p, axis=1) ** (1 / p)


class Backbone(nn.Module, kw_only=True):  # type: ignore[call-arg]
    """A Flax module that maps normalized images [B, H, W, 3] to float32 vectors [B, D].

    A subclass implements `features`. This class pools the result and applies the embedding layer.

    Attributes:
      pooling: "avg" or "gem". None selects the backbone's own pooling, such as a class token, or
        the mean if it has none.
      embedding: the output dimension of a final dense layer, or None for no such layer.
      swish: whether a swish (SiLU) activation follows that layer.
    """

    pooling: str | None = None
    embedding: int | None = None
    swish: bool = False

    def features(self, images: Array, mode: Mode) -> Array:
        """Computes the feature map. Subclasses override this, and may create Flax layers inline.

        Args:
          images: normalized float32 images [B, H, W, 3].
          mode: the options of this forward pass. `mode.train` is true during training.

        Returns:
          Features [B, ..., D]. The axes between the first and the last are pooled.
        """
        raise NotImplementedError

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        is_input_pooled = mode.starts_at_split and not mode.blocks_after_split
        if not is_input_pooled:
            x = promote_to_float32(self.features(x, mode))
            x = x.reshape(len(x), -1, x.shape[-1])
            x = compute_gem_pool(x) if self.pooling == "gem" else x.mean(axis=1)
            self._record_activations(x, blocks_after_split=0)
        if self.embedding:
            x = promote_to_float32(XavierDense(self.embedding, name=EMBEDDING_LAYER)(x, mode))
        return mode.numerics.compute_silu(x) if self.swish else x

    @nn.nowrap
    def apply_blocks(
        self, stem: Callable[[Array], Array], blocks: Sequence[nn.Module], x: Array, mode: Mode
    ) -> Array:
        """Applies `stem` and all `blocks`, or only the later blocks if `mode.starts_at_split`."""
        split_index = 0
        if mode.blocks_after_split:
            split_index = max(0, len(blocks) - mode.blocks_after_split)
        if not mode.starts_at_split:
            x = stem(x)
            for block in blocks[:split_index]:
                x = block(x, mode)
            if mode.blocks_after_split:
                self._record_activations(x, mode.blocks_after_split)
        for block in blocks[split_index:]:
            x = block(x, mode)
        return x

    @nn.nowrap
    def _record_activations(self, x: Array, blocks_after_split: int) -> None:
        if not self.is_initializing():
            self.sow(SPLIT_COLLECTION, str(blocks_after_split), x)
