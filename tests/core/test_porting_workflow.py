"""The usual porting workflow, one command per step, on a PyTorch-style Python file and a googletest binary."""

import shutil
import subprocess
import sys

import pexpect
import pytest
from project import COMMAND

PYTHON_SOURCE = """
    import sys, unittest

    class TestOps(unittest.TestCase):
        pass

    def make(op, dtype):
        def test(self):
            error = 0.25 if (op, dtype) == ("conv", "bfloat16") else 0
            if sys.stdin.isatty():
                breakpoint()
            self.assertFalse(error, f"{op} is off by {error}")
        setattr(TestOps, f"test_{op}_{dtype}", test)

    for op, dtype in (("conv", "float32"), ("conv", "bfloat16"), ("add", "bfloat16"), ("add", "fp8")):
        make(op, dtype)

    if __name__ == "__main__":
        unittest.main()
"""
NATIVE_SOURCE = """
    #include <gtest/gtest.h>
    TEST(Conv, bfloat16) { EXPECT_EQ(2 + 2, 5) << "a wrong sum"; }
    TEST(Conv, float32) {}
    TEST(Gemm, fp8) { abort(); }
"""
PYTHON_FAILURE, NATIVE_FAILURE = "tests/test_ops.py::TestOps::test_conv_bfloat16", "build/kernels::Conv.bfloat16"


def test_run_select_skip_log_reproduce_and_debug_work_on_python_and_googletest(project):
    project.write_file("tests/test_ops.py", PYTHON_SOURCE)
    source = project.write_file("build/kernels.cc", NATIVE_SOURCE)
    build_command = ["c++", source, "-o", source.with_suffix(""), "-lgtest_main", "-lgtest", "-pthread"]
    if not shutil.which("c++") or subprocess.run(build_command, capture_output=True).returncode:
        pytest.skip("needs a C++ compiler and googletest")
    skip_list = project.write_file("skips.txt", "")
    project.write_file("faultcage.toml", 'list = "skips.txt"\ndevices = "cpu"\nseed = 11')

    full_run = project.run_command("tests/", "build/kernels")
    assert sorted(full_run.outcomes.values()) == ["crash", "fail", "fail", *["pass"] * 4]

    keyword_run = project.run_command("tests/", "build/kernels", "-k", "conv and bfloat16")
    assert keyword_run.outcomes == {PYTHON_FAILURE: "fail", NATIVE_FAILURE: "fail"}

    assert list(project.run_command("build/kernels::Conv").outcomes.values()) == ["fail", "pass"]

    # A run from another directory of the repository has the same options and the same known faults.
    skip_list.write_text("#*fp8*  # no fp8 on this card\n")
    subdirectory_run = project.run_command(".", "../build/kernels", cwd=project.path / "tests")
    assert {row["seed"] for row in subdirectory_run.rows.values()} == {
        "11"
    } and subdirectory_run.rows.keys() == full_run.rows.keys()
    skipped_names = [name for name, row in subdirectory_run.rows.items() if "no fp8" in row["reason"]]
    assert [subdirectory_run.outcomes[name] for name in skipped_names] == ["known_fault"] * 2

    for name, expected_message in ((PYTHON_FAILURE, "conv is off by 0.25"), (NATIVE_FAILURE, "a wrong sum")):
        assert expected_message in project.run_command("log", name).out
        assert project.run_command("reproducer", name, "-o", "repro.sh").status == 0
        # The base interpreter of this virtual environment does not have faultcage installed.
        minimal_environment = {"PATH": "/usr/bin:/bin", "TEST_PYTHON": sys._base_executable}
        reproduction = subprocess.run(
            ["sh", project.path / "repro.sh"],
            cwd="/",
            env=minimal_environment,
            input="",
            capture_output=True,
            text=True,
        )
        assert reproduction.returncode == 1 and expected_message in reproduction.stdout + reproduction.stderr

    debug_arguments = [*COMMAND[1:], "debug", PYTHON_FAILURE]
    with pexpect.spawn(
        COMMAND[0], debug_arguments, cwd=project.path, env=project.env, encoding="utf-8", timeout=120
    ) as terminal:
        terminal.expect_exact("(Pdb)")
        terminal.sendline("p error * 4")
        terminal.expect_exact("1.0")
        terminal.sendline("continue")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 1
