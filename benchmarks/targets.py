"""The devices that a workload can run on: the CPU, the simulated GPU and a real GPU."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from runners import REPOSITORY_ROOT

TARGET_NAMES = ("cpu", "simulated-gpu", "gpu")


@dataclass(frozen=True)
class Target:
    name: str
    #: The complete environment of every runner.
    environment: dict[str, str]
    #: The only options that faultcage needs for this device.
    faultcage_options: list[str]


def create_target(name: str, work_directory: Path) -> Target:
    """Return the target `name`, one of TARGET_NAMES. A simulated GPU keeps its state under `work_directory`."""
    environment = dict(os.environ)
    if name == "cpu":
        environment |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "FAULTCAGE_TH_DEVICE": "cpu"}
        return Target(name, environment, ["--devices=cpu"])
    if name == "simulated-gpu":
        return _create_simulated_target(work_directory / "simulated-gpu")
    environment["CUDA_VISIBLE_DEVICES"] = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment["FAULTCAGE_TH_DEVICE"] = "gpu"
    # By default each JAX process takes 75% of the device's memory, so no peer could run two.
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return Target(name, environment, [])


def _create_simulated_target(directory: Path) -> Target:
    """Build a simulated GPU with an H100's latencies in `directory`."""
    sys.path.append(str(REPOSITORY_ROOT / "tests"))
    from simulated_gpu import SimulatedGpu, build_libraries

    gpu = SimulatedGpu(directory / "state", build_libraries(directory / "libraries"), scale=1)
    environment = os.environ | gpu.env
    environment |= {"CUDA_VISIBLE_DEVICES": "0", "JAX_PLATFORMS": "cpu", "FAULTCAGE_LOCK_DIR": str(directory)}
    return Target("simulated-gpu", environment, gpu.options)
