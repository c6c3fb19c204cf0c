#!/usr/bin/env python3
"""Run a test list: python runtests.py --list all"""

import os
import sys
from importlib.util import find_spec

REQUIRED_MODULES = ("click", "jinja2", "lupa", "pandas", "pexpect", "psutil", "pynvml", "rich", "tabulate")


def can_run_driver() -> bool:
    """Return whether this interpreter has the version and the libraries that the command line needs."""
    if sys.hexversion < 0x030E0000:
        return False
    uses_cluster = any(argument.partition("=")[0] == "--cluster" for argument in sys.argv[1:])
    if uses_cluster and not find_spec("ray"):
        return False
    return all(map(find_spec, REQUIRED_MODULES))


if __name__ == "__main__":
    if "FAULTCAGE_PROGRAM" not in os.environ and not can_run_driver():
        # This may be the interpreter under test, so the driver's libraries go in a .venv of their own.
        os.environ["FAULTCAGE_PROGRAM"] = sys.argv[0]
        script = os.path.join(os.path.dirname(os.path.realpath(__file__)), "runtests.sh")
        os.execv("/bin/sh", ["sh", script, *sys.argv[1:]])

    from faultcage.cli import main

    main()
