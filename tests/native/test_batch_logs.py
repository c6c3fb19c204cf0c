"""The log of each case of a googletest batch, and the attribution of what a case prints."""

import ctypes.util
import re
import signal
from collections import Counter

import pytest
from binaries import build_binary, get_column_by_case, install_binary
from project import wait_until

OPTIONS = ("--devices", "cpu", "-j1")
FAULT_MESSAGE = "CUDA error: an illegal memory access was encountered"
#: On a device whose kernel log cannot be read, a fault message fails a test that reports success.
UNMONITORED_OPTIONS = ("--backend", "cuda", "--devices", "0", "--health", "true", "--kernel-log", "absent", "-j1")


@pytest.fixture
def project(project, tmp_path_factory):
    install_binary(project, build_binary(tmp_path_factory, "googletest_cases", "-lgtest"), "build/g")
    return project


def find_printing_cases(project, case_name):
    return re.findall(r"output of (\w)", project.read_log(f"build/g::{case_name}"))


@pytest.mark.parametrize("color", ["yes", "no"])
def test_each_case_has_its_own_log_and_a_crash_reruns_only_the_crashed_case(project, color):
    text = f"[env.MODE=verbose args='--gtest_color={color} --gtest_filter=*Logs.*:Order.*'] build/g"
    finished = project.run_list(text, *OPTIONS, env={"AWAIT_TRACER": "1"})
    outcomes = get_column_by_case(finished)
    assert outcomes.pop("AfterLogs.A") == "crash" and list(outcomes.values()) == ["pass"] * 6
    for name in "ABCD":  # Logs.B prints more than the log of the whole batch keeps.
        assert find_printing_cases(project, f"Logs.{name}") == [name]
    assert "suite set-up" in project.read_log("build/g::Logs.A")
    durations = get_column_by_case(finished, "duration_s")
    assert float(durations["Logs.B"]) >= 0.05 and float(durations["Logs.B"]) > float(durations["Logs.D"])
    start_counts = Counter(start["test"] for start in project.read_records("start"))
    assert [start_counts[index] for index in range(5)] == [1, 1, 1, 1, 2]
    if ctypes.util.find_library("dw"):
        logs_with_stack = [path.name for path in project.latest.glob("logs/*") if "Stack of" in path.read_text()]
        assert sorted(name.partition("-")[2] for name in logs_with_stack) == [
            "batch.log",
            *["build_g_AfterLogs.A.log"] * 2,
        ]


@pytest.mark.parametrize(
    ("mode", "arguments", "options"),
    [
        ("fails", "", OPTIONS),
        ("passes", "", UNMONITORED_OPTIONS),
        ("forges", "", UNMONITORED_OPTIONS),
        ("passes", "--gtest_brief=1", UNMONITORED_OPTIONS),
    ],
)
def test_device_fault_is_attributed_to_the_case_that_printed_it(project, mode, arguments, options):
    finished = project.run_list(
        f"[env.MODE={mode} args='{arguments}'] build/g::Logs", *options, env={"FAULT": FAULT_MESSAGE}
    )
    assert get_column_by_case(finished) == {"Logs.A": "pass", "Logs.B": "pass", "Logs.C": "gpu_fault", "Logs.D": "pass"}
    assert project.read_lines("ran").count("D") > 1  # Its first run followed the fault.


def test_case_that_prints_a_false_boundary_gets_the_log_of_the_whole_batch(project):
    finished = project.run_list("[env.MODE=forges] build/g::Logs", *OPTIONS)
    assert finished.status == 0 and len(project.read_records("start")) == 4
    assert find_printing_cases(project, "Logs.A") == list("ABCD")


def test_failed_suite_tear_down_is_reported_when_the_batch_crashes_later(project):
    finished = project.run_list("[env.MODE=tear-down-then-crash args=--gtest_filter=*Logs.*] build/g", *OPTIONS)
    expected = {f"Logs.{name}": "error" for name in "ABCD"} | {"AfterLogs.A": "crash"}
    assert get_column_by_case(finished) == expected


def test_cpu_fallback_that_a_process_reports_once_fails_its_later_cases_too(project):
    project.write_file("list.txt", "[env.MODE=falls-back] build/g::Logs")
    finished = project.run_command("--list", "list.txt", *UNMONITORED_OPTIONS)
    assert list(get_column_by_case(finished, "cause").values()) == ["no_device"] * 4


def test_fault_outside_any_case_log_is_recorded_when_an_interrupted_batch_is_resumed(project):
    project.write_file("list.txt", "[args='--gtest_brief=1 --gtest_repeat=-1'] build/g::Logs")
    driver = project.start_command("--list", "list.txt", *UNMONITORED_OPTIONS, env={"FAULT": FAULT_MESSAGE})
    wait_until(lambda: any(FAULT_MESSAGE in path.read_text() for path in project.latest.glob("logs/*-batch.log")))
    driver.send_signal(signal.SIGINT)
    project.wait_for_command(driver)
    journal_path = project.latest.resolve() / "journal.jsonl"
    driver = project.start_command("--resume")
    try:
        wait_until(lambda: journal_path.read_text().count('"record":"start"') > 4)
    finally:
        driver.send_signal(signal.SIGINT)
        project.wait_for_command(driver)
    assert [fault["result"]["outcome"] for fault in project.read_records("fault")] == ["gpu_fault"]


@pytest.mark.parametrize(
    ("mode", "arguments"), [("warns-always", ""), ("warns-once", ""), ("warns-once", "--gtest_brief=1")]
)
def test_cpu_fallback_is_attributed_to_each_case_that_has_one(project, mode, arguments):
    message = "The operator 'aten::erf' is not currently supported and will fall back to run on the CPU."
    text = f"[env.MODE={mode} args='{arguments}'] build/g::Logs"
    finished = project.run_list(text, *OPTIONS, env={"FALLBACK": message})
    assert finished.status == 0
    assert list(get_column_by_case(finished, "cause").values()) == ["", "cpu_fallback", "", "cpu_fallback"]
