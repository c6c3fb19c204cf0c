"""End-to-end tests of GPU sharing. tests/gpu also runs some of those that take `gpu` on a real GPU."""

import subprocess
import sys
from itertools import accumulate

import pytest

TEST_MODULE_HEADER = """
import os, pathlib, time, unittest
import cupy

def record_event(text):
    with open("events", "a") as file:
        print(text, file=file)

def rendezvous(name, other):
    "Create the file `name` and wait for the file `other`, so that both tests have a context. A rerun does not wait."
    cupy.ones(1)
    pathlib.Path(name).touch()
    while not os.path.exists(other):
        time.sleep(0.01)

def hold_memory(megabytes):
    "Allocate `megabytes`, and wait until a concurrent test can have started and the memory has been sampled."
    cupy.ones(1)
    cupy.cuda.runtime.malloc(megabytes << 20)
    time.sleep(0.3)

def launch_fault(name="writeOutOfBounds"):
    body = "data[-(1LL << 38)] = 1" if name == "writeOutOfBounds" else "*(float *)((char *)data + 1) = 1"
    code = 'extern "C" __global__ void %s(float *data) { %s; }' % (name, body)
    cupy.RawKernel(code, name)((1,), (1,), (cupy.zeros(2, "float32"),))

class T(unittest.TestCase):
    def setUp(self): record_event(+1)
    def tearDown(self): record_event(-1)
"""


@pytest.fixture
def gpu(simulate):
    return simulate()


def run_tests(project, gpu, bodies, *options, entries="test_it.py"):
    """Run one test method for each item of `bodies`. The rows of the result have the same keys."""
    project.write_file(
        "test_it.py",
        TEST_MODULE_HEADER + "".join(f"    def test_{name}(self): {body}\n" for name, body in bodies.items()),
    )
    (project.path / "events").unlink(missing_ok=True)
    result = project.run_list(entries, "--timeout=60", *gpu.options, *options, env=gpu.env)
    result.rows = {name.removeprefix("test_it.py::T::test_"): row for name, row in result.rows.items()}
    return result


def get_max_concurrency(project):
    return max(accumulate(map(int, project.read_lines("events"))))


def count_attempts(project):
    return project.read_lines("events").count("1")


def test_gpu_is_shared_by_default_and_streams_option_sets_queue_count(project, gpu):
    queue_count = "os.environ.get('CUDA_DEVICE_MAX_CONNECTIONS')"
    bodies = {
        "a": f"rendezvous('a', 'b'); assert {queue_count} is None; "
        "assert os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] == 'false'",
        "b": f"rendezvous('b', 'a'); assert {queue_count} == '1'",
    }
    result = run_tests(project, gpu, bodies, entries="test_it.py::T::test_a\n[streams=1] test_it.py::T::test_b")
    assert (result.status, result.outcomes, count_attempts(project)) == (0, {"a": "pass", "b": "pass"}, 2), result.out


def test_out_of_memory_test_is_rerun_in_isolation_and_serialized_in_next_run(project, gpu):
    allocation_mb = int(gpu.memory_mb * 0.6)
    bodies = dict.fromkeys("abc", f"hold_memory({allocation_mb})")
    first_run = run_tests(project, gpu, bodies, "--isolation=process")
    assert (first_run.status, first_run.outcomes) == (0, dict.fromkeys("abc", "pass")), first_run.out
    assert all(allocation_mb < int(row["device_memory_mb"]) < allocation_mb + 1500 for row in first_run.rows.values())
    second_run = run_tests(project, gpu, bodies, "--isolation=process")
    assert (second_run.status, count_attempts(project), get_max_concurrency(project)) == (0, 3, 1), second_run.out


def test_declared_memory_limits_concurrency_and_oversized_test_fails(project, gpu):
    bodies = {"a": "hold_memory(1)", "b": "hold_memory(1)", "c": f"hold_memory({gpu.memory_mb * 2})"}
    result = run_tests(project, gpu, bodies, entries=f"[memory={int(gpu.memory_mb * 0.6)}M] test_it.py")
    assert [row["cause"] for row in result.rows.values()] == ["", "", "device_oom"], result.out
    assert (result.status, get_max_concurrency(project)) == (1, 1)


@pytest.mark.parametrize("kernel", ["writeOutOfBounds", "misalign"])
def test_fault_does_not_affect_concurrent_test(project, gpu, kernel):
    bodies = {
        "a": "rendezvous('a', 'b'); rendezvous('a', 'faulted'); cupy.ones(1)",
        "b": f"rendezvous('b', 'a'); launch_fault('{kernel}'); pathlib.Path('faulted').touch()",
    }
    result = run_tests(project, gpu, bodies)
    assert (result.status, result.outcomes, count_attempts(project)) == (1, {"a": "pass", "b": "gpu_fault"}, 2), (
        result.out
    )


def test_shell_commands_get_exclusive_device(project, gpu):
    command = "echo 1 >>events; sleep 0.2; echo -1 >>events"
    result = project.run_list(f"a $ {command}\nb $ {command}", *gpu.options, env=gpu.env)
    assert (result.status, get_max_concurrency(project)) == (0, 1), result.out


@pytest.mark.parametrize("mode", ["exclusive", "mps"])
def test_exclusive_and_mps_devices_are_not_shared_by_default(project, simulate, mode):
    gpu = simulate(**{mode: True})
    result = run_tests(project, gpu, {"a": "hold_memory(1)", "b": "launch_fault()", "c": "hold_memory(1)"})
    assert result.outcomes == {"a": "pass", "b": "gpu_fault", "c": "pass"}, result.out
    assert get_max_concurrency(project) == 1


def test_sticky_error_from_concurrent_test_is_not_attributed_under_mps(project, simulate):
    bodies = {
        "a": "rendezvous('a', 'b'); rendezvous('a', 'faulted'); cupy.ones(1)",
        "b": "rendezvous('b', 'a'); launch_fault(); pathlib.Path('faulted').touch()",
    }
    result = run_tests(project, simulate(mps=True, exclusive=True), bodies, "--per-device=2")
    assert (result.status, result.outcomes) == (1, {"a": "pass", "b": "gpu_fault"}), result.out


def test_nonfatal_failures_create_no_probe_contexts(project, simulate):
    gpu = simulate()
    bodies = {f"{number:02}": f"assert int(cupy.ones(1).sum()) * {number % 3}" for number in range(12)}
    result = run_tests(project, gpu, bodies)
    assert sorted(result.outcomes.values()) == ["fail"] * 4 + ["pass"] * 8, result.out
    # The context holder, and one probe each at the start and the end of the run.
    assert 1 <= sum(queue_count == 1 for _, _, queue_count in gpu.read_contexts()) <= 3


def test_unresponsive_device_is_released_before_reset(project, simulate):
    gpu = simulate()
    bodies = dict.fromkeys("abcde", "cupy.ones(1)") | {"b": "launch_fault('wedge')"}
    result = run_tests(project, gpu, bodies, gpu.recover_option)
    assert result.outcomes == dict.fromkeys("abcde", "pass") | {"b": "gpu_fault"}, result.out
    assert not gpu.get_device_file("wedged").exists() and not project.find_processes()


def test_out_of_memory_skip_is_rerun_in_isolation(project, gpu):
    skipping_body = """
        rendezvous({!r}, {!r})
        try: hold_memory(50000)
        except RuntimeError as error: self.skipTest(str(error))"""
    result = run_tests(project, gpu, {"a": skipping_body.format("a", "b"), "b": skipping_body.format("b", "a")})
    assert result.outcomes == {"a": "pass", "b": "pass"}


@pytest.mark.parametrize("isolation", ["process", "bundle"])
def test_out_of_memory_abort_is_rerun_in_isolation(project, gpu, isolation):
    aborting_body = """
        rendezvous({!r}, {!r})
        try: hold_memory(50000)
        except RuntimeError as error: hold_memory(1); print(error, flush=True); os.abort()"""
    bodies = {"a": "pass", "b": aborting_body.format("b", "d"), "c": "pass", "d": aborting_body.format("d", "b")}
    result = run_tests(project, gpu, bodies, "--isolation", isolation, "-j2")
    assert (result.status, result.outcomes) == (0, dict.fromkeys("abcd", "pass")), result.out


def test_unresponsive_device_is_not_attributed_to_concurrent_out_of_memory_test(project, gpu):
    bodies = {
        "a": "\n        rendezvous('a', 'b')\n        if not os.path.exists('wedged'): hold_memory(10**6)",
        "b": """
        rendezvous('b', 'a')
        if not os.path.exists('wedged'):
            while '-1' not in open('events').read(): time.sleep(0.01)
            open('wedged', 'w'); import simulated_cuda; simulated_cuda.launch('wedge'); time.sleep(0.5)""",
    }
    result = run_tests(project, gpu, bodies, gpu.recover_option)
    assert result.status == 1 and result.outcomes["a"] == "pass", result.out


def test_discovery_succeeds_for_files_that_fill_memory_on_import(project, gpu):
    for name, other in ("ab", "ba"):
        source = TEST_MODULE_HEADER.replace(
            "class T(", f"rendezvous({name!r}, {other!r}); hold_memory(60000)\nclass T("
        )
        project.write_file(f"test_{name}.py", source + "    def test_it(self): pass")
    assert set(project.run_list("test_a.py\ntest_b.py", *gpu.options, env=gpu.env).outcomes.values()) == {"pass"}


def test_held_context_is_released_for_test_that_needs_all_memory(project, simulate):
    assert run_tests(project, simulate(memory_mb=8000), {"big": "hold_memory(7200)"}).outcomes == {"big": "pass"}


def test_device_used_by_another_program_gets_no_tests(project, simulate):
    gpu = simulate(devices=2, exclusive=True)
    code = "import simulated_cuda; simulated_cuda.set_device(); print(flush=True); input()"
    env = project.env | gpu.env | {"CUDA_VISIBLE_DEVICES": "0"}
    with subprocess.Popen(
        [sys.executable, "-c", code], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other_process:
        other_process.stdout.readline()
        result = run_tests(project, gpu, dict.fromkeys("abc", "cupy.ones(1)"))
        other_process.communicate(b"\n")
    assert (result.status, {row["device"] for row in result.rows.values()}) == (0, {"1"})
