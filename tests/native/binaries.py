"""Building the test binaries, once for all of pytest's workers."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

DATA_DIRECTORY = Path(__file__).with_name("data")


def build_binary(tmp_path_factory, source_name, *link_alternatives):
    """Return the binary for `source_name`, linked with the first of `link_alternatives` that works, or else skip."""
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    binary = directory / source_name
    if not shutil.which("g++"):
        pytest.skip("there is no g++")
    with open(f"{binary}.lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not binary.exists():
            _compile_and_link(DATA_DIRECTORY / f"{source_name}.cc", binary, link_alternatives)
    return binary


def _compile_and_link(source, binary, link_alternatives):
    compilation = _run_compiler("-std=c++17", "-g1", "-c", source, "-o", f"{binary}.o")
    if "No such file" in compilation.stderr:
        pytest.skip(compilation.stderr.splitlines()[0])
    assert compilation.returncode == 0, compilation.stderr
    for libraries in link_alternatives:
        if _run_compiler(f"{binary}.o", *libraries.split(), "-pthread", "-o", binary).returncode == 0:
            return
    pytest.skip(f"cannot link with {' or '.join(link_alternatives)}")


def _run_compiler(*arguments):
    return subprocess.run(["g++", *arguments], capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})


def install_binary(project, binary, relative_path):
    (project.path / relative_path).parent.mkdir(exist_ok=True)
    shutil.copy(binary, project.path / relative_path)


def get_column_by_case(finished, column="outcome"):
    """Return `column` of each row of the run `finished`, by the row's name without its binary."""
    return {name.partition("::")[2] or name: row[column] for name, row in finished.rows.items()}
