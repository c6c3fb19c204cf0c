"""Running a test's process under a wrapper program, such as valgrind or a debugger."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from faultcage.model.launch import Launch
from faultcage.util.errors import SetupError
from faultcage.util.programs import SHELL, find_program

_SHELL_TOKEN = r"""(?:[^\s;&|<>()'"`\\#]|\\.|'[^']*'|"(?:[^"\\`]|\\.)*+")++"""
_SETUP_COMMAND = rf"(?:set|cd|export|unset|ulimit|source|\.)(?: +{_SHELL_TOKEN})*+ *(?:;|&&)\s*"
#: A shell command that, after setting the shell up, starts one program.
_SINGLE_PROGRAM_COMMAND = re.compile(
    rf"(?:{_SETUP_COMMAND})*+(?:(?=\w+=){_SHELL_TOKEN} +)*+(?:exec +)?+"
    rf"(?!\w+=)(?P<program>{_SHELL_TOKEN})(?: *[<>]+&? *{_SHELL_TOKEN}| +{_SHELL_TOKEN})*+(?: +#.*)?"
)


def parse_wrapper_command(command: str, option: str, cwd: str | os.PathLike[str]) -> list[str]:
    """Return the argv of `command`, the value of `option`. Raise SetupError if it cannot be run.

    The program is resolved from `cwd`, because tests may run in other directories.
    """
    try:
        program, *arguments = shlex.split(command)
    except ValueError:
        message = f"{option} {command}: expected a program and its arguments, with every quote closed."
        raise SetupError(message) from None
    program = os.path.expanduser(program)
    candidate_path = program
    if "/" in program:
        candidate_path = os.path.join(cwd, program)
    path = find_program(candidate_path)
    if not path:
        raise SetupError(f"{option} {command}: there is no program {program}.")
    return [path, *arguments]


def require_exit_status_preserved(command: str, cwd: str | os.PathLike[str]) -> None:
    """Raise SetupError if the wrapper `command` discards its child's exit status, as gdb does by default.

    A shell test's verdict is its exit status, so every shell test would pass under such a wrapper.
    """
    argv = [*parse_wrapper_command(command, "--wrap", cwd), SHELL, "-c", "exit 3"]
    devnull = subprocess.DEVNULL
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if subprocess.call(argv, cwd=cwd, stdin=devnull, stdout=devnull, stderr=devnull, timeout=30) == 0:
            raise SetupError(
                f"--wrap {command}: it exits 0 around a command that fails, so no shell command could fail. "
                "Have it pass the status on, as gdb does with -return-child-result."
            )


def wrap_launch(launch: Launch, prefix: Sequence[str]) -> Launch:
    """Return `launch` with the wrapper `prefix`, and without fork servers, whose children it would not wrap."""
    argv = (*prefix, *launch.argv)
    # Most tools monitor only the program that they start, so the wrapper goes inside a shell command if possible.
    if launch.argv[:2] == (SHELL, "-c"):
        command = launch.argv[2]
        match = _SINGLE_PROGRAM_COMMAND.fullmatch(command)
        if match and _is_external_program(match["program"]):
            offset = match.start("program")
            argv = (SHELL, "-c", f"{command[:offset]}{shlex.join(prefix)} {command[offset:]}")
    return launch._replace(argv=argv, fork_servers=(), worker_identity=None)


def _is_external_program(token: str) -> bool:
    """Return True if the shell runs an executable file for the command name `token`."""
    if "/" in token or "$" in token:
        return True
    return token not in ("eval", "time") and shutil.which(token) is not None
