"""Runs an ONNX encoder with ONNX Runtime."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.machine import get_usable_core_count
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.encoders.encoder import Encoder
from retrieval_jax.encoders.external.onnx import EXPORTED_LAYOUT, GRAPH_WEIGHT, import_onnx_package
from retrieval_jax.models.architectures import Architecture

_INPUT_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
_LOG_FATAL_ERRORS_ONLY = 4


def load_onnx_network(encoder: Encoder) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a thread-safe function from uint8 pixels [B, H, W, 3] to unit vectors [B, D]."""
    architecture = encoder.architecture
    model_name = encoder.location or "The ONNX model"
    session, model_input = _create_session(encoder, model_name)
    input_dtype = _INPUT_DTYPES.get(model_input.type)
    if input_dtype is None:
        raise UserError(
            f"The input of {model_name} is a {model_input.type}; it must be float or uint8."
        )

    def run_network(images: np.ndarray) -> np.ndarray:
        if architecture["layout"] != EXPORTED_LAYOUT and input_dtype is not np.uint8:
            images = encoder.preprocessing.normalize_pixels(images).astype(input_dtype)
        if architecture["layout"] == "NCHW":
            images = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
        has_fixed_batch_size = isinstance(model_input.shape[0], int)
        batch_size = model_input.shape[0] if has_fixed_batch_size else len(images)
        batch_count = math.ceil(len(images) / batch_size)
        batches = np.resize(images, (batch_count, batch_size, *images.shape[1:]))
        try:
            outputs = [
                session.run([architecture["output"]], {model_input.name: batch})[0]
                for batch in batches
            ]
        except Exception as error:  # ONNX Runtime's errors share no base class.
            reason = " ".join(str(error).split())
            raise UserError(
                f"{model_name} fails on an input of the shape {images.shape}; check size and "
                f"layout, and omit --scales and --keep-aspect if its size is fixed. {reason}"
            ) from error
        features = np.concatenate(outputs)[: len(images)]
        return l2_normalize(_pool_features(features, architecture, model_name))

    return run_network


def _create_session(encoder: Encoder, model_name: str) -> tuple[Any, Any]:
    """Returns the inference session, and the description of its only input."""
    runtime = import_onnx_package("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_usable_core_count()
    options.log_severity_level = _LOG_FATAL_ERRORS_ONLY
    # Spinning threads would occupy the cores that image decoding needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [
        provider
        for provider in runtime.get_available_providers()
        if provider.startswith(("CUDA", "CPU"))
    ]
    try:
        serialized_model = encoder.weights[GRAPH_WEIGHT].tobytes()
        session = runtime.InferenceSession(serialized_model, options, providers)
        (model_input,) = session.get_inputs()
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise UserError(
            f"{model_name} must be a model whose only input is a batch of images ({error})."
        ) from error
    return session, model_input


def _pool_features(features: np.ndarray, architecture: Architecture, model_name: str) -> np.ndarray:
    """Pools vectors [B, D], tokens [B, T, D], or a feature map in the input's layout, to [B, D]."""
    if features.ndim == 4 and architecture["layout"] == "NCHW":
        features = np.moveaxis(features, 1, -1)
    tokens = features.reshape(len(features), -1, features.shape[-1]).astype(np.float32)
    pooling = architecture.get("pooling")
    if tokens.shape[1] > 1 and not pooling:
        raise UserError(
            f"The output {architecture['output']} of {model_name} has {tokens.shape[1]} vectors "
            'for each image; choose another output, or add "pooling": "first" or "mean".'
        )
    return tokens.mean(axis=1) if pooling == "mean" else tokens[:, 0]
