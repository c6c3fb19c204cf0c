"""`--sanitize` with the real Compute Sanitizer: `./check.sh tests/gpu -n0`."""

import shutil

import pytest
from test_on_a_real_gpu import pytestmark, require_module  # noqa: F401

OVERRUN = """
import unittest, cupy, {framework}
WRITE = cupy.RawKernel('extern "C" __global__ void write_at(float *p, long i) {{ p[i] = 1; }}', "write_at")
def write(index):
    tensor = {tensor}
    WRITE((1,), (1,), (cupy.uint64({address}), cupy.int64(index)))
    cupy.cuda.runtime.deviceSynchronize()
class T(unittest.TestCase):
    def test_a_last_element(self):
        write(99)
    def test_b_one_past(self):
        write(100)
    def test_c_handled_api_error(self):
        self.assertRaises(cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.runtime.malloc, 1 << 50)
"""


@require_module("cupy")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on PATH")
@pytest.mark.parametrize(
    ("framework", "tensor", "address"),
    [
        ("cupy", "cupy.ones(100, 'float32')", "tensor.data.ptr"),
        pytest.param("torch", "torch.ones(100, device='cuda')", "tensor.data_ptr()", marks=require_module("torch")),
        pytest.param("jax", "jax.numpy.ones(100)", "tensor.unsafe_buffer_pointer()", marks=require_module("jax")),
    ],
)
def test_off_by_one_write_is_detected_only_by_the_sanitizer(project, framework, tensor, address):
    project.write_file("test_overrun.py", OVERRUN.format(framework=framework, tensor=tensor, address=address))
    text = "test_overrun.py\nno_cuda $ true"
    assert list(project.run_list(text).outcomes.values()) == ["pass"] * 4
    rows = project.wait_for_command(project.start_command("--list=list.txt", "--sanitize"), timeout=600).rows
    assert [(row["outcome"], row["kernel"]) for row in rows.values()] == [
        ("pass", ""),
        ("gpu_fault", "write_at"),
        ("pass", ""),
        ("pass", ""),
    ]
