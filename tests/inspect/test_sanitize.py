import os
from pathlib import Path

import pytest

from faultcage.devices.signatures import Signatures
from faultcage.diagnostics import sanitizer
from faultcage.diagnostics.classify import classify_exit
from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result

DATA = Path(__file__).with_name("data")
NEAR_WRITE, CLEAN, UNINITIALISED, POOLED_OVERRUN, UNPOOLED_OVERRUN, ASSERTION = 1, 2, 4, 6, 7, 8
GPU_OPTIONS = ("--devices", "0", "--health", "true")


@pytest.fixture
def project(project):
    project.env["PATH"] = f"{DATA}{os.pathsep}{project.env['PATH']}"
    return project


def test_out_of_bounds_write_is_detected_only_with_sanitize(project):
    project.write_file("site/sitecustomize.py", "import builtins; builtins.customised = True")
    project.write_file("site/cupy/__init__.py", "from . import cuda")
    project.write_file("site/cupy/cuda.py", "pool = 'on'\ndef set_allocator(new):\n    global pool; pool = new")
    project.write_file(
        "test_ops.py",
        f"""
        import os, unittest, cupy
        def replay(number):
            with open(os.environ.get("REPLAY", os.devnull), "w") as file:
                file.write(str(number))
        class T(unittest.TestCase):
            def test_clean(self):
                assert customised
                replay({CLEAN})
            def test_no_cuda(self):
                pass
            def test_torch(self):
                replay({UNPOOLED_OVERRUN} if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else {POOLED_OVERRUN})
            def test_cupy(self):
                replay({POOLED_OVERRUN} if cupy.cuda.pool else {UNPOOLED_OVERRUN})
        """,
    )
    text = "[env.PYTHONPATH=site] test_ops.py"
    self_sanitized_entry = f"own $ compute-sanitizer sh -c 'echo {UNINITIALISED} > $REPLAY'"  # it exits 0
    assert list(project.run_list(f"{text}\n{self_sanitized_entry}", *GPU_OPTIONS).outcomes.values()) == ["pass"] * 4 + [
        "gpu_fault"
    ]
    finished = project.run_list(text, *GPU_OPTIONS, "--sanitize", "--isolation", "bundle")
    assert finished.status == 1
    assert {
        name.split("::")[-1]: (row["outcome"], row["cause"], row["kernel"]) for name, row in finished.rows.items()
    } == {
        "test_clean": ("pass", "", ""),
        "test_no_cuda": ("pass", "", ""),
        "test_torch": ("gpu_fault", "memory_fault", "near_write"),
        "test_cupy": ("gpu_fault", "memory_fault", "near_write"),
    }
    assert {row["isolation"] for row in finished.rows.values()} == {"cold"}
    assert not any("SANITIZER" in log.read_text() for log in project.latest.glob("logs/discovery*"))


def test_outcome_uses_the_exit_status_of_the_test_and_not_of_the_sanitizer(project):
    finished = project.run_list(
        f"""
        [xfail] near $ echo {NEAR_WRITE} > $REPLAY; false
        uninitialised $ echo {UNINITIALISED} > $REPLAY; printf 'an open line'
        assertion $ echo {ASSERTION} > $REPLAY; false
        fails $ echo {CLEAN} > $REPLAY; exit 3
        dies $ echo {CLEAN} > $REPLAY; kill -SEGV $$
        [provokes=device_assert] provoked $ echo {ASSERTION} > $REPLAY
        [provokes=device_assert] unprovoked $ echo {NEAR_WRITE} > $REPLAY
        skips $ exit 77
        unchecked $ echo {CLEAN} > $REPLAY; kill -KILL $PPID
        [timeout=0.01] slow $ sleep 0.2
        """,
        *GPU_OPTIONS,
        "--sanitize",
    )
    assert {name: (row["outcome"], row["cause"], row["kernel"]) for name, row in finished.rows.items()} == {
        "near": ("gpu_fault", "memory_fault", "near_write"),
        "uninitialised": ("gpu_fault", "kernel_error", "uninit"),
        "assertion": ("gpu_fault", "device_assert", "operator() in IndexKernel.cu"),
        "fails": ("fail", "", ""),
        "dies": ("crash", "host_crash", ""),
        "provoked": ("pass", "", ""),
        "unprovoked": ("gpu_fault", "memory_fault", "near_write"),
        "skips": ("skip", "", ""),
        "unchecked": ("error", "", ""),
        "slow": ("pass", "", ""),
    }
    assert finished.rows["near"]["reason"].startswith(
        "Invalid __global__ write of size 4 bytes in near_write at san.cu:3"
    )
    assert "index out of bounds" in finished.rows["assertion"]["reason"]
    assert finished.rows["fails"]["reason"] == "exited with status 3: sync: no error"  # the program's last line


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [((), "needs compute-sanitizer"), (("--backend", "rocm", "--devices", "0"), "only CUDA")],
)
def test_sanitize_is_rejected_without_the_tool_or_a_cuda_backend(project, options, expected_message):
    if os.path.exists("/usr/local/cuda") and not options:
        pytest.skip("the toolkit is installed")
    finished = project.run_list(
        "a $ :", "--sanitize", *options, env={"PATH": "/nowhere", "CUDA_HOME": "", "CUDA_PATH": ""}
    )
    assert finished.status == 2 and expected_message in finished.err and not project.latest.exists()


def test_summary_suggests_sanitize_after_a_device_fault(project):
    fault = f"echo {NEAR_WRITE} > ${{REPLAY:-/dev/null}}; echo CUDA error: an illegal memory access; false"
    assert " --failed --sanitize\n" in project.run_list(f"good $ true\nbad $ {fault}", *GPU_OPTIONS).out
    finished = project.run_command("--failed", "--sanitize")
    assert [row["kernel"] for row in finished.rows.values()] == [
        "near_write"
    ] and "--failed --sanitize" not in finished.out
    assert "compute-sanitizer --tool memcheck" in project.run_command("reproducer", "bad").out


def parse_sanitizer_lines(*lines):
    text = "".join(f"========= {line}\r\n" for line in (*lines, "The test ended with status 0"))
    return sanitizer.parse_sanitized_exit(ProcessExit(exit_code=86, output=text))


def test_handled_api_error_is_no_fault_and_sanitizer_failure_is_no_pass():
    handled = parse_sanitizer_lines(
        'Program hit cudaErrorMemoryAllocation (error 2) due to "out of memory" on CUDA API call to cudaMalloc.',
        "    Saved host backtrace up to driver entry point at error",
        "ERROR SUMMARY: 1 error",
    )
    assert (handled.process_exit.exit_code, handled.process_exit.output, handled.reports, handled.tool_error) == (
        0,
        "",
        [],
        "",
    )
    for message, error_count in [
        ("Error: Device not supported.", 1),
        ("Warning: Detected overflow of tracked cuda::barrier structures. Results might be incorrect.", 0),
        ("CUDA initialized before the Sanitizer. The Sanitizer will be disabled", 0),
    ]:
        assert parse_sanitizer_lines(message, f"ERROR SUMMARY: {error_count} errors")[1:] == ([], message)
    assert parse_sanitizer_lines("Target application returned an error", "ERROR SUMMARY: 0 errors")[1:] == ([], "")
    assert parse_sanitizer_lines("Something new", "ERROR SUMMARY: 1 error").reports
    pytest_separator = "========= 1 passed in 0.1s =========\n"
    assert sanitizer.parse_sanitized_exit(ProcessExit(output=pytest_separator)).process_exit.output == pytest_separator


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            ["Warning: Race reported between Write access at void sum<(int)8>(int *)+0xf0 in r.cu:12"],
            ("Race reported between Write access", "sum<(int)8>", "r.cu:12"),
        ),
        (
            [
                "Error: Potential WAW hazard detected at __shared__ 0x0 in block (0,0,0) :",
                "    Write Thread (0,0,0) at fill()+0x2f0 in w.cu:20",
            ],
            ("Potential WAW hazard detected", "fill", "w.cu:20"),
        ),
        (["Leaked 64 bytes at 0x400200200"], ("Leaked 64 bytes", "", "")),
        (
            ["Invalid __shared__ read of size 2 bytes", "    at 0x1a0 in /src/x.cu:40:gather(float *)"],
            ("Invalid __shared__ read of size 2 bytes", "gather", "/src/x.cu:40"),
        ),
        (
            ["Barrier error detected.", "    at sync()+0x8 in s.h:2", "        Device Frame: scan()+0x90 in s.cu:7"],
            ("Barrier error detected", "scan", "s.h:2"),
        ),
    ],
)
def test_each_report_format_gives_error_type_kernel_and_location(lines, expected):
    _, reports, error_message = parse_sanitizer_lines(*lines, "ERROR SUMMARY: 1 error")
    assert (reports[0][:3], error_message) == (expected, "")


@pytest.mark.parametrize(
    ("output", "kernel"),
    [
        (
            "a.cu:9: void at::take(T *) [with T = float]: block: [0,0,0], thread: [1,0,0] Assertion `i` failed.",
            "at::take",
        ),
        ("<unknown>:0: unknown: block: [0,0,0], thread: [1,0,0] Assertion `i` failed.", ""),
        ("k.hip:4: void pick(int *): Device-side assertion `i < n' failed.", "pick"),
        ("Memory Fault Error [host: a, GPU index: 0, faulting addr: 0x7f00, kernel: gemm_f16]", "gemm_f16"),
        ("Kernel Name: _Z4copyPf\nQueue 0x7f aborting with error : HSA_STATUS_ERROR_EXCEPTION", "_Z4copyPf"),
        (
            "==3==ERROR: AddressSanitizer: heap-buffer-overflow on amdgpu device 0 at pc 0x7f\r\n"
            "WRITE of size 4 in workgroup id (1,0,0)\r\n  #0 0x7f in fill(int*, int) at /src/fill.cpp:8:10\r\n",
            "fill",
        ),
        (
            "==3==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x60\nREAD of size 8 at 0x60 thread T0\n"
            "    #0 0x7f in __interceptor_memcpy ../interceptors.inc:827\n    #1 0x55 in pad(char*) /src/pad.cc:3\n",
            "pad",
        ),
        ("CUDA error: an illegal memory access was encountered", ""),
    ],
)
def test_kernel_name_is_extracted_from_unsanitized_output(output, kernel):
    result = classify_exit(ProcessExit(exit_code=1, output=output), Result(Outcome.FAIL), Signatures(), True)
    assert result.cause and result.signature and result.kernel_name == kernel


@pytest.mark.parametrize(
    ("output", "reply", "has_accelerator", "lacks_kernel_log", "expects_fault"),
    [
        ("an illegal memory access was encountered", None, True, True, True),
        ("an illegal memory access was encountered", {"synchronised": False}, True, True, True),
        ("an illegal memory access was encountered", {"synchronised": True}, True, True, False),
        ("an illegal memory access was encountered", None, False, True, False),
        ("an illegal memory access was encountered", None, True, False, False),
        ("CUDA out of memory. Trying a smaller batch", None, True, True, False),
        ("CUDA out of memory. Trying a smaller batch\nscan failed with CUDA error 700", None, True, True, True),
        ("cuDNN plan 3: CUDNN_STATUS_EXECUTION_FAILED", None, True, True, False),
    ],
)
def test_fault_message_fails_a_success_only_without_other_evidence(
    output, reply, has_accelerator, lacks_kernel_log, expects_fault
):
    for outcome, status in ((Outcome.PASS, 0), (Outcome.SKIP, 77)):
        process_exit = ProcessExit(reply, exit_code=status, output=output)
        result = classify_exit(process_exit, Result(outcome), Signatures(), has_accelerator, lacks_kernel_log)
        assert result.outcome is (Outcome.GPU_FAULT if expects_fault else outcome)


def test_overflowed_output_is_no_success_when_the_verdict_depends_on_output():
    def classify_overflow(outcome, lacks_kernel_log):
        result = classify_exit(
            ProcessExit(exit_code=0, output_overflowed=True), Result(outcome), Signatures(), True, lacks_kernel_log
        )
        return result.outcome, result.unreached

    assert classify_overflow(Outcome.PASS, False) == (Outcome.PASS, False)
    assert classify_overflow(Outcome.PASS, True) == classify_overflow(Outcome.XFAIL, False) == (Outcome.ERROR, True)
    assert classify_overflow(Outcome.FAIL, False) == (Outcome.FAIL, True)
