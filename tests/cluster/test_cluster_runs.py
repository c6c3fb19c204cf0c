"""Runs on a cluster in which no node is lost."""

import re
import signal
import sys

import pytest
from fake_cluster import CLUSTER_OPTIONS, configure_cluster, define_node, find_processes
from project import wait_until

from faultcage.cluster.relay_client import RelayClient
from faultcage.devices.detection import find_accelerator_evidence
from faultcage.util.errors import SetupError

UNIT_TESTS = """
    import os, unittest

    class T(unittest.TestCase):
        def setUp(self): print("output of", self._testMethodName, "in", os.getpid(), flush=True)
        def test_a(self): pass
        def test_b(self): os.abort()
        def test_c(self): pass
        def test_d(self): pass
        def test_e(self): pass
"""
LEAKING_TESTS = """
    import unittest
    STATE = []

    class T(unittest.TestCase):
        def test_a_polluter(self): STATE.append("leaked state")
        def test_b_target(self): self.assertEqual(STATE, [])
        def test_c(self): pass
"""


def test_entry_options_apply_across_nodes(project):
    configure_cluster(project, small=define_node("0"), big=define_node("4,5"), head=define_node(resources={"CPU": 8}))
    # Each of the three waits for the other two, so all the devices must be in use at once.
    project.write_file("barrier.sh", "#!/bin/bash\necho >>met; until [ $(wc -l <met) = 3 ]; do sleep 0.02; done")
    locked = "mkdir held && sleep 0.1 && rmdir held"
    run = project.run_list(
        f"""
        #known $ echo known >>order
        m1 $ ./barrier.sh; echo $NODE $SLOTS
        m2 $ ./barrier.sh; echo $NODE $SLOTS
        m3 $ ./barrier.sh; echo $NODE $SLOTS
        [gpus=2] pair $ echo $NODE $SLOTS
        [gpus=3] trio $ false
        [lock=x] l1 $ {locked}
        [lock=x] l2 $ {locked}
        second_try $ test -e tried || {{ touch tried; false; }}
        slow $ sleep 0.5; echo slow >>order
        journalled $ grep -q '"start".*-journalled.log' results/latest/journal.jsonl
        """,
        *CLUSTER_OPTIONS,
        "--retries=1",
        "--known-faults",
        "--timeout=60",
    )
    assert run.outcomes == dict.fromkeys(run.rows, "pass") | {"trio": "skip", "second_try": "flaky"}
    assert (run.status, len(run.rows), project.read_lines("order")) == (0, 11, ["slow", "known"])
    locations = {name: f"{run.rows[name]['host']} {run.rows[name]['device']}\n" for name in ("m1", "m2", "m3", "pair")}
    assert sorted(locations.values()) == ["big 4\n", "big 4,5\n", "big 5\n", "small 0\n"]
    assert locations == {name: project.read_log(name) for name in locations}
    assert "on 2 nodes" in run.out
    assert not project.find_processes() and not list((project.path / ".tmp").iterdir())


def test_failure_group_from_a_local_run_is_expected_on_a_node(project):
    # The id depends on a line that only the log holds.
    command = "echo error: {}; echo; echo 1 of 3 failed; false"
    group_id = project.run_list(f"same $ {command.format('bad layout')}").rows["same"]["group"]
    configure_cluster(project, a=define_node())
    text = f"[xfail={group_id}]\nsame $ {command.format('bad layout')}\nother $ {command.format('bad stride')}"
    assert project.run_list(text, *CLUSTER_OPTIONS).outcomes == {"same": "xfail", "other": "fail"}


def test_crashed_python_worker_is_replaced_and_each_test_keeps_its_log(project):
    configure_cluster(project, a=define_node())
    project.write_file("unit.py", UNIT_TESTS)
    run = project.run_list("unit.py", *CLUSTER_OPTIONS, f"--python={sys.executable}")
    assert list(run.outcomes.values()) == ["pass", "crash", "pass", "pass", "pass"]
    pids = {}
    for name in run.rows:
        ((letter, pids[letter]),) = re.findall(r"output of test_(\w) in (\d+)", project.read_log(name))
        assert name.endswith(f"test_{letter}")
    assert pids["a"] != pids["c"] == pids["d"] == pids["e"]
    assert not project.find_processes()


def test_state_leaked_in_a_worker_on_a_node_is_reported_as_order_dependent(project):
    configure_cluster(project, a=define_node())
    project.write_file("unit.py", LEAKING_TESTS)
    run = project.run_list("unit.py", *CLUSTER_OPTIONS, f"--python={sys.executable}")
    assert list(run.outcomes.values()) == ["pass", "flaky", "pass"]
    assert run.rows["unit.py::T::test_b_target"]["cause"] == "order_dependent"
    assert "leaked state" in project.read_log("unit.py::T::test_b_target")


def test_tests_move_to_another_node_when_devices_are_retired(project):
    configure_cluster(project, a=define_node("0,1"), b=define_node("0"))
    tests = "[gpus=2] faulting $ touch unhealthy-$NODE; kill -SEGV $$\n[gpus=2] pair $ true\n"
    tests += "[gpus=2] pair2 $ true\n" + "".join(f"t{n} $ sleep 0.1\n" for n in range(3))
    run = project.run_list(
        tests, *CLUSTER_OPTIONS, "--per-device=2", "-j1", "--health=echo probed $NODE; test ! -e unhealthy-$NODE"
    )
    assert list(run.outcomes.values()) == ["gpu_fault", "not_run", "not_run", "pass", "pass", "pass"]
    assert {run.rows[f"t{n}"]["host"] for n in range(3)} == {"b"}
    assert "Device 1 of a was retired" in run.out
    assert {log.read_text()[:8] for log in project.latest.glob("logs/*probe*")} == {"probed a", "probed b"}


def test_fault_in_the_kernel_log_of_a_node_reaches_the_coordinator(project):
    configure_cluster(project, a=define_node())
    project.write_file("kern.log", "")
    line = "NVRM: Xid (PCI:0000:3b:00): 31, pid=$$, name=t, Ch 00000008, MMU Fault: ENGINE GRAPHICS"
    run = project.run_list(f'fine $ true\nsilent $ echo "{line}" >>kern.log', *CLUSTER_OPTIONS, "--kernel-log=kern.log")
    assert (run.outcomes, run.rows["silent"]["cause"]) == ({"fine": "pass", "silent": "gpu_fault"}, "memory_fault")
    assert {fault["host"] for fault in project.read_records("fault")} == {"a"}


def test_fault_message_on_a_node_is_kept_after_an_interruption(project):
    configure_cluster(project, only=define_node("0"))
    fault = "echo an illegal memory access was encountered; sleep 100"
    project.write_file("list.txt", f"a $ if mkdir once; then {fault}; fi")
    driver = project.start_command("--list=list.txt", *CLUSTER_OPTIONS, "--kernel-log=.")
    wait_until(lambda: any("illegal" in log.read_text() for log in project.latest.glob("logs/*-a.log")))
    driver.send_signal(signal.SIGINT)
    project.wait_for_command(driver)
    assert project.run_command("--resume").outcomes == {"a": "gpu_fault"}


def test_dry_run_starts_no_test(project):
    configure_cluster(project, a=define_node("0,1"))
    run = project.run_list("[gpus=2] pair $ touch ran\n[gpus=3] trio $ touch ran", *CLUSTER_OPTIONS, "--dry-run")
    assert [line.split()[:2] for line in run.out.splitlines()[1:3]] == [["run", "pair"], ["skip", "trio"]]
    assert run.status == 0 and not (project.path / "ran").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_stopped_driver_leaves_no_process_and_can_resume(project, signal_number):
    configure_cluster(project, a=define_node(), b=define_node())
    blocking_command = "test -e go || { setsid sleep 600 & echo said; echo >>ready; sleep 600; }"
    project.write_file("list.txt", f"first $ echo >>first\nx $ {blocking_command}\ny $ {blocking_command}\nlast $ true")
    driver = project.start_command("--list=list.txt", *CLUSTER_OPTIONS)
    wait_until(lambda: len(project.read_lines("ready")) == 2)
    driver.send_signal(signal_number)
    run = project.wait_for_command(driver)
    if signal_number == signal.SIGINT:
        assert (run.status, list(run.outcomes.values())) == (130, ["pass", "not_run", "not_run", "not_run"])
        assert [log.read_text() for log in project.latest.glob("logs/*-[xy].log")] == ["said\n"] * 2
        assert not find_processes(project, "sleep")
    wait_until(lambda: not project.find_processes())
    project.write_file("go", "")
    run = project.run_command("--resume")
    assert (run.status, len(project.read_lines("first"))) == (0, 1)
    assert {(row["outcome"], row["attempts"]) for row in run.rows.values()} == {("pass", "1")}


def test_run_is_rejected_unless_all_nodes_have_the_same_th(project):
    th = project.write_file("bin/th", "#!/bin/sh\nexit 1")
    empty_path = str(project.path / "nothing")
    cpus = {"CPU": 1}
    configure_cluster(
        project, a=define_node(resources=cpus, PATH=str(th.parent)), b=define_node(resources=cpus, PATH=empty_path)
    )
    run = project.run_list("tan2", "--cluster=auto")
    assert run.status == 2 and "Node b: list.txt:1: tan2 is read as a Torch7 test, and there is no th" in run.err
    run = project.run_command("--list=all", "--cluster=auto", "--devices=cpu")
    assert run.status == 2 and f"differ in their th: {th} on a; embedded on b" in run.err
    assert not (project.path / "results").exists()


@pytest.mark.skipif(bool(find_accelerator_evidence()), reason="this machine has an accelerator")
def test_node_with_a_missing_gpu_does_not_fall_back_to_the_cpu(project):
    configure_cluster(project, a=define_node(PATH=str(project.path / "nothing")))
    run = project.run_command("--list=all", "--cluster=auto")
    assert run.status == 2 and "Node a: Ray counts accelerators there, and none was found" in run.err


def test_run_is_rejected_if_nodes_have_different_backends(project):
    # On b alone, every Python process sees an AMD GPU.
    fake = "from faultcage.devices.vendors import amd; amd.AmdVendor.detect_devices = lambda self: [amd.Gpu('x')]"
    configure_cluster(
        project, a=define_node(), b=define_node(PYTHONPATH=str(project.write_file("amd/sitecustomize.py", fake).parent))
    )
    run = project.run_list("t $ touch ran", "--cluster=auto")
    assert run.status == 2 and "differ in their backend" in run.err and "rocm on b" in run.err
    assert not (project.path / "ran").exists()


def test_node_is_not_used_if_other_jobs_have_its_gpus(project):
    configure_cluster(project, a=define_node(free_resources={"GPU": 0.5}), b=define_node())
    run = project.run_list("s $ true\nt $ true", *CLUSTER_OPTIONS)
    assert (run.status, {row["host"] for row in run.rows.values()}) == (0, {"b"})
    assert "Node a: Ray has given 1 of its 1 GPUs to other jobs." in run.out


def test_missing_ray_is_reported_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SetupError, match=r"not installed.*\.\[cluster\]"):
        RelayClient("auto", cpu_only=False)


@pytest.mark.parametrize("has_affected_test", [False, True])
def test_fault_is_attributed_to_a_passing_test_that_leaves_its_device_unhealthy(project, has_affected_test):
    configure_cluster(project, a=define_node(), b=define_node())
    entries = ["faulting $ touch unhealthy-$NODE"]
    if has_affected_test:
        # `busy` occupies one node, so `affected` first runs after the faulting test. For its rerun, that node is free.
        entries.insert(0, "busy $ until [ -e seen ]; do sleep 0.02; done")
        entries.append("affected $ touch seen; [ ! -e unhealthy-$NODE ]")
    health = ("--health=[ ! -e unhealthy-$NODE ]", "--recover=rm unhealthy-$NODE")
    run = project.run_list("\n".join(entries), *CLUSTER_OPTIONS, *health, "--timeout=60")
    assert (run.status, run.outcomes) == (1, dict.fromkeys(run.rows, "pass") | {"faulting": "gpu_fault"})
