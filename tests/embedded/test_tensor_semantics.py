"""Compare the embedded tensors with a real Torch7's, and the Cuda types with the host types."""

import math
import shutil

import pytest
from th_command import DATA_DIRECTORY, build_fake_gpu_environment, run_lua, run_th

ROUND_COUNT = "12"


def run_generated_cases(family, **options):
    process = run_th(str(DATA_DIRECTORY / "generated_cases.lua"), "1", ROUND_COUNT, family, **options)
    assert process.returncode == 0, process.stdout
    return [line.split() for line in process.stdout.splitlines()]


def are_tokens_equal(first, second):
    try:
        a, b = float(first), float(second)
    except ValueError:
        return first == second
    return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-4) or (math.isnan(a) and math.isnan(b))


def assert_lines_match(actual, expected):
    assert len(actual) == len(expected) > 1000
    for actual_tokens, expected_tokens in zip(actual, expected, strict=True):
        if len(actual_tokens) != len(expected_tokens) or not all(
            map(are_tokens_equal, actual_tokens, expected_tokens, strict=False)
        ):
            assert " ".join(actual_tokens) == " ".join(expected_tokens)


@pytest.fixture(scope="module")
def host_lines():
    return run_generated_cases("host")


def test_generated_calls_raise_only_for_invalid_arguments(host_lines):
    calls = [(line[0].split("/")[0], line[1] == "raised") for line in host_lines]
    # The view and renorm cases mix valid calls with invalid ones.
    assert {name for name, raised in calls if raised} == {"misuse", "view", "renorm"}
    assert ("misuse", False) not in calls


@pytest.mark.skipif(not shutil.which("th"), reason="needs a real Torch7 on PATH")
def test_host_types_match_a_real_torch7(host_lines):
    assert_lines_match(host_lines, run_generated_cases("host", command=["th"]))


@pytest.mark.parametrize("env", [{}, build_fake_gpu_environment()], ids=["cpu", "fake-cupy"])
def test_cuda_types_match_the_host_types(host_lines, env):
    assert_lines_match(
        run_generated_cases("cuda", **env), [line for line in host_lines if not line[0].startswith("random/")]
    )


def test_views_share_storage_after_it_is_resized():
    output = run_lua("""
        local x = torch.range(1, 4)
        local tail = x:narrow(1, 3, 2):mul(10)
        x:resize(1000)[4] = 7
        print(x[3], tail:sum(), tail:storage() == x:storage(), type(x), #x:storage())
        x:storage():resize(2)
        try(tail.sum, tail); try(function() return tail[1] end); try(tail.totable, tail)
    """)
    assert output.startswith("30 37 true userdata 1000")
    assert (output.count("too small"), output.count("out of bounds")) == (2, 1)


def test_unsupported_function_raises_an_error_with_its_name():
    output = run_lua(
        "try(torch.svd); try(torch.ones(2).median); try(cutorch.deviceReset); try(torch.sin, torch.IntTensor(1))"
    )
    for name in ("torch.svd", "Tensor.median", "cutorch.deviceReset"):
        assert f"{name} is not covered by the embedded th" in output
    assert "invalid arguments to sin: torch.IntTensor" in output


def test_cuda_types_are_defined_only_after_cutorch_is_loaded():
    code = """print(torch.CudaTensor, torch.ones(1).cuda, torch.embedded.device)
              require 'cutorch'; print(torch.ones(1):cuda())"""
    assert run_th("-e", code).stdout.split() == ["nil", "nil", "cpu", "1", "[torch.CudaTensor", "of", "size", "1]"]


def test_unreferenced_tensors_are_freed():
    output = run_lua("""
        for _ = 1, 50 do torch.ByteTensor(2 ^ 25):fill(1) end
        print(io.open('/proc/self/status'):read('*a'):match('VmHWM:%s*(%d+)'))
    """)
    assert int(output) < 800_000
