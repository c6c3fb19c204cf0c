"""Faults that only the kernel log, NVML or a native binary reports. Each one ends with its process."""

import shutil
import subprocess
from contextlib import closing

import pytest
from test_on_a_real_gpu import pytestmark, require_module  # noqa: F401

from faultcage.devices.vendors.nvidia import XidEventSource

KERNELS = """
extern "C" __global__ void stray(float *data) { data[-(1LL << 38)] = 1; }
extern "C" __global__ void spin(float *data) { for (long long t = clock64(); clock64() - t < 8000000000LL;); }
"""
LAUNCH = f"""
import cupy
def launch(name):
    cupy.RawKernel({KERNELS!r}, name)((1,), (1,), (cupy.zeros(1, "float32"),))
    try: cupy.cuda.runtime.deviceSynchronize()
    except Exception: pass
"""
NATIVE = f"""
#include <gtest/gtest.h>
{KERNELS}
static void work(bool faults) {{
    float *data;
    ASSERT_EQ(cudaMalloc(&data, 4), cudaSuccess);
    if (faults) stray<<<1, 1>>>(data);
    cudaDeviceSynchronize();
}}
TEST(Kernel, Before) {{ work(false); }}
TEST(Kernel, IgnoresItsFault) {{ work(true); }}
TEST(Kernel, After) {{ work(false); }}
"""


@require_module("cupy")
def test_suppressed_fault_is_detected_and_reported_by_nvml(project):
    project.write_file("kernels.py", LAUNCH)
    suppressing_command = "python -c \"import kernels, os; kernels.launch('stray'); os._exit(0)\""
    with closing(XidEventSource()) as event_source:
        finished = project.run_list(f"before $ true\nhides $ {suppressing_command}\nafter $ true")
        assert any("): 31, " in line for line in event_source.read_lines()) and not event_source.error_message
    assert finished.outcomes == {"before": "pass", "hides": "gpu_fault", "after": "pass"}, finished.out


@require_module("cupy")
def test_spinning_kernel_times_out_and_the_other_test_passes(project):
    project.write_file(
        "test_it.py", LAUNCH + "def test_spins(): launch('spin')\ndef test_works(): assert cupy.ones(1).get()"
    )
    finished = project.run_list("[timeout=2] test_it.py::test_spins\ntest_it.py::test_works")
    assert list(finished.outcomes.values()) == ["timeout", "pass"], finished.out


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_googletest_case_that_ignores_its_fault_is_a_gpu_fault(project):
    source = project.write_file("kernel_test.cu", NATIVE)
    build_command = ["nvcc", "-arch=native", source, "-lgtest_main", "-lgtest", "-o", project.path / "kernel_test"]
    build_result = subprocess.run(build_command, capture_output=True, text=True)
    if "gtest/gtest.h" in build_result.stderr and build_result.returncode:
        pytest.skip("googletest is not installed")
    assert build_result.returncode == 0, build_result.stderr
    for options in [], ["--isolation=bundle", "-j1"]:
        finished = project.run_list("./kernel_test", *options)
        assert list(finished.outcomes.values()) == ["pass", "gpu_fault", "pass"], finished.out
