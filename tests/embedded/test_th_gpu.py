"""Tests of the GPU backend, using the fake CuPy in data/standin."""

import pytest
from th_command import build_fake_gpu_environment, run_lua, run_th

from faultcage.lists.files import SHIPPED, read_list
from faultcage.lists.parser import parse_list


@pytest.mark.parametrize("ulps", ["-4", "4"])
def test_shipped_suite_passes_on_two_devices_with_maximum_rounding_error(ulps):
    # The stream and event tests queue gigabytes of work, to provoke races that the fake CuPy cannot have.
    fast_test_patterns = "{'^[^cs]', '^c[^u]', '^cu[^d]', '^cuda[^E]', '^s[^t]', '^st[^r]'}"
    output = run_th(
        "-lcutorch", "-e", f"cutorch.test({fast_test_patterns}, 1)", STANDIN_ULPS=ulps, **build_fake_gpu_environment(2)
    ).stdout
    assert output.endswith("in 157 tests with 0 failures and 0 errors\n"), output


def test_integer_results_are_exact_when_pow_is_inexact():
    output = run_lua(
        """
        local sides, Int = torch.CudaDoubleTensor{{3, 4}}, torch.CudaIntTensor
        print(torch.CudaDoubleTensor{3}:pow(1)[1] < 3, sides:norm() == 5, sides:norm(1) == 7)
        print(sides:dist(sides * 2) == 5, sides:clone():renorm(2, 1, 5):equal(sides))
        print(unpack(Int{3, -2, 2, -1, 1, 0}:cpow(Int{1, 3, -1, -3, -2, 0}):totable()))
        """,
        **build_fake_gpu_environment(),
    )
    assert output == "true " * 5 + "3 -8 0 -1 1 1"


def test_entries_marked_single_stream_use_only_the_default_stream():
    entries_by_list = {name: parse_list(read_list(SHIPPED / f"{name}.txt"), name, SHIPPED) for name in ("all", "smoke")}
    single_stream_tests = {
        entry.target
        for list_entries in entries_by_list.values()
        for entry in list_entries
        if entry.options.streams == 1
    }
    env = build_fake_gpu_environment(2) | {"STANDIN_ONE_STREAM": "1"}

    def run_tests(names):
        patterns = ", ".join(f"'^{name}$'" for name in names)
        return run_th("-lcutorch", "-e", f"cutorch.test({{{patterns}}}, 1)", **env).stdout

    assert run_tests(single_stream_tests).endswith("in 151 tests with 0 failures and 0 errors\n")
    assert "in 1 test with 0 failures and 1 error" in run_tests(["copyAsync"])


@pytest.mark.parametrize(
    ("code", "expected_waits"),
    [
        ("cutorch.streamWaitFor(0, {1, 2})", {"0.0<0.1", "0.0<0.2"}),
        ("cutorch.streamBarrier{1, 2}", {"0.1<0.1", "0.1<0.2", "0.2<0.1", "0.2<0.2"}),
        ("cutorch.streamWaitForMultiDevice(2, 1, {[1] = {2}})", {"1.1<0.2"}),
        ("cutorch.streamBarrierMultiDevice{{1}, {1}}", {"0.1<0.1", "0.1<1.1", "1.1<0.1", "1.1<1.1"}),
        ("cutorch.setStream(1); local e = cutorch.Event(); cutorch.setStream(2); e:waitOn()", {"0.2<0.1"}),
    ],
)
def test_synchronization_call_makes_the_specified_streams_wait(code, expected_waits):
    create_streams_in_order = "cutorch.reserveStreams(2); cutorch.setStream(1); cutorch.setStream(2); "
    assert (
        set(run_lua(create_streams_in_order + code, STANDIN_TRACE="1", **build_fake_gpu_environment(2)).split())
        == expected_waits
    )


def test_missing_cupy_names_the_extras_and_does_not_fall_back(tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart is missing')")
    output = run_lua("print(cutorch, torch.CudaTensor)", FAULTCAGE_TH_DEVICE="gpu", PYTHONPATH=str(tmp_path))
    assert "CuPy cannot be imported (libcudart is missing)" in output
    assert "faultcage[cuda12]" in output
    assert output.endswith("nil nil")


def test_cupy_error_is_reported_when_no_device_is_visible():
    output = run_lua("print(cutorch)", **build_fake_gpu_environment(0))
    assert "cudaErrorNoDevice: no CUDA-capable device is detected" in output
    assert "CUDA_VISIBLE_DEVICES" in output
    assert output.endswith("nil")


@pytest.mark.parametrize(
    ("kernel", "expected_message"),
    [("writeOutOfBounds", "an illegal memory access was encountered"), ("failAssert", "device-side assert triggered")],
)
def test_device_fault_raises_in_lua_and_sets_the_exit_code(kernel, expected_message):
    process = run_th(
        "-lcutorch",
        "-e",
        f"cutorch.embedded.{kernel}(); print(pcall(cutorch.synchronizeAll))",
        **build_fake_gpu_environment(),
    )
    caught_error, exit_error = process.stdout.splitlines()
    assert caught_error.startswith("false")
    assert caught_error.endswith(expected_message)
    assert exit_error.endswith(expected_message)
    assert process.returncode == 1


def test_cpu_backend_has_one_device_and_rejects_fault_injection():
    output = run_lua("cutorch.synchronizeAll(); print(cutorch.getDeviceCount()); try(cutorch.embedded.failAssert)")
    assert output.startswith("1 ")
    assert "cutorch.embedded.failAssert needs a GPU" in output


def test_copies_work_across_devices_but_kernels_do_not():
    output = run_lua(
        """
        local first = torch.CudaTensor{{1, 2}, {3, 4}}
        cutorch.setDevice(2)
        local second = torch.CudaIntTensor(4):copy(first:t())
        first[1][1] = 9
        print(second:getDevice(), second[2], first:float()[1][1], cutorch.getDeviceProperties(2).name)
        try(first.sum, first); try(cutorch.setDevice, 3); try(cutorch.setStream, 1)
        """,
        **build_fake_gpu_environment(2),
    )
    assert output.startswith("2 3 9 Stand-in")
    for expected_message in ("is on device 1, but the current device is 2", "3 is not a device", "1 is not a stream"):
        assert expected_message in output
