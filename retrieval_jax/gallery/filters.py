"""Filters on labels and fields. A filter is parsed to values, and never reaches SQL."""

import csv
import operator
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from retrieval_jax.base.errors import BadRequestError
from retrieval_jax.data.readers.files import normalize_label
from retrieval_jax.gallery.storage.fields import find_field_name, to_stored_value
from retrieval_jax.gallery.storage.state import FieldType

MAX_CONDITION_COUNT = 32
MAX_CONDITION_LENGTH = 20_000
WhereLike = str | Sequence[str] | None

_CONDITION_PATTERN = re.compile(r"(?s)([^<>=!]+?)(<=|>=|!=|<>|==?|<|>| (?i:(?:not )?in) )(.*)")
_QUOTED_PATTERN = re.compile(r"""(?s)"(.*)"|'([^']*)'""")
_CONJUNCTION_PATTERN = re.compile(r"(?i) (?:and|or) ([^<>=!]{1,70})[<>=!]")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Condition(NamedTuple):
    """One test of a column. An item that has no value matches only `not in`.

    Attributes:
      name: `label`, or the name of a field.
      relation: `in`, `not in`, `<`, `<=`, `>` or `>=`.
    """

    name: str
    relation: str
    values: tuple[str | float, ...]

    def compute_mask(self, column: np.ndarray) -> np.ndarray:
        """Returns which values match. A missing value is NaN for numbers, and None for text."""
        if self.relation in _COMPARISONS:
            has_value = np.not_equal(column, None)  # type: ignore[call-overload]
            mask = np.zeros(len(column), bool)
            mask[has_value] = _COMPARISONS[self.relation](column[has_value], self.values[0])
            return mask
        if column.dtype == object:
            mask = np.fromiter(map(set(self.values).__contains__, column), bool, len(column))
        else:
            mask = np.isin(column, self.values)
        return mask if self.relation == "in" else ~mask


Filter = tuple[Condition, ...]  # An item must match all of them.


def parse_filter(where: WhereLike, field_types: Mapping[str, FieldType]) -> Filter:
    """Parses conditions such as `brand=acme`, into a canonical order that can be a cache key."""
    texts = [where] if isinstance(where, str) else list(where or ())
    if isinstance(where, Mapping) or not all(isinstance(text, str) for text in texts):
        raise BadRequestError('Give a filter as text, as in where=["brand=acme", "price<20"].')
    if len(texts) > MAX_CONDITION_COUNT:
        raise BadRequestError(
            f"A filter may have up to {MAX_CONDITION_COUNT} conditions, got {len(texts):,}."
        )
    if (length := max(map(len, texts), default=0)) > MAX_CONDITION_LENGTH:
        raise BadRequestError(
            f"A condition may have up to {MAX_CONDITION_LENGTH:,} characters, got {length:,}."
        )
    column_types: dict[str, FieldType] = {"label": "text", **field_types}
    conditions = {_parse_condition(text, column_types) for text in texts}
    _check_single_equalities(conditions)
    return tuple(sorted(conditions))


def _check_single_equalities(conditions: set[Condition]) -> None:
    names = [name for name, relation, values in conditions if relation == "in" and len(values) == 1]
    for name in names:
        if names.count(name) > 1:
            raise BadRequestError(f"{name} cannot equal two values; write '{name} in a,b'.")


def _parse_condition(text: str, column_types: Mapping[str, FieldType]) -> Condition:
    match = _CONDITION_PATTERN.fullmatch(text)
    if not match or not match[3].strip():
        raise BadRequestError(
            f"{text!r:.80} is not a condition; write it as brand=acme, brand!=acme, "
            "'brand in a,b' or price<20."
        )
    given_name, relation, operand = (group.strip() for group in match.groups())
    relation = relation.lower()
    name = find_field_name(given_name, column_types)
    if not name:
        raise BadRequestError(
            f"There is no field {given_name!r:.80}; filter by {', '.join(column_types)}."
        )
    is_comparison = relation in _COMPARISONS
    if is_comparison and column_types[name] == "text" and re.fullmatch(r"-?[0-9.]+", operand):
        raise BadRequestError(
            f"The field {name} is text, in which 9 comes after 10; index it as {name}:number."
        )
    if _has_second_condition(operand, column_types):
        raise BadRequestError(f"Give each condition of {text!r:.80} alone, or quote the value.")

    literals = _split_list(operand) if relation.endswith("in") else [operand]
    literals = [_strip_quotes(literal.strip()) for literal in literals]
    values = [to_stored_value(name, column_types[name], literal) for literal in literals]
    if is_comparison:
        return Condition(name, relation, tuple(values))
    if name == "label":
        values += {normalize_label(literal) or "" for literal in literals} - set(values)
    is_negated = relation in ("!=", "<>", "not in")
    return Condition(name, "not in" if is_negated else "in", tuple(values))


def _has_second_condition(operand: str, column_types: Mapping[str, FieldType]) -> bool:
    """Returns whether `operand` continues like `acme and price<20`."""
    names = _CONJUNCTION_PATTERN.findall(operand)
    names_column = any(find_field_name(name.strip(), column_types) for name in names)
    return names_column and not _QUOTED_PATTERN.fullmatch(operand)


def _split_list(operand: str) -> list[str]:
    if operand[0] + operand[-1] in ("()", "[]"):
        operand = operand[1:-1]
    return next(csv.reader([" ".join(operand.splitlines())], skipinitialspace=True), [])


def _strip_quotes(literal: str) -> str:
    match = _QUOTED_PATTERN.fullmatch(literal)
    if not match:
        return literal
    return match[2] or match[1] or ""
