"""A host with simulated H100s. The real command runs on it with only the variables in `SimulatedGpu.env`.

One C library replaces both libcuda.so.1 and libnvidia-ml.so.1. cuda.c defines the latencies, and state.h the state.
Tests use the device through python/simulated_cuda.py, or through the fake CuPy, as the embedded th does.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).resolve().parent


def build_libraries(directory):
    """Compile the driver libraries into `directory`, and return it."""
    directory.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", directory / "libcuda.so.1", *SOURCE_DIRECTORY.glob("*.c")], check=True
    )
    # One library under two names is loaded once, so a process has one descriptor for each file with locks.
    (directory / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    return directory


class SimulatedGpu:
    """Keeps its state in `directory`. `scale` multiplies the latencies: 1 matches an H100, and 0 disables them."""

    def __init__(
        self, directory, library_directory, devices=1, memory_mb=81_000, scale=0.0, exclusive=False, mps=False
    ):
        self.directory = directory
        self.memory_mb = memory_mb
        (directory / "mps").mkdir(parents=True)
        (directory / "scale").write_text(str(scale))
        for name in ("kernel.log", "contexts"):
            (directory / name).touch()
        if mps:
            os.mkfifo(directory / "mps" / "control")
        for device in range(devices):
            self.get_device_file("memory_mb", device).parent.mkdir()
            self.get_device_file("memory_mb", device).write_text(str(memory_mb))
            if exclusive:
                self.get_device_file("exclusive", device).touch()
        self.env = {
            "SIMULATED_GPU": str(directory),
            "LD_LIBRARY_PATH": str(library_directory),
            "PYTHONPATH": str(SOURCE_DIRECTORY / "python"),
            "CUDA_MPS_PIPE_DIRECTORY": str(directory / "mps"),
            "FAULTCAGE_TH_DEVICE": "gpu",
        }
        #: The option that makes a run read this host's kernel log. A run needs no other option.
        self.kernel_log = f"--kernel-log={directory / 'kernel.log'}"
        self.options = [self.kernel_log]
        reset_command = shlex.join([sys.executable, "-S", "-m", "simulated_cuda"])
        #: The option that resets a device. As on a real GPU, the reset fails while any process has it open.
        self.recover_option = f"--recover={reset_command} $FAULTCAGE_DEVICE"

    def get_device_file(self, name, device=0):
        """Return the path of the state file `name` of device number `device`. state.h lists the files."""
        return self.directory / f"gpu{device}" / name

    def read_contexts(self):
        """Return the pid, device index and queue count of each context, in order of creation."""
        return [tuple(map(int, line.split())) for line in (self.directory / "contexts").read_text().splitlines()]
