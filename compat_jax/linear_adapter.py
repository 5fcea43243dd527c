"""The linear adapter that compatible training fits, and stores in the new model's checkpoint."""

import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import BRIDGE
from retrieval_jax.base.paths import copy_file, write_atomically
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.encoders.adapter import EmbeddingAdapter
from retrieval_jax.encoders.composite import Model
from retrieval_jax.encoders.identity import Identity
from retrieval_jax.encoders.loading import find_model_checkpoint

_FILE_NAME = "bridge.safetensors"
_TENSOR_NAME = "bridge"
_METADATA_KEY = "retrieval_jax"
_REGULARIZATION_GRID = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


def fit_linear_adapter(
    old_vectors: np.ndarray, new_vectors: np.ndarray
) -> tuple[np.ndarray, float]:
    """Fits a ridge regression from `old_vectors` [N, D] to `new_vectors` [N, E].

    The rows must be shuffled. The first fifth is held out to select the regularization, and the
    final fit uses all rows.

    Returns:
      The matrix [D, E], and the mean cosine similarity of the predictions on the held-out rows.
    """
    inputs = l2_normalize(old_vectors.astype(np.float64))
    targets = l2_normalize(new_vectors.astype(np.float64))
    held_out_count = max(1, len(inputs) // 5)
    held_out_inputs, training_inputs = np.split(inputs, [held_out_count])
    held_out_targets, training_targets = np.split(targets, [held_out_count])

    def compute_held_out_cosine(regularization: float) -> float:
        matrix = _solve_ridge(training_inputs, training_targets, regularization)
        products = l2_normalize(held_out_inputs @ matrix) * held_out_targets
        return float(products.sum()) / held_out_count

    cosine, regularization = max(
        (compute_held_out_cosine(candidate), candidate) for candidate in _REGULARIZATION_GRID
    )
    return _solve_ridge(inputs, targets, regularization).astype(np.float32), cosine


def write_linear_adapter(
    checkpoint: Path, matrix: np.ndarray, old_identity: Identity, cosine: float
) -> None:
    """Writes the results of `fit_linear_adapter` into the new model's `checkpoint` directory."""
    header = BRIDGE.to_header() | {"from": old_identity.fingerprint, "cosine": cosine}
    contents = safetensors.numpy.save({_TENSOR_NAME: matrix}, {_METADATA_KEY: json.dumps(header)})
    with write_atomically(checkpoint / _FILE_NAME) as temporary_path:
        temporary_path.write_bytes(contents)


def read_linear_adapter(old_identity: Identity, new_model: Model) -> EmbeddingAdapter | None:
    """Reads the adapter of `new_model`. Returns None unless it has one for this old encoder."""
    checkpoint = find_model_checkpoint(new_model)
    if checkpoint is None:
        return None
    path = checkpoint / _FILE_NAME
    if not path.exists():
        return None
    try:
        # safetensors cannot read from a bucket.
        with tempfile.NamedTemporaryFile() as local_copy:
            copy_file(path, Path(local_copy.name))
            with safetensors.safe_open(local_copy.name, "numpy") as file:
                header = json.loads(file.metadata()[_METADATA_KEY])
                matrix = file.get_tensor(_TENSOR_NAME)
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is corrupt; delete it, and run the training command again."
        ) from error
    BRIDGE.check_header(header, path)
    if not old_identity.matches_fingerprint(header["from"]):
        return None
    return EmbeddingAdapter.from_matrix(matrix)


def _solve_ridge(inputs: np.ndarray, targets: np.ndarray, regularization: float) -> np.ndarray:
    """Solves a ridge regression. `regularization` is relative to the mean eigenvalue of X^T X."""
    row_count, dimension = inputs.shape
    ridge = regularization * row_count / dimension * np.eye(dimension)
    return np.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ targets)
