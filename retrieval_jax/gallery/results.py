"""The results of a search, and the items of a gallery."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from retrieval_jax.data.regions import Region
from retrieval_jax.encoders.embeddings import Embeddings
from retrieval_jax.gallery.storage.fields import FieldValue, to_output_value


class _NoFields(dict[str, FieldValue]):
    """The empty `fields` that all matches share when a gallery has none, to save allocations."""

    def _reject_write(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("The fields of a match are read-only; copy them with dict(match.fields).")

    __setitem__ = __ior__ = setdefault = update = _reject_write


_NO_FIELDS = _NoFields()


class Match(NamedTuple):
    """One result of a search.

    Attributes:
      id: the item's id.
      label: its label, or None.
      score: its similarity to the query.
      fields: the fields that the item has a value for.
      confidence: the probability that the query has the item's label, or shows the same object. It
        is None unless the search had `rerank` or `min_confidence`.
      region: the (x, y, width, height) in the item's image that matches the query, in pixels. It
        is None unless the match was verified by local features.
    """

    id: str
    label: str | None
    score: float
    fields: dict[str, FieldValue] = _NO_FIELDS
    confidence: float | None = None
    region: Region | None = None

    def __hash__(self) -> int:
        return hash(self[:3])

    def to_json(self) -> dict[str, Any]:
        """Returns the match as a dict, without the keys that do not apply to it."""
        values: dict[str, Any] = {"id": self.id, "label": self.label, "score": self.score}
        if not isinstance(self.fields, _NoFields):
            values["fields"] = self.fields
        if self.confidence is not None:
            values["confidence"] = self.confidence
        if self.region is not None:
            values["region"] = list(self.region)
        return values


class Recognition(NamedTuple):
    """What one query shows.

    Attributes:
      query: the query's id.
      label: its label, or None if no label has the required confidence.
      confidence: the probability that the most likely label is correct, even if it was rejected.
      id: the item that it matches best, or None if that was rejected.
    """

    query: str
    label: str | None
    confidence: float
    id: str | None


class Item(NamedTuple):
    """One item of a gallery.

    Attributes:
      id: its unique id.
      label: its label, or None.
      fields: the fields that it has a value for.
    """

    id: str
    label: str | None
    fields: dict[str, FieldValue]


@dataclass(frozen=True, eq=False)
class Nearest:
    """The results of a batch of queries, as arrays [queries, k] with the best match first.

    A match below a threshold has None for its id and label, and NaN for its score.

    Attributes:
      queries: the embeddings of the queries.
      ids: the ids of the matches.
      labels: their labels.
      scores: their similarities to the queries.
      fields: an array for each of the gallery's fields.
      confidences: their confidences, if the search had `rerank` or `min_confidence`.
      regions: the matching region of each verified one, under the same condition.
    """

    queries: Embeddings
    ids: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)
    confidences: np.ndarray | None = None
    regions: np.ndarray | None = None

    def matches(self) -> list[list[Match]]:
        """Returns a list of matches for each query, without those below a threshold."""
        columns = [array.ravel().tolist() for array in (self.ids, self.labels, self.scores)]
        item_fields: Iterable[dict[str, FieldValue]] = itertools.repeat(_NO_FIELDS)
        if self.fields:
            item_fields = transpose_field_columns(self.fields)
        optional_columns = [
            itertools.repeat(None) if array is None else array.ravel().tolist()
            for array in (self.confidences, self.regions)
        ]
        # This runs no Python bytecode. In a loop, garbage collection would take most of the time.
        values = zip(*columns, item_fields, *optional_columns, strict=False)
        matches: list[Any] = list(map(tuple.__new__, itertools.repeat(Match), values))
        k = self.scores.shape[1]
        match_counts = (self.scores == self.scores).sum(axis=1).tolist()  # NaN != NaN.
        return [matches[i * k : i * k + count] for i, count in enumerate(match_counts)]

    def recognize_labels(self, min_confidence: float) -> list[Recognition]:
        """Returns each query's most confident match. One that has a label is preferred."""
        recognitions = []
        for query_id, matches in zip(self.queries.ids, self.matches(), strict=True):
            accepted = [match for match in matches if _get_confidence(match) >= min_confidence]
            if accepted:
                best = max(
                    accepted, key=lambda x: (bool(x.label), _get_confidence(x), bool(x.region))
                )
                recognitions.append(
                    Recognition(query_id, best.label, _get_confidence(best), best.id)
                )
            else:
                confidence = max(map(_get_confidence, matches), default=0.0)
                recognitions.append(Recognition(query_id, None, confidence, None))
        return recognitions


def _get_confidence(match: Match) -> float:
    return match.confidence or 0.0


def transpose_field_columns(columns: Mapping[str, np.ndarray]) -> list[dict[str, FieldValue]]:
    """Converts an array for each field to a dict for each item, without None and NaN values."""
    values_by_item = zip(*(column.ravel().tolist() for column in columns.values()), strict=True)
    return [
        {
            name: to_output_value(value)
            for name, value in zip(columns, values, strict=True)
            if value is not None and value == value
        }
        for values in values_by_item
    ]
