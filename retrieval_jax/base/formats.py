"""The format name and version in the header of every stored file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from retrieval_jax.base.errors import UserError


@dataclass(frozen=True)
class Format:
    """A stored format, and the version of it that this release writes."""

    name: str
    version: int

    def to_header(self) -> dict[str, Any]:
        """Returns the header keys that identify the format."""
        return {"format": self.name, "version": self.version}

    def check_header(self, header: Mapping[str, Any], path: object) -> None:
        """Raises `UserError` if the header of `path` has another format or a newer version."""
        if header.get("format") != self.name:
            raise UserError(f"{path} is not in the format {self.name}; check the path.")
        if header["version"] > self.version:
            raise UserError(
                f"{path} has version {header['version']} of {self.name}, and this release reads "
                f"up to version {self.version}; upgrade retrieval-jax."
            )


BRIDGE = Format("retrieval_jax.bridge", 1)
CHECKPOINT = Format("retrieval_jax.checkpoint", 1)
EMBEDDINGS = Format("retrieval_jax.embeddings", 1)
GALLERY = Format("retrieval_jax.gallery", 4)
ONNX = Format("retrieval_jax.onnx", 1)
PACKED = Format("retrieval_jax.packed", 1)
RESULTS = Format("retrieval_jax.results", 1)
TIMM = Format("retrieval_jax.timm", 1)
WORKDIR = Format("retrieval_jax.workdir", 1)
