"""`--poison` with real device memory: `./check.sh tests/gpu -n0`."""

import pytest
from test_on_a_real_gpu import pytestmark, require_module  # noqa: F401

READS = """
import unittest, {framework}
def allocate(dtype):
    return {allocation}
class T(unittest.TestCase):
    def test_a_healthy(self):
        array = allocate("float32")
        array[:] = 1
        self.assertEqual(float(array.sum()), 4096)
    def test_b_read_float16(self):
        self.assertFalse(bool({framework}.isnan(allocate("float16")).all()))
    def test_c_read_float64(self):
        self.assertFalse(bool({framework}.isnan(allocate("float64")).all()))
"""
ALLOCATIONS = {
    "cupy": "cupy.empty(4096, dtype)",
    "torch": "torch.empty(4096, dtype=getattr(torch, dtype), device='cuda')",
}


@pytest.mark.parametrize("framework", [pytest.param(name, marks=require_module(name)) for name in ALLOCATIONS])
def test_read_of_new_device_memory_fails_only_when_poisoned(project, framework):
    project.write_file("test_reads.py", READS.format(framework=framework, allocation=ALLOCATIONS[framework]))
    assert list(project.run_list("test_reads.py", "--isolation", "process").outcomes.values()) == ["pass"] * 3
    rows = project.run_list("test_reads.py", "--poison", "-j1").rows
    expected = [("pass", ""), ("fail", "uninitialized_memory"), ("fail", "uninitialized_memory")]
    assert [(row["outcome"], row["cause"]) for row in rows.values()] == expected
