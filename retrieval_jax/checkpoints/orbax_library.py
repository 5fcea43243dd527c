"""The deferred import of Orbax, and the formatting of its errors."""

from typing import Any

from retrieval_jax.base.lazy import LazyModule

ocp: Any = LazyModule("orbax.checkpoint")  # The import takes a second, and a search can skip it.
_MAX_MESSAGE_LENGTH = 400


def summarize_error(error: Exception) -> str:
    """Returns the first line of an error, without TensorStore's bracketed source locations."""
    first_line = str(error).partition("\n")[0]
    return first_line.partition(" [")[0][:_MAX_MESSAGE_LENGTH]
