"""Compatibility with the fingerprints and vectors that earlier releases stored."""

import dataclasses
from typing import Any

from retrieval_jax.data.preprocessing import Preprocessing

# The fields that `Preprocessing` had when fingerprints were first stored.
_VERSION_1_FIELDS = ("size", "crop_fraction", "mean", "std", "interpolation")


def select_fingerprint_fields(preprocessing: Preprocessing) -> dict[str, Any]:
    """Returns the fields of `preprocessing` that are hashed into an encoder's fingerprint.

    A field added after version 1 is included only if it differs from its default, so that every
    encoder in an existing checkpoint or gallery keeps its fingerprint.
    """
    selected_fields = {}
    for field in dataclasses.fields(preprocessing):
        value = getattr(preprocessing, field.name)
        if field.name in _VERSION_1_FIELDS or value != field.default:
            selected_fields[field.name] = value
    return selected_fields


def replace_icc_handling(preprocessing: Preprocessing, apply_icc_profile: bool) -> Preprocessing:
    """Returns a copy of `preprocessing` that applies or ignores ICC profiles.

    Earlier releases ignored them, so images that are compared with their vectors must too.
    """
    # That module imports the readers and PyArrow, which a training step must not depend on.
    from retrieval_jax.data.legacy import PreprocessingWithoutIccProfile

    preprocessing_class = Preprocessing if apply_icc_profile else PreprocessingWithoutIccProfile
    return preprocessing_class(**vars(preprocessing))
