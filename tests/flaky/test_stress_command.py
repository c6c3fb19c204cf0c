import json
import re
import shlex
import signal
from itertools import pairwise

import pytest
from project import wait_until

from faultcage.policy.dispatcher import KERNEL_LOG_GRACE_SECONDS

EXAMPLE_OPTIONS = ("--list", "flaky", "--th", "embedded", "--devices", "cpu")


def run_stress(project, list_text, *arguments):
    project.write_file("list.txt", list_text)
    return project.run_command("stress", "--list", "list.txt", *arguments)


def test_shipped_seed_flake_gets_a_command_that_reproduces_it(project):
    completed = project.run_command("stress", "argmaxTies", "--until-failure", *EXAMPLE_OPTIONS)
    assert completed.status == 1 and "fixed by the seed" in completed.out
    assert not project.latest.exists()
    command = re.search(r"reproduce: (.*)", completed.out)[1]
    assert project.run_command(*shlex.split(command)[2:]).outcomes == {"argmaxTies": "fail"}


def test_failures_are_grouped_by_message_and_diagnosed_as_a_race(project):
    script = 'echo >> n; n=$(wc -l < n); case $((n % 4)) in 0) echo "off by $n"; exit 1;; 1) kill -SEGV $$;; esac'
    completed = run_stress(project, f"t $ {script}", "t", "--runs", 20, "-j1", "--json")
    (test,) = json.loads(completed.out)["tests"]
    assert (test["failures"], test["runs"], test["kind"]) == (10, 20, "race")
    assert [group["count"] for group in test["messages"]] == [5, 5]
    assert test["interval"][0] < 0.5 < test["interval"][1]


def test_failure_on_one_device_is_tied_to_it_even_with_one_job(project):
    completed = run_stress(
        project, 't $ [ "$CARD" != 1 ]', "t", "--runs", 30, "--devices", "0,1,2", "--pin", "CARD", "-j1"
    )
    assert "tied to device 1: 10 of 10 failed there, 0 of 20 elsewhere" in completed.out


def test_failure_that_needs_concurrent_runs_is_diagnosed_as_load(project):
    completed = run_stress(project, "t $ mkdir busy || exit 1; sleep 0.05; rmdir busy", "t", "--runs", 30, "-j2")
    assert "only under load" in completed.out


def test_only_named_known_faults_run_and_are_assessed(project):
    text = "#fixed $ true\n#broken $ false\n##hazard $ touch started\n#skips $ exit 77"
    completed = run_stress(project, text, "fixed", "broken", "skips", "--runs", 60)
    assert re.findall(r"uncommented\? (\w+)", completed.out) == ["Yes", "No"]
    assert "fixed: 0 of 60 failed; the rate is below 4.87%" in completed.out
    assert "skips: skipped" in completed.out and not (project.path / "started").exists()
    assert "Too few runs" in run_stress(project, text, "fixed", "--runs", 5).out
    assert run_stress(project, text, "skips").status == 1


def test_stress_stops_at_a_failure_or_a_time_limit(project):
    third = "t $ echo >> n; [ $(wc -l < n) != 3 ]"
    assert "1 of 3 failed" in run_stress(project, third, "t", "--until-failure", "--no-diagnosis", "-j1").out
    assert len(project.read_lines("n")) == 3
    completed = run_stress(project, "t $ sleep 0.05", "t", "--time", 0.3, "--json")
    assert completed.status == 0 and json.loads(completed.out)["runs"] > 0


def test_stress_stops_at_the_first_unresponsive_device(project):
    options = ("--devices", "0,1,2", "--pin", "CARD", "-j1", "--health", '[ ! -e "unresponsive$CARD" ]')
    completed = run_stress(project, 't $ touch "unresponsive$CARD"; exit 1', "t", *options)
    assert completed.status == 2 and "gpu_fault" in completed.out and "--recover" in completed.err
    assert len(list(project.path.glob("unresponsive*"))) == 1


def test_interrupted_stress_reports_and_resumes(project):
    project.write_file("list.txt", "t $ echo >> n; [ $(wc -l < n) != 5 ] || sleep 60")
    process = project.start_command("stress", "t", "--list", "list.txt", "--runs", 8, "-j1")
    wait_until(lambda: len(project.read_lines("n")) == 5)
    process.send_signal(signal.SIGINT)
    completed = project.wait_for_command(process)
    assert completed.status == 130 and "0 of 4 failed" in completed.out
    assert "0 of 8 failed" in project.run_command("stress", "--resume").out
    assert len(project.read_lines("n")) == 9


def test_resume_is_rejected_after_the_test_has_changed(project):
    project.write_file("check.sh", "exit 1")
    assert run_stress(project, "t $ sh check.sh", "t", "--runs=1", "--no-diagnosis").status == 1
    project.write_file("check.sh", "exit 0")
    resumed = project.run_command("stress", "--resume", "--runs=2")
    assert resumed.status == 2 and "check.sh changed" in resumed.err


def test_python_tests_share_a_worker_only_if_the_user_asks(project):
    project.write_file(
        "unit.py",
        """
        import unittest
        CALLS = []
        class T(unittest.TestCase):
            def test_a(self): CALLS.append("a")
            def test_b(self):
                CALLS.append("b")
                self.assertEqual(CALLS, ["b"])
        """,
    )
    arguments = ("unit.py", "unit.py::T::test_b", "--runs=3", "--seed=1", "-j1")
    assert "0 of 3 failed" in run_stress(project, *arguments, "--isolation=auto").out
    assert "0 of 3 failed" in run_stress(project, *arguments, "--in-order").out
    assert "3 of 3 failed" in run_stress(project, *arguments, "--in-order", "--isolation=auto").out


def test_host_loss_is_a_failure_after_resuming(project):
    project.write_file("list.txt", "#t $ echo >> n; [ $(wc -l < n) != 2 ] || sleep 60")
    process = project.start_command("stress", "t", "--list", "list.txt", "--runs", 4, "-j1")
    wait_until(lambda: len(project.read_lines("n")) == 2)
    project.simulate_reboot(process)
    completed = project.run_command("stress", "--resume", "--no-diagnosis")
    assert completed.status == 1 and "1 of 4 failed" in completed.out and "the machine went down" in completed.out


def test_host_loss_counts_once_when_the_test_has_already_failed(project):
    project.write_file("list.txt", "t $ echo >> n; case $(wc -l < n) in 1) exit 1;; 2) sleep 60;; esac")
    process = project.start_command("stress", "t", "--list=list.txt", "--runs=4", "-j1")
    wait_until(lambda: len(project.read_lines("n")) == 2)
    project.simulate_reboot(process)
    for _ in range(2):
        resumed = project.run_command("stress", "--resume", "--no-diagnosis")
        assert "2 of 4 failed" in resumed.out and "1 x crash: the machine went down" in resumed.out


@pytest.mark.parametrize(
    ("test_names", "expected_text"), [(["a"], "a: 1 of 2 failed"), (["a", "b"], "the machine went down while a, b ran")]
)
def test_host_loss_fails_a_resumed_stress_when_several_runs_were_in_progress(project, test_names, expected_text):
    command = "echo >> n; [ -e rebooted ] || sleep 60"
    project.write_file("list.txt", f"a $ {command}\nb $ {command}")
    process = project.start_command("stress", *test_names, "--list=list.txt", "--runs=2", "-j2", "--devices=cpu")
    wait_until(lambda: len(project.read_lines("n")) == 2)
    project.simulate_reboot(process)
    project.write_file("rebooted", "")
    resumed = project.run_command("stress", "--resume", "--no-diagnosis")
    assert resumed.status == 1 and expected_text in resumed.out


def test_stress_inherits_options_of_the_newest_run_with_the_test_unless_overridden(project):
    project.run_list(
        "t $ printenv WRAPPED && exit 1; true\nother $ true",
        "--wrap=env WRAPPED=1",
        "--timeout=7",
        "--devices=0",
        "--pin=CARD",
    )
    project.run_command("--list=list.txt", "other")
    arguments = ("stress", "t", "--list=list.txt", "--runs=1", "--no-diagnosis")
    inherited = project.run_command(*arguments)
    assert inherited.status == 1
    assert all(option in inherited.err for option in ("--timeout 7", "--wrap 'env WRAPPED=1'", "--pin CARD"))
    assert project.run_command(*arguments, "--wrap=", "--devices=cpu").status == 0


def test_crash_of_an_earlier_test_fails_a_stress_in_order(project):
    completed = run_stress(project, "a $ kill -SEGV $$\nt $ true", "t", "--in-order", "--runs=1")
    assert (
        completed.status == 1
        and "0 of 1 failed" in completed.out
        and "the earlier test a ended as crash" in completed.out
    )


def test_diagnosis_waits_for_late_kernel_lines_once_for_all_its_repeats(project):
    project.write_file("kern.log", "")
    completed = run_stress(project, "t $ false", "t", "--runs=2", "--devices=0", "--kernel-log=kern.log")
    assert "failed every time, whatever the seed (13 further runs)" in completed.out
    (journal,) = project.path.glob("results/*/journal.jsonl")
    starts = [
        record["time"] for record in map(json.loads, journal.read_text().splitlines()) if record["record"] == "start"
    ]
    assert sum(later - earlier > KERNEL_LOG_GRACE_SECONDS for earlier, later in pairwise(starts)) < 6


def test_invalid_arguments_are_rejected(project):
    for arguments in (["typo"], [], ["t", "--confidence", "5"], ["t", "--time", "soon"], ["t", "--resume"]):
        assert run_stress(project, "t $ true", *arguments).status == 2
    assert not list(project.path.glob("results/*"))


XID = "NVRM: Xid (PCI:0000:3b:00): 31, pid=$$, name=t, Ch 00000008, MMU Fault: ENGINE GRAPHICS"


@pytest.mark.parametrize("faulting_run", [2, 4])
@pytest.mark.parametrize("fault_command", ["touch unhealthy", f'echo "{XID}" >>pending'])
def test_passing_run_is_a_failure_if_a_fault_is_attributed_to_it_later(project, fault_command, faulting_run):
    project.write_file("kern.log", "")
    # The next run, or the last probe, writes the kernel line, so that it always arrives late.
    late = "[ ! -e pending ] || { cat pending >>kern.log; rm pending; }"
    script = f"{late}; echo >>n; [ ! -e unhealthy ] && if [ $(wc -l <n) = {faulting_run} ]; then {fault_command}; fi"
    device = ("--devices=0", "--kernel-log=kern.log", f"--health={late}; [ ! -e unhealthy ]", "--recover=rm unhealthy")
    first = run_stress(project, f"t $ {script}", "t", "--runs=4", "--no-diagnosis", "--json", *device)
    for completed in (first, project.run_command("stress", "--resume", "--no-diagnosis", "--json")):
        (test,) = json.loads(completed.out)["tests"]
        assert (completed.status, test["failures"], test["runs"]) == (1, 1, 4)


def test_fault_that_no_isolated_rerun_repeats_fails_the_stress(project):
    project.write_file("kern.log", "")
    fault = f'echo "{XID.replace("pid=$$, name=t, ", "")}" >>kern.log'
    barrier = "echo >>n; until [ $(wc -l <n) -ge 2 ]; do sleep 0.01; done"
    script = f"{barrier}; mkdir once && {fault}; until [ -s kern.log ]; do sleep 0.01; done"
    device = ("--devices=0", "--per-device=2", "--kernel-log=kern.log", "--health=true")
    completed = run_stress(project, f"t $ {script}", "t", "--runs=4", "--timeout=20", *device)
    assert completed.status == 1 and "A fault is attributed to no run" in completed.out


def test_investigation_is_not_the_latest_run(project):
    assert run_stress(project, "t $ true", "t", "--runs=1").status == 0
    (run_directory,) = (project.path / "results").iterdir()
    assert [project.run_command("report", *name).status for name in ([], ["latest"], [run_directory.name])] == [2, 2, 0]
