"""How often a suite is imported when its import cannot be forked: by discovery, by workers and by spares."""

import sys
from collections import Counter

import pytest

#: The socket rules out a fork, as an open device does.
FRAMEWORK = """
import os, socket, time

connection = socket.socket()
if "SIMULATED_GPU" in os.environ:
    import cupy
    cupy.ones(1)

def record_event(name):
    with open("events", "a") as file:
        print(name, os.getpid(), file=file)

def read_pids(name):
    return [int(line.split()[1]) for line in open("events") if line.split()[0] == name]

def wait_for_events(name, count):
    while len(read_pids(name)) < count:
        time.sleep(0.01)

record_event("import")
"""


@pytest.fixture
def suite(project):
    project.write_file("framework.py", FRAMEWORK)
    return project


def write_tests(project, file_name, bodies, preamble=""):
    """Write a unittest file with one test for each of `bodies`, and `preamble` at the end of its import."""
    methods = "".join(f"    def test_{index:02}(self): {body}\n" for index, body in enumerate(bodies))
    header = "import os, time, unittest\nfrom framework import *\n"
    project.write_file(file_name, f"{header}{preamble}\nclass T(unittest.TestCase):\n{methods}")


def read_pids(project, event_name):
    return [int(line.split()[1]) for line in project.read_lines("events") if line.split()[0] == event_name]


def count_outcomes(result):
    return Counter(result.outcomes.values())


@pytest.mark.parametrize("conftest", [None, "import framework"])
def test_discovery_process_lists_every_file_and_runs_its_tests(suite, conftest):
    if conftest:
        suite.write_file("conftest.py", conftest)
    for index in range(6):
        write_tests(suite, f"test_{index}.py", ["record_event('test')"] * 2)
    result = suite.run_list("".join(f"test_{index}.py\n" for index in range(6)), "--devices=cpu", "-j1")
    assert (result.status, count_outcomes(result)) == (0, {"pass": 12}), result.out
    assert read_pids(suite, "test") == read_pids(suite, "import") * 12


def test_files_that_skip_themselves_cost_no_further_import(suite):
    suite.write_file("conftest.py", "import framework")
    for name, module in zip("abcd", ["os", "absent", "absent", "os"], strict=True):
        write_tests(suite, f"test_{name}.py", ["pass"], f"import pytest\nmodule = pytest.importorskip('{module}')")
    result = suite.run_list("test_a.py\ntest_b.py\ntest_c.py\ntest_d.py", "--devices=cpu", "-j1")
    assert (result.status, count_outcomes(result)) == (0, {"pass": 2, "skip": 2}), result.out
    assert len(read_pids(suite, "import")) == 1


def test_file_that_fails_only_after_another_is_listed_in_a_new_process(suite):
    for name in "ab":
        write_tests(suite, f"test_{name}.py", ["pass"], "import framework\nassert not hasattr(framework, 'used')")
        with (suite.path / f"test_{name}.py").open("a") as file:
            file.write("framework.used = True\n")
    result = suite.run_list("test_a.py\ntest_b.py", "--devices=cpu", "-j1")
    assert (result.status, count_outcomes(result)) == (0, {"pass": 2}), result.out


def test_device_error_at_import_does_not_reach_the_tests_of_another_file(suite, simulate):
    gpu = simulate()
    code = 'extern "C" __global__ void writeOutOfBounds(float *data) { data[-(1LL << 38)] = 1; }'
    fault = f"launched = cupy.RawKernel({code!r}, 'writeOutOfBounds')((1,), (1,), (cupy.zeros(2, 'float32'),))"
    write_tests(suite, "test_a.py", ["cupy.ones(1)"] * 2)
    write_tests(suite, "test_b.py", ["pass"], fault)
    result = suite.run_list("test_a.py\ntest_b.py", "-j1", *gpu.options, env=gpu.env)
    outcomes = [outcome for name, outcome in result.outcomes.items() if name.startswith("test_a.py")]
    assert (result.status != 0, outcomes) == (True, ["pass", "pass"]), result.out


def test_file_gets_its_own_random_state_in_a_process_that_listed_others(suite):
    suite.write_file("seeded.py", "import random\nrandom.seed(5)")
    body = "assert random.random() == random.Random(5).random()"
    for name in "abc":
        write_tests(suite, f"test_{name}.py", [body, body], "import random\nif True: import seeded")
    result = suite.run_list("test_a.py\ntest_b.py\ntest_c.py", "--devices=cpu", "-j1")
    assert (result.status, count_outcomes(result)) == (0, {"pass": 6}), result.out


def test_idle_slots_load_during_discovery_and_then_run_tests(suite, simulate):
    gpu = simulate()
    # The import returns only once three processes are in it, and the second test only once another worker has begun.
    bodies = ["pass", "wait_for_events('test', 1)", *["record_event('test')"] * 38]
    write_tests(suite, "test_it.py", bodies, "wait_for_events('import', 3)")
    result = suite.run_list("test_it.py", "-j3", "--timeout=60", *gpu.options, env=gpu.env)
    assert (result.status, count_outcomes(result)) == (0, {"pass": 40}), result.out
    assert read_pids(suite, "test")[0] in read_pids(suite, "import")[:3]


def test_one_selected_test_is_imported_once(suite):
    write_tests(suite, "test_it.py", ["pass"] * 3)
    result = suite.run_command("test_it.py::T::test_01", "--devices=cpu", "-j4")
    assert (result.status, len(read_pids(suite, "import"))) == (0, 1), result.out


def test_replacement_has_loaded_before_the_worker_crashes(suite):
    # After the first crash, the second worker waits for the import of its own replacement.
    bodies = ["os.abort()", "wait_for_events('import', 3)", "pass", "os.abort()", "record_event('test')", "pass"]
    write_tests(suite, "test_it.py", bodies)
    result = suite.run_list("test_it.py", "--devices=cpu", "-j1", "--timeout=60")
    assert count_outcomes(result) == {"pass": 4, "crash": 2}, result.out
    assert read_pids(suite, "test") == [read_pids(suite, "import")[2]]


def test_failures_are_confirmed_in_a_spare_that_loaded_during_the_first_pass(suite):
    failure = "record_event('failure'); assert 1 == 2"
    write_tests(suite, "test_it.py", ["pass", failure, failure, "wait_for_events('import', 2)", "pass"])
    result = suite.run_list("test_it.py", "--devices=cpu", "-j1", "--timeout=60")
    assert count_outcomes(result) == {"pass": 3, "fail": 2}, result.out
    assert set(read_pids(suite, "failure")[2:]) <= set(read_pids(suite, "import")[1:3])


def test_spares_are_dropped_before_a_test_that_cannot_share_its_device(suite, simulate):
    gpu = simulate()
    write_tests(suite, "test_it.py", ["pass"] * 2, "wait_for_events('import', 3)")
    check = "for pid in $(awk '/import/ {print $2}' events); do test ! -e /proc/$pid || exit 1; done"
    result = suite.run_list(f"no_spares $ {check}\ntest_it.py", "-j3", "--timeout=60", *gpu.options, env=gpu.env)
    assert (result.status, count_outcomes(result)) == (0, {"pass": 3}), result.out


def test_probe_of_an_exclusive_device_is_not_failed_by_the_process_that_discovery_left(suite, simulate):
    gpu = simulate(exclusive=True)
    for name in "ab":
        write_tests(suite, f"test_{name}.py", ["pass"] * 2)
    health = f"--health={sys.executable} -c 'import cupy; cupy.ones(1)'"
    result = suite.run_list("test_a.py\ntest_b.py", health, *gpu.options, env=gpu.env)
    assert (result.status, count_outcomes(result)) == (0, {"pass": 4}), result.out
    assert not suite.read_records("device")


def test_unused_spare_removes_its_temporary_directory(suite):
    preamble = "import tempfile\ndirectory = tempfile.TemporaryDirectory(prefix='loaded-', dir=os.getcwd())"
    write_tests(suite, "test_it.py", ["pass"], preamble)
    result = suite.run_command("test_it.py", "--dry-run", "--devices=cpu", "-j2")
    assert (result.status, len(read_pids(suite, "import")), list(suite.path.glob("loaded-*"))) == (0, 1, []), result.out


def test_worker_whose_host_memory_grows_is_replaced_between_tests(suite):
    # So many jobs leave each worker the minimum share of memory, whatever the host has.
    leak = "record_event('test'); T.leak = b'x' * (300 << 20)"
    write_tests(suite, "test_it.py", ["record_event('test')", leak, "record_event('test')", "record_event('test')"])
    entries = "".join(f"[lock=one] test_it.py::T::test_{index:02}\n" for index in range(4))
    result = suite.run_list(entries, "--devices=cpu", "-j1000")
    first_pid, second_pid, third_pid, fourth_pid = read_pids(suite, "test")
    assert (result.status, count_outcomes(result)) == (0, {"pass": 4}), result.out
    assert first_pid == second_pid != third_pid == fourth_pid


def test_worker_whose_device_memory_grows_is_replaced_before_it_runs_out(suite, simulate):
    gpu = simulate(memory_mb=10_000)
    leak = "record_event('test'); cupy.cuda.runtime.malloc(100 << 20); time.sleep(0.02)"
    write_tests(suite, "test_it.py", [leak] * 99)
    result = suite.run_list("test_it.py", "-j1", *gpu.options, env=gpu.env)
    assert (result.status, count_outcomes(result)) == (0, {"pass": 99}), result.out
    pids = read_pids(suite, "test")
    assert len(pids) == 99 and len(set(pids)) > 1


def test_rerun_of_one_case_does_not_collect_the_others_again(suite):
    suite.write_file(
        "test_it.py",
        """
        import os, pytest
        from framework import record_event

        def name_case(value):
            record_event("collect")

        @pytest.mark.parametrize("value", range(100), ids=name_case)
        def test_it(value):
            if value == 99:
                record_event("crash")
                os.abort()
        """,
    )
    result = suite.run_list("test_it.py", "--devices=cpu", "-j1")
    assert count_outcomes(result) == {"pass": 99, "crash": 1}, result.out
    assert (len(read_pids(suite, "crash")) > 1, len(read_pids(suite, "collect"))) == (True, 100)
