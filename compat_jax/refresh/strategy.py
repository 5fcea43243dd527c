"""Selects the strategy and the order of an upgrade, and prepares the adapter's extra inputs."""

import typing
from collections.abc import Callable

import numpy as np

from compat_jax.embedding_pair import align_embeddings
from compat_jax.linear_adapter import read_linear_adapter
from compat_jax.refresh.choices import UNCERTAINTY_ORDERS, Order, StrategyChoice
from compat_jax.refresh.plan import VectorPair
from retrieval_jax.base.errors import UserError
from retrieval_jax.data.records import Source
from retrieval_jax.data.sources import SourceLike, open_source
from retrieval_jax.data.subsets import Subset
from retrieval_jax.encoders.composite import Model
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.encoders.identity import Identity
from retrieval_jax.encoders.loading import load_classifier
from retrieval_jax.gallery.storage.refresh_state import Strategy

EmbedFunction = Callable[[Source], Embeddings]

_MAX_AUXILIARY_PAIRS = 16_384


def select_strategy(
    choice: StrategyChoice, old_identity: Identity, new_model: Model, has_old_model: bool
) -> Strategy:
    """Resolves `auto`, and validates any other `choice`.

    Args:
      has_old_model: whether the old encoder is available to embed queries.
    """
    _check_choice("strategy", choice, typing.get_args(StrategyChoice))
    if choice == "auto":
        is_compatible = new_model.identity.can_search(old_identity)
        if is_compatible and read_linear_adapter(old_identity, new_model) is None:
            return "direct"
        return "blend" if has_old_model else "bridge"
    if choice == "blend" and not has_old_model:
        raise UserError(
            "The strategy blend needs the gallery's encoder; pass it with --old, or use "
            "--strategy=bridge."
        )
    return choice


def select_order(order: Order | None, strategy: Strategy, new_model: Model) -> Order:
    """Returns the default order for None, and validates any other `order`."""
    if order is None:
        if strategy == "direct" and load_classifier(new_model) is not None:
            return "margin"
        return "informative"
    _check_choice("order", order, typing.get_args(Order))
    if order in UNCERTAINTY_ORDERS and load_classifier(new_model) is None:
        raise UserError(f"The order {order} needs the new model's classifier; use informative.")
    return order


def check_dimensions(strategy: Strategy, old_dimension: int, new_dimension: int) -> None:
    """Raises UserError if `strategy` cannot compare vectors of these dimensions."""
    if strategy == "direct" and old_dimension != new_dimension:
        raise UserError(
            f"The old vectors have {old_dimension} dimensions and the new {new_dimension}, so the "
            "strategy direct cannot compare them; omit --strategy."
        )


def read_linear_matrix(
    strategy: Strategy, old_identity: Identity, new_model: Model, shape: tuple[int, int]
) -> np.ndarray | None:
    """Reads the linear adapter that training stored with `new_model`, if it applies.

    Args:
      shape: the dimensions of the old and of the new vectors.
    """
    if strategy == "direct":
        return None
    adapter = read_linear_adapter(old_identity, new_model)
    if adapter is None or adapter.dimensions != shape:
        return None
    return adapter.matrix


def embed_auxiliary_pairs(
    bridge_data: SourceLike | None,
    strategy: Strategy,
    embed_old: EmbedFunction | None,
    embed_new: EmbedFunction,
) -> VectorPair | None:
    """Embeds a sample of `bridge_data` with both encoders. Returns None without that source."""
    if bridge_data is None:
        return None
    if strategy == "direct":
        raise UserError(
            "bridge_data needs a strategy with a bridge, got direct; choose blend or bridge, or "
            "omit bridge_data."
        )
    if embed_old is None:
        raise UserError(
            "bridge_data needs the old encoder; pass it with --old, or omit bridge_data."
        )
    source = open_source(bridge_data)
    rows = np.random.default_rng(0).permutation(len(source))[:_MAX_AUXILIARY_PAIRS]
    sample = Subset(source, np.sort(rows))
    pair = align_embeddings(embed_old(sample), embed_new(sample))
    return VectorPair(pair.old.vectors, pair.new.vectors)


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")
