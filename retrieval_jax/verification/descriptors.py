"""Compresses SIFT descriptors from 128 bytes to 24, without a trained model.

A descriptor is a histogram over 4 x 4 cells and 8 orientations. Its RootSIFT form (Arandjelović and
Zisserman, 2012) has 85% of its variance in the 48 lowest frequencies of those three axes. These
coefficients are quantized to 4 bits each. Galleries store the result, so no constant may change.
"""

import numpy as np

from retrieval_jax.base.vectors import l2_normalize

CODE_BYTES = 24
_CELLS_PER_SIDE = 4
_ORIENTATION_COUNT = 8
_QUANTIZATION_STEP = 0.03
# For each row of the Fourier basis, the spatial frequency that has about the same variance.
_ORIENTATION_COSTS = np.array([1.3, 0, 0, 0.9, 0.9, 2.4, 2.4, 3.5])


def _build_projection() -> np.ndarray:
    """Returns float32 [128, 48]: a cosine basis over cells times a Fourier basis over angles."""
    frequencies = np.arange(_CELLS_PER_SIDE)
    cell_centers = (frequencies + 0.5) / _CELLS_PER_SIDE
    cosine_basis = np.cos(np.pi * np.outer(frequencies, cell_centers))
    angles = np.linspace(0, 2 * np.pi, _ORIENTATION_COUNT, endpoint=False)
    harmonics = [wave(order * angles) for order in (1, 2, 3) for wave in (np.cos, np.sin)]
    fourier_basis = np.array([np.cos(0 * angles), *harmonics, np.cos(4 * angles)])
    basis = l2_normalize(np.kron(np.kron(cosine_basis, cosine_basis), fourier_basis))
    costs = np.add.outer(np.add.outer(frequencies, frequencies), _ORIENTATION_COSTS).ravel()
    # The constant component is omitted, because it is nearly equal in all descriptors.
    components = 1 + np.argsort(costs[1:].round(3), kind="stable")[: 2 * CODE_BYTES]
    return basis[components].T.astype(np.float32)


_PROJECTION = _build_projection()
# Row b has the two coefficients that the byte b encodes.
_COEFFICIENTS_BY_BYTE = np.stack(np.divmod(np.arange(256), 16), axis=1).astype(np.float32) - 7.5


def encode_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Converts SIFT descriptors [N, 128] to codes, uint8 [N, CODE_BYTES]."""
    root_sift = l2_normalize(np.sqrt(descriptors, dtype=np.float32))
    levels = np.floor(root_sift @ _PROJECTION / _QUANTIZATION_STEP + 8).clip(0, 15).astype(np.uint8)
    return 16 * levels[:, ::2] + levels[:, 1::2]


def decode_descriptors(codes: np.ndarray) -> np.ndarray:
    """Converts codes [N, CODE_BYTES] to unit vectors, float32 [N, 2 * CODE_BYTES]."""
    vectors = _COEFFICIENTS_BY_BYTE.take(codes, axis=0).reshape(len(codes), 2 * CODE_BYTES)
    vectors /= np.sqrt(np.vecdot(vectors, vectors))[:, None]  # No coefficient is 0.
    return vectors
