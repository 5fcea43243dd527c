"""Encoder fingerprints, which determine whether two sets of vectors are comparable."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.encoders.legacy import select_fingerprint_fields

# Checkpoints, galleries and embeddings files store fingerprints, so no input of one may change.
_EXTERNAL_PREFIX = "external"
_FINGERPRINT_LENGTH = 16


@dataclass(frozen=True)
class Identity:
    """Identifies the encoder that produced a vector.

    Attributes:
      fingerprint: a hash of the encoder, or "external[:NAME]" for vectors from another tool.
      compatible_with: the fingerprints of other encoders whose galleries this one can search.
    """

    fingerprint: str
    compatible_with: tuple[str, ...] = ()

    @classmethod
    def from_external_name(cls, name: str) -> "Identity":
        """Returns the identity of an external encoder that the user calls `name`."""
        if not name.strip() or not name.isprintable():
            raise UserError(
                f"An encoder name must be printable and not blank, got {name!r}; use a name such "
                "as clip-b32."
            )
        return cls(f"{_EXTERNAL_PREFIX}:{name}")

    @property
    def is_external(self) -> bool:
        return self.fingerprint.partition(":")[0] == _EXTERNAL_PREFIX

    def __str__(self) -> str:
        if not self.is_external:
            return f"encoder {self.fingerprint}"
        name = self.fingerprint.partition(":")[2]
        return f"external encoder {name!r}" if name else "an unnamed external encoder"

    def matches_fingerprint(self, fingerprint: str) -> bool:
        """Returns whether `fingerprint` denotes this encoder. "external" denotes any such one."""
        if fingerprint == self.fingerprint:
            return True
        return fingerprint == _EXTERNAL_PREFIX and self.is_external

    def can_search(self, gallery: "Identity") -> bool:
        """Returns whether this encoder's queries are comparable with the vectors of `gallery`."""
        if gallery.fingerprint == self.fingerprint:
            return True
        return any(map(gallery.matches_fingerprint, self.compatible_with))


EXTERNAL = Identity(_EXTERNAL_PREFIX)  # For vectors from a file that does not name its encoder.


def check_compatible(queries: Identity, gallery: Identity) -> None:
    """Raises UserError unless the encoder `queries` can search the vectors of `gallery`."""
    if queries.can_search(gallery):
        return
    if queries.is_external and gallery.is_external:
        fix = "if they are the same encoder, give both the same --encoder-name"
    else:
        fix = "use the gallery's encoder, or re-embed the gallery"
    raise UserError(
        f"These vectors come from {queries}, which is not known to be compatible with the "
        f"gallery's vectors from {gallery}; {fix}."
    )


def compute_encoder_fingerprint(
    architecture: Mapping[str, Any], preprocessing: Preprocessing, weights: Mapping[str, Any]
) -> str:
    """Hashes everything that determines an encoder's embeddings."""
    settings = [architecture, select_fingerprint_fields(preprocessing)]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(weights[name]).data)
    return digest.hexdigest()[:_FINGERPRINT_LENGTH]


def compute_composite_fingerprint(combination: object, members: Sequence[Identity]) -> str:
    """Hashes the members' fingerprints and the repr of `combination`, which says how they merge."""
    description = repr([combination, *(member.fingerprint for member in members)])
    return hashlib.sha256(description.encode()).hexdigest()[:_FINGERPRINT_LENGTH]
