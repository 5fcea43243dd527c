"""The base class of self-supervised objectives. Users override its methods, so all are public."""

from dataclasses import dataclass
from typing import Any, ClassVar

from flax import linen as nn
from jax import Array

from moco_jax.objectives.heads import Head
from moco_jax.settings import ObjectiveSettings


@dataclass(frozen=True)
class Objective:
    """The heads and the loss of a self-supervised method on two views.

    Queries are `predictor(projector(backbone(view)))`. To define a method, subclass this, implement
    `loss`, and set the config key `moco.objective` to `file.py:Class`.

    Attributes:
      settings: The config section `moco`.
      is_vit: Whether the backbone is a ViT. The paper's heads differ for ViT and ResNet.
      uses_momentum: If True, keys come from an EMA of the backbone and the projector, and get no
        gradient. If False, the keys are the queries.
    """

    settings: ObjectiveSettings
    is_vit: bool
    uses_momentum: ClassVar[bool] = True

    def loss(self, q: Array, k: Array) -> Array:
        """Computes one direction of the loss. The train step adds both directions.

        Args:
          q: [B, C], the queries of one view, for the global batch.
          k: [B, C], the keys of the other view. Row i is the positive of query i.

        Returns:
          A scalar.
        """
        raise NotImplementedError

    def chance(self, batch_size: int) -> float | None:
        """Computes the chance level of `loss`, with which the monitor detects collapse.

        Args:
          batch_size: The global batch size.

        Returns:
          `loss` for outputs that are independent of the image, or None if that is unknown.
        """
        return None

    def projector(self) -> nn.Module:
        """Builds the projection head.

        Returns:
          A module whose `__call__(x, mode)` maps features [N, D] to projections [N, C].
        """
        return self.head(3 if self.is_vit else 2, last_norm=True)

    def predictor(self) -> nn.Module | None:
        """Builds the prediction head.

        Returns:
          A module whose `__call__(x, mode)` maps projections to queries, or None for no head.
        """
        return self.head(2, last_norm=self.is_vit) if self.settings.predictor else None

    def held(self, params: Any, progress: Array) -> Any:
        """Freezes parameters for a part of the run.

        Args:
          params: The parameters under "encoder", "projector" and, if there is one, "predictor".
          progress: The completed fraction of the run, in [0, 1].

        Returns:
          `params`, with `stop_gradient` applied to those that must not be trained yet.
        """
        return params

    def head(self, layers: int, last_norm: bool = False, norm: bool = True) -> Head:
        """Builds an MLP with the configured hidden and output widths.

        Args:
          layers: The number of linear layers.
          last_norm: Whether batch norm, without affine parameters, follows the last layer.
          norm: Whether to use batch norm at all. `moco.head_norm` can also disable it.

        Returns:
          A module for `projector` or `predictor` to return.
        """
        hidden_widths = (self.settings.hidden_width,) * (layers - 1)
        return Head(
            widths=(*hidden_widths, self.settings.output_width),
            use_norm=norm and self.settings.head_norm,
            use_last_norm=last_norm,
        )
