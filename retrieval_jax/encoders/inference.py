"""Places an encoder's weights on the devices, and runs batches of pixels through its network."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from retrieval_jax.base.mesh import make_batch_sharding, make_replicated_sharding
from retrieval_jax.encoders.encoder import Encoder, Weights, get_resized_weights
from retrieval_jax.ops.numerics import Numerics

Network = Callable[[np.ndarray], Any]  # Maps uint8 pixels [B, H, W, 3] to vectors [B, D].


def load_network(encoder: Encoder, numerics: Numerics, mesh: Mesh) -> Network:
    """Returns a function that runs `encoder`, whose weights stay on the devices of `mesh`."""
    if encoder.is_onnx:
        from retrieval_jax.encoders.external import onnx_runtime  # It imports pydantic, slowly.

        return onnx_runtime.load_onnx_network(encoder)
    embed_pixels = encoder.get_jitted_function(numerics)
    shared_weights = put_weights_on_devices(encoder, numerics, mesh)
    replicated_sharding = make_replicated_sharding(mesh)
    weights_by_shape = {}
    for image_shape in encoder.preprocessing.shapes:
        resized = jax.device_put(get_resized_weights(encoder, image_shape), replicated_sharding)
        weights_by_shape[image_shape] = shared_weights | resized

    def run_network(pixels: Any) -> jax.Array:
        if mesh.size > 1:
            pixels = jax.device_put(pixels, make_batch_sharding(mesh))
        return embed_pixels(weights_by_shape[pixels.shape[1:3]], pixels)

    return run_network


def put_weights_on_devices(encoder: Encoder, numerics: Numerics, mesh: Mesh) -> Weights:
    """Replicates the weights on `mesh`.

    The built-in layers cast their kernels to the activation dtype in every call, so those kernels
    are cast once here instead.
    """
    weights = dict(encoder.weights)
    if encoder.architecture["family"] != "custom":
        dtype = jnp.dtype(numerics.activation_dtype)
        for name, array in encoder.weights.items():
            if name.endswith("/kernel"):
                weights[name] = array.astype(dtype, copy=False)
    return dict(jax.device_put(weights, make_replicated_sharding(mesh)))


def compute_vectors(
    network: Network,
    pixels: np.ndarray,
    rows: np.ndarray,
    image_shapes: Sequence[Any],
    batch_size: int,
) -> np.ndarray:
    """Runs `network` on some rows of `pixels`, in batches of exactly `batch_size`.

    Args:
      network: the function to run.
      pixels: uint8 [M, size, size, 3]. An image that is not square is stored, flattened, at the
        start of its row.
      rows: [N], the rows of `pixels` that hold an image.
      image_shapes: the (height, width) of each of those N images.
      batch_size: a shorter batch is padded by repeating its images, to avoid a recompilation.

    Returns:
      The vectors [N, D], in the order of `rows`.
    """
    distinct_shapes = set(image_shapes)
    if len(pixels) == batch_size and distinct_shapes == {pixels.shape[1:3]}:
        return np.asarray(network(pixels))[rows]
    flat_pixels = pixels.reshape(len(pixels), -1)
    batch_indices = []
    batch_outputs = []  # Fetched only after all batches are dispatched, so the device stays busy.
    for height, width in distinct_shapes:
        shape_indices = np.flatnonzero([shape == (height, width) for shape in image_shapes])
        for start in range(0, len(shape_indices), batch_size):
            indices = shape_indices[start : start + batch_size]
            batch_rows: np.ndarray = rows[indices]
            batch_rows = np.resize(batch_rows, batch_size)
            value_count = height * width * 3
            batch: np.ndarray = flat_pixels[batch_rows, :value_count]
            batch_indices.append(indices)
            batch_outputs.append(network(batch.reshape(batch_size, height, width, 3)))
    vectors = [
        np.asarray(output)[: len(indices)]
        for output, indices in zip(batch_outputs, batch_indices, strict=True)
    ]
    vector_indices = np.concatenate(batch_indices)
    order = np.argsort(vector_indices)
    return np.concatenate(vectors)[order]
