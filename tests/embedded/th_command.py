"""Helpers that run the embedded th as a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

DATA_DIRECTORY = Path(__file__).parent / "data"
EMBEDDED_TH_COMMAND = [sys.executable, "-m", "faultcage.embedded"]


def build_fake_gpu_environment(gpu_count=1):
    """Return the environment in which the GPU backend uses the fake CuPy in data/standin, with `gpu_count` devices."""
    return {"FAULTCAGE_TH_DEVICE": "gpu", "PYTHONPATH": str(DATA_DIRECTORY / "standin"), "STANDIN_GPUS": str(gpu_count)}


def run_th(*args, command=EMBEDDED_TH_COMMAND, cwd=None, **env):
    """Run th with `args` and the variables in `env`. Return the completed process, with stderr merged into `stdout`."""
    return subprocess.run(
        [*command, *args],
        env={**os.environ, "FAULTCAGE_TH_DEVICE": "cpu", **env},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="latin-1",
        timeout=120,
    )


def run_lua(code, **env):
    """Run the Lua `code` with cutorch loaded, and return its output with each run of whitespace as one space.

    The code may use `try(f, ...)`, which prints the error that `f(...)` raises.
    """
    prelude = """
        function try(...)
           local ok, message = pcall(...)
           if ok then message = 'no error' end
           print(message)
        end
    """
    output = run_th("-lcutorch", "-e", prelude, "-e", code, **env).stdout
    return " ".join(output.split())
