"""Every path that needs a real GPU: `./check.sh tests/gpu -n0`. Each fault here ends with its process."""

import subprocess
from functools import cache

import pytest

from faultcage.embedded.th import select_device_type

pytestmark = pytest.mark.skipif(select_device_type() != "gpu", reason="no GPU")


@cache
def is_installed(module):
    """Return whether the `python` on PATH, which runs the tests under test, can find `module`."""
    code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return subprocess.run(["python", "-c", code]).returncode == 0


def require_module(module):
    is_missing = select_device_type() == "gpu" and not is_installed(module)
    return pytest.mark.skipif(is_missing, reason=f"{module} is not installed")


@require_module("cupy")
def test_doctor_finds_and_probes_the_gpu(project):
    finished = project.run_command("doctor", "--th=embedded")
    assert finished.status == 0 and "passes its probe" in finished.out, finished.out


@require_module("cupy")
@pytest.mark.parametrize("isolation", ["process", "bundle"])
def test_shipped_kernel_suite_passes_on_the_gpu(project, isolation):
    driver = project.start_command("--list=all", "--th=embedded", "--known-faults", f"--isolation={isolation}")
    finished = project.wait_for_command(driver, timeout=1800)
    assert finished.status == 0, finished.out
    assert all("needs 2 GPUs" in row["reason"] for row in finished.rows.values() if row["outcome"] == "skip")
    assert "cpu" not in {row["device"] for row in finished.rows.values()}


@require_module("cupy")
def test_real_faults_are_classified_and_contained(project):
    rows = project.run_command("--list=faults").rows
    assert (rows["out_of_bounds"]["cause"], rows["device_assert"]["cause"]) == ("memory_fault", "device_assert")
    assert {row["outcome"] for name, row in rows.items() if name.startswith("healthy")} == {"pass"}


@require_module("torch")
@pytest.mark.parametrize("isolation", ["process", "cold"])
def test_pytorch_is_synchronized_before_its_verdict(project, isolation):
    project.write_file(
        "test_torch.py",
        """
        import unittest, torch
        class T(unittest.TestCase):
            def test_a_faults_later(self):
                torch.ones(4, device="cuda")[torch.tensor([99], device="cuda")]
            def test_b_works(self):
                self.assertEqual(torch.ones(4, device="cuda").sum().item(), 4)
        """,
    )
    assert list(project.run_list("test_torch.py", f"--isolation={isolation}").outcomes.values()) == [
        "gpu_fault",
        "pass",
    ]


@require_module("jax")
def test_jax_passes_on_the_gpu_and_is_an_error_on_the_cpu(project):
    project.write_file(
        "jax_test.py",
        """
        import unittest, jax.numpy as jnp
        ONES = jnp.ones(4)
        class T(unittest.TestCase):
            def test_sum(self):
                self.assertEqual(ONES.sum(), 4)
        """,
    )
    rows = project.run_list("jax_test.py\n[name=fallen env.JAX_PLATFORMS=cpu] jax_test.py").rows
    assert [(row["outcome"], row["cause"]) for row in rows.values()] == [("pass", ""), ("error", "no_device")]
