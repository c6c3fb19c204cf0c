import random
import subprocess
import sys
from pathlib import Path

import pytest

from faultcage.devices import signatures as signatures_module
from faultcage.devices.signature_files import SOURCES, read_signatures
from faultcage.devices.signatures import Finding, Signatures
from faultcage.model.outcomes import Cause
from faultcage.util.errors import SetupError

BUILT_IN_SIGNATURES = Signatures.load_files([])
FAULT_LINE = "RuntimeError: CUDA error: an illegal memory access was encountered"
PYTORCH_HINT = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."


def diagnose_cause(output, signal=None, signatures=BUILT_IN_SIGNATURES):
    finding = signatures.diagnose_failure(output, signal)
    if finding is None:
        return None
    return finding.cause


@pytest.mark.parametrize(
    ("expected", "output"),
    [
        ("kernel_error", "RuntimeError: NPU function error: sync, error code is 507035"),
        ("memory_fault", "error code is 507015\nerrorStr: The write address of the MTE instruction is out of range."),
        ("device_hang", "aclrtSynchronizeDevice failed, ret = 507014"),
        ("device_lost", "rtStreamSynchronize execute failed, reason=[hbm Multi-bit ECC error]"),
        ("device_oom", "error code is 507013\nalloc device memory failed, runtime result = 207001"),
        ("no_device", "NPU function error: SetDevice, error code is 107001"),
        (None, "call aclnnAdd failed, error code is 161002\nmax error 0.507015, max error 15070153"),
        ("device_hang", "Synapse detected a device critical error that requires a restart. [No progress error]"),
        ("device_oom", "RuntimeError: FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::4096"),
        ("no_device", "RuntimeError: synStatus=8 [Device not found] Device acquire failed."),
        (None, "RuntimeError: Graph compile failed. synStatus=synStatus 26 [Generic failure]."),
        ("memory_fault", "th: cuda runtime error (700) : an illegal memory access was encountered at scan.cu:9"),
        ("memory_fault", "CUDARuntimeError: cudaErrorMisalignedAddress: misaligned address"),
        ("memory_fault", "RuntimeError: CUDA error: misaligned address\n" + PYTORCH_HINT),
        ("memory_fault", "Memory access fault by GPU node-4 on address 0x1000. Reason: Unknown."),
        ("memory_fault", "========= Invalid __shared__ write of size 8 bytes"),
        ("memory_fault", "AssertionError: sync failed: an illegal memory access was encountered"),
        ("memory_fault", "check: expected cudaSuccess, got cudaErrorIllegalAddress"),
        ("memory_fault", "RuntimeError: CUBLAS_STATUS_EXECUTION_FAILED\n" + FAULT_LINE),
        ("memory_fault", "  what():  HIP error: an illegal memory access was encountered"),
        ("device_assert", "scan.cu:7: void scan(): block: [2,0,0], thread: [5,0,0] Assertion `i < n` failed."),
        ("device_assert", "Error: ops/take.cu.h:12 Assertion `i < n` failed. Bad index\nunspecified launch failure"),
        ("kernel_error", "OSError: (External) CUDA error(719), unspecified launch failure."),
        ("kernel_error", "RuntimeError: CUDA error: unknown error"),
        ("kernel_error", "Callback: Queue 0x10 aborting with error : HSA_STATUS_ERROR_INVALID_ARGUMENT"),
        ("device_hang", "JaxRuntimeError: INTERNAL: CUDA_ERROR_LAUNCH_TIMEOUT"),
        ("device_hang", "HW Exception by GPU node-3 (Agent handle: 0x1) reason :GPU Hang"),
        ("device_lost", "zeCommandQueueSynchronize returned ZE_RESULT_ERROR_DEVICE_LOST"),
        ("device_lost", "CUDA error: uncorrectable NVLink error detected during the execution"),
        ("device_oom", "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 64 bytes"),
        ("device_oom", "HIP out of memory. Tried to allocate 2 GiB\nCUDNN_STATUS_EXECUTION_FAILED"),
        ("host_oom", "terminate called after throwing an instance of 'std::bad_alloc'"),
        ("host_oom", "Traceback (most recent call last):\nMemoryError"),
        ("no_device", "RuntimeError: Unable to initialize backend 'cuda': no luck"),
        ("no_device", "cuda runtime error (999) : unknown error at lib/THC/THCGeneral.c:20"),
        ("no_device", "RuntimeError: no CUDA GPU detected"),
        ("host_crash", "..FFatal Python error: Bus error"),
        ("host_crash", "sh: line 1:  4242 Segmentation fault      ./scan"),
        ("memory_fault", "scan.cu:9 failed\nerror: misaligned address"),
        ("memory_fault", "scan failed with CUDA error 700"),
        ("kernel_error", "XPU runtime: Exception in kernel execution"),
        ("kernel_error", "CUDA stream: failed to synchronize"),
        ("device_hang", "[Rank 1] Watchdog caught collective operation timeout\nAborted (core dumped)"),
        ("device_oom", "error: could not allocate 2 GiB of device memory"),
        ("host_oom", "luajit: loader.lua:4: not enough memory"),
        ("no_device", "cudaErrorUnknown: unknown error\n  in cudaSetDevice"),
        ("no_device", "RuntimeError: this extension was not built with GPU support"),
        ("no_device", "ImportError: libcudnn_ops.so.9: cannot open shared object file"),
        ("no_device", "error: unsupported target: 'gfx000'"),
        ("no_device", "could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR"),
        ("host_crash", "warning: no GPU detected\nlauncher: rank 3 died from signal 11"),
        ("host_crash", "worker ended with exit code -6"),
        ("no_device", "CUDA launch ended with error 98"),
        ("device_oom", "solve.cu:4: cuSOLVER error: 2"),
        ("host_crash", "段错误"),
        (None, "CUDA launch ended with error 980"),
        (None, "the ship API failed with error 100"),
        (None, "panicked: misaligned address"),
        (None, "the clock failed to synchronize"),
        (None, "error: unsupported target: 'wasm32'"),
        (None, "worker ended with exit code 1"),
        (None, "AssertionError: expected exit code 134"),
        (None, "ImportError: libpng.so.16: cannot open shared object file"),
        (None, "uncorrectable ECC errors on the GPU: 0"),
        (None, "UserWarning: Plan failed with an OutOfMemoryError: CUDA out of memory"),
        (None, "RuntimeError: CUDA error: invalid configuration argument\n" + PYTORCH_HINT),
        (None, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: too many resources requested for launch"),
        (None, "scan.c:3: runtime error: load of misaligned address 0x3 for type 'int'"),
        (None, "libgomp.so.1: cannot allocate memory in static TLS block"),
        (None, "INFO: Unable to initialize backend 'tpu': no libtpu.so"),
        (None, "AssertionError: 'an illegal memory access was encountered' not found in 'fine'"),
        (None, "E       assert 'device-side assert triggered' in ''"),
        (None, "E        Regex: 'CUDA out of memory'"),
        (None, "expected an error like: device-side assert triggered"),
        (None, "FAILED test_errors.py::test_name[CUDA_ERROR_ILLEGAL_ADDRESS] - assert 1 == 2"),
        (None, "FAIL: test_cuda_error_illegal_address (Errors.test_cuda_error_illegal_address)"),
        (None, "SKIPPED [1] test_x.py:3: No CUDA GPUs are available"),
        (None, "   41 |     case cudaErrorIllegalAddress:"),
        (None, ""),
    ],
)
def test_output_is_diagnosed_with_expected_cause(expected, output):
    assert diagnose_cause(output) == expected


@pytest.mark.parametrize("runner", [[], ["-m", "pytest", "-p", "no:cacheprovider", "--color=yes", "-l"]])
def test_traceback_matches_error_line_but_not_source_code(tmp_path, runner):
    def run_failing_statement(statement):
        (tmp_path / "test_it.py").write_text(
            "def test_it():\n"
            '    """Guards against an illegal memory access."""\n'
            '    known = ["cudaErrorIllegalAddress",\n'
            '             "unspecified launch failure"]\n'
            f"    {statement}\n"
            "if __name__ == '__main__':\n"
            "    test_it()\n"
        )
        result = subprocess.run(
            [sys.executable, "-B", *runner, "test_it.py"], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 1
        return result.stdout + result.stderr

    assert diagnose_cause(run_failing_statement('print({}["key"], "device-side assert triggered")')) is None
    assert (
        diagnose_cause(
            run_failing_statement('raise RuntimeError("CUDA error: the launch timed out and was terminated")')
        )
        == "device_hang"
    )


def test_output_takes_precedence_over_signal():
    assert diagnose_cause(FAULT_LINE + "\nAborted (core dumped)", "SIGABRT") == "memory_fault"
    assert [diagnose_cause("", name) for name in ("SIGSEGV", "SIGFPE", "SIGKILL")] == ["host_crash", "host_crash", None]


def test_matching_line_is_extracted_from_binary_noise_and_escapes():
    noise = random.Random(0).randbytes(100_000).decode(errors="replace") + "İ"
    output = (
        f"{noise}\n 10%\r\x1b[1;31mRuntimeError: CUDA error: an \x1b[0millegal memory access was encountered\r\n{noise}"
    )
    assert BUILT_IN_SIGNATURES.diagnose_failure(output, None) == Finding(
        Cause.MEMORY_FAULT, FAULT_LINE, "illegal-access"
    )


@pytest.mark.parametrize(
    "false_match",
    [
        "AssertionError: 'an illegal memory access' not found in '{}'\n",
        '  File "a.py", line {}, in f\n    check("an illegal memory access")\n',
        '    check("an illegal memory access", {})\n>   assert False\n',
    ],
)
def test_fault_is_found_among_many_false_matches(false_match):
    repeated_lines = "".join(map(false_match.format, range(1200)))
    assert diagnose_cause(repeated_lines) is None
    assert (
        BUILT_IN_SIGNATURES.diagnose_failure(f"{repeated_lines}{FAULT_LINE}\n{repeated_lines}", None).line == FAULT_LINE
    )


def test_fault_is_found_in_very_long_line():
    finding = BUILT_IN_SIGNATURES.diagnose_failure("." * 500_000 + FAULT_LINE + "." * 500_000, None)
    assert finding.cause == "memory_fault" and len(finding.line) <= 1000


def test_only_framework_warnings_count_as_no_device():
    line = "WARNING: An NVIDIA GPU may be present on this machine, but jaxlib lacks CUDA. Falling back to cpu."
    finding = BUILT_IN_SIGNATURES.find_no_device_warning(f"start\n{line}\nOK")
    assert (finding.cause, finding.line) == (Cause.NO_DEVICE, line)
    assert diagnose_cause(line) == "no_device"
    assert diagnose_cause(line, "SIGSEGV") == "host_crash"
    assert BUILT_IN_SIGNATURES.find_no_device_warning("UserWarning: no XPU found in runtime, so the CPU is used")
    for output in ("", FAULT_LINE, "reference: falling back to CPU for the comparison", "no CUDA-capable device"):
        assert BUILT_IN_SIGNATURES.find_no_device_warning(output) is None


@pytest.mark.parametrize("source", [source for source in SOURCES if source != "operator"])
def test_unconditional_built_in_phrase_yields_its_own_cause(source):
    data_directory = Path(signatures_module.__file__).with_name("data")
    paths = [*data_directory.glob(f"{source}.toml"), *data_directory.glob(f"{source}/*.toml")]
    built_in = [signature for path in paths for signature in read_signatures(path, source)]
    match_line = {
        "output": lambda line: (
            BUILT_IN_SIGNATURES.diagnose_failure(line, None)
            or BUILT_IN_SIGNATURES.find_cause(line, {"resource_limit"}, include_inconclusive=True)
        ),
        "no_device": BUILT_IN_SIGNATURES.find_no_device_warning,
    }.get(source, BUILT_IN_SIGNATURES.match_kernel_line)
    unconditional = [
        signature
        for signature in built_in
        if signature.cause and not (signature.required_pattern or signature.context_pattern)
    ]
    expected = [(phrase, signature.cause) for signature in unconditional for phrase in signature.phrases]
    assert expected and [(phrase, getattr(match_line(phrase), "cause", None)) for phrase, _ in expected] == expected


def test_user_signatures_take_precedence_over_built_in(tmp_path):
    path = tmp_path / "npu.toml"
    text = """
        [[signature]]
        cause = "none"
        text = "self-test:"
        [[signature]]
        cause = "device_lost"
        regex = '^NPU \\d+ went away$'
        [[signature]]
        cause = "device_hang"
        text = ["Watchdo", "never said"]
        unless = "armed"
        [[signature]]
        cause = "device_oom"
        text = "pool is empty"
        near = '\\bnpu\\b'
        [[signature]]
        source = "no_device"
        cause = "no_device"
        text = "emulating"
    """
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    signatures = Signatures.load_files([path])
    assert diagnose_cause(f"{FAULT_LINE}\nNPU 3 went away\r\n", signatures=signatures) == "device_lost"
    assert diagnose_cause("self-test: " + FAULT_LINE, signatures=signatures) is None
    repeated_lines = "self-test: NPU 1 went away\nNPU 2 went away, it said\nwatchdog armed\n" * 600
    assert diagnose_cause(f"{repeated_lines}watchdog bit\n{repeated_lines}", signatures=signatures) == "device_hang"
    assert [diagnose_cause(line, signatures=signatures) for line in ("watchdog bit", "watchdog armed")] == [
        "device_hang",
        None,
    ]
    gaps = ("\n", "\n" * 600)
    assert [diagnose_cause(f"NPU 3:{gap}pool is empty", signatures=signatures) for gap in gaps] == ["device_oom", None]
    assert signatures.find_no_device_warning("Emulating the NPU").line == "Emulating the NPU"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"\xff\xfe[", "UTF-8"),
        (b"", r"\[\[signature\]\]"),
        (b"[signature]\ncause='none'", r"\[\[signature\]\]"),
        (b'[[signature]]\nregex="\\d"', "line 2.*single quotes"),
        (b"[[signature]]\ntext='x'", "cause is missing"),
        (b"[[signature]]\ncause='hang'\ntext='x'", "signature 1: cause cannot be 'hang'.*device_hang"),
        (b"[[signature]]\ncause='none'\npattern='x'", "key cannot be 'pattern'"),
        (b"[[signature]]\ncause='none'", "needs text or a regex"),
        (b"[[signature]]\ncause='none'\ntext=['']", "text must be"),
        (b"[[signature]]\ncause='none'\nregex='('", "not a regular expression"),
        (b"[[signature]]\ncause='none'\nregex=['a']", "not a regular expression"),
        (b"[[signature]]\ncause='none'\nregex='a|'", "empty line"),
        (b"[[signature]]\ncause='none'\ntext='x'\nnear='y'", "near is for output"),
        (b"[[signature]]\ncause='host_oom'\ntext='x'\nnear='y'\nsource='kernel_log'", "near is for output"),
        (b"[[signature]]\ncause='host_oom'\ntext='x'\nsource='no_device'", "no_device or none"),
    ],
)
def test_invalid_signature_file_raises_error_with_reason(tmp_path, content, message):
    path = tmp_path / "bad.toml"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SetupError, match=message):
        Signatures.load_files([path])
