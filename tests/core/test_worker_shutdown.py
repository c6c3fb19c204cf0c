"""A run is not green until the tear-down and the shutdown that follow each test have been observed."""

import signal

import pytest
from project import wait_until

HEADER = """
import atexit, os, sys, time, types, pytest

def record(name):
    with open(name, "a") as file:
        print(name, file=file)
"""
INTERRUPTED_SUITE = """
@pytest.fixture(scope="session")
def pool():
    yield
    assert not os.environ["LEAKS"], "the pool leaks"

def test_a(pool): record("a")
def test_b(): pass
def test_c():
    if not os.path.exists("started"):
        record("started")
        time.sleep(600)
    assert not os.environ["FAILS"]
"""


@pytest.mark.parametrize(
    ("stop_signal", "leaks", "fails", "expected_outcomes"),
    [
        (signal.SIGINT, "1", "", ["error", "pass", "pass"]),
        (signal.SIGKILL, "", "", ["pass", "pass", "pass"]),
        (signal.SIGTERM, "", "1", ["pass", "pass", "fail"]),
    ],
)
def test_resumed_run_repeats_teardown_of_interrupted_worker(project, stop_signal, leaks, fails, expected_outcomes):
    project.write_file("test_ops.py", HEADER + INTERRUPTED_SUITE)
    project.env |= {"LEAKS": leaks, "FAILS": fails}
    process = project.start_command("test_ops.py", "-j1")
    wait_until(lambda: project.read_lines("started"))
    process.send_signal(stop_signal)
    project.wait_for_command(process)
    run = project.run_command("--resume")
    assert list(run.outcomes.values()) == expected_outcomes
    assert run.status == int(bool(leaks or fails))
    if fails:
        assert project.read_lines("a") == ["a"]


def test_slow_shutdown_does_not_count_towards_timeout_of_last_test(project):
    source = """
def test_a(): atexit.register(time.sleep, 3)
def test_b(): pass
"""
    project.write_file("test_ops.py", HEADER + source)
    run = project.run_list("test_ops.py\n[timeout=2] test_ops.py::test_b", "-j1")
    assert (run.status, list(run.outcomes.values())) == (0, ["pass", "pass"])


def test_failed_synchronization_fails_the_run_though_it_does_not_repeat(project):
    source = """
def raise_device_error():
    del sys.modules["paddle"]
    raise RuntimeError("the accelerator reports status 77")

def test_a(): pass
def test_b():
    if not os.path.exists("faulted"):
        record("faulted")
        device = types.SimpleNamespace(get_device=lambda: "custom:0", synchronize=raise_device_error)
        sys.modules["paddle"] = types.SimpleNamespace(device=device)
def test_c(): pass
"""
    project.write_file("test_ops.py", HEADER + source)
    run = project.run_list("test_ops.py", "-j1")
    assert (run.status, list(run.outcomes.values())) == (1, ["pass", "pass", "pass", "error"])
    assert "status 77" in run.rows["(fault 1)"]["reason"]


def test_excused_timeout_on_a_shared_device_does_not_hide_a_failing_teardown(project):
    project.write_file("test_ops.py", HEADER + INTERRUPTED_SUITE)
    project.write_file("wait.sh", "#!/bin/sh\nuntil [ -e started ]; do sleep 0.05; done")
    list_text = "test_ops.py\n[timeout=2] test_ops.py::test_c\nother $ ./wait.sh"
    options = ["-j2", "--devices=0", "--per-device=2", "--health=true"]
    run = project.run_list(list_text, *options, env={"LEAKS": "1", "FAILS": ""})
    assert (run.status, list(run.outcomes.values())) == (1, ["error", "pass", "pass", "pass"])


def test_failing_class_teardowns_store_each_test_as_a_candidate_once(project):
    source = """
class Base:
    @classmethod
    def teardown_class(cls): raise NotImplementedError("empty_cache")
    def test_a(self): pass
    def test_b(self): pass
"""
    source += "".join(f"class Test{index}(Base): pass\n" for index in range(4)) + "def test_last(): pass\n"
    project.write_file("test_ops.py", HEADER + source)
    run = project.run_list("test_ops.py", "-j1")
    assert list(run.outcomes.values()) == ["pass", "error"] * 4 + ["pass"]
    assert [len(fault["suspects"]) for fault in project.read_records("fault")] == [2] * 4
