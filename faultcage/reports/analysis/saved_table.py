"""Reading a `results.csv` file, including one that a spreadsheet has saved."""

import csv
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple, TextIO

from faultcage.model.outcomes import Outcome
from faultcage.model.schema import Key, get_schema
from faultcage.results.table import escape_spreadsheet_text
from faultcage.util.errors import SetupError
from faultcage.util.limits import CSV_LIMITS, MAX_CSV_ROW_LENGTH, create_limit_error, read_input_file

_DELIMITERS = ",;\t|"
#: The header must be within this many lines of the start, because a title may precede it.
_MAX_HEADER_LINE_NUMBER = 50
_MAX_HEADER_LENGTH = 10_000
_OUTCOMES = frozenset(Outcome)
_FORMAT_ADVICE = "save it as CSV UTF-8, or give the run directory"
#: The characters to which `surrogateescape` decodes bytes that are not UTF-8.
_UNDECODED_BYTE = re.compile(r"[\udc80-\udcff]")


class Line(NamedTuple):
    """The part of a result row that a comparison needs. Each key is a column name."""

    test: Annotated[str, Key("test")]
    outcome: Annotated[str, Key("outcome")]
    cause: Annotated[str, Key("cause")]
    reason: Annotated[str, Key("reason")]
    duration_s: Annotated[float | None, Key("duration_s")]
    runtime: Annotated[str, Key("runtime")]
    backend: Annotated[str, Key("backend")]
    group: Annotated[str, Key("group")] = ""


class _Header(NamedTuple):
    line_number: int
    delimiter: str
    column_names: list[str]


def read_table(path: Path) -> list[Line]:
    """Return the rows of the CSV file `path`. Raise SetupError if it has none, or if any row is invalid."""
    content = read_input_file(path, CSV_LIMITS)
    # Another encoding matters only in a test name, and such a name is rejected.
    stream = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "surrogateescape", newline="")
    csv.field_size_limit(MAX_CSV_ROW_LENGTH)
    header = _read_header(stream, path)
    if header is None:
        if b"\0" in content[:4096]:
            raise SetupError(f"{path} is a workbook or UTF-16 text; {_FORMAT_ADVICE}.")
        raise SetupError(f"{path} is not a table of results: it has no header with the columns test and outcome.")
    rows = list(_read_result_rows(stream, path, header))
    if not rows:
        raise SetupError(f"{path} has no rows below its header.")
    decimal_mark = _detect_decimal_mark([duration for _test, _outcome, _cause, _reason, duration, *_others in rows])
    return [_parse_row(row, decimal_mark) for row in rows]


def _normalize_column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip("\ufeff").strip().lower()) for cell in cells]


def _read_header(stream: TextIO, path: Path) -> _Header | None:
    """Read `stream`, the content of `path`, up to the end of its header. Return None if it has no header."""
    for line_number in range(1, _MAX_HEADER_LINE_NUMBER + 1):
        line = stream.readline(_MAX_HEADER_LENGTH).replace("\0", "?")
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            column_names = _normalize_column_names(cells)
            if "test" not in column_names or "outcome" not in column_names:
                continue
            for name in get_schema(Line):
                if column_names.count(name) > 1:
                    raise SetupError(f"{path}:{line_number}: there are two columns named {name}; rename one.")
            return _Header(line_number, delimiter, column_names)
    return None


def _read_cells(stream: TextIO, path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that follows `header` in `stream`, the content of `path`."""
    line_number = header.line_number
    row_length = 0

    def read_lines() -> Iterator[str]:
        # A quoted cell can span lines, so the length is summed until the CSV reader returns a row.
        nonlocal line_number, row_length
        while line := stream.readline(MAX_CSV_ROW_LENGTH + 1):
            line_number += 1
            row_length += len(line)
            if row_length > MAX_CSV_ROW_LENGTH:
                maximum = f"{MAX_CSV_ROW_LENGTH:,} characters; an unclosed quote can cause this"
                raise create_limit_error(f"{path}:{line_number}", "a row", maximum)
            yield line

    try:
        for cells in csv.reader(read_lines(), delimiter=header.delimiter, skipinitialspace=True, strict=True):
            row_length = 0
            yield line_number, cells
    except csv.Error as error:
        raise SetupError(f"{path}:{line_number}: the quoting is invalid ({error}); {_FORMAT_ADVICE}.") from None


def _read_result_rows(stream: TextIO, path: Path, header: _Header) -> Iterator[list[str]]:
    """Yield the cells of each result row after `header` in `stream`, in the order of the fields of `Line`.

    Skip blank rows and repeated headers. Raise SetupError, which names `path`, for any other row that is not a result.
    """
    column_count = len(header.column_names)
    index_by_name = {name: index for index, name in enumerate(header.column_names)}
    # A missing column is read from an empty cell that is added after the last column.
    column_indexes = [index_by_name.get(name, column_count) for name in get_schema(Line)]
    padding = [""] * (column_count + 1)
    for line_number, cells in _read_cells(stream, path, header):
        padded_cells = cells[:column_count] + padding
        test_name, outcome, *other_cells = [padded_cells[index] for index in column_indexes]
        outcome = outcome.strip().lower()
        is_utf8 = test_name.isascii() or not _UNDECODED_BYTE.search(test_name)
        if outcome in _OUTCOMES and test_name and is_utf8:
            yield [test_name, outcome, *other_cells]
            continue
        # Some Windows programs end a file with Ctrl-Z.
        is_blank = not test_name.strip(" \x1a") and not outcome
        is_repeated_header = _normalize_column_names([test_name, outcome]) == ["test", "outcome"]
        if not (is_blank or is_repeated_header):
            raise SetupError(f"{path}:{line_number}: {_describe_invalid_row(test_name, outcome)}.")


def _describe_invalid_row(test_name: str, outcome: str) -> str:
    if _UNDECODED_BYTE.search(test_name):
        return f"the test name is not UTF-8 text; {_FORMAT_ADVICE}"
    if not test_name:
        return "the row has no test name"
    return f"{outcome[:80]!r} is not an outcome; correct the row of {test_name[:80]!r}, or remove that row"


def _parse_row(cells: list[str], decimal_mark: str) -> Line:
    """Convert `cells`, which are in the order of the fields of `Line`. The duration uses `decimal_mark`."""
    test_name, outcome, cause, reason, duration, *other_cells = cells
    return Line(
        _unescape_cell(test_name),
        outcome,
        cause.strip().lower(),
        _unescape_cell(reason),
        _parse_seconds(duration, decimal_mark),
        *other_cells,
    )


def _unescape_cell(text: str) -> str:
    """Remove the apostrophe that stops `text` from being a formula. Only some spreadsheets remove it on saving."""
    if text.startswith("'") and escape_spreadsheet_text(text[1:]) == text:
        return text[1:]
    return text


def _detect_decimal_mark(numbers: list[str]) -> str:
    """Return the decimal mark of a whole column of `numbers`, because `1,250` alone is ambiguous."""
    text = "\n".join(numbers)
    if "," in text and ("." not in text or re.search(r"\.\d{3},|\b0,|,(\d\d?|\d{4,})\b", text)):
        return ","
    return "."


def _parse_seconds(text: str, decimal_mark: str) -> float | None:
    """Parse the duration `text`, which uses `decimal_mark`. Return None if it is not a finite number."""
    if decimal_mark == ",":
        text = text.replace(".", "").replace(",", ".")
    # Any remaining commas, apostrophes and spaces separate thousands.
    number_text = "".join(text.replace(",", "").replace("'", "").split()).removesuffix("s")
    try:
        seconds = float(number_text)
    except ValueError:
        return None
    if not math.isfinite(seconds):
        return None
    return seconds
