"""Making every Python process of a test import `startup/sitecustomize.py`."""

import os
from pathlib import Path

from faultcage.model.launch import Launch

STARTUP_MODULE_PATH = Path(__file__).with_name("startup") / "sitecustomize.py"


def add_startup_module(launch: Launch, *directories: str) -> Launch:
    """Return `launch` with a PYTHONPATH of the start-up module's directory, `directories`, and its former value."""
    search_path = [str(STARTUP_MODULE_PATH.parent), *directories]
    if original_value := dict(launch.env).get("PYTHONPATH", os.environ.get("PYTHONPATH")):
        search_path += original_value.split(os.pathsep)
    value = os.pathsep.join(dict.fromkeys(search_path))
    return launch._replace(env=(*launch.env, ("PYTHONPATH", value)))
