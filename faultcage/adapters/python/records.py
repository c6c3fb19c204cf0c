"""Storing the pytest reports that a harness sends with a test's result, for the run's report sessions."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from faultcage.model.launch import ProcessExit
from faultcage.util.secrets import mask_json_secrets

#: The subdirectory of a run for what pytest's plugins have recorded.
PYTEST_DIRECTORY = "pytest"
_RECORDS_FILE = "reports.jsonl"


def save_pytest_record(process_exit: ProcessExit) -> None:
    """Append the record in the reply of `process_exit`, if it has one, to the run that has its log."""
    record = (process_exit.reply or {}).get("pytest_record")
    if not record:
        return
    log_path = Path(process_exit.log_path)
    directory = log_path.parent.parent / PYTEST_DIRECTORY
    directory.mkdir(exist_ok=True)
    with open(directory / _RECORDS_FILE, "a", encoding="utf-8") as records_file:
        # The line break comes first, to end a line that a killed driver left incomplete.
        records_file.write("\n" + json.dumps([log_path.name, mask_json_secrets(record)]))


def read_pytest_records(run_directory: Path, log_names: Collection[str]) -> dict[str, Any]:
    """Return the records in `run_directory` of the attempts whose logs have `log_names`, by those names."""
    path = run_directory / PYTEST_DIRECTORY / _RECORDS_FILE
    records: dict[str, Any] = {}
    if not path.exists():
        return records
    with open(path, encoding="utf-8", errors="replace") as records_file:
        for line in records_file:
            try:
                log_name, record = json.loads(line)
            except ValueError:
                continue  # The test's reports are then created from its row.
            if log_name in log_names:
                records[log_name] = record
    return records
