"""Exports an encoder for timm, as ONNX, or as a serialized JAX function."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import safetensors.numpy

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import ONNX, TIMM
from retrieval_jax.base.paths import (
    PathLike,
    check_overwritable,
    create_output_directory,
    to_path,
    write_atomically,
)
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.encoder import Encoder
from retrieval_jax.encoders.external import onnx, pretrained, timm
from retrieval_jax.encoders.external.onnx_graph import to_onnx_model
from retrieval_jax.encoders.external.pytorch import to_torch_tensors
from retrieval_jax.encoders.loading import ModelLike, load_encoder
from retrieval_jax.models.architectures import BACKBONES, EMBEDDING_LAYER, Architecture
from retrieval_jax.ops.numerics import Numerics

_TIMM_CLASSIFIER_NAMES = {"vit": "head", "resnet": "fc", "efficientnet": "classifier"}
_VALUES_UNSUPPORTED_BY_TIMM = {
    "pooling": "gem",
    "swish": True,
    "stem": "conv",
    "mlp_norm": "batch",
    "positions": "rotary",
}
_VALUES_REQUIRED_BY_TIMM = {
    "activation": "gelu",
    "epsilon": 1e-6,
    "class_token": True,
    "registers": 0,
    "first_norm": False,
    "projection": None,
    "mlp_width": None,
}
_FUNCTION_NAME = "retrieval_jax_embed"  # Stored in the file, which it marks as safe to overwrite.
_MAX_ONNX_BYTES = 2e9
_ONNX_METADATA_BYTES = 4096


def export_timm(model: ModelLike, out: PathLike) -> None:
    """Writes a directory for `timm.create_model("local-dir:DIRECTORY", pretrained=True)`.

    The L2-normalized output of the timm model is the embedding. An embedding layer becomes that
    model's classifier.

    Args:
      model: a MODEL, or a loaded encoder.
      out: the directory to create.

    Raises:
      UserError: timm has no equivalent of the model, or `out` exists and is not empty.
    """
    encoder = _load_exportable_encoder(model)
    _check_timm_support(encoder.architecture)
    classifier_name = _TIMM_CLASSIFIER_NAMES[encoder.architecture["family"]]
    config = _make_timm_config(encoder, classifier_name)
    tensors = {
        name.replace(f"{EMBEDDING_LAYER}.", f"{classifier_name}."): tensor
        for name, tensor in to_torch_tensors(encoder.weights).items()
    }
    with create_output_directory(to_path(out)) as directory:
        (directory / pretrained.WEIGHTS_FILE).write_bytes(safetensors.numpy.save(tensors))
        (directory / pretrained.CONFIG_FILE).write_text(json.dumps(config, indent=2))


def export_function(model: ModelLike, out: PathLike) -> None:
    """Writes a function for `jax.export.deserialize`, with the weights and the preprocessing.

    The function maps uint8 RGB images [B, H, W, 3] of any size to unit vectors [B, D], on a CPU,
    GPU or TPU.

    Args:
      model: a MODEL, or a loaded encoder.
      out: the output file. Only an earlier export in this format is overwritten.

    Raises:
      UserError: the model is not a single JAX encoder with square input, or `out` is another file.
    """
    output_path = check_overwritable(to_path(out), _is_exported_function, "a function")
    encoder = _load_exportable_encoder(model)
    embed_pixels = encoder.get_embed_function(Numerics())

    def embed_image(image: jax.Array) -> jax.Array:
        pixels = _resize_symbolic_image(image, encoder.preprocessing)
        return embed_pixels(encoder.weights, pixels[None])[0]

    embed_image.__name__ = _FUNCTION_NAME
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, h, w, 3"), jnp.uint8)
    exporter = jax.export.export(jax.jit(jax.vmap(embed_image)), platforms=["cpu", "cuda", "tpu"])
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(exporter(images).serialize())


def export_onnx(model: ModelLike, out: PathLike) -> None:
    """Writes an ONNX model from `pixels`, uint8 RGB [B, size, size, 3], to unit `vectors` [B, D].

    The file's metadata has the preprocessing. As a MODEL, it can search the encoder's galleries.

    Args:
      model: a MODEL, or a loaded encoder.
      out: the output file. Only an earlier export in this format is overwritten.

    Raises:
      UserError: the model is not a single JAX encoder with square input, exceeds 2 GB or uses an
        unsupported operation, or `out` is another file.
    """
    output_path = check_overwritable(to_path(out), _is_exported_onnx, "an ONNX file")
    encoder = _load_exportable_encoder(model)
    weight_bytes = sum(array.nbytes for array in encoder.weights.values())
    if weight_bytes > _MAX_ONNX_BYTES:
        raise UserError(
            f"The model has {weight_bytes / 1e9:.1f} GB of weights, and an ONNX file holds at most "
            "2 GB; use --format=jax."
        )
    embed_pixels = encoder.get_embed_function(Numerics())

    def embed_image(pixels: jax.Array) -> jax.Array:
        return embed_pixels(encoder.weights, pixels[None])[0]

    size = encoder.preprocessing.size
    onnx_model = to_onnx_model(embed_image, input_shape=(size, size, 3))
    onnx_model.metadata_props.add(key=onnx.METADATA_KEY, value=onnx.serialize_metadata(encoder))
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(onnx_model.SerializeToString())


def _load_exportable_encoder(model: ModelLike) -> Encoder:
    encoder = load_encoder(model)
    if not isinstance(encoder, Encoder):
        raise UserError("The model consists of several encoders; export each one separately.")
    if encoder.is_onnx:
        raise UserError("An ONNX model cannot be exported; use its file directly.")
    if encoder.preprocessing.shape_step:
        raise UserError(
            "A model that keeps the aspect ratio cannot be exported; export the plain encoder."
        )
    return encoder


def _check_timm_support(architecture: Architecture) -> None:
    unsupported_options = [
        f"{key} {value}"
        for key, value in _VALUES_UNSUPPORTED_BY_TIMM.items()
        if architecture.get(key) == value
    ]
    unsupported_options += [
        f"{key} {architecture[key]}"
        for key, value in _VALUES_REQUIRED_BY_TIMM.items()
        if architecture.get(key, value) != value
    ]
    if architecture["family"] not in _TIMM_CLASSIFIER_NAMES:
        unsupported_options.append(f"the family {architecture['family']}")
    if unsupported_options:
        raise UserError(
            f"A model with {unsupported_options[0]} cannot be exported for timm; use --format=onnx "
            "or --format=jax."
        )


def _make_timm_config(encoder: Encoder, classifier_name: str) -> dict[str, Any]:
    architecture = encoder.architecture
    preprocessing = encoder.preprocessing
    model_name, model_arguments = _select_timm_model(architecture, preprocessing.size)
    output_dimension = architecture.get("embedding", 0)
    metadata = {"architecture": architecture, "preprocessing": preprocessing.to_json()}
    return {
        "architecture": model_name,
        "num_classes": output_dimension,
        "model_args": model_arguments,
        "pretrained_cfg": {
            "input_size": [3, preprocessing.size, preprocessing.size],
            "crop_pct": preprocessing.crop_fraction or 1.0,
            "crop_mode": "center" if preprocessing.crop_fraction else "squash",
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "interpolation": preprocessing.interpolation,
            "num_classes": output_dimension,
            "classifier": classifier_name,
        },
        timm.METADATA_KEY: TIMM.to_header() | metadata,
    }


def _select_timm_model(architecture: Architecture, image_size: int) -> tuple[str, dict[str, Any]]:
    """Returns the name and the keyword arguments for `timm.create_model`."""
    if architecture["family"] != "vit":
        for name, backbone in BACKBONES.items():
            if backbone.items() <= architecture.items():
                return name, {}
        raise UserError(
            f"timm has no model with the architecture {architecture}; use --format=onnx or "
            "--format=jax."
        )
    arguments = {
        "img_size": image_size,
        "patch_size": architecture["patch_size"],
        "embed_dim": architecture["width"],
        "depth": architecture["depth"],
        "num_heads": architecture["heads"],
        "pos_embed": "none" if architecture.get("positions") == "none" else "learn",
        "global_pool": architecture.get("pooling", "token"),
        "final_norm": architecture.get("last_norm", True),
        "fc_norm": False,
    }
    if architecture.get("layer_scale"):
        arguments["init_values"] = 1e-5
    return "vit_base_patch16_224", arguments


def _resize_symbolic_image(image: jax.Array, preprocessing: Preprocessing) -> jax.Array:
    """Does in JAX what `preprocess_image` does, for an image whose size is symbolic."""
    image_shape = jnp.array([jnp.array(length) for length in image.shape[:2]], jnp.float32)
    crop_shape = image_shape
    if preprocessing.crop_fraction:
        crop_shape = preprocessing.crop_fraction * image_shape.min() * jnp.ones(2)
    scale = preprocessing.size / crop_shape
    translation = (crop_shape - image_shape) / 2 * scale
    resized = jax.image.scale_and_translate(
        image.astype(jnp.float32),
        shape=(preprocessing.size, preprocessing.size, 3),
        spatial_dims=(0, 1),
        scale=scale,
        translation=translation,
        method=preprocessing.interpolation,
    )
    return jnp.round(resized).clip(0, 255)


def _is_exported_function(path: Path) -> bool:
    try:
        return jax.export.deserialize(bytearray(path.read_bytes())).fun_name == _FUNCTION_NAME
    except Exception:  # FlatBuffers raises arbitrary exceptions on other content.
        return False


def _is_exported_onnx(path: Path) -> bool:
    # The metadata is serialized last.
    return ONNX.name.encode() in path.read_bytes()[-_ONNX_METADATA_BYTES:]
