"""Failure groups: which failures share one, and how the reports show them."""

import csv
import io
import json
import random
import re
import shutil
import time

import pytest
from project import Project
from stored_runs import run_command, store_run

import faultcage
from faultcage.devices.signatures import Signatures
from faultcage.diagnostics.classify import classify_exit
from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import Cause, Outcome
from faultcage.model.records import Result
from faultcage.results.journal import read_run
from faultcage.results.table import build_result_table
from faultcage.util.errors import SetupError

#: Each list is one cause, and can be told from any one of its messages.
CAUSES = [
    [
        "RuntimeError: \"addmm_impl\" not implemented for 'BFloat16'",
        "setup: RuntimeError: \"sort\" not implemented for 'BFloat16'",
    ],
    [
        "RuntimeError: \"add\" not implemented for 'Float8_e4m3fn'",
        "RuntimeError: \"conv2d\" not implemented for 'Float8_e5m2'",
    ],
    [
        "NotImplementedError: Could not run 'aten::add.Tensor' with arguments from the 'XPU' backend.",
        "NotImplementedError: Could not run 'aten::_fft_c2c' with arguments from the 'XPU' backend.",
    ],
    [
        "jax.errors.JaxRuntimeError: UNIMPLEMENTED: unsupported type bf16[3,4] in operation 'dot'",
        "JaxRuntimeError: UNIMPLEMENTED: unsupported type bf16[] in operation 'reduce_window'",
    ],
    ["JaxRuntimeError: UNIMPLEMENTED: unsupported type f64[2] in operation 'dot'"],
    [
        "ValueError: buffer 0x7f3a10 of shape (3,) and type float32 in /tmp/a1/x.bin needs 12 bytes",
        "ValueError: buffer 0xdeadbeef of shape (2, -1, 5) and type float64 in ../y/z.npy needs 1.5 GiB",
    ],
    [
        "RuntimeError: launch of layer1.weight gave error code 7",
        "RuntimeError: launch of layer12.weight gave error code 7",
    ],
    ["RuntimeError: launch of layer1.weight gave error code 9"],
    [
        "RuntimeError: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasSgemv(handle, op, m, n)`",
        "RuntimeError: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasDotEx(handle, n, x)`",
    ],
    ["RuntimeError: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemv(handle, op, m, n)`"],
    ["RuntimeError: the call gave hipErrorInvalidValue"],
    ["RuntimeError: the call gave hipErrorInvalidImage"],
    ["RuntimeError: reduce_sum cannot use layout sparse_csr", "RuntimeError: reduce_max cannot use layout sparse_csr"],
    ["RuntimeError: reduce_sum cannot use layout channels_last"],
    ["ValueError: nanmin expects a 1-D tensor, but got 2", "ValueError: cumsum expects a 1-D tensor, but got 0"],
    ["ModuleNotFoundError: No module named 'triton'", "at import: ModuleNotFoundError: No module named 'triton'"],
    ["ModuleNotFoundError: No module named 'flash_attn'"],
    [
        "OSError: /opt/a/libxblas.so: cannot open shared object file",
        "OSError: libxblas.so: cannot open shared object file",
    ],
    ["OSError: /opt/a/libxdnn.so: cannot open shared object file"],
    [
        "AssertionError: Not equal to tolerance rtol=1e-07, atol=0 Mismatched elements: 3 / 8 (37.5%)",
        "AssertionError: Tensor-likes are not close! Mismatched elements: 1 / 2",
        "AssertionError: 3 != 4",
        "AssertionError: assert 0.5 < 0.1",
        "gemm_test.cc:41: Expected equality of these values: c[i]; Which is: 3; 4",
        "gemm_test.cc:57: The difference between a and b is 0.5, which exceeds tolerance",
        "max diff; TensorEQ(==) violation: max diff=0.25, tolerance=0.001",
    ],
    [
        "AssertionError: Arrays are not equal (shapes (2,), (3,) mismatch)",
        "AssertionError: The values for attribute 'shape' do not match: torch.Size([2]) != torch.Size([3]).",
    ],
    [
        "AssertionError: Not equal to tolerance rtol=1e-07, atol=0 nan location mismatch: ACTUAL: array([nan])",
        "AssertionError: Tensor-likes are not close! Greatest absolute difference: nan at index (0,)",
    ],
    ["AssertionError: ValueError not raised", "DID NOT RAISE <class 'TypeError'>"],
    [
        "a.cc:1: Expected equality of these values: f(a); Which is: XBLAS_STATUS_NOT_SUPPORTED; XBLAS_STATUS_SUCCESS",
        "b.cc:9: trsm(b) == XBLAS_STATUS_SUCCESS for: XBLAS_STATUS_NOT_SUPPORTED == XBLAS_STATUS_SUCCESS (and 2 more)",
    ],
    [f"NotImplementedError: xpu has no kernel for {op} yet" for op in ("sort", "cumsum", "top_k", "fft", "lu", "qr")],
    ["RuntimeError: no kernel for layout sparse"],
    ["RuntimeError: no kernel for layout strided"],
    ["TypeError: no lowering of scan for int8", "TypeError: no lowering of 'sort' for int8"],
    ["TypeError: no lowering of erf for complex64", "TypeError: no lowering of erf for complex128"],
    [
        "NotImplementedError: Unimplemented primitive in tile lowering: cumsum. Please file an issue.",
        "NotImplementedError: Unimplemented primitive in tile lowering: erf.",
    ],
    *([f'CompileError: identifier "{name}" is undefined'] for name in ("__half_raw", "warpSize")),
    ["RuntimeError: unsupported op: sort", "ValueError: unsupported op: gather"],
    [
        "RuntimeError: operands disagree: expected scalar type Half but found Float",
        "RuntimeError: operands disagree: expected scalar type BFloat16 but found Double",
    ],
    [
        "RuntimeError: the stream belongs to another context",
        "AcceleratorError: the stream belongs to another context",
        "CompilerFailed: backend='x' raised:\nLoweringException: ValueError: the stream belongs to another context",
        "Exception: fake call gave RuntimeError('the stream belongs to another context') on node 3",
    ],
    [
        "RuntimeError: cannot convert tensor<4x8xf32, #blocked<{order = [0, 1]}>> to a register",
        "RuntimeError: cannot convert tensor<2xi32> to a register",
    ],
    *([f"RuntimeError: CUDA error: invalid {what}"] for what in ("argument", "configuration", "handle")),
]


def get_tests_by_group(run_directory):
    rows, groups = build_result_table(read_run(run_directory))
    return {group.id: {rows[index].test for index in group.tests} for group in groups}


def create_failures(messages):
    return {message: Result(Outcome.FAIL, message=message) for message in messages}


def test_messages_share_a_group_only_if_they_have_one_cause(tmp_path):
    messages = [message for cause in CAUSES for message in cause]
    named = {f"t{number}": Result(Outcome.FAIL, message=message) for number, message in enumerate(messages)}
    groups = get_tests_by_group(store_run(tmp_path, named)).values()
    assert sorted(sorted(named[name].message for name in group) for group in groups) == sorted(map(sorted, CAUSES))


def test_a_title_masks_only_what_varies(tmp_path):
    groups = build_result_table(
        read_run(store_run(tmp_path, create_failures(CAUSES[1] + CAUSES[2] + CAUSES[4])))
    ).groups
    assert [group.title for group in groups] == [
        "RuntimeError: \"*\" not implemented for 'float8'",
        "NotImplementedError: Could not run '*' with arguments from the 'XPU' backend.",
        *CAUSES[4],
    ]
    assert [group.values for group in groups] == [[["add", "conv2d"]], [["aten::add.Tensor", "aten::_fft_c2c"]], []]


def test_masked_values_are_listed_by_mask_with_the_most_frequent_first(tmp_path):
    calls = [("scan_a", "4"), ("scan_b", "8, 2"), ("scan_b", "16"), ("scan_b", "16")]
    messages = [f"ValueError: {name} cannot tile a char* of shape ({shape}) in 4 steps" for name, shape in calls]
    results = {f"t{index}": Result(Outcome.FAIL, message=message) for index, message in enumerate(messages)}
    [group] = build_result_table(read_run(store_run(tmp_path, results))).groups
    assert group.title == "ValueError: * cannot tile a char* of shape (*) in 4 steps"
    assert group.values[0] == ["scan_b", "scan_a"] and group.values[1][0] == "16" and "8, 2" in group.values[1]


def test_every_report_shows_the_values_behind_a_mask(tmp_path):
    messages = [f"NotImplementedError: no kernel for {op}" for op in ("sort", "fft", "lu", "qr", "svd", "eig", "det")]
    run_directory = store_run(tmp_path, create_failures(messages))
    assert "    * = sort, fft, lu, qr, svd and 2 more\n" in run_command("report", run_directory).out
    for command, *options in (["triage"], ["report", "--markdown", "-"], ["report", "--html", "-"]):
        assert "* = sort, fft, lu, qr, svd, eig, det" in run_command(command, run_directory, *options).out


def test_an_id_does_not_depend_on_the_order_or_on_the_other_failures(tmp_path):
    messages = [message for cause in CAUSES for message in cause]
    all_groups = get_tests_by_group(store_run(tmp_path, create_failures(messages)))
    assert (
        get_tests_by_group(store_run(tmp_path, create_failures(random.Random(1).sample(messages, len(messages)))))
        == all_groups
    )
    few = get_tests_by_group(store_run(tmp_path, create_failures(cause[-1] for cause in CAUSES)))
    assert few.keys() == all_groups.keys() and all(few[id] <= all_groups[id] for id in few)


def test_ids_stay_equal_between_releases(tmp_path):
    run_directory = store_run(tmp_path, create_failures([CAUSES[0][0], "AssertionError: 3 != 4"]))
    assert list(get_tests_by_group(run_directory)) == ["gdf66758e", "ge3a58c57"]


def test_faults_are_grouped_by_kernel_and_crashes_by_their_fatal_message(tmp_path):
    def fault(kernel, message):
        return Result(Outcome.GPU_FAULT, Cause.MEMORY_FAULT, message, kernel_name=kernel)

    logs = {
        "c1": "#0  0x7f01 in __pthread_kill ()\n#1  0x7f02 in raise ()\n#2  0x5501 in pack_a (n=3) at a.c:4\n",
        "c2": "#0  0x5599 in pack_a (n=80) at a.c:6\n#1  0x5502 in gemm () at a.c:20\n",
        "c3": "#0  0x5577 in pack_b (n=80) at a.c:9\n",
        "c6": "t: a.c:3: f: Assertion `is_packed(a)' failed.\n",
        "c7": "t: a.c:4: f: Assertion `is_aligned(a)' failed.\n",
        "c4": "terminate called after throwing an instance of 'std::logic_error'\n  what():  tile 3 is too wide\n",
        "c5": "terminate called after throwing an instance of 'std::logic_error'\n  what():  tile 48 is too wide\n",
    }
    outcomes = {"a1": fault("scan<float>(float*)", "Xid 31"), "a2": fault("scan<half>(half*)", "illegal access")}
    outcomes |= {"b": fault("gather", "illegal access"), "missed": "not_run", "fine": "pass"}
    outcomes |= {
        name: Result(Outcome.CRASH, Cause.HOST_CRASH, signal="SIGABRT", log_path=f"logs/{name}") for name in logs
    }
    for op in ("2d_tile", "scan_kernel"):
        logs[op] = f"no queue for {op}"
        outcomes[op] = Result(Outcome.CRASH, message=f"any wording: {logs[op]}", exit_code=3, log_path=f"logs/{op}")
    for name, message in (("image", "no kernel image is available"), ("driver", "driver version is insufficient")):
        failed = Result(Outcome.FAIL, message=f"CUDA error: {message}")
        outcomes[name] = classify_exit(ProcessExit(), failed, Signatures(), accelerated=True)
    run_directory = store_run(tmp_path, outcomes)
    for name, log in logs.items():
        (run_directory / "logs" / name).write_text(log)
    rows, groups = build_result_table(read_run(run_directory))
    assert {group.title: [rows[index].test for index in group.tests] for group in groups} == {
        "memory_fault in scan": ["a1", "a2"],
        "memory_fault in gather": ["b"],
        "crash (SIGABRT) in pack_a": ["c1", "c2"],
        "crash (SIGABRT) in pack_b": ["c3"],
        "crash: Assertion `is_packed(a)' failed": ["c6"],
        "crash: Assertion `is_aligned(a)' failed": ["c7"],
        "crash (status 3): no queue for *": ["2d_tile", "scan_kernel"],
        "no_device (no-code-for-device): CUDA error: no kernel image is available": ["image"],
        "no_device (driver-unusable): CUDA error: driver version is insufficient": ["driver"],
        "crash: tile * is too wide": ["c4", "c5"],
    }


def test_long_messages_and_logs_cost_no_more_than_their_length(tmp_path):
    units = ["a", "a.", "/a", "1", "E   x\n", '  File "', "no ", "a::", "'", "shape ", "\n    ", "expected "]
    units += ["a<", "{", "AError: ", "error: ", "x:\nTraceback (most recent call last):\n", "[rank0]: "]
    outcomes = {unit: Result(Outcome.FAIL, message=unit * 1000, log_path=f"logs/{n}") for n, unit in enumerate(units)}
    run_directory = store_run(tmp_path, outcomes)
    for number, unit in enumerate(units):
        (run_directory / f"logs/{number}").write_text("\n" + unit * 200_000)
    started = time.process_time()
    assert set().union(*get_tests_by_group(run_directory).values()) == set(units)
    assert time.process_time() - started < 3


BACKEND = """
    def launch(op, dtype):
        if dtype == "bfloat16":
            raise RuntimeError(f"'{op}' not implemented for 'BFloat16'")

    def plan(size):
        return [][size]

    def tile(size):
        return [][size]

    def align(op, dtype):
        assert not dtype, (op, dtype)
"""
PYTEST_FILE = """
    import backend, pytest

    @pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
    @pytest.mark.parametrize("op", ["add", "mul", "exp", "softmax"])
    def test_op(op, dtype):
        backend.launch(op, dtype)

    def test_warns_bfloat16():
        with pytest.warns(UserWarning):
            backend.launch("log", "bfloat16")

    def test_match_bfloat16():
        with pytest.raises(RuntimeError, match="negative"):
            backend.launch("log", "bfloat16")

    def test_plan():
        backend.plan(1)

    def test_tile():
        backend.tile(1)

    @pytest.mark.parametrize("call", [("sub", "float16"), ("mul", "int16")])
    def test_align(call):
        backend.align(*call)
"""
UNITTEST_FILE = """
    import backend, unittest

    class T(unittest.TestCase):
        def test_wrapped_bfloat16(self):
            try:
                backend.launch("sum", "bfloat16")
            except RuntimeError as error:
                raise Exception("Caused by sample 3") from error

        def test_other_error_bfloat16(self):
            with self.assertRaisesRegex(RuntimeError, "negative"):
                backend.launch("sqrt", "bfloat16")

        def test_plan(self):
            try:
                {}["cached"]
            except KeyError:
                backend.plan(2)
"""


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    """A real run of a pytest file, a unittest file and a command, all on one broken backend."""
    project = Project(tmp_path_factory.mktemp("port"))
    for name, text in {"backend.py": BACKEND, "test_p.py": PYTEST_FILE, "test_u.py": UNITTEST_FILE}.items():
        project.write_file(name, text)
    project.done = project.run_list("test_p.py\ntest_u.py\nscript $ python -c 'import backend; backend.plan(3)'\n")
    yield project
    project.kill_processes()


def test_triage_finds_the_root_exception_and_the_frame_under_any_runner(port):
    groups = json.loads(port.run_command("triage", "--json").out)["groups"]
    assert [(group["title"], len(group["tests"])) for group in groups] == [
        ("RuntimeError: '*' not implemented for 'BFloat16'", 8),
        ("IndexError: list index out of range in backend.py:plan", 3),
        ("AssertionError: assert not dtype, (op, dtype) in backend.py:align", 2),
        ("IndexError: list index out of range in backend.py:tile", 1),
    ]
    assert groups[1]["tests"] == ["test_p.py::test_plan", "test_u.py::T::test_plan", "script"]
    assert groups[0]["in_common"].startswith("8 of 8 are bfloat16")


def test_every_table_has_the_groups(port, tmp_path):
    groups = json.loads(run_command("triage", port.latest, "--json").out)["groups"]
    ids = dict.fromkeys(port.done.rows, "") | {test: group["id"] for group in groups for test in group["tests"]}
    assert {name: row["group"] for name, row in port.done.rows.items()} == ids
    moved = shutil.copytree(port.latest, tmp_path / "elsewhere")
    frame = faultcage.load(moved)
    assert dict(zip(frame.test, frame.group, strict=True)) == ids
    assert {
        row["test"]: row["group"] for row in csv.DictReader(io.StringIO(run_command("report", moved, "--csv", "-").out))
    } == ids


def test_triage_shows_an_example_of_each_group_or_all_of_one(port):
    out = run_command("triage", port.latest).out
    assert out.startswith("14 failures from 4 causes\n") and out.count("reproduce: ") == 4
    first = re.search(r"\[(g\w{8})\]", out)[1]
    assert run_command("triage", port.latest, "--group", first).out.count("reproduce: ") == 8
    with pytest.raises(SetupError, match="no group 'g0'"):
        run_command("triage", port.latest, "--group", "g0")


def test_summary_lists_few_failures_in_full_and_limits_many_to_40_lines(tmp_path):
    few = run_command("report", store_run(tmp_path, create_failures(CAUSES[0] + CAUSES[1]), log=b"output")).out
    assert few.count("log: ") == few.count("reproduce: ") == 4

    messages = [message for cause in CAUSES for message in cause]
    many = {f"t{n}": Result(Outcome.FAIL, message=messages[n % len(messages)]) for n in range(20 * len(messages))}
    run_directory = store_run(tmp_path, many, log=b"output")
    lines = run_command("report", run_directory).out.strip().splitlines()
    assert len(lines) <= 40 and lines[0] == f"{len(many)} failures from {len(CAUSES)} causes"
    assert lines[1].startswith("140 tests: wrong values")
    assert any(line.startswith(f"And {len(CAUSES) - 10} more causes") for line in lines)
    assert (
        re.search("^### .*", run_command("report", run_directory, "--markdown", "-").out, re.M)[0]
        == "### 140 tests: `wrong values`"
    )


def test_common_trait_is_reported_only_if_passing_tests_lack_it(tmp_path):
    def in_common(fails, tests=60):
        # Tests alternate between devices 0 and 1.
        names = [f"ops.py::test_{'scan' if n < 12 else 'add'}_float32[{n}]" for n in range(tests)]
        run_directory = store_run(tmp_path, {name: "fail" if fails(n) else "pass" for n, name in enumerate(names)})
        return json.loads(run_command("triage", run_directory, "--json").out)["groups"][0]["in_common"]

    assert in_common(lambda n: n % 2 and n > 20) == "20 of 20 ran on device 1"
    assert in_common(lambda n: n < 12) == "12 of 12 have scan in their names"
    assert in_common(lambda n: n % 5 == 0) == ""
    assert in_common(lambda n: n in (21, 23)) == ""
    assert in_common(lambda n: n in (0, 1, 3, 5, 7), tests=11) == ""  # 4 of 5 on one device, against 1 of 6
