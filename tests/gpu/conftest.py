import os

import pytest


@pytest.fixture
def project(project):
    """Give `project` the visible devices and the lock directory of a real run."""
    del project.env["FAULTCAGE_LOCK_DIR"]
    project.env |= {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
    return project
