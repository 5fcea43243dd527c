"""Parses and types the items' fields. A field's type, text or number, never changes."""

import datetime
import decimal
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import pyarrow as pa

from retrieval_jax.base.errors import BadRequestError
from retrieval_jax.data.columns import CsvCell, read_columns
from retrieval_jax.gallery.storage.state import FieldType

MAX_FIELDS = 64
MAX_TEXT_LENGTH = 10_000
FieldValue = str | int | float
FieldsLike = str | Sequence[str] | Mapping[str, Any]

_FIELD_SPEC = re.compile(r"(?P<name>[^\s<>=!:]([^<>=!:]*[^\s<>=!:])?)(:(?P<type>text|number))?")
_MAX_NAME_BYTES = 63  # Of a column in PostgreSQL.
_RESERVED_NAMES = ("id", "label", "embedding")
_MAX_EXACT_INTEGER = 2**53  # Of a double.
# Only text that round-trips through a double, which excludes 007 and long barcodes.
_NUMBER = re.compile(r"-?((0|[1-9][0-9]{0,14})(\.[0-9]+)?|[1-9](\.[0-9]+)?[eE][-+][0-9]{2})")
_NUMBER_WITH_COMMA = re.compile(r"-?[0-9][0-9.]*,[0-9.,]+")
_NUL_OR_SURROGATE = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class FieldColumns:
    """The field values of a batch of items, before they are stored.

    Attributes:
      values: by field name, a value for each item or one value for all. None clears a stored value.
      index_by_id: the index of each item in the columns.
      declared_types: the types that the user specified.
      implicit_names: the fields that the user did not name. In those, None keeps a stored value.
    """

    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    index_by_id: Mapping[str, int] = field(default_factory=dict)
    declared_types: Mapping[str, FieldType] = field(default_factory=dict)
    implicit_names: frozenset[str] = frozenset()

    @classmethod
    def from_arguments(
        cls,
        fields: FieldsLike,
        data: object,
        ids: Sequence[str],
        stored_names: Collection[str] = (),
    ) -> "FieldColumns":
        """Parses the `fields` argument of `index` or `add`, and reads the columns that it names.

        Args:
          fields: strings that are NAME, for a column of `data`, or NAME=VALUE; or a mapping from
            names to values. A name may end in :text or :number.
          data: the source of the items.
          ids: the items' ids.
          stored_names: the gallery's fields, which are also read if `data` has columns for them.
        """
        fields = _to_mapping(fields)
        values = {}
        column_names = []
        declared_types: dict[str, FieldType] = {}
        for spec, value in fields.items():
            name, field_type = _parse_field_spec(spec)
            if field_type:
                declared_types[name] = field_type
            if value is ...:
                column_names.append(name)
            else:
                values[name] = _to_column(name, value, len(ids))
        explicit_names = [*values, *column_names]
        if len({name.lower() for name in explicit_names}) < len(fields):
            raise BadRequestError(
                f"Field names must be unique, ignoring case, got {list(fields)!r:.200}."
            )
        implicit_names = [n for n in stored_names if not find_field_name(n, explicit_names)]
        if column_names or implicit_names:
            values |= read_columns(data, ids, column_names, implicit_names)
        return cls(
            values={
                name: [_normalize_value(name, value) for value in column]
                for name, column in values.items()
            },
            index_by_id={item_id: index for index, item_id in enumerate(ids)},
            declared_types=declared_types,
            implicit_names=frozenset(implicit_names),
        )

    def resolve_types(self, field_types: dict[str, FieldType]) -> "FieldColumns":
        """Converts to the names and types in `field_types`, and adds any new fields to it."""
        values = {}
        for input_name, column in self.values.items():
            name = find_field_name(input_name, field_types) or input_name
            declared_type = self.declared_types.get(input_name)
            field_type = declared_type or field_types.get(name) or _infer_type(name, column)
            if not field_type:
                continue
            stored_type = field_types.setdefault(name, field_type)
            if stored_type != field_type:
                raise BadRequestError(
                    f"The field {name} is stored as {stored_type}, not {field_type}."
                )
            if field_type == "number" and not declared_type:
                _check_numeric_text(name, column)
            values[name] = [
                None if value is None else to_stored_value(name, field_type, value)
                for value in column
            ]
        if len(field_types) > MAX_FIELDS:
            raise BadRequestError(
                f"A gallery may have at most {MAX_FIELDS} fields, got {len(field_types)}."
            )
        return FieldColumns(values, self.index_by_id, implicit_names=self.implicit_names)

    def iterate_entries(self, rows: Sequence[int], ids: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        """Yields (row, name, text, number) for the table `fields`. Types must be resolved."""
        for name in self.values:
            for row, value in zip(rows, self._get_column(name, ids), strict=True):
                if type(value) is str:
                    yield row, name, value, None
                elif value is not None:
                    yield row, name, None, value

    def get_overwritten_rows(self, name: str, rows: Sequence[int], ids: Sequence[str]) -> list[int]:
        """Returns those of `rows` whose stored value of the field `name` is replaced or cleared."""
        if name not in self.implicit_names:
            return list(rows)
        column = self._get_column(name, ids)
        return [row for row, value in zip(rows, column, strict=True) if value is not None]

    def _get_column(self, name: str, ids: Sequence[str]) -> list[Any]:
        column = self.values[name]
        if len(column) == 1:
            return [column[0]] * len(ids)
        return [column[self.index_by_id[item_id]] for item_id in ids]


def to_arrow_table(
    entries: Iterable[Sequence[Any]], rows: Sequence[int], field_types: Mapping[str, FieldType]
) -> pa.Table:
    """Converts `entries` of the table `fields` to a column per field, in the order of `rows`."""
    values_by_name: dict[str, dict[int, FieldValue]] = {name: {} for name in field_types}
    for row, name, text, number in entries:
        values_by_name[name][row] = number if text is None else text
    arrow_types = {"text": pa.string(), "number": pa.float64()}
    columns = {
        name: pa.array(map(values_by_name[name].get, rows), arrow_types[field_type])
        for name, field_type in field_types.items()
    }
    return pa.table(columns)


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parses NAME=VALUE strings. The values' types are inferred later."""
    values = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise BadRequestError(f"A field must have the form NAME=VALUE, got {assignment!r:.80}.")
        if name in values:
            raise BadRequestError(f"The field {name!r:.80} is assigned twice; pass it once.")
        values[name] = CsvCell(value)
    return values


def find_field_name(name: str, known_names: Collection[str]) -> str | None:
    """Returns the one of `known_names` that equals `name`, ignoring case."""
    return next((known for known in known_names if known.lower() == name.lower()), None)


def to_stored_value(name: str, field_type: FieldType, value: FieldValue) -> str | float:
    """Converts a value of the field `name` to NFC text or to a float."""
    if field_type == "text":
        return unicodedata.normalize("NFC", str(value))
    try:
        number = float(value)
    except (ValueError, OverflowError):
        number = math.nan
    if math.isfinite(number) and abs(number) < _MAX_EXACT_INTEGER:
        return number
    raise BadRequestError(
        f"The field {name} holds numbers, and {value!r:.80} is not one; leave the cell empty for "
        "an item that has no value."
    )


def to_output_value(value: Any) -> FieldValue:
    """Converts a stored float to an int if it has no fractional part."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return cast(FieldValue, value)


def _to_mapping(fields: FieldsLike) -> Mapping[str, Any]:
    """Returns each field's values, or `...` if they are to be read from the source."""
    if isinstance(fields, Mapping):
        return fields
    specs = [fields] if isinstance(fields, str) else fields
    assigned_values = parse_assignments([spec for spec in specs if "=" in spec])
    return {spec: ... for spec in specs if "=" not in spec} | assigned_values


def _to_column(name: str, value: Any, item_count: int) -> list[Any]:
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return [value]
    if isinstance(value, Mapping) or len(value) != item_count:
        raise BadRequestError(
            f"The field {name} needs one value, or a sequence of {item_count} with one for each "
            f"item, got a {type(value).__name__} of {len(value)}."
        )
    return list(value)


def _parse_field_spec(spec: str) -> tuple[str, FieldType | None]:
    """Parses NAME, NAME:text or NAME:number."""
    match = _FIELD_SPEC.fullmatch(spec.strip()) if spec.isprintable() else None
    if not match or len(match["name"].encode()) > _MAX_NAME_BYTES or " in " in f"{spec} ":
        raise BadRequestError(
            f"{spec!r:.80} is not a valid field name; use up to {_MAX_NAME_BYTES} bytes without "
            "< > = ! : or the word in, optionally followed by :text or :number."
        )
    name = match["name"]
    if name.lower() in _RESERVED_NAMES:
        raise BadRequestError(
            f"Every item has its {name}, so that name is reserved; remove it from the fields."
        )
    return name, cast(FieldType | None, match["type"])


def _normalize_value(name: str, value: Any) -> FieldValue | None:
    """Converts a scalar to str, int or float. None, NaN and the empty string become None."""
    if hasattr(value, "item"):
        value = value.item()
    if value is None or value != value or value == "":
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, int):
        return value
    if isinstance(value, float | decimal.Decimal):
        return float(value)
    if (
        not isinstance(value, str)
        or len(value) > MAX_TEXT_LENGTH
        or _NUL_OR_SURROGATE.search(value)
    ):
        raise BadRequestError(
            f"The field {name} must be a number, or valid text of up to {MAX_TEXT_LENGTH:,} "
            f"characters, got {value!r:.80}."
        )
    return value


def _check_numeric_text(name: str, column: Sequence[Any]) -> None:
    """Raises if a numeric field gets text, such as 007, that would change as a number."""
    for value in column:
        if isinstance(value, str) and not _NUMBER.fullmatch(value):
            raise BadRequestError(f"The field {name} holds numbers, and {value!r:.80} is text.")


def _infer_type(name: str, column: Sequence[Any]) -> FieldType | None:
    """Returns the type of a new field, or None if its column has no values."""
    values = [value for value in column if value is not None]
    if not values:
        return None
    texts = [value for value in values if not _is_number(value)]
    if not texts:
        return "number"
    if all(type(text) is CsvCell and _NUMBER_WITH_COMMA.fullmatch(text) for text in texts):
        raise BadRequestError(
            f"The field {name} has values such as {texts[0]!r}, whose comma is ambiguous; write "
            f"numbers as 1234.5, or pass {name}:text."
        )
    return "text"


def _is_number(value: FieldValue) -> bool:
    if type(value) is CsvCell:
        return bool(_NUMBER.fullmatch(value))
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < _MAX_EXACT_INTEGER)
