"""Decides which encoder made a vector that a client sent."""

from collections.abc import Sequence

from retrieval_jax.base.errors import BadRequestError, UserError
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.encoders.identity import Identity
from retrieval_jax.gallery.gallery import Gallery
from retrieval_jax.gallery.read_view import ReadView


class VectorParser:
    """Accepts a vector without `encoder` only if one encoder of its dimension has ever served."""

    def __init__(self, gallery: Gallery):
        self._generation: tuple[int, str] | None = None
        # It also keeps the encoders of a gallery that was replaced while this server ran.
        self._dimensions: dict[str, int | None] = {}
        with gallery.read_view() as view:
            self._register_encoders(view)

    def parse_vector(
        self, view: ReadView, vector: Sequence[float], encoder: str | None
    ) -> Embeddings:
        """Raises BadRequestError unless the vector is known to be from an encoder of `view`."""
        self._register_encoders(view)
        if encoder is not None:
            candidates = [encoder]
        else:
            candidates = [
                encoder_id
                for encoder_id, dimension in self._dimensions.items()
                if dimension in (len(vector), None)
            ]
        served = view.space.dimensions
        if len(candidates) != 1 or candidates[0] not in served:
            expected = " or ".join(f"{name} ({size} dimensions)" for name, size in served.items())
            detail = f"got {len(vector)} dimensions and encoder={encoder!r:.100}"
            if len(candidates) > 1:
                detail = 'the gallery has had several encoders, so say which in the key "encoder"'
            raise BadRequestError(f"The vector must be from {expected}; {detail}.")
        try:
            return Embeddings(["query"], None, [vector], Identity(candidates[0]))
        except UserError as error:
            raise BadRequestError(str(error)) from None

    def _register_encoders(self, view: ReadView) -> None:
        if view.generation != self._generation:
            former_encoders = view.state.former_encoders
            self._dimensions = {**self._dimensions, **former_encoders, **view.space.dimensions}
            self._generation = view.generation
