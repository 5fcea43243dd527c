"""The embedding adapter, which maps an old encoder's vectors into a new encoder's space.

The command line and the stored formats call it a bridge.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from retrieval_jax.base.vectors import l2_normalize

AdapterKind = Literal["linear", "kernel"]

# For unit vectors, exp(c (a.b - 1)) is a Gaussian kernel whose variance is 1 / c.
_KERNEL_INVERSE_VARIANCE = 1.5


def compute_gaussian_kernel(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Computes the Gaussian kernel [A, B] between unit vectors [A, F] and [B, F]."""
    values = left @ (_KERNEL_INVERSE_VARIANCE * right.T)
    values -= _KERNEL_INVERSE_VARIANCE
    return np.exp(values, out=values)


@dataclass(frozen=True, eq=False)
class Projection:
    """A projection of old vectors onto their partly whitened principal axes.

    Attributes:
      center: [D], subtracted from the normalized vectors.
      axes: [D, F].
    """

    center: np.ndarray
    axes: np.ndarray

    def compute_features(self, old_vectors: np.ndarray) -> np.ndarray:
        """Projects `old_vectors` [N, D] to unit vectors [N, F]."""
        return l2_normalize((l2_normalize(old_vectors) - self.center) @ self.axes)


@dataclass(frozen=True, eq=False)
class EmbeddingAdapter:
    """Maps old vectors [N, D] to approximations [N, E] of their new vectors.

    With `x` the normalized old vectors, each kind computes:

        linear: x @ matrix
        kernel: mean + kernel(features(x), points) @ weights, plus x @ matrix if it has a matrix

    Attributes:
      arrays: the parameters, under the names that a gallery stores them by.
    """

    kind: AdapterKind
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Self:
        """Creates a linear adapter from `matrix` [D, E]."""
        return cls("linear", {"matrix": matrix})

    @classmethod
    def from_kernel_regression(
        cls,
        projection: Projection,
        *,
        inducing_points: np.ndarray,
        weights: np.ndarray,
        mean: np.ndarray,
        matrix: np.ndarray | None,
    ) -> Self:
        """Creates a kernel adapter.

        Args:
          projection: maps old vectors to the kernel's features.
          inducing_points: features [P, F].
          weights: [P, E].
          mean: [E].
          matrix: the linear term [D, E], if there is one.
        """
        arrays = {
            "centre": projection.center,
            "axes": projection.axes,
            "points": inducing_points,
            "weights": weights,
            "mean": mean,
        }
        if matrix is not None:
            arrays["matrix"] = matrix
        return cls("kernel", arrays)

    @property
    def matrix(self) -> np.ndarray | None:
        """The linear term [D, E], or None if there is none."""
        return self.arrays.get("matrix")

    @property
    def dimensions(self) -> tuple[int, int]:
        """The dimension of the features, and that of the new vectors."""
        if self.kind == "linear":
            old_dimension, new_dimension = self.arrays["matrix"].shape
            return old_dimension, new_dimension
        return self.arrays["axes"].shape[1], len(self.arrays["mean"])

    def compute_features(self, old_vectors: np.ndarray) -> np.ndarray:
        """Computes the unit vectors by which the adapter compares old vectors."""
        if self.kind == "linear":
            return l2_normalize(old_vectors)
        projection = Projection(self.arrays["centre"], self.arrays["axes"])
        return projection.compute_features(old_vectors)

    def __call__(self, old_vectors: np.ndarray) -> np.ndarray:
        """Maps `old_vectors` [N, D] to [N, E]. The result is not normalized."""
        if self.kind == "linear":
            return l2_normalize(old_vectors) @ self.arrays["matrix"]
        features = self.compute_features(old_vectors)
        similarities = compute_gaussian_kernel(features, self.arrays["points"])
        new_vectors = self.arrays["mean"] + similarities @ self.arrays["weights"]
        if self.matrix is not None:
            new_vectors += l2_normalize(old_vectors) @ self.matrix
        return new_vectors
