"""Normalizes and validates NumPy arrays of vectors."""

import math

import numpy as np

MAX_NORM = 1e12  # Far above any embedding's norm, and low enough that its square does not overflow.
_MIN_NORM = 1e-12


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scales each row of `vectors` [N, D] to norm 1. A zero row stays zero."""
    if len(vectors) == 1:  # For one query, NumPy's call overhead exceeds the computation.
        return vectors / max(math.sqrt(vectors[0].dot(vectors[0])), _MIN_NORM)
    squared_norms = np.vecdot(vectors, vectors)
    norms = np.maximum(np.sqrt(squared_norms), _MIN_NORM)
    return vectors / norms[:, None]


def compute_indexable_mask(vectors: np.ndarray) -> np.ndarray:
    """Returns bool [N]: whether each row is finite and has a norm of at most MAX_NORM.

    ScaNN crashes on NaN, and on a vector whose squared norm overflows.
    """
    with np.errstate(all="ignore"):
        return np.vecdot(vectors, vectors) <= MAX_NORM**2
