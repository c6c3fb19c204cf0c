"""A short run imports only the modules that it uses."""

import subprocess
import sys

from project import COMMAND


def test_passing_run_imports_no_slow_library(project):
    project.write_file("test_a.py", "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): pass")
    command = [sys.executable, "-X", "importtime", COMMAND[1], "test_a.py", "--devices=cpu"]
    process_result = subprocess.run(
        command, cwd=project.path, env=project.env, capture_output=True, text=True, check=True
    )
    imported_modules = {line.rpartition(" ")[2] for line in process_result.stderr.splitlines()}
    assert "faultcage.api" in imported_modules
    # psutil is imported only to find the processes of a lost supervisor, so a clean exit must not need it.
    assert not imported_modules & {"psutil", "tabulate", "rich", "pandas", "numpy", "jinja2", "importlib.metadata"}
