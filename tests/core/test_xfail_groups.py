"""`xfail=GROUP_ID,...` covers only the failure groups that it names."""

import json
import shutil

import pytest

from faultcage.model.options import format_options, parse_options
from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import AttemptFinished, AttemptStarted, Fault, FaultSource, Result, Test
from faultcage.state.attempts import Attempt
from faultcage.state.verdicts import compute_verdict

BACKEND = """
    import os

    def cumsum():
        if os.path.exists("implemented"):
            raise AssertionError("Tensor-likes are not close! Greatest absolute difference: 41.0")
        return [][0]
"""
TEST_FILE = """
    import backend, unittest

    class T(unittest.TestCase):
        def test_add(self): pass
        def test_cumsum(self): backend.cumsum()
"""
CUMSUM = "test_ops.py::T::test_cumsum"
FIRST_ID, SECOND_ID, THIRD_ID = "g00000001", "g00000002", "g00000003"


@pytest.fixture
def ops_project(project):
    project.write_file("backend.py", BACKEND)
    project.write_file("test_ops.py", TEST_FILE)
    return project


def test_suggested_xfail_stops_covering_a_test_whose_failure_changes(ops_project):
    project, arguments = ops_project, ("--list=list.txt", "--devices=cpu")
    group_id = project.run_list("test_ops.py\n", "--devices=cpu", "--isolation=bundle").rows[CUMSUM]["group"]
    # This id depends on the innermost frame, which only the log shows.
    shutil.rmtree(project.latest / "logs")
    assert [group["id"] for group in json.loads(project.run_command("triage", "--json").out)["groups"]] == [group_id]
    project.run_command("suggest", "--apply", "--xfail", group_id)
    assert project.read_lines("list.txt")[-1] == f"[xfail={group_id}] {CUMSUM}"

    finished = project.run_command(*arguments, "--isolation=cold")
    assert (finished.status, finished.outcomes[CUMSUM], finished.rows[CUMSUM]["group"]) == (0, "xfail", group_id)
    shutil.rmtree(project.latest / "logs")
    project.run_command("report", "--csv", "again.csv")
    assert project.read_lines("again.csv") == project.read_lines("results/latest/results.csv")

    project.write_file("implemented", "")
    finished = project.run_command(*arguments, "--retries=1")
    row = finished.rows[CUMSUM]
    assert (finished.status, row["outcome"]) == (1, "fail") and f"not covered by xfail={group_id}" in row["reason"]
    project.run_command("suggest", "--apply", "--xfail", row["group"])
    assert project.read_lines("list.txt") == [
        "test_ops.py",
        "# Listed again as expected to fail: wrong values",
        f"[xfail={group_id},{row['group']}] {CUMSUM}",
    ]


def test_xfail_groups_hold_on_patterns_and_through_merge(project):
    commands = {"a_sort": "no kernel for sort", "a_layout": "bad layout", "b_sort": "no kernel for fft"}
    commands |= {"b_layout": "bad layout", "own_sort": "no kernel for lu"}
    text = "".join(f"{name} $ echo {message}; false\n" for name, message in commands.items()) + "ok $ true\n"
    rows = project.run_list(text).rows
    missing_id, layout_id = rows["a_sort"]["group"], rows["a_layout"]["group"]
    text = text.replace("own_sort", f"[xfail={layout_id}] own_sort")
    text += f"[xfail={missing_id}] a_*\n[xfail={missing_id}] b_*\n[xfail={layout_id}] b_l*\n"
    shard_directories = []
    for shard in ("1/2", "2/2"):
        project.run_list(text, f"--shard={shard}")
        shard_directories.append(project.latest.resolve())
        shutil.rmtree(project.latest / "logs")
    assert project.run_command("merge", *shard_directories).outcomes == {
        "a_sort": "xfail",
        "a_layout": "fail",
        "b_sort": "xfail",
        "b_layout": "xfail",
        "own_sort": "fail",
        "ok": "pass",
    }


def test_xfail_groups_hold_on_resume_after_logs_are_deleted(project):
    command = "echo error: bad layout; echo; echo 1 of 3 failed; false"
    group_id = project.run_list(f"first $ {command}").rows["first"]["group"]
    project.run_list(f"ok $ true\n[xfail={group_id}]\nfirst $ {command}\nsecond $ {command}", "-j1")
    journal = project.latest / "journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    last_start_index = max(index for index, line in enumerate(lines) if json.loads(line)["record"] == "start")
    journal.write_text("".join(lines[:last_start_index]))
    for log_path in (project.latest / "logs").iterdir():
        log_path.unlink()
    finished = project.run_command("--resume")
    assert (finished.status, finished.outcomes) == (0, {"ok": "pass", "first": "xfail", "second": "xfail"})
    assert len(project.read_records("session")) == 2


def test_compare_reports_a_bare_xfail_whose_failure_changed(project):
    text = "ok $ true\n[xfail] same $ echo size $RANDOM is odd; false\n[{}] changed $ cat message; false\n"
    project.write_file("message", "no kernel for sort")
    project.run_list(text.format("xfail"))
    baseline = project.latest.resolve()
    project.write_file("message", "the sum is wrong")
    finished = project.run_list(text.format("xfail"))
    assert finished.status == 0
    for before in (baseline, baseline / "results.csv"):
        compared = project.run_command("compare", before, "latest")
        assert compared.status == 1 and "now fail in another way (1), a regression:\n  changed: " in compared.out
    project.run_list(text.format(f"xfail={finished.rows['changed']['group']}"))
    assert project.run_command("compare", baseline, "latest").status == 0


def create_attempt(attempt_id, outcome, group_id="", cause=None):
    start = AttemptStarted(attempt_id, 0, 0.0, "host", "0", "process", "")
    return Attempt(start, AttemptFinished(attempt_id, 1.0, Result(outcome, cause, group_id=group_id)))


@pytest.mark.parametrize(
    ("results", "expected_outcome"),
    [
        ([(Outcome.FAIL, FIRST_ID)], Outcome.XFAIL),
        ([(Outcome.ERROR, SECOND_ID), (Outcome.FAIL, FIRST_ID)], Outcome.XFAIL),
        ([(Outcome.FAIL, THIRD_ID), (Outcome.FAIL, FIRST_ID)], Outcome.FAIL),
        ([(Outcome.FAIL, FIRST_ID), (Outcome.ERROR, THIRD_ID)], Outcome.ERROR),
        ([(Outcome.FAIL, "")], Outcome.FAIL),
        ([(Outcome.ERROR, FIRST_ID, Cause.DEVICE_OOM)], Outcome.ERROR),
        ([(Outcome.CRASH, FIRST_ID)], Outcome.CRASH),
        ([(Outcome.PASS,)], Outcome.XPASS),
    ],
)
def test_every_failed_attempt_must_be_in_an_expected_group(results, expected_outcome):
    test = Test("t", "shell", "t", parse_options(f"xfail={FIRST_ID},{SECOND_ID}"))
    attempts = [create_attempt(attempt_id, *result) for attempt_id, result in enumerate(results)]
    verdict = compute_verdict(test, attempts, retries=2)
    assert (verdict.outcome, verdict.is_final) == (expected_outcome, True)


def test_attributed_fault_discards_the_group_of_the_attempt():
    attempt = create_attempt(1, Outcome.FAIL, FIRST_ID)
    evidence = Result(Outcome.GPU_FAULT, Cause.MEMORY_FAULT)
    attempt.faults = (Fault(1, 1.0, "host", "0", FaultSource.KERNEL_LOG, evidence, [1], attributed_attempt_id=1),)
    verdict = compute_verdict(Test("t", "shell", "t", parse_options(f"xfail={FIRST_ID}")), [attempt], retries=0)
    assert (verdict.outcome, verdict.result.group_id) == (Outcome.GPU_FAULT, "")


def test_xfail_option_takes_group_ids_or_a_flag():
    defaults = parse_options("xfail=G0000000A,g00000002,g0000000a")
    assert format_options(defaults) == "xfail=g0000000a,g00000002"
    assert [parse_options(text, defaults).xfail for text in ("xfail", "xfail=no")] == [True, False]
    for value in ("", "g123", f"{FIRST_ID},", f"yes,{FIRST_ID}"):
        with pytest.raises(ValueError, match="ids of failure groups"):
            parse_options(f"xfail={value}")
