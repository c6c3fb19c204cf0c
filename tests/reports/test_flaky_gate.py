"""Flaky and quarantined tests in a run, its reports and the `compare` gate."""

import shutil
from xml.etree import ElementTree

import pytest
from stored_runs import run_command, store_run

from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result
from faultcage.reports.analysis.compare import Change


def test_retried_pass_and_quarantined_failure_fail_neither_the_run_nor_the_gate(project):
    project.write_file(
        "test_ops.py",
        """
        import os
        def test_add(): pass
        def test_atomic_sum():
            if os.path.exists("fail_once"):
                os.remove("fail_once")
                raise AssertionError("sum differs by 1 ulp")
        def test_race(): assert not os.path.exists("lose_race")
        """,
    )
    list_text = "test_ops.py\n# Loses a race\n[quarantine] *::test_race\n"
    assert project.run_list(list_text, "--devices=cpu").status == 0
    shutil.copy(project.latest / "results.csv", project.path / "baseline.csv")
    project.write_file("fail_once", "")
    project.write_file("lose_race", "")
    completed = project.run_list(list_text, "--devices=cpu", "--retries=1")
    assert (completed.status, list(completed.outcomes.values())) == (0, ["pass", "flaky", "fail"])
    row = completed.rows["test_ops.py::test_race"]
    assert row["cause"] == "quarantined" and row["reason"].endswith("Loses a race")
    assert "Failed in quarantine, which does not fail the run: test_ops.py::test_race." in completed.out
    for after in (project.latest, project.latest / "results.csv"):
        gate = run_command("compare", project.path / "baseline.csv", after)
        assert gate.status == 0
        assert f"{Change.FLAKY.value} (1):\n  test_ops.py::test_atomic_sum: pass -> flaky" in gate.out
        assert "Failed in quarantine (1):\n  test_ops.py::test_race: pass -> fail (quarantined)" in gate.out


@pytest.mark.parametrize(
    ("outcome", "is_covered"),
    [
        ("fail", True),
        ("error", True),
        ("crash", False),
        ("gpu_fault/memory_fault", False),
        ("timeout", False),
        ("not_run", False),
        ("error/device_oom", False),
        ("fail/uninitialized_memory", False),
        (Result(Outcome.ERROR, unreached=True), False),
    ],
)
def test_quarantine_covers_only_an_ordinary_failure(tmp_path, outcome, is_covered):
    before = store_run(tmp_path, {"a": "pass", "b": "pass"})
    after = store_run(tmp_path, {"a": "pass", "b": outcome}, options={"b": "quarantine"})
    assert (run_command("compare", before, after).status == 0) == is_covered
    assert ("` passed" in run_command("report", after, "--markdown", "-").out) == is_covered
    suite = ElementTree.fromstring(run_command("report", after, "--junit", "-").out)[0]
    assert (suite.get("failures") == suite.get("errors") == "0") == is_covered
    assert (suite.get("skipped") == "1") == is_covered


def test_run_with_only_quarantined_failures_fails_because_nothing_passed(tmp_path):
    run_directory = store_run(tmp_path, {"a": "fail"}, options={"a": "quarantine"})
    assert "Nothing passed, so the run fails." in run_command("report", run_directory).out
    assert 'errors="1"' in run_command("report", run_directory, "--junit", "-").out


def test_quarantined_failure_in_the_baseline_excuses_no_failure_outside_quarantine(tmp_path):
    before = store_run(tmp_path, {"a": "fail"}, options={"a": "quarantine"})
    assert run_command("compare", before, store_run(tmp_path, {"a": "fail"})).status == 1


@pytest.mark.parametrize(
    ("outcomes", "options", "expected"),
    [
        ("fail pass", "", Change.FIXED),
        ("pass pass fail pass", "", Change.FIXED),
        ("fail pass", "quarantine", Change.FLAKE_PASSED),
        ("flaky pass", "", Change.FLAKE_PASSED),
        ("fail pass fail pass", "", Change.FLAKE_PASSED),
        ("fail flaky", "", Change.FLAKY),
    ],
)
def test_one_pass_of_a_known_flake_is_not_a_fix(tmp_path, outcomes, options, expected):
    runs = [store_run(tmp_path, {"a": outcome}, options={"a": options}) for outcome in outcomes.split()]
    gate = run_command("compare", *runs[-2:])
    assert gate.status == 0 and gate.out.startswith(f"{expected.value} (1):")
    if expected is Change.FLAKE_PASSED:
        assert "Vanished failure groups" not in gate.out


def test_order_dependent_test_gets_a_bisect_command_and_is_no_regression(project):
    project.write_file(
        "test_ops.py",
        """
        cache = []
        def test_fill(): cache.append(1)
        def test_empty(): assert not cache
        """,
    )
    project.write_file("baseline.csv", "test,outcome\ntest_ops.py::test_fill,pass\ntest_ops.py::test_empty,pass\n")
    completed = project.run_list("test_ops.py", "--devices=cpu", "--isolation=bundle", "-j1")
    assert completed.status == 0 and "bisect order test_ops.py::test_empty\n" in completed.out
    gate = run_command("compare", project.path / "baseline.csv", project.latest)
    assert gate.status == 0 and "test_empty: pass -> flaky (order_dependent)" in gate.out


def test_second_pass_rate_leaves_out_the_skips_of_the_suite_but_not_those_of_the_list(project):
    list_text = "a $ true\nb $ exit 77\nc $ exit 77\n[backend=rocm] d $ true\n[gpus=2] e $ true\n#f $ true\n"
    completed = project.run_list(list_text, "--devices=cpu")
    assert "Pass rate 16.6% (1 of 6), or 25.0% (1 of 4) without the suite's own skips" in completed.out
    for format_option in ("--junit", "--markdown", "--html"):
        assert "25.0% (1 of 4)" in run_command("report", project.latest, format_option, "-").out
    assert "25.0% (1 of 4)" in run_command("compare", project.latest, project.latest).out
