"""Recording the faults that interrupted attempts had printed, which rerunning those attempts must not erase."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from faultcage.adapters.attempts import find_fault_in_output
from faultcage.devices.signatures import Signatures
from faultcage.model.records import AttemptStarted, RerunReason
from faultcage.policy.fault_attribution import FaultAttributor
from faultcage.results.journal import Journal
from faultcage.results.store import format_batch_log_path

_PLACEHOLDER_DEVICES = ("cpu", "unpinned")


def record_printed_faults(journal: Journal, signatures: Signatures, monitored_hosts: Container[str]) -> None:
    """Write to `journal` each fault that `signatures` find in the log of an interrupted attempt.

    `monitored_hosts` are the hosts whose kernel logs can be read.
    """
    run = journal.run
    attempts_by_log_path = {
        _find_process_log_path(run.directory, attempt.start): attempt
        for attempt in run.attempts.values()
        if attempt.rerun_reason is RerunReason.INTERRUPTED
    }
    recorded_log_paths = {fault.result.log_path for fault in run.faults.values()}
    for log_path, attempt in attempts_by_log_path.items():
        start = attempt.start
        log_file = run.directory / log_path
        if log_path in recorded_log_paths or not (attempt.finish and log_file.is_file()):
            continue
        is_unmonitored = start.host not in monitored_hosts and start.device not in _PLACEHOLDER_DEVICES
        output = log_file.read_text(errors="replace")
        result = find_fault_in_output(output, run.header.settings, signatures, is_unmonitored)
        if not result or result.cause in run.planned_tests[start.test_index].options.provokes:
            continue
        result.log_path = log_path
        if attempt.has_predecessors:
            bundle = [other for other in run.attempts.values() if other.start.bundle_id == start.bundle_id]
            journal.write_records(FaultAttributor(run).build_worker_fault(bundle, result, run.last_time))
        else:
            journal.write_records(replace(attempt.finish, result=result, rerun_reason=None))


def _find_process_log_path(run_directory: Path, start: AttemptStarted) -> str:
    """Return the log of the batch of `start`, which has output that no test's log has, or else the attempt's log."""
    batch_log_path = format_batch_log_path(start.bundle_id)
    if start.bundle_id and (run_directory / batch_log_path).is_file():
        return batch_log_path
    return start.log_path
