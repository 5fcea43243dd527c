"""Models that consist of several encoders: ensembles, and one encoder at several scales."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.vectors import l2_normalize
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.encoder import Encoder, resize_encoder
from retrieval_jax.encoders.identity import Identity, compute_composite_fingerprint

ENSEMBLE_PREFIX = "ensemble:"
_MAX_SCALE = 4
_SHAPE_STEPS_PER_SIDE = 14  # For keeping the aspect ratio in a network that has no patch size.


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A model whose vector is the concatenation of its members' weighted unit vectors.

    The result is not normalized, so a member contributes to a score with its weight squared.

    Args:
      members: the loaded models.
      weights: one positive factor for each member.

    Raises:
      UserError: there are no members, or `weights` does not have a positive factor for each.
    """

    members: Sequence["Model"]
    weights: Sequence[float]

    def __post_init__(self) -> None:
        if not self.members:
            raise UserError("members is empty; an ensemble needs at least one encoder.")
        if len(self.weights) != len(self.members):
            raise UserError(
                f"An ensemble needs one weight per member, got {len(self.weights)} weights for "
                f"{len(self.members)} members."
            )
        if min(self.weights) <= 0:
            raise UserError(f"Ensemble weights must be positive, got {list(self.weights)}.")

    @property
    def identity(self) -> Identity:
        """The fingerprint of the members and their weights."""
        weights = [float(weight) for weight in self.weights]
        member_identities = [member.identity for member in self.members]
        return Identity(compute_composite_fingerprint(weights, member_identities))

    @property
    def location(self) -> str | None:
        """The MODEL string that loads this ensemble, if every member has a location."""
        if not all(isinstance(member, Encoder) and member.location for member in self.members):
            return None
        return ENSEMBLE_PREFIX + ",".join(
            f"{float(weight)}*{member.location}"
            for weight, member in zip(self.weights, self.members, strict=True)
        )


@dataclass(frozen=True, eq=False)
class MultiScale:
    """A model whose vector is the normalized mean of one encoder's vectors at several image sizes.

    Attributes:
      base: the encoder at its own size, whose galleries this model can search.
      members: that encoder at each size.
    """

    base: Encoder
    members: Sequence[Encoder]
    location = None

    @property
    def identity(self) -> Identity:
        base_identity = self.base.identity
        member_identities = [member.identity for member in self.members]
        return Identity(
            fingerprint=compute_composite_fingerprint("mean", member_identities),
            compatible_with=(base_identity.fingerprint, *base_identity.compatible_with),
        )


Model = Encoder | Ensemble | MultiScale


def multi_scale(model: Model, scales: Sequence[float]) -> Model:
    """Returns a model that embeds each image at several sizes and averages the vectors.

    Args:
      model: a loaded encoder, or an ensemble, each of whose members is then scaled.
      scales: multiples of the encoder's image size, each in (0, 4].

    Returns:
      The multi-scale model. That of a single encoder can search the encoder's galleries.

    Raises:
      UserError: `scales` is empty or has a value outside that range.
    """
    if not scales or not all(0 < scale <= _MAX_SCALE for scale in scales):
        raise UserError(
            f"scales must be one or more factors in (0, {_MAX_SCALE}], got {list(scales)}."
        )
    if isinstance(model, Ensemble):
        return Ensemble([multi_scale(member, scales) for member in model.members], model.weights)
    base = model.base if isinstance(model, MultiScale) else model
    image_sizes = sorted(scale * base.preprocessing.size for scale in scales)
    return MultiScale(base, [resize_encoder(base, image_size) for image_size in image_sizes])


def keep_aspect(model: Model) -> Model:
    """Returns a model that embeds each image uncropped, at nearly its own aspect ratio.

    Each image is resized to the nearest of five shapes from 9:16 to 16:9, all with about as many
    pixels as the encoder's square.

    Args:
      model: a loaded encoder, ensemble or multi-scale model.

    Returns:
      The changed model. Unless it is an ensemble, it can search the galleries of the plain encoder.
    """
    if isinstance(model, Ensemble):
        return Ensemble([keep_aspect(member) for member in model.members], model.weights)
    if isinstance(model, MultiScale):
        return MultiScale(model.base, [_enable_aspect_shapes(member) for member in model.members])
    return _enable_aspect_shapes(model)


def _enable_aspect_shapes(encoder: Encoder) -> Encoder:
    if encoder.preprocessing.shape_step:
        return encoder
    default_step = max(1, encoder.preprocessing.size // _SHAPE_STEPS_PER_SIDE)
    preprocessing = dataclasses.replace(
        encoder.preprocessing,
        crop_fraction=None,
        shape_step=encoder.architecture.get("patch_size") or default_step,
        fixed_shape=None,
    )
    compatible_with = (encoder.identity.fingerprint, *encoder.compatible_with)
    return Encoder(encoder.architecture, preprocessing, encoder.weights, compatible_with)


def list_encoders(model: Model) -> list[Encoder]:
    """Returns the encoders that `model` runs, in depth-first order."""
    if isinstance(model, Encoder):
        return [model]
    return [encoder for member in model.members for encoder in list_encoders(member)]


def combine_vectors(model: Model, encoder_vectors: Iterator[np.ndarray]) -> np.ndarray:
    """Computes the model's vectors from one array [N, D] for each of `list_encoders(model)`."""
    if isinstance(model, Encoder):
        return next(encoder_vectors)
    member_vectors = [combine_vectors(member, encoder_vectors) for member in model.members]
    if isinstance(model, MultiScale):
        return l2_normalize(np.sum(member_vectors, axis=0))
    weighted_members = zip(model.weights, member_vectors, strict=True)
    return np.hstack([float(weight) * vectors for weight, vectors in weighted_members])


def pack_model(model: Model, arrays: dict[str, Any]) -> dict[str, Any]:
    """Serializes `model` for `unpack_model`. Galleries store the result, so its keys are fixed.

    Args:
      model: the model to serialize.
      arrays: receives the weights. An array that several members share is added once.

    Returns:
      A JSON-compatible description that refers to the weights by their keys in `arrays`.
    """
    if isinstance(model, Ensemble):
        members = [pack_model(member, arrays) for member in model.members]
        weights = [float(weight) for weight in model.weights]
        return {"kind": "ensemble", "members": members, "weights": weights}
    if isinstance(model, MultiScale):
        members = [pack_model(member, arrays) for member in model.members]
        return {"kind": "scales", "members": members, "base": pack_model(model.base, arrays)}
    existing_keys = {id(array): key for key, array in arrays.items()}
    array_keys = {}
    for name, array in model.weights.items():
        key = existing_keys.get(id(array), str(len(arrays)))
        array_keys[name] = key
        arrays[key] = array
    return {
        "kind": "encoder",
        "architecture": model.architecture,
        "preprocessing": model.preprocessing.to_json(),
        "compatible_with": model.compatible_with,
        "weights": array_keys,
    }


def unpack_model(packed: Mapping[str, Any], arrays: Mapping[str, Any]) -> Any:
    """Restores the model that `pack_model` serialized."""
    members = [unpack_model(member, arrays) for member in packed.get("members", ())]
    if packed["kind"] == "ensemble":
        return Ensemble(members, packed["weights"])
    if packed["kind"] == "scales":
        return MultiScale(unpack_model(packed["base"], arrays), members)
    return Encoder(
        architecture=packed["architecture"],
        preprocessing=Preprocessing.from_json(packed["preprocessing"]),
        weights={name: arrays[key] for name, key in packed["weights"].items()},
        compatible_with=tuple(packed["compatible_with"]),
    )
