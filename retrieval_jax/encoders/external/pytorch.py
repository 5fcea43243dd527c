"""Reads PyTorch files, and converts tensor names and layouts, without importing PyTorch.

The built-in layers have timm's names, so one rule maps between the two naming schemes.
"""

import collections
import math
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.dtypes
import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.encoders.encoder import Weights

_STORAGE_DTYPES: dict[str, Any] = {
    "torch.BFloat16Storage": jax.dtypes.bfloat16,
    "torch.BoolStorage": "?",
    "torch.IntStorage": "<i4",
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
    "torch.HalfStorage": "<f2",
    "torch.LongStorage": "<i8",
}
_TORCH_PARAMETER_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def read_torch_file(path: Path) -> Any:
    """Reads a file from `torch.save`, with tensors as NumPy arrays. It runs no code of the file."""
    try:
        with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            (pickle_name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return _TensorUnpickler(archive, pickle_name).load()
    except MemoryError:
        raise
    except Exception as error:  # A corrupt pickle can raise almost any exception.
        raise UserError(
            f"{path} is not a file of tensors from torch.save 1.6 or later ({error}); download it "
            "again, or save only its tensors with a current PyTorch."
        ) from error


class _TensorUnpickler(pickle.Unpickler):
    """An unpickler that constructs only tensors and plain data."""

    def __init__(self, archive: zipfile.ZipFile, pickle_name: str):
        super().__init__(archive.open(pickle_name))
        self._archive = archive
        self._prefix = pickle_name.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        allowed_globals: dict[str, Any] = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
            "torch._utils._rebuild_parameter": _unwrap_parameter,
            **_STORAGE_DTYPES,
        }
        qualified_name = f"{module}.{name}"
        if qualified_name not in allowed_globals:
            raise pickle.UnpicklingError(f"it would run {qualified_name}")
        return allowed_globals[qualified_name]

    def persistent_load(self, reference: Any) -> np.ndarray:
        _, dtype, key, *_ = reference
        if dtype not in _STORAGE_DTYPES.values():
            raise pickle.UnpicklingError("a tensor has an unknown dtype")
        return np.frombuffer(self._archive.read(f"{self._prefix}data/{key}"), dtype)


def _rebuild_tensor(
    storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: object
) -> np.ndarray:
    # Unlike `as_strided`, this constructor checks that the view stays inside the storage.
    return np.ndarray(
        shape,
        storage.dtype,
        buffer=storage,
        offset=offset * storage.itemsize,
        strides=[stride * storage.itemsize for stride in strides],
    )


def _unwrap_parameter(tensor: np.ndarray, *_: object) -> np.ndarray:
    return tensor


def to_torch_name(name: str) -> str:
    """Converts a name such as "params/blocks.0/attn/qkv/kernel" to "blocks.0.attn.qkv.weight"."""
    _, *layers, parameter = name.split("/")
    return ".".join([*layers, _TORCH_PARAMETER_NAMES.get(parameter, parameter)])


def from_torch_tensors(
    tensors: Mapping[str, np.ndarray], weight_shapes: Weights, location: str
) -> Weights:
    """Converts tensors with timm's names and layouts to float32 weights.

    Args:
      tensors: must have exactly one tensor for each entry of `weight_shapes`.
      weight_shapes: the expected shape of each weight, by name.
      location: where the tensors come from, for the error message.

    Raises:
      UserError: a tensor is missing, unused or has another shape. The message lists all of them.
    """
    weight_names = {to_torch_name(name): name for name in weight_shapes}
    weights = {}
    wrong_shape_names = []
    for torch_name in weight_names.keys() & tensors.keys():
        name = weight_names[torch_name]
        weights[name] = _to_flax_layout(tensors[torch_name], name, weight_shapes[name].ndim)
        if weights[name].shape != weight_shapes[name].shape:
            wrong_shape_names.append(torch_name)
    mismatches = {
        "missing": weight_names.keys() - tensors.keys(),
        "unused": tensors.keys() - weight_names.keys(),
        "wrong shape": wrong_shape_names,
    }
    details = [f"{kind}: {', '.join(sorted(names))}" for kind, names in mismatches.items() if names]
    if details:
        raise UserError(
            f"The tensors of {location} do not match its architecture; {'; '.join(details)}."
        )
    return weights


def to_torch_tensors(weights: Weights) -> dict[str, np.ndarray]:
    """Converts weights to tensors with timm's names and layouts."""
    return {to_torch_name(name): _to_torch_layout(array, name) for name, array in weights.items()}


def _to_flax_layout(tensor: np.ndarray, name: str, expected_rank: int) -> np.ndarray:
    if name.endswith("/kernel") and tensor.ndim > 1:
        tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)  # OIHW to HWIO
        if expected_rank == 2:  # Patch and 1 x 1 convolutions are implemented as dense layers.
            tensor = tensor.reshape(-1, tensor.shape[-1])
    return np.ascontiguousarray(tensor, np.float32)


def _to_torch_layout(array: np.ndarray, name: str) -> np.ndarray:
    if name.endswith("/kernel"):
        if name.endswith("patch_embed/proj/kernel"):
            patch_size = math.isqrt(len(array) // 3)
            array = array.reshape(patch_size, patch_size, 3, -1)
        elif "conv" in name and array.ndim == 2:
            array = array[None, None]
        array = array.transpose(-1, -2, *range(array.ndim - 2))  # HWIO to OIHW
    return np.ascontiguousarray(array)
