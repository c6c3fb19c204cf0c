"""The HTML report: one self-contained page, whose script renders the visible part of its embedded data."""

import base64
import hashlib
from collections import Counter
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

from jinja2 import Environment

from faultcage.model.outcomes import FAILING_OUTCOMES
from faultcage.model.schema import to_mapping
from faultcage.reports.analysis.matrices import Matrix, build_matrices
from faultcage.reports.analysis.operators import OperatorEntry, build_operator_entries
from faultcage.reports.analysis.timeline import build_timeline, format_device_name
from faultcage.reports.analysis.traits import GroupTraits
from faultcage.reports.console.operators import describe_fallback_passes, format_operator_counts
from faultcage.reports.console.summary import format_failure_count, format_rerun_command, format_runtime_and_device
from faultcage.reports.evidence import (
    OUTCOMES_BY_SEVERITY,
    SEVERITY_RANKS,
    escape_control_characters,
    format_properties,
    get_list_name,
    read_log_excerpts,
    truncate_text,
)
from faultcage.reports.pass_rate import format_pass_rate, format_rate_without_suite_skips
from faultcage.reports.run_notes import build_run_notes
from faultcage.results.rows import ResultRow
from faultcage.results.table import ResultTable, has_failed
from faultcage.state.run_state import RunState

#: The number of values that the page lists for each `*` in the title of a failure group.
_MAX_VALUE_COUNT = 200

#: The scripts are concatenated in this order.
_SCRIPT_NAMES = ("base", "test", "causes", "operators", "timeline", "matrix", "table", "start")
_MAX_REASON_LENGTH = 2000

#: The host and the comma-separated device ids that a test ran on; None for a test that did not run.
type _Placement = tuple[str, str] | None


def render_page(run: RunState, table: ResultTable, other_runs: list[RunState]) -> str:
    """Return the page of `run`, whose results are `table`. The backend matrix also shows `other_runs`."""
    rows = table.rows
    script = "".join(_read_asset(f"{name}.js") for name in _SCRIPT_NAMES)
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "check_circular": False}
    counts = Counter(row.outcome for row in rows)
    operators = build_operator_entries(run)
    notes = [*describe_fallback_passes(rows), *build_run_notes(run)]
    pass_percentage, _, pass_fraction = format_pass_rate(rows).partition(" ")
    return environment.from_string(_read_asset("report.html")).render(
        style=_read_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        list_name=escape_control_characters(get_list_name(run.header)),
        has_failed=has_failed(run, rows),
        pass_percentage=pass_percentage,
        pass_fraction=pass_fraction.strip("()"),
        rate_without_suite_skips=format_rate_without_suite_skips(run, rows),
        runtime_and_device=escape_control_characters(format_runtime_and_device(run)),
        start_time=f"{datetime.fromtimestamp(run.header.created, UTC):%Y-%m-%d %H:%M} UTC",
        partial_reason=escape_control_characters(run.partial_reason),
        is_unfinished=run.end_time is None,
        outcome_counts=[(outcome, counts[outcome]) for outcome in reversed(OUTCOMES_BY_SEVERITY) if counts[outcome]],
        failing_count=sum(counts[outcome] for outcome in FAILING_OUTCOMES),
        has_operators=bool(operators),
        operators_heading=format_operator_counts(operators),
        has_groups=bool(table.groups),
        groups_heading=format_failure_count(table.groups),
        run_notes=[escape_control_characters(note) for note in notes],
        run_name=escape_control_characters(run.directory.name),
        hosts=escape_control_characters(", ".join(sorted({row.host for row in rows}))),
        data=_build_page_data(run, table, other_runs) | {"operators": list(map(_serialize_operator, operators))},
    )


def _read_asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _build_page_data(run: RunState, table: ResultTable, other_runs: list[RunState]) -> dict[str, Any]:
    """Return the `data` object of the page's script."""
    rows, groups = table
    log_excerpts = read_log_excerpts(run, table)
    timeline = build_timeline(run)
    traits = GroupTraits(run, rows)
    group_indexes = {row_index: index for index, group in enumerate(groups) for row_index in group.tests}
    placements = dict.fromkeys(map(_get_placement, rows))
    placement_indexes = {placement: index for index, placement in enumerate(placements)}
    has_several_hosts = len({row.host for row in rows}) > 1
    return {
        "outcomes": OUTCOMES_BY_SEVERITY,
        "failing": [outcome in FAILING_OUTCOMES for outcome in OUTCOMES_BY_SEVERITY],
        "rows": [
            (
                escape_control_characters(row.test),
                SEVERITY_RANKS[row.outcome],
                row.cause,
                row.duration_s,
                row.attempts,
                placement_indexes[_get_placement(row)],
                escape_control_characters(truncate_text(row.reason, _MAX_REASON_LENGTH)),
                group_indexes.get(row_index),
            )
            for row_index, row in enumerate(rows)
        ],
        "devices": [_format_device_names(run, placement, has_several_hosts) for placement in placements],
        "groups": [
            to_mapping(group)
            | {
                "title": escape_control_characters(group.title),
                "values": [escape_control_characters(line) for line in group.describe_values(_MAX_VALUE_COUNT)],
                "traits": escape_control_characters(traits.describe_group(group)),
            }
            for group in groups
        ],
        "evidence": {
            row_index: _build_evidence(run, row_index, rows[row_index], log_excerpts.get(row_index))
            for row_index in group_indexes
        },
        "properties": {
            row_index: format_properties(run.get_verdict(run.tests[row_index]).result.properties)
            for row_index, row in enumerate(rows)
            if row.properties
        },
        "timeline": to_mapping(timeline) | {"lanes": [to_mapping(lane) for lane in timeline.lanes]},
        "matrices": [_serialize_matrix(matrix) for matrix in build_matrices(run, rows, other_runs)],
    }


def _get_placement(row: ResultRow) -> _Placement:
    if not row.attempts:
        return None
    return row.host, row.device


def _format_device_names(run: RunState, placement: _Placement, include_host: bool) -> list[str]:
    if placement is None:
        return []
    host, device_ids = placement
    return [format_device_name(run, host, device_id, include_host) for device_id in device_ids.split(",")]


def _build_evidence(run: RunState, row_index: int, row: ResultRow, log_excerpt: str | None) -> list[str | None]:
    """Return the kernel log, rerun command, log path, `log_excerpt` and GPU kernel of `row`, at `row_index`."""
    test = run.tests[row_index]
    command = ""
    if test.target:
        command = format_rerun_command(run, test)
    return [
        escape_control_characters(run.get_verdict(test).result.kernel_log_lines),
        command,
        escape_control_characters(row.log),
        log_excerpt,
        escape_control_characters(row.kernel),
    ]


def _serialize_operator(entry: OperatorEntry) -> dict[str, Any]:
    return {
        "name": escape_control_characters(entry.name),
        "status": escape_control_characters(entry.describe_status()),
        "tests": list(entry.test_names),
    }


def _serialize_matrix(matrix: Matrix) -> dict[str, Any]:
    rows = []
    for row_name, cells_by_column in matrix.cells.items():
        cells = map(cells_by_column.get, matrix.columns)
        serialized_cells = [cell and (SEVERITY_RANKS[cell.outcome], cell.test_index) for cell in cells]
        rows.append((escape_control_characters(row_name), serialized_cells))
    columns = [escape_control_characters(column) for column in matrix.columns]
    return {"title": f"By {matrix.dimension}", "key": matrix.dimension, "columns": columns, "rows": rows}
