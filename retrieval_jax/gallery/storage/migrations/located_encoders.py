"""Encoders that a gallery refers to by path, as versions 1 and 2 did, and does not store."""

import logging

from retrieval_jax.base.errors import UserError
from retrieval_jax.encoders.composite import Model
from retrieval_jax.encoders.loading import load_encoder
from retrieval_jax.gallery.storage.transaction import Transaction

_log = logging.getLogger(__name__)


def store_located_encoders(transaction: Transaction) -> None:
    """Stores each encoder that is still at its recorded path, and warns about the others."""
    for encoder_id in transaction.state.encoders:
        try:
            if model := load_located_encoder(transaction, encoder_id):
                transaction.store_encoder(model)
        except UserError as error:
            _log.warning("%s", error)


def load_located_encoder(transaction: Transaction, encoder_id: str) -> Model | None:
    """Loads an encoder from its recorded path. Returns None if it has none.

    Raises:
      UserError: the path cannot be loaded, or has another model.
    """
    encoder = transaction.state.encoders.get(encoder_id)
    if not encoder or not encoder.location:
        return None
    try:
        model = load_encoder(encoder.location)
    except UserError as error:
        raise UserError(
            f"Cannot load encoder {encoder_id} from {encoder.location}: {error} Pass its path "
            "with --model."
        ) from error
    if model.identity.fingerprint != encoder_id:
        raise UserError(
            f"{encoder.location} has encoder {model.identity.fingerprint}, and the gallery needs "
            f"{encoder_id}; pass its path with --model."
        )
    return model
