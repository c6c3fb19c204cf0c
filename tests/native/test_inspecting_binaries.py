"""Logs, reproducers, wrappers and debuggers for one case of a googletest binary."""

import os
import shutil
import subprocess

import pytest
from test_googletest import CPU_OPTIONS, project  # noqa: F401


def test_log_and_reproducer_cover_only_the_failed_case(project):  # noqa: F811
    project.run_command("build/g::Gemm.WrongF16", *CPU_OPTIONS)
    log = project.run_command("log", "WrongF16").out
    assert "--gtest_filter=Gemm.WrongF16" in log and "max abs err" in log
    project.run_command("reproducer", "WrongF16", "-o", "repro.sh")
    finished = subprocess.run([project.path / "repro.sh"], cwd="/", env={"PATH": os.defpath}, capture_output=True)
    assert finished.returncode == 1 and b"max abs err" in finished.stdout and b"Gemm.Ok" not in finished.stdout


def test_wrapper_exit_status_fails_only_the_case_that_caused_it(project):  # noqa: F811
    wrap = """sh -c '"$@"; case "$*" in *Gemm.Ok*) echo checker: a leak; exit 9; esac' sh"""
    finished = project.run_command("build/g::Gemm.Ok", "build/g::Bad.After", *CPU_OPTIONS, "--wrap", wrap)
    assert list(finished.outcomes.values()) == ["crash", "pass"]
    assert "checker: a leak" in finished.rows["build/g::Gemm.Ok"]["reason"]


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_debug_stops_in_gdb_at_a_crash(project):  # noqa: F811
    finished = project.run_command(
        "debug", "build/g::Bad.Segv", *CPU_OPTIONS, "--with", "gdb -nx -batch -ex run -ex bt --args"
    )
    assert "SIGSEGV" in finished.out and "write_through_null" in finished.out
