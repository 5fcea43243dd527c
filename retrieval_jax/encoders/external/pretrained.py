"""Loads a model in timm's or Transformers' format, from a directory or from huggingface.co."""

import functools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import safetensors

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import copy_file, is_bucket_path, to_absolute_path
from retrieval_jax.encoders.encoder import Encoder
from retrieval_jax.encoders.external import timm, transformers
from retrieval_jax.encoders.external.conversion import ModelSpec, Tensors
from retrieval_jax.encoders.external.pytorch import read_torch_file

HUB_PREFIX = "hf:"
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
_INDEX_SUFFIX = ".index.json"  # Appended to a weights file's name for the index of its shards.
_WEIGHTS_FILES = (  # In order of preference.
    WEIGHTS_FILE,
    WEIGHTS_FILE + _INDEX_SUFFIX,
    "pytorch_model.bin",
    "pytorch_model.bin" + _INDEX_SUFFIX,
)
_PROCESSOR_FILE = "processor_config.json"
_PREPROCESSOR_FILE = "preprocessor_config.json"


class _ModelFiles(Protocol):
    def find_file(self, file_name: str) -> Path | None:
        """Returns the file's path, or None if the model does not have the file."""

    def raise_if_unreachable(self, file_name: str) -> None:
        """Raises UserError if a file was not found because its lookup failed."""


class _ModelDirectory(NamedTuple):
    path: Path

    def find_file(self, file_name: str) -> Path | None:
        path = self.path / file_name
        return path if path.is_file() else None

    def raise_if_unreachable(self, file_name: str) -> None:
        pass


def has_weights_file(directory: Path) -> bool:
    """Returns whether `directory` holds the weights of a pretrained model."""
    return any((directory / file_name).is_file() for file_name in _WEIGHTS_FILES)


def load_from_hub(name: str) -> Encoder:
    """Loads the model `ORG/NAME` or `ORG/NAME@REVISION`."""
    from retrieval_jax.encoders.external.hub import HubRepository  # Its library is slow to import.

    return _load_model(HubRepository(name), HUB_PREFIX + name, _WEIGHTS_FILES)


def load_from_disk(path: Path) -> Encoder:
    """Loads a model from its directory or its weights file."""
    location = str(to_absolute_path(path))
    if path.is_file():
        return _load_model(_ModelDirectory(path.parent), location, [path.name])
    return _load_model(_ModelDirectory(path), location, _WEIGHTS_FILES)


def _load_model(files: _ModelFiles, location: str, weights_file_names: Sequence[str]) -> Encoder:
    try:
        spec = _read_spec(files, location)
        shard_paths = _find_weight_shards(files, location, weights_file_names)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"The config of {location} is not in timm's or Transformers' format ({error!r}); "
            "download it again."
        ) from error
    tensors: Tensors = {}
    for path in shard_paths:
        tensors |= _read_tensors(path, spec)
    return spec.build_encoder(tensors, location)


def _require_file(files: _ModelFiles, location: str, file_names: Sequence[str]) -> Path:
    """Returns the first of `file_names` that exists, or raises UserError."""
    for file_name in file_names:
        if path := files.find_file(file_name):
            return path
    files.raise_if_unreachable(file_names[0])
    raise UserError(
        f"{file_names[0]} was not found for {location}. Check that name; a model needs all the "
        "files that its library saves, as the tensors do not determine heads or preprocessing."
    )


def _read_spec(files: _ModelFiles, location: str) -> ModelSpec:
    config_path = _require_file(files, location, [CONFIG_FILE])
    config = json.loads(config_path.read_bytes())
    if "pretrained_cfg" in config:
        return timm.parse_config(config, config_path)
    return transformers.parse_config(config, functools.partial(_read_processor, files, location))


def _read_processor(files: _ModelFiles, location: str) -> Any:
    """Reads the image processor's config. As in Transformers, a nested one takes precedence."""
    processor_path = files.find_file(_PROCESSOR_FILE)
    processor = json.loads(processor_path.read_bytes()) if processor_path else {}
    if "image_processor" in processor:
        return processor["image_processor"]
    return json.loads(_require_file(files, location, [_PREPROCESSOR_FILE]).read_bytes())


def _find_weight_shards(files: _ModelFiles, location: str, file_names: Sequence[str]) -> list[Path]:
    path = _require_file(files, location, file_names)
    if not path.name.endswith(_INDEX_SUFFIX):
        return [path]
    shard_names = set(json.loads(path.read_bytes())["weight_map"].values())
    return [_require_file(files, location, [shard_name]) for shard_name in shard_names]


def _read_tensors(path: Path, spec: ModelSpec) -> Tensors:
    """Returns the tensors that the encoder uses, under timm's names. A text tower is skipped."""
    if is_bucket_path(path):
        with tempfile.TemporaryDirectory() as directory:
            local_path = Path(directory, path.name)
            copy_file(path, local_path)
            return _read_tensors(local_path, spec)
    tensors = {}
    if path.suffix.lower() == ".bin":
        state_dict = read_torch_file(path)
        if not isinstance(state_dict, dict):
            raise UserError(f"{path} does not hold a state_dict; save the model with its library.")
        for name, tensor in state_dict.items():
            if converted_name := spec.convert_name(name):
                tensors[converted_name] = tensor
        return tensors
    try:
        with safetensors.safe_open(path, "numpy") as file:
            for name in file.offset_keys():
                if converted_name := spec.convert_name(name):
                    tensors[converted_name] = file.get_tensor(name)
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is not a complete safetensors file ({error}); download it again."
        ) from error
    return tensors
