"""Selects an index implementation among those that are installed."""

import functools
import importlib.util
import typing
from typing import TYPE_CHECKING, Literal

from retrieval_jax.base.errors import UserError

if TYPE_CHECKING:
    from retrieval_jax.indexes.approximate import ApproximateIndex

Method = Literal["auto", "exact", "scann", "faiss"]


@functools.cache
def is_method_available(method: str) -> bool:
    return method != "scann" or importlib.util.find_spec("scann") is not None


def check_method(method: Method) -> None:
    """Raises `UserError` if `method` is unknown or its library is not installed."""
    choices = typing.get_args(Method)
    if method not in choices:
        raise UserError(f"method must be one of {', '.join(choices)}, got {method!r}.")
    if not is_method_available(method):
        raise UserError(
            "ScaNN has builds only for Linux and Python 3.13; install retrieval-jax there "
            "(PYTHON=3.13 ./run install), or use the method faiss."
        )


def get_approximate_index_class(method: str) -> "type[ApproximateIndex]":
    """Returns the ScaNN index, unless `method` is "faiss" or ScaNN is not installed."""
    # The command-line parser imports this module, and must not import JAX.
    from retrieval_jax.indexes import faiss, scann

    if method != "faiss" and is_method_available("scann"):
        return scann.ScannIndex
    return faiss.FaissIndex
