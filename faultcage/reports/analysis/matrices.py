"""Outcome matrices: one test across backends, and across the dtypes in its name."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from faultcage.model.records import RunHeader, Session
from faultcage.model.settings import EMBEDDED
from faultcage.reports.evidence import get_list_name
from faultcage.results.encoding import NewerFormatError, decode_record
from faultcage.results.groups import dtypes
from faultcage.results.journal import JOURNAL, read_run
from faultcage.results.rows import ResultRow, build_rows
from faultcage.results.store import list_run_directories
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError
from faultcage.util.limits import read_journal_lines


class Cell(NamedTuple):
    outcome: str
    #: The index of the test in the reported run; None if only another run has it.
    test_index: int | None


class Matrix(NamedTuple):
    #: What distinguishes the columns: `backend` or `dtype`.
    dimension: str
    columns: list[str]
    #: By row name and column. A column that lacks the test has no cell.
    cells: dict[str, dict[str, Cell]]


def find_other_backend_runs(run: RunState) -> list[RunState]:
    """Return the newest full run of the list of `run` on each other backend or runtime, from its results directory."""
    list_name = get_list_name(run.header)
    own_platform = (run.backend, run.header.settings.th == EMBEDDED)
    directories_by_platform: dict[tuple[str, bool], Path] = {}
    for run_directory in list_run_directories(run.directory.parent):
        platform = _read_platform(run_directory, list_name)
        if platform and platform != own_platform:
            directories_by_platform.setdefault(platform, run_directory)
    return [other_run for other_run in map(read_run, directories_by_platform.values()) if other_run.tests]


def _read_platform(run_directory: Path, list_name: str) -> tuple[str, bool] | None:
    """Return the backend of the run in `run_directory`, and whether its runtime is the embedded one.

    Return None unless it is a readable, full run of `list_name`. Only two lines of its journal are read, because there
    may be months of runs.
    """
    try:
        with (run_directory / JOURNAL).open("rb") as file:
            header, session = map(decode_record, islice(read_journal_lines(file), 2))
    except OSError, ValueError, NewerFormatError, SetupError:
        return None
    if not (isinstance(header, RunHeader) and isinstance(session, Session)):
        return None
    if header.partial_reason or get_list_name(header) != list_name:
        return None
    return session.backend, header.settings.th == EMBEDDED


def build_matrices(run: RunState, rows: list[ResultRow], other_runs: list[RunState]) -> Iterator[Matrix]:
    """Yield the matrices for the `rows` of `run`: by backend if there are `other_runs`, and by dtype if it applies."""
    if other_runs:
        yield _build_backend_matrix([(run, rows), *((other_run, build_rows(other_run)) for other_run in other_runs)])
    if dtype_matrix := _build_dtype_matrix(rows):
        yield dtype_matrix


def _build_backend_matrix(runs_with_rows: list[tuple[RunState, list[ResultRow]]]) -> Matrix:
    """Return a matrix with one column for each of `runs_with_rows`, of which the first is the reported run."""
    matrix = Matrix("backend", [], defaultdict(dict))
    _, reported_rows = runs_with_rows[0]
    test_indexes = {row.test: index for index, row in enumerate(reported_rows)}
    for run, rows in runs_with_rows:
        column = run.backend or "unknown"
        if "embedded" in run.runtime.split("+"):
            column += ", embedded"
        column += f"\n{datetime.fromtimestamp(run.header.created, UTC):%Y-%m-%d %H:%M}"
        if column in matrix.columns:
            column += f" ({len(matrix.columns) + 1})"
        matrix.columns.append(column)
        for row in rows:
            matrix.cells[row.test][column] = Cell(row.outcome, test_indexes.get(row.test))
    return matrix


def _build_dtype_matrix(rows: list[ResultRow]) -> Matrix | None:
    """Return a matrix in which `rows` that differ only in a dtype share a row, or None if there are no such rows."""
    cells: dict[str, dict[str, Cell]] = defaultdict(dict)
    for test_index, row in enumerate(rows):
        row_name, dtype = _mask_first_dtype(row.test)
        if not dtype:
            continue
        column = dtype
        if not dtypes.is_torch_name(dtype):
            column = dtype.lower()
        # Names that differ only in the case of their dtype must not replace each other.
        if column in cells[row_name]:
            row_name = row.test
        cells[row_name][column] = Cell(row.outcome, test_index)
    if not any(len(row_cells) > 1 for row_cells in cells.values()):
        return None
    columns = {column for row_cells in cells.values() for column in row_cells}
    return Matrix("dtype", sorted(columns, key=_build_dtype_sort_key), cells)


def _mask_first_dtype(test_name: str) -> tuple[str, str]:
    """Return `test_name` with `*` for each occurrence of the first dtype after its path, and that dtype or ""."""
    path, separator, name = test_name.partition("::")
    if not separator:
        path, name = "", test_name
    match = dtypes.IN_NAME.search(name)
    if not match:
        return test_name, ""
    dtype = match[0]
    return f"{path}{separator}{name[: match.start()]}*{name[match.end() :].replace(dtype, '*')}", dtype


def _build_dtype_sort_key(dtype: str) -> tuple[str, int, str]:
    """Return a key that sorts `dtype` by family, and then by bit width."""
    family, bit_width = re.split(r"(\d+)", f"{dtype} 0", maxsplit=1)[:2]
    return family, int(bit_width), dtype
