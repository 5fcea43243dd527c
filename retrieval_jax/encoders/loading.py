"""Loads any MODEL."""

import re
from pathlib import Path

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import PathLike, to_path
from retrieval_jax.base.workdirs import find_checkpoint, find_latest_checkpoint, is_checkpoint
from retrieval_jax.checkpoints.reader import ClassifierWeights, read_classifier
from retrieval_jax.encoders.checkpoints import read_encoder
from retrieval_jax.encoders.composite import ENSEMBLE_PREFIX, Ensemble, Model
from retrieval_jax.encoders.encoder import MOMENTUM_PREFIX, Encoder
from retrieval_jax.encoders.external import moco_checkpoint, pretrained
from retrieval_jax.encoders.external.pretrained import HUB_PREFIX

ModelLike = Model | PathLike


def load_encoder(model: ModelLike) -> Model:
    """Loads a MODEL.

    Args:
      model: a workdir, a checkpoint, `hf:ORG/NAME[@REVISION]`, a pretrained model's directory or
        weights file, an .onnx file, an official MoCo v3 checkpoint, `momentum:PATH`, or
        `ensemble:A,0.8*B`. A model that is already loaded is returned unchanged.

    Returns:
      An `Encoder`, or an `Ensemble` for `ensemble:`.

    Raises:
      UserError: the model is missing, corrupt or unsupported, or cannot be downloaded.
    """
    if isinstance(model, Model):
        return model
    if str(model).startswith(ENSEMBLE_PREFIX):
        return _load_ensemble(str(model).removeprefix(ENSEMBLE_PREFIX))
    return _load_single_encoder(model)


def load_trained_encoder(workdir: PathLike) -> Encoder:
    """Loads the encoder of a checkpoint, or of a workdir's latest checkpoint."""
    return read_encoder(find_checkpoint(to_path(workdir)))


def find_model_checkpoint(model: ModelLike) -> Path | None:
    """Returns the checkpoint directory of `model`, or None if it is not from a training run."""
    location = model.location if isinstance(model, Model) else str(model)
    if not location or location.startswith((HUB_PREFIX, ENSEMBLE_PREFIX, MOMENTUM_PREFIX)):
        return None
    path = to_path(location)
    return path if is_checkpoint(path) else find_latest_checkpoint(path)


def load_classifier(model: ModelLike) -> ClassifierWeights | None:
    """Loads the classifier that was trained with `model`, or returns None if there is none."""
    checkpoint = find_model_checkpoint(model)
    return read_classifier(checkpoint) if checkpoint else None


def _load_ensemble(specification: str) -> Ensemble:
    """Loads comma-separated members, each of the form `[WEIGHT*]MODEL`."""
    members = []
    weights = []
    for member in specification.split(","):
        match = re.fullmatch(r"(?P<weight>\d*\.?\d+)\*(?P<model>.*)", member)
        weights.append(float(match["weight"]) if match else 1.0)
        members.append(_load_single_encoder(match["model"] if match else member))
    return Ensemble(tuple(members), tuple(weights))


def _load_single_encoder(model: PathLike) -> Encoder:
    name = str(model)
    if name.startswith(HUB_PREFIX):
        return pretrained.load_from_hub(name.removeprefix(HUB_PREFIX))
    use_momentum = name.startswith(MOMENTUM_PREFIX)
    path = to_path(name.removeprefix(MOMENTUM_PREFIX))
    is_file = path.is_file()
    if not is_file and not pretrained.has_weights_file(path):
        return read_encoder(find_checkpoint(path), use_momentum)
    if is_file and path.name.lower().endswith(moco_checkpoint.SUFFIXES):
        return moco_checkpoint.load_moco_checkpoint(path, use_momentum)
    if use_momentum:
        raise UserError(f"{path} holds no momentum encoder; omit the prefix {MOMENTUM_PREFIX}")
    if not is_file or path.suffix.lower() in (".safetensors", ".bin"):
        return pretrained.load_from_disk(path)
    if path.suffix.lower() == ".onnx":
        from retrieval_jax.encoders.external import onnx  # It imports pydantic, which is slow.

        return onnx.load_onnx_encoder(path)
    raise UserError(
        f"{path} is not a model; pass a workdir, or a .safetensors, .onnx or .pth.tar file."
    )
