"""Caches the output of a backbone's frozen blocks, so that each image passes through them once.

A split is given as the number of trainable blocks after it. Split 0 is the pooled features.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from flax import traverse_util

from retrieval_jax.base.machine import Precision, get_total_memory_bytes
from retrieval_jax.base.mesh import create_local_mesh, make_batch_sharding
from retrieval_jax.data.decode_errors import DecodeErrorTracker
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.data.records import Source
from retrieval_jax.data.scan import iterate_pixel_batches
from retrieval_jax.encoders.embedder import Embedder, choose_batch_size
from retrieval_jax.encoders.encoder import Encoder, Weights
from retrieval_jax.encoders.inference import put_weights_on_devices
from retrieval_jax.encoders.split_points import (
    get_split_activation_shape,
    get_weight_names_after_split,
)
from retrieval_jax.models.architectures import Architecture
from retrieval_jax.models.factory import build_network
from retrieval_jax.models.layers import SPLIT_COLLECTION, Mode, l2_normalize
from retrieval_jax.ops.compiler import get_compiler_options
from retrieval_jax.ops.numerics import Numerics
from retrieval_jax.training.model_init import is_head_weight, remove_head

_MAX_MEMORY_FRACTION = 0.25
_POOLED_FEATURES = 0  # The split before the embedding layer.
_ActivationsByImage = dict[bytes, np.ndarray]  # By the hash of an image's pixels.


class _SplitCache(NamedTuple):
    weights_hash: int  # Of everything before the split.
    activations: _ActivationsByImage


def can_cache_activations(
    architecture: Architecture, image_size: int, split: int, image_count: int
) -> bool:
    """Returns whether the float32 activations of `image_count` images fit in the memory budget."""
    bytes_per_image = 4 * get_split_activation_shape(architecture, image_size, split).size
    return bool(image_count * bytes_per_image < _get_memory_budget())


class ActivationCache:
    """Each image's pooled features and activations at a split, until the frozen weights change.

    Training, label cleaning, validation and evaluation share it. The key is a hash of the pixels,
    so images are still decoded each time, which is cheap compared with the network.
    """

    def __init__(self, trainable_block_count: int, precision: Precision):
        self._default_split = trainable_block_count
        self._precision = precision
        self._mesh = create_local_mesh()
        self._numerics = Numerics.from_precision(precision, jax.default_backend())
        self._caches_by_split: dict[int, _SplitCache] = {}

    def make_embedder(self, encoder: Encoder) -> Embedder:
        """Returns an embedder that applies the embedding layer to cached features."""
        get_features = self._make_lookup(encoder, _POOLED_FEATURES)
        head_weights = {
            name: array for name, array in encoder.weights.items() if is_head_weight(name)
        }
        apply_head = _jit_network(
            json.dumps(encoder.architecture), None, _POOLED_FEATURES, self._numerics
        )

        def embed_pixels(pixels: np.ndarray) -> jax.Array:
            embeddings, _ = apply_head(head_weights, np.stack(get_features(pixels)))
            return embeddings

        return Embedder(encoder, self._precision, [embed_pixels])

    def compute_activations(
        self, encoder: Encoder, split: int, source: Source, decode_errors: DecodeErrorTracker
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows of `source` that can be decoded, and their activations at `split`."""
        get_activations = self._make_lookup(encoder, split)
        preprocessings = [encoder.preprocessing]
        batch_size = choose_batch_size(len(source), preprocessings, self._mesh)
        batches = iterate_pixel_batches(
            source, preprocessings, batch_size, decode_errors, worker_count=0
        )
        ids = []
        activations = []
        for items, (pixels,) in batches:
            batch_activations = get_activations(pixels)
            ids += [item.id for item in items]
            activations += [batch_activations[item.row] for item in items]
        return source.find_rows(ids), np.stack(activations)

    def _make_lookup(
        self, encoder: Encoder, split: int
    ) -> Callable[[np.ndarray], list[np.ndarray]]:
        """Returns a function from a batch of pixels to each image's activations at `split`."""
        # One forward pass fills the caches of both the pooled features and this earlier split.
        early_split = split
        if split == _POOLED_FEATURES and get_split_activation_shape(
            encoder.architecture, encoder.preprocessing.size, self._default_split
        ):
            early_split = self._default_split
        caches = {key: self._get_cache(encoder, key) for key in {_POOLED_FEATURES, early_split}}
        architecture_json = json.dumps(encoder.architecture)

        @functools.cache
        def get_device_weights() -> Weights:
            return put_weights_on_devices(encoder, self._numerics, self._mesh)

        def get_activations(pixels: np.ndarray) -> list[np.ndarray]:
            keys = [xxhash.xxh3_128_digest(np.ascontiguousarray(image)) for image in pixels]
            if all(key in caches[split] for key in keys):
                return [caches[split][key] for key in keys]
            if all(key in caches[early_split] for key in keys):
                inputs = np.stack([caches[early_split][key] for key in keys])
                preprocessing = None
            else:
                inputs = pixels
                preprocessing = encoder.preprocessing
            apply_network = _jit_network(
                architecture_json, preprocessing, early_split, self._numerics
            )
            device_inputs = jax.device_put(inputs, make_batch_sharding(self._mesh))
            _, device_outputs = apply_network(get_device_weights(), device_inputs)
            outputs_by_split = jax.device_get(device_outputs)
            for output_split, outputs in outputs_by_split.items():
                cache = caches[output_split]
                if len(cache) * outputs[0].nbytes < _get_memory_budget():
                    cache.update(zip(keys, outputs, strict=True))
            return list(outputs_by_split[split])

        return get_activations

    def _get_cache(self, encoder: Encoder, split: int) -> _ActivationsByImage:
        """Returns the cache of `split`, which is replaced if the weights before it changed."""
        weights_hash = _hash_frozen_layers(encoder, split)
        cache = self._caches_by_split.get(split)
        if cache is None or cache.weights_hash != weights_hash:
            cache = _SplitCache(weights_hash, activations={})
            self._caches_by_split[split] = cache
        return cache.activations


def _hash_frozen_layers(encoder: Encoder, split: int) -> int:
    """Returns a hash of everything that determines the activations at `split`."""
    backbone = sorted(remove_head(encoder.architecture).items())
    # The crop does not matter, because the cache's keys are hashes of the cropped pixels.
    preprocessing = dataclasses.replace(encoder.preprocessing, crop_fraction=None)
    hasher = xxhash.xxh3_128(repr([backbone, preprocessing]).encode())
    trainable_names = get_weight_names_after_split(
        encoder.architecture, encoder.preprocessing.size, split
    )
    for name in sorted(encoder.weights.keys() - trainable_names):
        hasher.update(np.ascontiguousarray(encoder.weights[name]))
    return hasher.intdigest()


@functools.lru_cache(maxsize=16)
def _jit_network(
    architecture_json: str, preprocessing: Preprocessing | None, split: int, numerics: Numerics
) -> Any:
    """Returns a jitted function from weights and inputs to embeddings and activations by split.

    The inputs are pixels or, if `preprocessing` is None, the activations at `split`.
    """
    network = build_network(json.loads(architecture_json))
    mode = Mode(numerics, blocks_after_split=split, starts_at_split=preprocessing is None)

    def apply_network(weights: Weights, inputs: Any) -> tuple[jax.Array, dict[int, jax.Array]]:
        variables = traverse_util.unflatten_dict(weights, sep="/")
        if preprocessing:
            inputs = preprocessing.normalize_pixels(inputs)
        result: Any = network.apply(variables, inputs, mode, mutable=SPLIT_COLLECTION)
        embeddings, collections = result
        activations_by_split = {
            int(name): jnp.asarray(activations)
            for name, (activations,) in collections.get(SPLIT_COLLECTION, {}).items()
        }
        return l2_normalize(embeddings), activations_by_split

    return jax.jit(apply_network, compiler_options=get_compiler_options(numerics.platform))


def _get_memory_budget() -> float:
    return _MAX_MEMORY_FRACTION * get_total_memory_bytes()
