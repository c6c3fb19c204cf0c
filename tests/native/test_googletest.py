"""googletest binaries, case by case."""

import ctypes.util
import signal
import subprocess

import pytest
from binaries import build_binary, get_column_by_case, install_binary
from project import wait_until

from faultcage.adapters.interface import RunContext
from faultcage.adapters.registry import AdapterCache
from faultcage.results.journal import read_run

CPU_OPTIONS = ("--devices", "cpu")
SPECIAL_NAMES = ["a-b", "a_b", "a*", "ab", "a::b", "a, [b]"]
PASSING_CASES = (
    "Gemm.Ok Gemm.ClaimsToFail Bad.After quick/P.Size/0 quick/P.Size/1 Ty/0.Axpy Ty/1.Axpy FooDeathTest.Dies "
    "FooDeathTest.DiesAfresh Leaky.Frees Slow.A Slow.B Slow.C Order.Pollutes Order.Affected Seed.Even "
    "Once.A Once.B Once.C Logs.A Logs.B Logs.C Logs.D AfterLogs.A"
)
EXPECTED_OUTCOMES = {
    **dict.fromkeys([*PASSING_CASES.split(), *(f"Odd.{name}" for name in SPECIAL_NAMES)], "pass"),
    **dict.fromkeys(["Gemm.WrongF16", "Gemm.Throws", "quick/P.Size/2"], "fail"),
    **dict.fromkeys(["Gemm.Skipped", "Gemm.DISABLED_Old"], "skip"),
    **dict.fromkeys(["Bad.Segv", "Bad.SegvInThread", "Bad.ExitZero"], "crash"),
    **dict.fromkeys(["NoDev.A", "Leaky.Leaks"], "error"),
    "Bad.Hang": "timeout",
    "Bad.Fault": "gpu_fault",
}


@pytest.fixture
def project(project, tmp_path_factory):
    install_binary(project, build_binary(tmp_path_factory, "googletest_cases", "-lgtest"), "build/g")
    return project


@pytest.mark.parametrize("isolation", ["process", "auto"])
def test_every_case_gets_its_true_verdict_under_each_isolation(project, isolation):
    finished = project.run_list(
        "build/g\n[timeout=0.5] build/g::Bad.Hang", *CPU_OPTIONS, "--isolation", isolation, env={"AWAIT_TRACER": "1"}
    )
    assert {
        name: outcome for name, outcome in get_column_by_case(finished).items() if name[0] != "("
    } == EXPECTED_OUTCOMES
    messages = get_column_by_case(finished, "reason")
    assert "googletest_cases.cc:22: The difference between" in messages["Gemm.WrongF16"]
    assert "max abs err" in messages["Gemm.WrongF16"]
    assert messages["Gemm.Skipped"] == "no fp8 on this arch"
    assert "device init failed" in messages["NoDev.A"]
    if isolation == "process":
        # A batch that crashes writes no XML report.
        assert get_column_by_case(finished, "properties")["Gemm.Ok"] == '{"ulps": "3"}'
        assert sorted(project.read_lines("ran")) == sorted(["Ok", "Segv", *SPECIAL_NAMES])
    if ctypes.util.find_library("dw"):
        for name in ("Segv", "SegvInThread"):
            assert "#0 write_through_null() at " in project.read_log(f"build/g::Bad.{name}")
        assert "Bad_Hang_Test::TestBody()" in project.read_log("build/g::Bad.Hang")


def test_case_does_not_pass_when_its_program_fails_outside_the_case(project):
    modes = ["skip-all", "fail-all", "status", "dies-at-start", "ignores-argv"]
    lines = [f"[name={mode} env.MODE={mode}] build/g::Gemm.Ok" for mode in modes]
    lines += [f"[name=zero-{n} env.MODE=always-zero] build/g::{c}" for n, c in enumerate(["Gemm.Throws", "NoDev.A"])]
    finished = project.run_list("\n".join([*lines, "build/g::Gemm.Okay"]), *CPU_OPTIONS)
    assert finished.outcomes == {
        "skip-all": "skip",
        "fail-all": "error",
        "status": "crash",
        "dies-at-start/build/g": "crash",
        "ignores-argv/build/g": "error",
        "zero-0": "fail",
        "zero-1": "error",
        "build/g::Gemm.Okay": "error",
    }
    assert "did you mean Gemm.Ok" in finished.rows["build/g::Gemm.Okay"]["reason"]
    assert project.read_lines("ran") == ["Ok"]  # under `status`; listing under `ignores-argv` ran nothing


def test_known_faults_apply_to_binaries_selected_by_glob_and_filter(project):
    for name in ("a_test", "b_test", "hazard_test"):
        install_binary(project, project.path / "build/g", f"build/{name}")
    text = """
        [args='--gtest_filter=Gemm.Ok:*DISABLED*:Bad.Segv:Ty* --gtest_also_run_disabled_tests'] build/*_test
        ##build/hazard_test
        #build/*_test::Bad.Segv crashes on every card
        # build/b_test::Ty
        """
    finished = project.run_list(text, *CPU_OPTIONS)
    shared_outcomes = {"Gemm.Ok": "pass", "Gemm.DISABLED_Old": "fail", "Bad.Segv": "known_fault"}
    expected = {f"build/{file}_test::{case}": outcome for file in "ab" for case, outcome in shared_outcomes.items()}
    for file, outcome in (("a", "pass"), ("b", "known_fault")):
        expected |= {f"build/{file}_test::Ty/{number}.Axpy": outcome for number in (0, 1)}
    assert {name: outcome for name, outcome in finished.outcomes.items() if "hazard" not in name} == expected
    assert finished.outcomes["build/hazard_test"] == "known_fault"
    assert project.read_lines("ran") == ["Ok", "Ok"]


def test_program_of_unknown_framework_is_rejected_without_being_started(project):
    project.write_file("build/tool", "#!/bin/sh\ntouch started")
    for entry in ("build/tool", "build/*"):
        finished = project.run_list(entry)
        assert finished.status == 2 and "write: tool $ ./build/tool" in finished.err
    assert not (project.path / "started").exists()


def test_batch_applies_timeout_per_case_and_splits_long_filters(project):
    text = "[env.MODE=slow timeout=1] build/g::Slow\n[env.MODE=many] build/g::Many"
    finished = project.run_list(text, *CPU_OPTIONS, "-j1")
    assert finished.status == 0 and len(finished.rows) == len(set(project.read_lines("ran"))) + 3 == 603
    assert len({finish["pid"] for finish in project.read_records("finish")}) < 10


def test_abnormal_batch_exit_fails_the_run(project):
    modes = {"skip-all": "skip", "fail-all": "error", "status": "crash", "exits-early": "crash"}
    lines = [f"[name={mode} env.MODE={mode}] build/g::Slow" for mode in modes]
    finished = project.run_list("\n".join([*lines, "[env.MODE=once] build/g::Once"]), *CPU_OPTIONS, "-j1")
    expected = {f"{mode}/build/g::Slow.{case}": outcome for mode, outcome in modes.items() for case in "ABC"}
    assert finished.outcomes == expected | {
        "build/g::Once.A": "pass",
        "build/g::Once.B": "flaky",
        "build/g::Once.C": "pass",
        "(fault 1)": "crash",
    }
    assert "Once.B" in finished.rows["(fault 1)"]["reason"]


def test_tear_down_that_fails_only_in_a_batch_fails_the_run(project):
    finished = project.run_list("[env.MODE=pool-limit] build/g::Slow\nbuild/g::Leaky", *CPU_OPTIONS, "-j1")
    *cases, fault = finished.rows.values()
    assert [row["outcome"] for row in cases] == ["pass"] * 4 + ["error"]  # Leaky.Leaks needs no second row
    assert (finished.status, fault["outcome"]) == (1, "error")
    assert "the pool is full" in fault["reason"] and "Slow.B" in fault["reason"]


def test_failed_case_does_not_hide_other_faults_of_its_batch(project):
    lines = [
        f"[name={mode} env.MODE={mode} args=--gtest_repeat={rounds}] build/g::Once"
        for mode, rounds in {"faults-once": 1, "fails-once": 2, "races": 1, "leaks": 1}.items()
    ]
    finished = project.run_list("\n".join(lines), *CPU_OPTIONS, "-j1")
    assert {
        name.replace("/build/g::Once", ""): outcome for name, outcome in finished.outcomes.items() if outcome != "pass"
    } == {
        "fails-once.A": "flaky",
        "fails-once.C": "fail",
        "races.B": "fail",
        "races.C": "crash",
        "leaks.B": "fail",
        "leaks.C": "crash",
        "(fault 1)": "gpu_fault",
    }


def test_failures_are_kept_when_their_batch_exits_abnormally(project):
    lines = [f"[name={mode} env.MODE={mode}] build/g::Once" for mode in ("batch-status", "batch-crash", "own-status")]
    finished = project.run_list("\n".join(lines), *CPU_OPTIONS, "-j1")
    outcomes = {name.replace("/build/g::Once", ""): outcome for name, outcome in finished.outcomes.items()}
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "pass"} == {
        "batch-status.A": "flaky",
        "batch-crash.A": "flaky",
        "batch-crash.C": "crash",
        "own-status.B": "fail",
        "(fault 1)": "crash",
    }
    assert "status 66" in finished.rows["(fault 1)"]["reason"]
    assert "is_batch()" in finished.rows["batch-crash/build/g::Once.A"]["reason"]


def test_inherited_filter_makes_a_shell_entry_partial_and_fails_compare(project):
    project.write_file("baseline.csv", "test,outcome\ng,fail\n")
    finished = project.run_list("g $ build/g", *CPU_OPTIONS, env={"GTEST_FILTER": "Gemm.Ok"})
    assert finished.outcomes == {"g": "pass"} and "partial run (GTEST_FILTER)" in finished.out
    comparison = project.run_command("compare", "baseline.csv", "latest")
    assert comparison.status == 2 and "GTEST_FILTER" in comparison.err
    assert project.run_command("compare", "baseline.csv", "latest", "--partial").status == 0


def test_order_bisection_and_stress_work_on_binaries(project):
    project.write_file(
        "list.txt", "[env.MODE=pollute args=--gtest_filter=Slow*:Order*] build/g\n[env.MODE=seed] build/g::Seed"
    )
    finished = project.run_command("--list", "list.txt", *CPU_OPTIONS, "-j1", "--seed", "2")
    assert finished.outcomes["build/g::Order.Affected"] != "pass"
    assert "build/g::Order.Pollutes" in project.run_command("bisect", "order", "build/g::Order.Affected").out
    stress = project.run_command(
        "stress", "build/g::Seed.Even", "--list", "list.txt", *CPU_OPTIONS, "--runs", "30", "--json"
    )
    assert '"kind": "seed"' in stress.out


def test_commit_bisection_runs_binary_that_exists_only_after_the_build(project):
    (project.path / "build").rename(project.path / "prebuilt")
    git = "git -c user.name=t -c user.email=t@example.org"
    commits = "; ".join(
        f"touch {file}; git add {file}; {git} commit -qm change-{number}"
        for number, file in enumerate(["list.txt", "a", "broken", "b"])
    )
    project.write_file("list.txt", "build/g")
    subprocess.run(f"git init -q; {commits}", shell=True, cwd=project.path, check=True)
    build = f"mkdir -p build && cp {project.path}/prebuilt/g build/g"
    arguments = (
        "build/g::Gemm.Ok",
        "--list",
        "list.txt",
        "--good",
        "HEAD~3",
        "--bad",
        "HEAD",
        "--build",
        build,
        *CPU_OPTIONS,
    )
    finished = project.run_command("bisect", "commits", *arguments)
    assert finished.status == 0 and "change-2" in finished.out, finished.out + finished.err


def test_shell_test_does_not_pass_when_its_case_did_not_finish(project):
    names = {"renamed": "Gemm.Gone", "midway": "Bad.ExitZero", "set-up": "NoDev.A", "fine": "Gemm.Ok"}
    finished = project.run_list(
        "\n".join(f"{name} $ build/g --gtest_filter={case}" for name, case in names.items()), *CPU_OPTIONS
    )
    assert finished.outcomes == {"renamed": "error", "midway": "crash", "set-up": "fail", "fine": "pass"}


def test_seed_reaches_the_case_and_its_standalone_command(project):
    finished = project.run_list(
        "[env.MODE=seed]\n[name=a seed=2] build/g::Seed\n[name=b seed=3] build/g::Seed", *CPU_OPTIONS
    )
    assert list(finished.outcomes.values()) == ["pass", "fail"]
    run = read_run(project.latest.resolve())
    commands = [
        AdapterCache(RunContext(run.header.settings, project.path, "cpu"))[t.kind].build_standalone_launch(t)
        for t in run.tests
    ]
    assert [subprocess.run(c.argv, cwd=c.cwd, env=dict(c.env)).returncode for c in commands] == [0, 1]
    assert commands[0].argv[1:] == ("--gtest_filter=Seed.Even",)


def test_interrupted_batch_leaves_no_process_and_needs_its_binary_to_resume(project):
    project.write_file("list.txt", "[args=--gtest_filter=Gemm.Ok:Bad.Hang:Slow.* timeout=3] build/g")
    driver = project.start_command("--list", "list.txt", *CPU_OPTIONS, "-j1")
    wait_until(lambda: project.read_lines("ran"))
    driver.send_signal(signal.SIGINT)
    assert project.wait_for_command(driver).status != 0 and not project.find_processes()
    (project.path / "build/g").unlink()
    rejected = project.run_command("--resume")
    assert rejected.status == 2 and "build/g changed" in rejected.err


def test_commented_directory_disables_the_binaries_under_it(project):
    install_binary(project, project.path / "build/g", "mixed/g_test")
    project.write_file("mixed/test_a.py", "def test_a(): pass")
    finished = project.run_list(
        "[env.MODE=dies-at-start]\nbuild/g\nmixed/*_test\n##build/\n##mixed/\nfine $ true", *CPU_OPTIONS
    )
    assert finished.status == 0 and {"build/g", "mixed/g_test"} < finished.outcomes.keys()
