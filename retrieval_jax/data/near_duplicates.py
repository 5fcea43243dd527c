"""Detects resized or re-encoded versions of an image by comparing thumbnails.

It also groups images that differ only in a detail, which suits `split`: those must not be on both
sides either. `duplicates` must separate them, and uses `retrieval_jax.data.copies`.
"""

import numpy as np
from PIL import Image
from scipy import sparse, spatial

_THUMBNAIL_SIZE = 16
_DESCRIPTOR_GRID_SIZE = 4
_MAX_CANDIDATES_PER_IMAGE = 16
_PAIRS_PER_CHUNK = 8192
# The thumbnails of near-duplicates differ by at most OFFSET + SLOPE * contrast gray levels, both as
# a root mean square and at the pixel that differs most.
_RMS_TOLERANCE_OFFSET = 1.0
_RMS_TOLERANCE_SLOPE = 0.04
_PEAK_TOLERANCE_OFFSET = 3.0
_PEAK_TOLERANCE_SLOPE = 0.16
_MAX_CONTRAST = 60
_CHROMA_WEIGHT = 0.25  # Codecs preserve chroma less accurately than luma.


def make_thumbnail(image: Image.Image) -> np.ndarray:
    """Returns `image` as uint8 [16, 16, 3] in YCbCr."""
    thumbnail = image.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BICUBIC)
    return np.asarray(thumbnail.convert("YCbCr"))


def group_near_duplicates(thumbnails: np.ndarray) -> np.ndarray:
    """Returns a group id [N] for `thumbnails` [N, 16, 16, 3]. Near-duplicates have the same id."""
    unique_thumbnails, unique_indices = _deduplicate_thumbnails(thumbnails)
    contrasts = np.array([thumbnail[..., 0].std() for thumbnail in unique_thumbnails])
    contrasts = contrasts.clip(max=_MAX_CONTRAST)
    candidate_pairs = _find_candidate_pairs(unique_thumbnails)
    chunk_starts = range(_PAIRS_PER_CHUNK, len(candidate_pairs), _PAIRS_PER_CHUNK)
    duplicate_pairs = []
    for pairs in np.split(candidate_pairs, chunk_starts):
        pair_contrasts = contrasts[pairs].min(axis=1)
        mask = _compute_duplicate_mask(unique_thumbnails[pairs], pair_contrasts)
        duplicate_pairs.append(pairs[mask])
    group_ids = find_connected_components(np.concatenate(duplicate_pairs), len(unique_thumbnails))
    return group_ids[unique_indices]


def find_connected_components(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Returns the component id of each node of the graph with the edges `pairs` [P, 2]."""
    adjacency = sparse.coo_array((np.ones(len(pairs)), pairs.T), (node_count, node_count))
    _, component_ids = sparse.csgraph.connected_components(adjacency, directed=False)
    return np.asarray(component_ids)


def _deduplicate_thumbnails(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the unique thumbnails, and each input's index among them."""
    rows = np.ascontiguousarray(thumbnails.reshape(len(thumbnails), -1))
    byte_strings = rows.view(f"V{rows.shape[1]}")[:, 0]
    _, first_indices, inverse = np.unique(byte_strings, return_index=True, return_inverse=True)
    return thumbnails[first_indices], inverse


def _find_candidate_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Returns index pairs [P, 2] of thumbnails whose average-pooled luma is within the tolerance.

    Averaging cannot increase the RMS difference, so the radius excludes no near-duplicate.
    """
    count = len(thumbnails)
    grid_size = _DESCRIPTOR_GRID_SIZE
    cell_size = _THUMBNAIL_SIZE // grid_size
    cells = thumbnails[..., 0].reshape(-1, grid_size, cell_size, grid_size, cell_size)
    # After the division, the Euclidean distance of two descriptors is their RMS difference.
    descriptors = cells.mean(axis=(2, 4), dtype=np.float32).reshape(count, -1) / grid_size
    radius = _RMS_TOLERANCE_OFFSET + _RMS_TOLERANCE_SLOPE * _MAX_CONTRAST
    _, neighbors = spatial.KDTree(descriptors).query(
        descriptors, _MAX_CANDIDATES_PER_IMAGE, distance_upper_bound=radius, workers=-1
    )
    pairs = np.stack(np.broadcast_arrays(np.arange(count)[:, None], neighbors), axis=-1)
    is_within_radius = neighbors < count  # KDTree pads its result with the index `count`.
    is_other_image = neighbors != pairs[..., 0]
    return pairs[is_within_radius & is_other_image]


def _compute_duplicate_mask(thumbnail_pairs: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
    """Returns bool [P] for `thumbnail_pairs` [P, 2, 16, 16, 3] with the given `contrasts` [P]."""
    channel_weights = np.array([1, _CHROMA_WEIGHT, _CHROMA_WEIGHT], np.float32)
    differences = thumbnail_pairs[:, 0].astype(np.float32) - thumbnail_pairs[:, 1]
    pixel_distances = np.linalg.norm(differences * channel_weights, axis=-1)
    rms_distances = np.sqrt(np.square(pixel_distances).mean(axis=(1, 2)))
    peak_distances = pixel_distances.max(axis=(1, 2))
    rms_tolerances = _RMS_TOLERANCE_OFFSET + _RMS_TOLERANCE_SLOPE * contrasts
    peak_tolerances = _PEAK_TOLERANCE_OFFSET + _PEAK_TOLERANCE_SLOPE * contrasts
    return (rms_distances <= rms_tolerances) & (peak_distances <= peak_tolerances)
