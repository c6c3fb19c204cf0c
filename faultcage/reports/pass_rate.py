"""The pass rate of a run, with and without the tests that the suite itself skips."""

from faultcage.devices.vendors.registry import get_backend_names
from faultcage.model.options import allows_backend
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Test
from faultcage.results.rows import ResultRow
from faultcage.state.run_state import RunState


def format_rate(pass_count: int, test_count: int) -> str:
    """Format `pass_count` of `test_count` as a percentage. It is rounded down, so that 100% means every test."""
    return f"{pass_count * 1000 // max(test_count, 1) / 10:.1f}% ({pass_count} of {test_count})"


def format_pass_rate(rows: list[ResultRow]) -> str:
    """Format the share of `rows` whose outcome is `pass`."""
    return format_rate(_count_passes(rows), len(rows))


def format_rate_without_suite_skips(run: RunState, rows: list[ResultRow]) -> str:
    """Format the pass rate of the `rows` of `run` that the suite did not skip. Return "" if it skipped none or all."""
    skip_count = sum(
        row.outcome == Outcome.SKIP and not _is_skipped_by_list(run, test)
        for test, row in zip(run.tests, rows, strict=True)
    )
    if skip_count in (0, len(rows)):
        return ""
    return format_rate(_count_passes(rows), len(rows) - skip_count)


def describe_rate_without_suite_skips(run: RunState, rows: list[ResultRow]) -> str:
    """Return the clause that follows the pass rate of the `rows` of `run`. It is empty if there is no second rate."""
    if rate := format_rate_without_suite_skips(run, rows):
        return f", or {rate} without the suite's own skips"
    return ""


def _count_passes(rows: list[ResultRow]) -> int:
    return sum(row.outcome == Outcome.PASS for row in rows)


def _is_skipped_by_list(run: RunState, test: Test) -> bool:
    """Return True if the option `backend` or `gpus` kept `test` out of `run`. A list edit must not raise a rate."""
    if not test.preset_result:
        return False
    if test.options.backend and not allows_backend(test.options.backend, get_backend_names(run.backend)):
        return True
    device_count = 0
    if run.sessions:
        device_count = len(run.sessions[-1].devices)
    return (test.options.gpus or 0) > device_count
