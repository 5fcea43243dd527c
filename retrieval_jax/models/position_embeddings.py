"""A ViT's position embeddings: sine-cosine, rotary, and resizing to another grid."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Grid = tuple[int, int]  # The numbers of rows and columns of patches.
ROTARY_BASE = 100.0


def compute_sincos_positions(rows: int, columns: int, width: int) -> np.ndarray:
    """Computes the 2-D sine-cosine embedding [1, 1 + rows * columns, width].

    The class token's entry is zero. The first half of the channels encodes the row.
    """
    frequencies = 10_000.0 ** -(np.arange(width // 4) / (width // 4))
    row_indices, column_indices = np.indices((rows, columns))
    row_angles = np.outer(row_indices, frequencies)
    column_angles = np.outer(column_indices, frequencies)
    table = np.hstack(
        [np.sin(row_angles), np.cos(row_angles), np.sin(column_angles), np.cos(column_angles)]
    )
    return np.pad(table, ((1, 0), (0, 0)))[None].astype(np.float32)


def apply_rotary_embedding(x: Array, grid: Grid, token_count: int | None = None) -> Array:
    """Applies DINOv3's rotary position embedding to the patch tokens of [B, T, heads, D].

    The patches are the last of the first `token_count` tokens; the remaining tokens are padding.
    """
    token_count = token_count or x.shape[1]
    frequency_count = x.shape[3] // 4
    frequencies = ROTARY_BASE ** -(np.arange(frequency_count) / frequency_count)
    coordinates = (2 * np.indices(grid).reshape(2, -1).T + 1) / grid - 1  # In (-1, 1).
    patch_count = len(coordinates)
    cycles = (coordinates[:, :, None] * frequencies).reshape(patch_count, 1, -1)
    unrotated_counts = (token_count - patch_count, x.shape[1] - token_count)
    angles = 2 * np.pi * np.pad(cycles, [unrotated_counts, (0, 0), (0, 0)])
    cos = np.cos(angles).astype(np.float32)
    sin = np.sin(angles).astype(np.float32)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def resize_position_embedding(table: np.ndarray, grid: Grid, antialias: bool = True) -> np.ndarray:
    """Resizes the embedding [1, T, D] of a square grid to `grid`.

    A sine-cosine embedding is recomputed, and any other is interpolated as PyTorch would: its
    bicubic filter equals JAX's with `antialias`, and OpenCV's without.
    """
    _, token_count, width = table.shape
    side = math.isqrt(token_count)
    prefix_count = token_count - side**2
    if grid == (side, side):
        return table
    if prefix_count and np.allclose(table, compute_sincos_positions(side, side, width), atol=1e-5):
        return compute_sincos_positions(grid[0], grid[1], width)
    patch_table = table[0, prefix_count:].reshape(side, side, width)
    if antialias:
        resized = np.asarray(
            jax.image.resize(patch_table, (*grid, width), "cubic", precision="highest")
        )
    else:
        import cv2  # Imported here because it is slow to load.

        identity = np.eye(side, dtype=np.float32)
        row_weights = cv2.resize(identity, (side, grid[0]), interpolation=cv2.INTER_CUBIC)
        column_weights = cv2.resize(identity, (side, grid[1]), interpolation=cv2.INTER_CUBIC)
        resized = np.einsum(
            "ri,cj,ijd->rcd", row_weights, column_weights, patch_table, optimize=True
        )
    return np.concatenate([table[:, :prefix_count], resized.reshape(1, -1, width)], axis=1)
