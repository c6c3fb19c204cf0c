"""Failure groups and reasons where a wrapper, a summary line or a signal hides the actual error."""

import json
import shutil
import subprocess

import pytest
from stored_runs import store_run

from faultcage.devices.signatures import Signatures
from faultcage.diagnostics.classify import classify_exit
from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import Result
from faultcage.process.unwinding import load_libdw
from faultcage.results.groups import group_failures
from faultcage.results.groups.crash_frames import find_crash_frame
from faultcage.results.groups.error_lines import find_error_line
from faultcage.results.journal import read_run
from faultcage.state.verdicts import can_be_expected

BACKEND = """
    import os, traceback

    def run_passes(diagnostic):
        os.write(2, diagnostic.encode() + b"\\n")
        raise RuntimeError("PassManager::run failed")

    def run_rank(function):
        try:
            function()
            return
        except Exception:
            rank_traceback = traceback.format_exc()
        raise RuntimeError(f"Process 0 exited with error code 10 and exception:\\n{rank_traceback}")

    def sort():
        raise NotImplementedError("The operator 'aten::sort' is not currently implemented for the XPU device.")
"""
PYTEST_FILE = """
    import backend, pytest

    @pytest.mark.parametrize("op", ["tt.dot", "tt.scan"])
    def test_legalize(op):
        backend.run_passes(f"kernel.py:{len(op)}:0: error: failed to legalize operation '{op}'")

    def test_loop():
        backend.run_passes('loc("kernel.py":7:0): error: operand #0 does not dominate this use')

    def test_rank_operator():
        backend.run_rank(backend.sort)

    def test_direct_operator():
        backend.sort()
"""
UNITTEST_FILE = """
    import backend, unittest

    class T(unittest.TestCase):
        def test_loop(self):
            backend.run_passes("kernel.py:91:0: error: operand #2 does not dominate this use")

        def test_rank_operator(self):
            backend.run_rank(backend.sort)

        def test_rank_values(self):
            backend.run_rank(lambda: self.assertEqual(1, 2))
"""
COMMANDS = """
add $ echo "RuntimeError: \\"add_kernel\\" not implemented for 'Float8_e4m3fn'"; echo FAILED; exit 1
mul $ echo "RuntimeError: \\"mul_kernel\\" not implemented for 'Float8_e4m3fn'"; echo FAILED; exit 1
gemm $ echo "OSError: libblas.so.3: cannot open shared object file"; echo FAILED; exit 1
"""


def get_tests_by_title(project):
    groups = json.loads(project.run_command("triage", "--json").out)["groups"]
    return {group["title"]: sorted(group["tests"]) for group in groups}


def test_failures_are_grouped_by_the_error_behind_a_wrapper_or_a_generic_last_line(project):
    for name, text in {"backend.py": BACKEND, "test_p.py": PYTEST_FILE, "test_u.py": UNITTEST_FILE}.items():
        project.write_file(name, text)
    run = project.run_list(f"test_p.py\ntest_u.py{COMMANDS}")
    assert run.rows["gemm"]["reason"] == "exited with status 1: OSError: libblas.so.3: cannot open shared object file"
    assert get_tests_by_title(project) == {
        "RuntimeError: failed to legalize operation '*'": [
            "test_p.py::test_legalize[tt.dot]",
            "test_p.py::test_legalize[tt.scan]",
        ],
        "RuntimeError: operand #* does not dominate this use": ["test_p.py::test_loop", "test_u.py::T::test_loop"],
        "NotImplementedError: The operator 'aten::sort' is not currently implemented for the XPU device.": [
            "test_p.py::test_direct_operator",
            "test_p.py::test_rank_operator",
            "test_u.py::T::test_rank_operator",
        ],
        "wrong values": ["test_u.py::T::test_rank_values"],
        "RuntimeError: \"*\" not implemented for 'Float8_e4m3fn'": ["add", "mul"],
        "OSError: libblas.so.3: cannot open shared object file": ["gemm"],
    }


def format_traceback(exception_text):
    return f'Traceback (most recent call last):\n  File "lib.py", line 3, in run\n    call()\n{exception_text}\n'


@pytest.mark.parametrize(
    ("output_before", "exception_text"),
    [
        ("", "RuntimeError: Caught ValueError in replica 0.\nOriginal " + format_traceback("ValueError: {error}")),
        ("", "SpawnException: \n\n-- Process 1 ended with this error:\n" + format_traceback("OSError: {error}")),
        ("", "CompilationError: at 2:4:\ndef kernel(x):\n    y = x + 1\n    ^\nValueError('{error}')"),
        ("", "RuntimeError: Error building extension 'ops': [1/2] cc -c a.c\na.c:3:1: error: {error}\nninja: stopped"),
        ("as /tmp/a.s, line 9; error   : {error}\n", "CalledProcessError: Command '['as', 'a.s']' returned 1."),
        ("(Worker pid=7) ValueError: {error}\n", "RuntimeError: Engine initialization failed. See root cause above."),
    ],
)
def test_wrapped_error_shares_the_group_of_the_plain_error(tmp_path, output_before, exception_text):
    error = "the tile is wider than its buffer"
    exception_text = exception_text.format(error=error)
    results = {
        "plain": Result(Outcome.ERROR, message=f"ValueError: {error}"),
        "wrapped": Result(Outcome.ERROR, message=" ".join(exception_text.split()), log_path="logs/wrapped"),
    }
    run_directory = store_run(tmp_path, results)
    (run_directory / "logs/wrapped").write_text(output_before.format(error=error) + format_traceback(exception_text))
    assert [group.tests for group in group_failures(read_run(run_directory))] == [[0, 1]]


def test_specific_exception_is_not_replaced_by_an_unrelated_diagnostic(tmp_path):
    messages = ["ValueError: the tile is wider than its buffer", "ValueError: the stream belongs to another context"]
    results = {f"t{i}": Result(Outcome.ERROR, message=text, log_path=f"logs/{i}") for i, text in enumerate(messages)}
    run_directory = store_run(tmp_path, results)
    for index, message in enumerate(messages):
        log = format_traceback(message) + "profiler: error: cannot flush the trace buffer\n"
        (run_directory / f"logs/{index}").write_text(log)
    assert [group.title for group in group_failures(read_run(run_directory))] == messages


@pytest.mark.parametrize(
    ("output", "expected_line"),
    [
        ("a.c:1:2: error: unknown type name\na.c:5:1: error: expected a value\n", "a.c:1:2: error: unknown type name"),
        ("a.c:1:2: error: unknown type name\nmake: *** [Makefile:2: a] Error 1\n", "a.c:1:2: error: unknown type name"),
        ("[rank1]: KeyError: no such weight\n== 1 failed, 2 passed in 0.1s ==\n", "KeyError: no such weight"),
        ("OSError: first try timed out\nerror: the queue is full\n", "error: the queue is full"),
        ("warning: fp8 is not supported\nmax error: 0.001\nrow 3 differs\n", "row 3 differs"),
        ("NOT_FOUND: no module for this target\ndone\n", "NOT_FOUND: no module for this target"),
        ("running\nFAILED\n", "FAILED"),
        ("", ""),
    ],
)
def test_error_line_is_the_last_line_unless_an_earlier_one_states_the_error(output, expected_line):
    assert find_error_line(output) == expected_line


@pytest.mark.parametrize(
    ("message", "expected_cause"),
    [
        ("OutOfResources: out of resource: shared memory, Required: 9, Hardware limit: 8", Cause.RESOURCE_LIMIT),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 9", Cause.RESOURCE_LIMIT),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem", Cause.RESOURCE_LIMIT),
        ("RuntimeError: CUDA error: too many resources requested for launch", Cause.RESOURCE_LIMIT),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm", Cause.DEVICE_OOM),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", Cause.HOST_OOM),
        ("AssertionError: 1 != 2", None),
    ],
)
def test_resource_limit_is_distinguished_from_exhausted_memory(message, expected_cause):
    autotuner_line = "skipping config: out of resource: shared memory, Required: 9, Hardware limit: 8"
    process_exit = ProcessExit(output=f"{autotuner_line}\n{message}\n")
    result = classify_exit(process_exit, Result(Outcome.ERROR, message=message), Signatures(), accelerated=True)
    assert result.cause is expected_cause
    assert can_be_expected(result) == (expected_cause in (Cause.RESOURCE_LIMIT, None))


KERNELS = """
    static void store_tile(int *output) { *output = 1; }
    void gather_kernel(int *output) { store_tile(output); }
    void scatter_kernel(int *output) { *output = 2; }
"""
CRASHING_TESTS = """
    import ctypes, threading, unittest

    library = ctypes.CDLL("./kernels.so")

    class T(unittest.TestCase):
        def test_gather(self):
            library.gather_kernel(None)

        def test_scatter(self):
            library.scatter_kernel(None)

        def test_scatter_in_thread(self):
            thread = threading.Thread(target=library.scatter_kernel, args=[None])
            thread.start()
            thread.join()

        def test_valid_pointer(self):
            self.assertIsNotNone(library.scatter_kernel(ctypes.byref(ctypes.c_int())))
"""


@pytest.mark.skipif(not (shutil.which("cc") and load_libdw()), reason="needs a C compiler and libdw")
def test_crash_under_python_is_grouped_by_its_native_frame(project):
    source_path = project.write_file("kernels.c", KERNELS)
    subprocess.run(["cc", "-shared", "-fPIC", source_path, "-o", source_path.with_suffix(".so")], check=True)
    project.write_file("test_k.py", CRASHING_TESTS)
    run = project.run_list("test_k.py")
    assert run.rows["test_k.py::T::test_valid_pointer"]["outcome"] == "pass"
    assert get_tests_by_title(project) == {
        "crash (SIGSEGV) in store_tile": ["test_k.py::T::test_gather"],
        "crash (SIGSEGV) in scatter_kernel": ["test_k.py::T::test_scatter", "test_k.py::T::test_scatter_in_thread"],
    }


@pytest.mark.parametrize(
    ("symbol", "expected_frame"),
    [("scan_kernel", "scan_kernel"), ("_ZN2at6native4scanIfEEvPT_", "at::native::scan"), ("", "ops.py:scan")],
)
def test_faulthandler_c_stack_gives_the_frame_if_the_supervisor_recorded_none(symbol, expected_frame):
    frames = [("python", "_Py_DumpStack"), ("libc.so.6", "gsignal"), ("k.so", symbol), ("python", "PyObject_Call")]
    log = 'Current thread 0x1 (most recent call first):\n  File "/lib/ops.py", line 3 in scan\n\n'
    log += "".join(f'  Binary file "/lib/{file}", at {function}+0x1c [0x7f00]\n' for file, function in frames)
    assert find_crash_frame(log) == expected_frame
