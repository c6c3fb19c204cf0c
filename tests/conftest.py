import shutil
from functools import partial

import pytest
from project import Project
from simulated_gpu import SimulatedGpu, build_libraries


@pytest.fixture
def project(tmp_path):
    temporary_project = Project(tmp_path)
    yield temporary_project
    temporary_project.kill_processes()


@pytest.fixture(scope="session")
def simulated_libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    return build_libraries(tmp_path_factory.mktemp("libraries"))


@pytest.fixture
def simulate(tmp_path, simulated_libraries):
    """Return a function that creates the test's SimulatedGpu from that class's options."""
    return partial(SimulatedGpu, tmp_path / ".gpu", simulated_libraries)
