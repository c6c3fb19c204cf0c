"""Run directories of every released format, which are never edited."""

import json
import shutil

import pandas
import pytest
from project import DATA

from faultcage.results.journal import read_run


@pytest.mark.parametrize("journal_format", [1, 2, 3])
def test_stored_run_of_a_released_format_loads_completely(project, journal_format):
    stored_directory = DATA / "runs" / f"format-{journal_format}"
    run_directory = shutil.copytree(stored_directory, project.path / "results" / "stored")
    (run_directory / "results.csv").unlink()
    assert (
        project.run_command("report", "stored", "--csv=again.csv", "--html=page.html", "--junit=junit.xml").status == 0
    )
    stored_table, regenerated_table = (
        pandas.read_csv(path, dtype=str) for path in (stored_directory / "results.csv", project.path / "again.csv")
    )
    assert regenerated_table.iloc[:, : stored_table.shape[1]].equals(stored_table)

    run, journal = read_run(run_directory), (stored_directory / "journal.jsonl").read_text()
    assert not run.damaged_line_numbers
    assert run.header.settings.list == ("port.txt",)
    assert len(run.attempts) == journal.count('"record":"start"')
    assert {event.event for event in run.device_events} == {"fault", "sick", "retired"}
    assert all((run_directory / attempt.start.log_path).exists() for attempt in run.attempts.values())


def test_unfinished_run_of_format_2_resumes_with_the_current_format(project):
    stored_text = (DATA / "runs/format-2/journal.jsonl").read_text().replace("/srv/port", str(project.path))
    records = list(map(json.loads, stored_text.splitlines()))
    header, session = records[:2]
    header["settings"] |= {"health": "true", "kernel_log": None}
    plan = next(record for record in records if record["record"] == "plan")
    plan["tests"] = [test for test in plan["tests"] if test["name"] in ("retried", "expected")]
    journal = "".join(json.dumps(record) + "\n" for record in (header, session, plan))
    run_directory = project.write_file("results/20260101-000000-000000-0000/journal.jsonl", journal).parent
    (run_directory / "logs").mkdir()
    assert project.run_command("--resume").outcomes == {"retried": "flaky", "expected": "xfail"}
    assert [record["format"] for record in project.read_records("session")] == [2, 3]
