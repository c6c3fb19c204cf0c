"""The benchmark's results, as Markdown and JSON files that are rewritten after each measurement."""

import json
import os
import platform
from dataclasses import asdict, dataclass
from pathlib import Path

from measurement import Measurement, Workload, find_wrong_outcomes
from runners import Faultcage
from tabulate import tabulate

_COLUMNS = ("workload", "runner", "time", "wrong outcomes", "faultcage's speed-up", "time / baseline", "peak memory")


@dataclass(frozen=True)
class ReportRow:
    workload: str
    baseline: str | None
    runner: str
    job_count: int | None
    seconds: float
    timed_out: bool
    exit_status: int
    peak_memory_mb: float
    test_count: int
    finished_count: int
    #: For each test id, the expected and the actual outcome.
    wrong_outcomes: dict[str, tuple[str, str]]
    output_directory: str

    def format_runner(self) -> str:
        if self.job_count is None:
            return self.runner
        return f"{self.runner}, {self.job_count} jobs"

    def format_time(self) -> str:
        if self.timed_out:
            return f"over {self.seconds:.0f} s ({self.finished_count:,} results)"
        return f"{self.seconds:.2f} s"

    def format_wrong_outcomes(self) -> str:
        text = f"{len(self.wrong_outcomes):,} of {self.test_count:,}"
        false_pass_count = sum(actual == "pass" for _, actual in self.wrong_outcomes.values())
        absent_count = sum(actual == "absent" for _, actual in self.wrong_outcomes.values())
        if false_pass_count:
            text += f", {false_pass_count:,} false passes"
        if absent_count:
            text += f", {absent_count:,} without a result"
        return text


class Report:
    """Writes results.md and results.json in `output_directory`, unless that is None."""

    def __init__(self, output_directory: Path | None) -> None:
        self._output_directory = output_directory
        self._rows: list[ReportRow] = []

    def add_measurement(self, workload: Workload, measurement: Measurement) -> None:
        """Print `measurement` of `workload`, and rewrite the files with it."""
        row = ReportRow(
            workload=workload.name,
            baseline=workload.baseline_name,
            runner=measurement.runner_name,
            job_count=measurement.job_count,
            seconds=measurement.seconds,
            timed_out=measurement.timed_out,
            exit_status=measurement.exit_status,
            peak_memory_mb=measurement.peak_memory_mb,
            test_count=len(workload.expected_outcomes),
            finished_count=len(measurement.outcomes),
            wrong_outcomes=find_wrong_outcomes(measurement, workload.expected_outcomes),
            output_directory=str(measurement.output_directory),
        )
        self._rows.append(row)
        summary = f"{row.format_runner()}: {row.format_time()}; wrong: {row.format_wrong_outcomes()}"
        print(f"{row.workload}: {summary}", flush=True)
        if self._output_directory is not None:
            self._write_files(self._output_directory)

    def format_markdown(self) -> str:
        """Return all rows as a Markdown table."""
        table = []
        for row in self._rows:
            speedup = ""
            if row.runner != Faultcage.name:
                speedup = _format_time_ratio(row, self._find_row(row.workload, Faultcage.name))
            baseline_ratio = _format_time_ratio(row, self._find_row(row.baseline, row.runner))
            cells = [row.workload, row.format_runner(), row.format_time(), row.format_wrong_outcomes()]
            table.append([*cells, speedup, baseline_ratio, f"{row.peak_memory_mb:.0f} MB"])
        return tabulate(table, _COLUMNS, "github") + "\n"

    def _find_row(self, workload_name: str | None, runner_name: str) -> ReportRow | None:
        for row in self._rows:
            if row.workload == workload_name and row.runner == runner_name:
                return row
        return None

    def _write_files(self, output_directory: Path) -> None:
        document = {
            "platform": platform.platform(),
            "core_count": os.process_cpu_count(),
            "rows": [asdict(row) for row in self._rows],
        }
        (output_directory / "results.json").write_text(json.dumps(document, indent=1) + "\n")
        (output_directory / "results.md").write_text(self.format_markdown())


def _format_time_ratio(numerator: ReportRow, denominator: ReportRow | None) -> str:
    """Return the time of `numerator` divided by that of `denominator`, or "" if the latter is not known."""
    if denominator is None or denominator.timed_out:
        return ""
    ratio = f"{numerator.seconds / denominator.seconds:.2f}x"
    if numerator.timed_out:
        return f"over {ratio}"
    return ratio
