"""The wordings with which frameworks report an operator that a backend lacks."""

import pytest

from faultcage.devices.signatures import Signatures
from faultcage.diagnostics.operators import find_operators, record_operators
from faultcage.model.launch import ProcessExit
from faultcage.model.outcomes import Outcome
from faultcage.model.records import Result
from faultcage.util.errors import SetupError

MISSING_HISTC = "NotImplementedError: Could not run 'aten::histc.out' with arguments from the 'npu' backend."
UNSUPPORTED_ROLL = "RuntimeError: \"roll_cuda\" not implemented for 'BFloat16'"
FALLBACK_SUFFIX = "backend and will fall back to run on the CPU."
MISSING_MESSAGES = {
    MISSING_HISTC: "histc",
    "Could not run 'torchvision::nms' with arguments from the 'PrivateUse1' backend": "torchvision::nms",
    "The operator 'aten::_linalg_eigh.eigenvalues' is not currently implemented for the MPS device.": "_linalg_eigh",
    "The operator 'aten::geqrf' is not currently implemented for the XPU device.": "geqrf",
    "NotImplementedError: convolution_overrideable not implemented. You are likely": "convolution",
    "aclnnAngleV2 or aclnnAngleV2GetWorkspaceSize not in libopapi.so": "aclnnAngleV2",
    "RuntimeError: DispatchStub: missing kernel for xpu": "(unnamed)",
    "MLIR translation rule for primitive 'eigh' not found for platform METAL": "eigh",
    "Unimplemented primitive in Pallas TPU lowering for tc: cumsum. Please file an issue": "cumsum",
    "Unimplemented primitive in Pallas Mosaic GPU lowering: sort for lowering semantics": "sort",
    "NOT_FOUND: No FFI handler registered for cu_lu_pivots on a platform Host (canonical host)": "cu_lu_pivots",
    "k.py:8:4: error: failed to legalize operation 'tt.dot' that was explicitly marked illegal": "tt.dot",
    "(NotFound) The kernel `flash_attn` is not registered.": "flash_attn",
    "NOT_IMPLEMENTED : Could not find an implementation for ConvInteger(10) node with name 'c'": "ConvInteger",
}
DTYPE_MESSAGES = {
    UNSUPPORTED_ROLL: ("roll", "bfloat16"),
    "RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'": ("addmm_impl", "float16"),
    "RuntimeError: \"sort\" not implemented for 'ComplexFloat'": ("sort", "complex64"),
    "RuntimeError: \"mul_xpu\" not implemented for 'Float8_e4m3fn'": ("mul", "float8_e4m3fn"),
    "call aclnnAbs failed, detail:EZ1001: Tensor self not implemented for DT_DOUBLE, should": ("aclnnAbs", "float64"),
    "TypeError: neg does not accept dtype bool. Accepted dtypes are": ("neg", "bool"),
    "ValueError: atomic_max does not support bf16": ("atomic_max", "bfloat16"),
    "AssertionError: Unsupported lhs dtype int16": ("dot", "int16"),
    'ValueError("type fp8e4nv not supported in this architecture. ")': ("(unnamed)", "float8e4nv"),
    "of kernel `round` is not registered. Selected wrong DataType `bfloat16`.": ("round", "bfloat16"),
}
FALLBACK_MESSAGES = {
    f"The operator 'aten::linalg_svd' is not currently supported on the MPS {FALLBACK_SUFFIX}": "linalg_svd",
    f"CAUTION: The operator 'aten::lerp.Scalar_out' is not currently supported on the NPU {FALLBACK_SUFFIX}": "lerp",
    f"UserWarning: The operator 'aten::linalg_qr.outon the XPU {FALLBACK_SUFFIX}": "linalg_qr",
    f"UserWarning: The operator 'aten::poisson on the XPU {FALLBACK_SUFFIX}": "poisson",
    "Warning: Aten Op fallback from XPU to CPU happends.": "(unnamed)",
    "I0101 kernel_factory.cc:1] missing XPU kernel: erf, expected_kernel_key:(XPU), fallbacking to CPU one!": "erf",
    "CUDA kernel not found in registries for Op type: Resize node name: resize_1": "Resize",
}


def list_findings(output, outcome=Outcome.ERROR, signatures=None):
    findings = find_operators(Result(outcome), output, signatures or Signatures())
    return [(finding.name, finding.status, finding.dtype) for finding in findings]


@pytest.mark.parametrize(("message", "name"), MISSING_MESSAGES.items())
def test_missing_operator_is_found_unless_the_test_passed(message, name):
    assert list_findings(message) == [(name, "missing", "")]
    assert list_findings(message, Outcome.PASS) == []


@pytest.mark.parametrize(("message", "expected"), DTYPE_MESSAGES.items())
def test_unsupported_dtype_is_found_with_its_numpy_name(message, expected):
    name, dtype = expected
    assert list_findings(message) == [(name, "unsupported_dtype", dtype)]


@pytest.mark.parametrize(("message", "name"), FALLBACK_MESSAGES.items())
def test_repeated_fallback_is_found_once_in_a_passing_test(message, name):
    assert list_findings(f"{message}\n{message}", Outcome.PASS) == [(name, "cpu_fallback", "")]


def test_wording_in_source_code_is_not_a_finding():
    output = f'  File "test_a.py", line 3, in test_a\n    check("{MISSING_HISTC}")\nValueError: wrong shape\n'
    assert list_findings(output) == []


@pytest.mark.parametrize(
    ("message", "output", "expected"),
    [(MISSING_HISTC, "", True), (UNSUPPORTED_ROLL, "", False), ("AssertionError: 1 != 2", MISSING_HISTC, False)],
)
def test_failure_is_state_independent_only_if_its_exception_is_a_missing_operator(message, output, expected):
    result = Result(Outcome.ERROR, message=message)
    record_operators(result, ProcessExit(output=output), Signatures())
    assert len(result.operators) == 1
    assert result.is_state_independent is expected


def test_user_signature_adds_a_wording_and_overrides_a_built_in_one(tmp_path):
    path = tmp_path / "signatures.toml"
    path.write_text(
        "[[signature]]\nsource = 'operator'\nstatus = 'unsupported_dtype'\n"
        "regex = '(?P<operator>\\w+) has no kernel for (?P<dtype>\\w+)'\n"
        "[[signature]]\nsource = 'operator'\nstatus = 'missing'\ntext = 'roll_cuda'\noperator = 'shift'\n"
    )
    findings = list_findings(
        f"Gelu has no kernel for FP16\n{UNSUPPORTED_ROLL}", signatures=Signatures.load_files([path])
    )
    assert findings == [("Gelu", "unsupported_dtype", "float16"), ("shift", "missing", "")]


@pytest.mark.parametrize(
    ("keys", "expected_error"),
    [
        ("source = 'operator'", "status is missing"),
        ("status = 'missing'", "status needs source = 'operator'"),
        ("source = 'operator'\nstatus = 'missing'\ncause = 'none'", "a key cannot be 'cause'"),
        ("source = 'operator'\nstatus = 'missing'\nregex = '(?P<op>x)'", "named group of regex cannot be 'op'"),
        ("source = 'operator'\nstatus = 'missing'\noperator = 3", "operator must be a non-blank string, got 3"),
        ("cause = 'cpu_fallback'", "cause cannot be 'cpu_fallback'"),
    ],
)
def test_invalid_operator_signature_is_refused_with_its_key(tmp_path, keys, expected_error):
    path = tmp_path / "signatures.toml"
    path.write_text(f"[[signature]]\ntext = 'x'\n{keys}\n")
    with pytest.raises(SetupError, match=expected_error):
        Signatures.load_files([path])
