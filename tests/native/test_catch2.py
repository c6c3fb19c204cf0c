"""Catch2 binaries, case by case, with whichever version is installed."""

import ctypes.util

import pytest
from binaries import build_binary, get_column_by_case, install_binary

CPU_OPTIONS = ("--devices", "cpu")
SPECIAL_NAMES = ["gemm", "gemm*", "gemm* x", "*gemm", '~ "a\\b" <&>', "#1 -x", "exclude:gemm"]
SPECIAL_NAMES += ["a name so long that a listing of eighty columns has to wrap it, which must not change it at all"]
FAILURE_COUNT_CASES = [f"{count} bad elements" for count in (77, 127, 139)]
EXPECTED_OUTCOMES = {
    **dict.fromkeys(["add ok", "after", "twin", *SPECIAL_NAMES], "pass"),
    **dict.fromkeys(["add, wrong [f16]", "one section fails", "throws", "should fail and does not", "TWIN"], "fail"),
    **dict.fromkeys(FAILURE_COUNT_CASES, "fail"),
    **dict.fromkeys(["segv", "exit zero"], "crash"),
    "may fail": "xfail",
    "hang": "timeout",
    "fault": "gpu_fault",
}


@pytest.fixture
def project(project, tmp_path_factory):
    install_binary(
        project, build_binary(tmp_path_factory, "catch2_cases", "-lCatch2Main -lCatch2", "-lCatch2WithMain"), "build/c"
    )
    return project


@pytest.mark.parametrize("isolation", ["process", "auto"])
def test_every_case_gets_its_true_verdict_under_each_isolation(project, isolation):
    finished = project.run_list(
        "build/c\n[timeout=0.5] build/c::hang", *CPU_OPTIONS, "--isolation", isolation, env={"AWAIT_TRACER": "1"}
    )
    can_skip = b"--list-test-names-only" not in (project.path / "build/c").read_bytes()
    outcomes = {name: outcome for name, outcome in get_column_by_case(finished).items() if name[0] != "("}
    assert outcomes == EXPECTED_OUTCOMES | {"skips where it can": "skip" if can_skip else "pass"}
    messages = get_column_by_case(finished, "reason")
    assert messages["add, wrong [f16]"].endswith("catch2_cases.cc:27: a == 2 for: 1 == 2")
    assert messages["77 bad elements"].endswith("(and 76 more)")
    if can_skip:
        assert messages["skips where it can"] == "no fp8 on this arch"
    if isolation == "process":
        assert sorted(project.read_lines("ran")) == sorted(SPECIAL_NAMES)
    if ctypes.util.find_library("dw"):
        assert "catch2_cases.cc:38\n  #1 Catch::" in project.read_log("build/c::segv")


def test_tags_select_cases_and_hidden_case_runs_when_named(project):
    text = """
        [args='[half],[odd] --order lex -r junit'] build/c
        build/c::hidden
        build/c::renamed
        #build/c::gemm* x  # hangs
        """
    finished = project.run_list(text, *CPU_OPTIONS)
    assert get_column_by_case(finished) == dict.fromkeys([*SPECIAL_NAMES, "hidden"], "pass") | {
        "add, wrong [f16]": "fail",
        "gemm* x": "known_fault",
        "renamed": "error",
    }
    assert sorted(project.read_lines("ran")) == sorted({*SPECIAL_NAMES, "hidden"} - {"gemm* x"})
    labels = {test["name"]: test.get("labels") for test in project.read_records("plan")[0]["tests"]}
    assert labels["build/c::add, wrong [f16]"] == ["blas", "half"]
    assert labels[f"build/c::{SPECIAL_NAMES[-1]}"] == ["odd"]


def test_listener_assertion_that_fails_only_in_a_batch_fails_the_run(project):
    finished = project.run_list("[args='[pool] -s'] build/c\nbuild/c::keeps two", *CPU_OPTIONS, "-j1")
    assert finished.status == 1 and "the pool is full" in finished.rows["(fault 1)"]["reason"]
    assert list(finished.outcomes.values()) == ["pass", "pass", "error", "error"]


def test_failure_count_in_exit_status_is_not_read_as_skip_or_signal(project):
    project.write_file("wrapper", '#!/bin/sh\nbuild/c "$1"')
    lines = [
        f'"{program} {name}" $ {program} "{name}"'
        for program in ("build/c", "./wrapper")
        for name in [*FAILURE_COUNT_CASES, "segv"]
    ]
    finished = project.run_list(
        "\n".join([*lines, 'unseen $ build/c "77 bad elements" >log', "gone $ build/c gone"]), *CPU_OPTIONS
    )
    outcomes = list(finished.outcomes.values())
    assert outcomes[:-1] == ["fail", "fail", "fail", "crash"] * 2 + ["fail"]
    assert outcomes[-1] in ("error", "fail")  # version 3 exits 2 by itself


def test_each_case_of_a_batch_has_its_own_log_unless_output_bypasses_the_report(project):
    text = "[args='[logs]'] build/c"
    assert project.run_list(text, *CPU_OPTIONS, "-j1").status == 0
    first_log, second_log = project.read_log("build/c::prints <a>"), project.read_log("build/c::prints b")
    assert "output of a" in first_log and "output of b" not in first_log
    assert "output of b" in second_log and "output of a" not in second_log
    assert project.run_list(text, *CPU_OPTIONS, "-j1", env={"PRINTF": "1"}).status == 0
    assert "printf of b" in project.read_log("build/c::prints b")
