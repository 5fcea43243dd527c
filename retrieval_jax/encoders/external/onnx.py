"""Loads an ONNX file as an `Encoder`.

A file from `export_onnx` describes its input in its metadata. Any other needs a JSON sidecar file.
"""

import importlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.formats import ONNX
from retrieval_jax.base.paths import is_bucket_path, to_absolute_path
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.encoder import Encoder

# These names are stored in exported files and in galleries, and are hashed into fingerprints.
METADATA_KEY = "retrieval_jax"
INPUT_NAME = "pixels"
OUTPUT_NAME = "vectors"
EXPORTED_LAYOUT = "pixels"  # uint8 NHWC, which the graph normalizes itself.
GRAPH_WEIGHT = "graph"  # The encoder's only weight, which holds the serialized model.

_Mean = Annotated[float, pydantic.Field(ge=0, le=1)]
_Std = Annotated[float, pydantic.Field(gt=0, le=1)]
_SideLength = Annotated[int, pydantic.Field(gt=0, le=4096)]
_NO_NORMALIZATION = {"mean": (0, 0, 0), "std": (1, 1, 1)}
_SIDECAR_EXAMPLE = (
    '{"size": 224, "crop_fraction": 0.875, "interpolation": "bicubic", "mean": [0.485, 0.456, '
    '0.406], "std": [0.229, 0.224, 0.225], "layout": "NCHW", "output": "NAME"}'
)


class _SidecarSettings(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    """The content of MODEL.onnx.json. A key has no default if a default could be wrong."""

    size: _SideLength | tuple[_SideLength, _SideLength]
    crop_fraction: float | None = pydantic.Field(gt=0, le=1)
    interpolation: Literal["bilinear", "bicubic"]
    mean: tuple[_Mean, _Mean, _Mean]
    std: tuple[_Std, _Std, _Std]
    layout: Literal["NCHW", "NHWC"]
    output: str
    pooling: Literal["first", "mean"] | None = None

    @property
    def image_shape(self) -> tuple[int, int]:
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    def to_preprocessing(self) -> Preprocessing:
        height, width = self.image_shape
        return Preprocessing(
            size=max(height, width),
            crop_fraction=self.crop_fraction,
            mean=self.mean,
            std=self.std,
            interpolation=self.interpolation,
            fixed_shape=None if height == width else (height, width),
        )


def import_onnx_package(name: str) -> Any:
    """Imports a package of the extra `onnx`, or raises UserError if it is not installed."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(
            f'ONNX needs {name}; install the extra with pip install ".[onnx]".'
        ) from error


def load_onnx_encoder(path: Path) -> Encoder:
    onnx = import_onnx_package("onnx")
    try:
        # `onnx.load` also reads external weight files, which the serialized model then includes.
        model = (
            onnx.load_from_string(path.read_bytes()) if is_bucket_path(path) else onnx.load(path)
        )
        serialized_model = np.frombuffer(model.SerializeToString(), np.uint8)
    except Exception as error:  # Protobuf's and ONNX's errors share no base class.
        raise UserError(f"{path} is not a complete ONNX file of under 2 GB ({error}).") from error
    metadata = _read_metadata(model)
    architecture: dict[str, Any]
    if metadata:
        ONNX.check_header(metadata, path)
        architecture = {"family": "onnx", "layout": EXPORTED_LAYOUT, "output": OUTPUT_NAME}
        preprocessing = Preprocessing.from_json(metadata["preprocessing"])
        compatible_with = tuple(metadata["compatible_with"])
    else:
        settings = _load_sidecar(path, model.graph)
        architecture = {
            "family": "onnx",
            "layout": settings.layout,
            "output": settings.output,
            "pooling": settings.pooling,
        }
        preprocessing = settings.to_preprocessing()
        compatible_with = ()
    return Encoder(
        architecture,
        preprocessing,
        weights={GRAPH_WEIGHT: serialized_model},
        compatible_with=compatible_with,
        location=str(to_absolute_path(path)),
    )


def serialize_metadata(encoder: Encoder) -> str:
    """Returns the value of `METADATA_KEY` for an export of `encoder`."""
    metadata = {
        "preprocessing": encoder.preprocessing.to_json(),
        "compatible_with": [encoder.identity.fingerprint, *encoder.compatible_with],
    }
    return json.dumps(ONNX.to_header() | metadata)


def _read_metadata(model: Any) -> Any:
    for entry in model.metadata_props:
        if entry.key == METADATA_KEY:
            return json.loads(entry.value)
    return None


def _load_sidecar(model_path: Path, graph: Any) -> _SidecarSettings:
    """Reads the model's sidecar file, and checks it against the inputs and outputs of `graph`."""
    output_names = [output.name for output in graph.output]
    initializer_names = {tensor.name for tensor in graph.initializer}
    input_types = [
        value.type.tensor_type for value in graph.input if value.name not in initializer_names
    ]
    uint8_type = import_onnx_package("onnx").TensorProto.UINT8
    has_uint8_input = any(input_type.elem_type == uint8_type for input_type in input_types)

    sidecar_path = model_path.with_name(f"{model_path.name}.json")
    hint = f"as in {_SIDECAR_EXAMPLE}. The model's outputs are {', '.join(output_names)}"
    if not sidecar_path.is_file():
        raise UserError(
            f"{model_path} does not specify its preprocessing; write it in {sidecar_path}, {hint}."
        )
    settings = _parse_sidecar(sidecar_path, has_uint8_input, hint)

    if settings.output not in output_names:
        raise UserError(
            f"{model_path} has no output {settings.output!r}; set output to one of "
            f"{', '.join(output_names)}."
        )
    if has_uint8_input and (any(settings.mean) or set(settings.std) != {1}):
        raise UserError(
            f"{model_path} takes uint8 pixels, which cannot be normalized; remove mean and std "
            f"from {sidecar_path}."
        )
    if input_types:
        input_shape = [dimension.dim_value for dimension in input_types[0].shape.dim]
        _check_input_shape(input_shape, settings, model_path)
    return settings


def _parse_sidecar(path: Path, has_uint8_input: bool, hint: str) -> _SidecarSettings:
    try:
        content = json.loads(path.read_bytes())
        if has_uint8_input and isinstance(content, dict):
            content = _NO_NORMALIZATION | content
        return _SidecarSettings.model_validate(content)
    except pydantic.ValidationError as error:
        details = "; ".join(
            f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()
        )
        raise UserError(f"{path} is invalid ({details}); write it {hint}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not JSON ({error}); write it {hint}.") from None


def _check_input_shape(input_shape: list[int], settings: _SidecarSettings, path: Path) -> None:
    """Checks the model's `input_shape`, in which a length of 0 or less marks a dynamic axis."""
    if len(input_shape) != 4:  # The shape is unknown, or ONNX Runtime reports the mismatch.
        return
    height, width = settings.image_shape
    expected_shape = [3, height, width] if settings.layout == "NCHW" else [height, width, 3]
    for actual, expected in zip(input_shape[1:], expected_shape, strict=True):
        if actual > 0 and actual != expected:
            raise UserError(
                f"{path} takes images of the shape {input_shape[1:]}, and {path.name}.json "
                f'describes {expected_shape}; check size and layout. "size" may be [HEIGHT, WIDTH].'
            )
