"""The result table of a run, and its conversion to a pandas DataFrame and to `results.csv`."""

import csv
import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from faultcage.model.options import EntryOptions, format_options
from faultcage.model.outcomes import NONFATAL_FAILURES, Outcome
from faultcage.model.schema import get_schema
from faultcage.results.groups import FailureGroup, group_failures
from faultcage.results.rows import ResultRow, build_rows, compute_exit_status
from faultcage.state.run_state import RunState
from faultcage.util.files import replace_file

if TYPE_CHECKING:
    import pandas

CSV = "results.csv"
_DTYPES_BY_COLUMN = {
    "attempts": "int64",
    "duration_s": "float64",
    "exit_code": "Int64",
    "asserts": "Int64",
    "seed": "Int64",
    "device_memory_mb": "Int64",
    "host_memory_mb": "Int64",
}
# A leading apostrophe is escaped too, so that removing one always restores the original text.
_NEEDS_APOSTROPHE = re.compile(r"['\t\r]|\s*[-=+@]")


class ResultTable(NamedTuple):
    #: One for each test, in list order. Unlike the rows of `build_rows`, these have `group` set.
    rows: list[ResultRow]
    #: Largest first.
    groups: list[FailureGroup]


def build_result_table(run: RunState) -> ResultTable:
    """Return the rows and the failure groups of `run`."""
    rows = build_rows(run)
    groups = group_failures(run)
    for group in groups:
        for index in group.tests:
            rows[index] = rows[index]._replace(group=group.id)
    for index, test in enumerate(run.tests):
        if test.options.xfail and not test.preset_result:
            rows[index] = _annotate_xfail_row(rows[index], test.options, run.get_verdict(test).result.group_id)
        if test.reports_cases and (verdict := run.get_verdict(test)).repeats_cases:
            rows[index] = rows[index]._replace(group=verdict.result.group_id)
    return ResultTable(rows, groups)


def _annotate_xfail_row(row: ResultRow, options: EntryOptions, group_id: str) -> ResultRow:
    """Give an `xfail` row its `group_id`, and explain a failure whose group the `xfail` in `options` does not name."""
    if row.outcome == Outcome.XFAIL:
        return row._replace(group=group_id)
    if row.outcome in NONFATAL_FAILURES and not options.expects_group(group_id):
        xfail_option = format_options(EntryOptions(xfail=options.xfail))
        return row._replace(reason=f"not covered by {xfail_option}: {row.reason}")
    return row


def lacks_closing_checks(run: RunState, rows: list[ResultRow]) -> bool:
    """Return True if all `rows` have a result, but `run` stopped before the probes and reruns that could fail one."""
    return not run.is_finished and all(row.outcome != Outcome.NOT_RUN for row in rows)


def compute_run_status(run: RunState, rows: list[ResultRow]) -> int:
    """Return the exit status of `run`, whose table has `rows`. It is not 0 unless the closing checks have run."""
    return compute_exit_status(rows, run.requires_a_pass) or int(lacks_closing_checks(run, rows))


def has_failed(run: RunState, rows: list[ResultRow]) -> bool:
    """Return True if `run`, whose table has `rows`, must be reported as failed."""
    return compute_run_status(run, rows) != 0


def save_table(run: RunState) -> None:
    """Write `results.csv` in the directory of `run`."""
    write_csv(build_result_table(run).rows, run.directory / CSV)


def to_frame(rows: list[ResultRow]) -> pandas.DataFrame:
    """Return `rows` as a DataFrame whose numeric columns have fixed dtypes."""
    import pandas

    return pandas.DataFrame(rows, columns=list(get_schema(ResultRow))).astype(_DTYPES_BY_COLUMN)


def escape_spreadsheet_text(text: str) -> str:
    """Return `text`, with a leading apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    if _NEEDS_APOSTROPHE.match(text):
        return f"'{text}"
    return text


def write_csv(rows: list[ResultRow], path: Path) -> None:
    """Write `rows` to `path`. This avoids pandas, whose import takes as long as a short run."""
    texts = {cell for row in rows for cell in row if isinstance(cell, str)}
    escaped_texts: dict[object, str] = {
        text: escaped for text in texts if (escaped := escape_spreadsheet_text(text)) != text
    }
    quoting: Literal[0, 1] = csv.QUOTE_MINIMAL
    # The csv module can leave a carriage return unquoted, and readers start a new row there.
    if any("\r" in text for text in texts):
        quoting = csv.QUOTE_ALL
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=quoting, lineterminator="\n")
    writer.writerow(get_schema(ResultRow))
    if escaped_texts:
        writer.writerows([escaped_texts.get(cell, cell) for cell in row] for row in rows)
    else:
        writer.writerows(rows)
    replace_file(path, buffer.getvalue().encode(errors="backslashreplace"))
