"""The rules of evidence in reusable workers, through the real command."""

HEADER = """
import atexit, os, signal, pytest
state = []
def crash(): os.kill(os.getpid(), signal.SIGSEGV)
"""


def run_file(project, source, *options, **keywords):
    project.write_file("test_ops.py", HEADER + source)
    result = project.run_list("test_ops.py", "--devices=cpu", "-j1", *options, **keywords)
    result.rows = {name.removeprefix("test_ops.py::"): row for name, row in result.rows.items()}
    return result


def count_processes(project):
    return len({record["pid"] for record in project.read_records("finish")})


def test_ordinary_failures_and_skips_do_not_replace_the_worker(project):
    source = """
@pytest.mark.parametrize("index", range(60))
def test_op(index):
    if index % 3 == 2: pytest.skip("no such dtype")
    assert index % 3 == 0, "wrong values"
"""
    result = run_file(project, source)
    assert list(result.outcomes.values()) == ["pass", "fail", "skip"] * 20
    assert count_processes(project) <= 3


def test_failure_from_leaked_state_is_flaky_and_order_dependent(project):
    source = "def test_leaks(): state.append(1)\ndef test_victim(): assert not state\ndef test_wrong(): assert 0\n"
    rows = run_file(project, source).rows
    assert [(row["outcome"], row["cause"]) for row in rows.values()] == [
        ("pass", ""),
        ("flaky", "order_dependent"),
        ("fail", ""),
    ]


def test_tests_that_each_leak_the_state_that_fails_the_others_are_all_order_dependent(project):
    source = """
def register_operator():
    if state: raise RuntimeError("the operator is already registered")
    state.append(1)
"""
    source += "".join(f"def test_{name}(): register_operator()\n" for name in "abcd")
    result = run_file(project, source)
    assert list(result.outcomes.values()) == ["pass", "flaky", "flaky", "flaky"]


def test_passes_before_a_crash_are_final_and_crashes_of_one_group_share_a_rerun(project):
    source = '@pytest.mark.parametrize("index", range(20))\ndef test_op(index):\n    if index % 5 == 2: crash()\n'
    result = run_file(project, source)
    assert list(result.outcomes.values()) == ["pass", "pass", "crash", "pass", "pass"] * 4
    assert len(project.read_records("start")) == 21


def test_crash_that_only_a_predecessor_causes_fails_the_run_and_no_test(project):
    result = run_file(project, "def test_corrupts(): state.append(1)\ndef test_victim(): state and crash()\n")
    assert result.outcomes == {"test_corrupts": "pass", "test_victim": "flaky", "(fault 1)": "crash"}
    assert result.status == 1


def test_crash_at_shutdown_is_attributed_to_the_test_that_causes_it(project):
    source = """
@pytest.mark.parametrize("index", range(8))
def test_op(index):
    if index == 2: atexit.register(crash)
"""
    result = run_file(project, source)
    assert list(result.outcomes.values()) == ["pass"] * 2 + ["crash"] + ["pass"] * 5


def test_timeout_applies_to_each_test_and_costs_no_other_result(project):
    source = "def test_before(): pass\ndef test_hangs(): signal.pause()\ndef test_after(): pass\n"
    project.write_file("test_ops.py", HEADER + source)
    result = project.run_list("test_ops.py\n[timeout=1] test_ops.py::test_hangs", "--devices=cpu", "-j1")
    assert list(result.outcomes.values()) == ["pass", "timeout", "pass"]


def test_crash_that_only_forking_causes_is_discarded_in_a_worker(project):
    source = "PID = os.getpid()\ndef test_first(): pass\ndef test_needs_its_pid(): PID == os.getpid() or crash()\n"
    result = run_file(project, source)
    assert (result.status, list(result.outcomes.values())) == (0, ["pass", "pass"])


def test_duration_of_last_test_excludes_the_shutdown_of_its_worker(project):
    source = "import time\ndef test_first(): atexit.register(time.sleep, 2)\ndef test_last(): pass\n"
    assert float(run_file(project, source).rows["test_last"]["duration_s"]) < 2
