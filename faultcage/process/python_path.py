"""Keeping `agent/startup/sitecustomize.py` on the PYTHONPATH of every Python process in a test.

A command such as `PYTHONPATH=src python x.py` replaces the variable. The shell's tracer then edits the interpreter's
environment before its first instruction. The environment cannot grow at that point, so a second variable holds the
same prefix, which is moved from there.
"""

import os
from array import array
from itertools import accumulate
from pathlib import Path

_STARTUP_DIRECTORY = str(Path(__file__).absolute().parent.parent / "agent" / "startup")
_PREFIX = _STARTUP_DIRECTORY + os.pathsep
_PREFIX_VARIABLE = "FAULTCAGE_STARTUP"
#: The indexes of `startstack` and `env_start` among the fields of /proc/PID/stat that follow the command name.
_STACK_START_INDEX = 25
_ENVIRONMENT_START_INDEX = 47


def add_startup_module(environment: dict[str, str]) -> dict[str, str]:
    """Return `environment` with the PYTHONPATH that makes each Python process report to the supervisor."""
    python_path = _prepend_startup_directory(environment.get("PYTHONPATH", ""))
    return environment | {"PYTHONPATH": python_path, _PREFIX_VARIABLE: _PREFIX}


def restore_startup_module(pid: int, argument_count: int) -> None:
    """Put the startup module back on the PYTHONPATH of `pid`, if that is an interpreter whose command replaced it.

    The process must be stopped at its `exec`, which gave it `argument_count` arguments.
    """
    if not os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith(("python", "pypy")):
        return
    variables = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")[:-1]
    prefix_variable = f"{_PREFIX_VARIABLE}={_PREFIX}"
    path_variable = next((variable for variable in variables if variable.startswith("PYTHONPATH=")), "")
    user_path = path_variable.partition("=")[2]
    if prefix_variable not in variables or user_path.split(os.pathsep)[0] == _STARTUP_DIRECTORY:
        return
    new_path_variable = f"PYTHONPATH={_prepend_startup_directory(user_path)}"
    if path_variable:
        replacements = {prefix_variable: f"{_PREFIX_VARIABLE}=", path_variable: new_path_variable}
    else:
        replacements = {prefix_variable: new_path_variable}
    new_variables = [replacements.get(variable, variable) for variable in variables]
    _replace_environment(pid, argument_count, variables, new_variables)


def _prepend_startup_directory(user_path: str) -> str:
    if not user_path:
        return _STARTUP_DIRECTORY
    return _PREFIX + user_path


def _replace_environment(pid: int, argument_count: int, variables: list[str], new_variables: list[str]) -> None:
    """Overwrite the `variables` on the initial stack of `pid` with as many `new_variables`, if they fit."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    text_address = int(fields[_ENVIRONMENT_START_INDEX])
    text, pointers = _encode_environment(variables, text_address)
    new_text, new_pointers = _encode_environment(new_variables, text_address)
    # The stack starts with `argc`, the pointers of `argv`, a null pointer, and the pointers of `envp`.
    pointers_address = int(fields[_STACK_START_INDEX]) + (argument_count + 2) * array("L").itemsize
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        has_expected_layout = os.pread(memory.fileno(), len(pointers), pointers_address) == pointers
        if has_expected_layout and len(new_text) <= len(text):
            os.pwrite(memory.fileno(), new_text.ljust(len(text), b"\0"), text_address)
            os.pwrite(memory.fileno(), new_pointers, pointers_address)


def _encode_environment(variables: list[str], text_address: int) -> tuple[bytes, bytes]:
    """Return the strings of `variables` as they are stored at `text_address`, and the pointers to them."""
    strings = [os.fsencode(variable) + b"\0" for variable in variables]
    addresses = accumulate(map(len, strings[:-1]), initial=text_address)
    return b"".join(strings), array("L", addresses).tobytes()
