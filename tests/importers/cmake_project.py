"""Helpers that configure a temporary project with the real CMake, and run the real CTest on it."""

import re
import shutil
import subprocess
import textwrap

import pytest

needs_cmake = pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("make")), reason="needs cmake and make")
CMAKE_PREAMBLE = "cmake_minimum_required(VERSION 3.22)\nproject(sample NONE)\nenable_testing()\n"
CTEST_RESULT_LINE = re.compile(r"^ *\d+/\d+ Test +#\d+: (.*?) \.+(?:   |\*\*\*)?(Not Run \(Disabled\)|\w+)", re.M)
VERDICT_BY_CTEST_STATUS = {"Passed": "pass", "Skipped": "skip", "Not Run (Disabled)": "known_fault"}


def configure_project(project, cmake_source, build_directory="build"):
    """Write `cmake_source` to the CMakeLists.txt of `project`, and configure it in `build_directory`."""
    project.write_file("CMakeLists.txt", CMAKE_PREAMBLE + textwrap.dedent(cmake_source))
    subprocess.run(["cmake", "-S", ".", "-B", build_directory], cwd=project.path, check=True, stdout=subprocess.DEVNULL)


def run_ctest(project, build_directory="build"):
    """Run ctest in the `build_directory` of `project`, and return the verdicts by test name."""
    cwd = project.path / build_directory
    output = subprocess.run(["ctest"], cwd=cwd, env=project.env, capture_output=True, text=True).stdout
    return {name: VERDICT_BY_CTEST_STATUS.get(status, "failing") for name, status in CTEST_RESULT_LINE.findall(output)}


def import_ctest_list(project, build_directory="build"):
    """Import the `build_directory` of `project` into list.txt, and return the result of the command."""
    result = project.run_command("import", "ctest", build_directory)
    assert result.status == 0, result.err
    (project.path / "list.txt").write_text(result.out)
    return result
