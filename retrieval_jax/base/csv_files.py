"""Parses CSV files that spreadsheets export, and escapes cells that spreadsheets would evaluate."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from retrieval_jax.base.errors import UserError

_FORMULA_PREFIX = re.compile(r"'*\s*[=+\-@]")
_FILE_EXTENSION = re.compile(r'\.[A-Za-z]{3,4}"?\s*$')
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE_NUMBER = 100
_MAX_HEADER_LENGTH = 10_000
_MAX_CELL_LENGTH = 2**24  # A cell that lists a ranking can exceed the csv module's default limit.


class CsvHeader(NamedTuple):
    """The header row of a CSV file, which may follow title lines.

    Attributes:
      line_number: counted from 1.
      delimiter: the character between cells.
      columns: the column names, in lower case.
    """

    line_number: int
    delimiter: str
    columns: list[str]


def find_header(path: Path, *column_sets: Sequence[str]) -> CsvHeader | None:
    """Returns the first line that contains all columns of one of the `column_sets`, or None."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = itertools.islice(file, _MAX_HEADER_LINE_NUMBER)
        for line_number, line in enumerate(lines, start=1):
            for delimiter in _DELIMITERS:
                reader = csv.reader(
                    [line[:_MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True
                )
                columns = [cell.strip().lower() for cell in next(reader, [])]
                if any(set(required).issubset(columns) for required in column_sets):
                    return CsvHeader(line_number, delimiter, columns)
    return None


def read_rows(
    path: Path, header: CsvHeader, column_names: Sequence[str], allow_multiline: bool = False
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields the line number and the selected cells of each row that is not blank.

    Args:
      path: the CSV file.
      header: the result of `find_header` for `path`.
      column_names: the columns to select, in lower case. Those not in `header` are omitted.
      allow_multiline: if False, a line break in a selected cell is treated as an unclosed quote.

    Raises:
      UserError: the file is not valid UTF-8 CSV, or has a selected column twice.
    """
    for name in column_names:
        if header.columns.count(name) > 1:
            raise UserError(f"{path} has two columns named {name}; remove one.")
    column_indices = {
        name: header.columns.index(name) for name in column_names if name in header.columns
    }
    column_count = len(header.columns)
    previous_limit = csv.field_size_limit(_MAX_CELL_LENGTH)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for line_number, raw_cells in _parse_records(file, header):
                cells = [cell.strip() for cell in raw_cells]
                cells += [""] * (column_count - len(cells))
                row = {name: _unescape_formula(cells[i]) for name, i in column_indices.items()}
                if not allow_multiline and any("\n" in cell for cell in row.values()):
                    raise csv.Error(f"a value spans several lines, up to line {line_number}")
                if any(cells[column_count:]):
                    raise UserError(
                        f"Line {line_number} of {path} has more cells than the header; "
                        f"put quotes around any value that contains {header.delimiter!r}."
                    )
                if any(cells):
                    yield line_number, row
    except UnicodeDecodeError:
        raise _make_encoding_error(path) from None
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV ({error}); check its quotes.") from None
    finally:
        csv.field_size_limit(previous_limit)


def _parse_records(lines: Iterable[str], header: CsvHeader) -> Iterator[tuple[int, list[str]]]:
    """Yields the last line number and the cells of each record after the header.

    Raises:
      csv.Error: an unclosed quote makes one record consume the lines after it.
    """
    record_lines: list[str] = []

    def read_lines() -> Iterator[str]:
        # With the extra blank line, a quote that is open in the last record spans two lines too.
        for line in itertools.chain(itertools.islice(lines, header.line_number, None), ["\n"]):
            record_lines.append(line)
            yield line

    reader = csv.reader(read_lines(), delimiter=header.delimiter, skipinitialspace=True)
    for cells in reader:
        line_number = header.line_number + reader.line_num
        if len(record_lines) > 1 and _has_unclosed_quote(record_lines, cells, header.delimiter):
            first_line_number = line_number - len(record_lines) + 1
            raise csv.Error(f"a quote on line {first_line_number} is not closed in its row")
        record_lines.clear()
        yield line_number, cells


def _has_unclosed_quote(lines: Sequence[str], cells: Sequence[str], delimiter: str) -> bool:
    """Returns whether a record of several `lines` is really several records."""
    # Strict parsing would reject spaces after a closing quote.
    trimmed_lines = [re.sub(r'" +', '"', line) for line in lines]
    try:
        next(csv.reader(trimmed_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # Two unclosed quotes make valid CSV. Its first and last line are then both complete rows, with
    # a file name in the same column.
    first_row = lines[0].split(delimiter)
    last_row = lines[-1].split(delimiter)
    if min(len(first_row), len(last_row)) < len(cells):
        return False
    return any(
        _FILE_EXTENSION.search(first_cell) and _FILE_EXTENSION.search(last_cell)
        for first_cell, last_cell in zip(first_row, last_row, strict=False)
    )


def make_missing_header_error(path: Path, problem: str) -> UserError:
    """Returns the error "`path` `problem`.", or an encoding error if the file looks like UTF-16."""
    with path.open("rb") as file:
        if b"\0" in file.read(64):
            return _make_encoding_error(path)
    return UserError(f"{path} {problem}.")


def _make_encoding_error(path: Path) -> UserError:
    return UserError(f"{path} is not UTF-8 text; save it as CSV UTF-8.")


def escape_formula(cell: str) -> str:
    """Prepends an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if _FORMULA_PREFIX.match(cell) else cell


def _unescape_formula(cell: str) -> str:
    """Inverts `escape_formula`."""
    return cell.removeprefix("'") if _FORMULA_PREFIX.match(cell) else cell
