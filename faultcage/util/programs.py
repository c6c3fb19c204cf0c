"""Lookup of the programs that run tests."""

import os
import shutil

#: Most lists are derived from bash scripts. In a POSIX shell, a `[[` condition is false without failing the command.
SHELL = shutil.which("bash") or "/bin/sh"
#: The exit codes with which a shell reports that it could not start a command.
CANNOT_EXECUTE_STATUSES = (126, 127)


def find_program(name: str) -> str | None:
    """Return the absolute path of the program `name`, or None if it is not found.

    Symbolic links are not resolved, since a virtual environment's interpreter is one.
    """
    path = shutil.which(os.path.expanduser(name))
    if path is None:
        return None
    return os.path.abspath(path)
