"""Finding other Python interpreters for tests that need them."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@functools.cache
def _find_interpreter(version, modules):
    pyenv_root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    pyenv_interpreters = sorted(pyenv_root.glob(f"versions/{version}*/bin/python"))
    check = (
        "import importlib.util, sys\n"
        f"assert sys.version.startswith('{version}') and all(map(importlib.util.find_spec, {modules!r}))\n"
        "print(sys.executable)"
    )
    for candidate in filter(None, [sys.executable, shutil.which(f"python{version}"), *pyenv_interpreters]):
        process = subprocess.run([candidate, "-c", check], capture_output=True, text=True)
        if process.returncode == 0:
            return process.stdout.strip()
    return None


def require_interpreter(version, *modules):
    """Return the path of a Python `version` that has `modules`, from PATH or pyenv. Skip the test if there is none."""
    path = _find_interpreter(version, modules)
    if not path:
        pytest.skip(f"needs {' with '.join([f'Python {version}', *modules])}, on PATH or from pyenv")
    return path


def prepare_environment(project, environment):
    """Set `project` up for `environment`, which is "unittest", "pytest" or a version. Return its interpreter's path."""
    if environment == "pytest":
        project.write_file("conftest.py", "")
    if environment in ("unittest", "pytest"):
        return sys.executable
    return require_interpreter(environment)
