"""The `runtests` command. Its modules parse arguments and print results, and import the other packages lazily."""

import contextlib
import gc
import io
import os
import shlex
import signal
import sys
from importlib import import_module

import click

from faultcage.process.signals import Interrupted, ignore_interruptions, install_stop_handlers, is_stop_requested
from faultcage.process.spool import spool_output
from faultcage.util.errors import SetupError
from faultcage.util.secrets import mask_secrets
from faultcage.util.text import make_printable

#: The description of each subcommand, by name. Subcommand NAME is the `command` of the module `NAME_command`.
SUBCOMMANDS = {
    "log": "Print one test's log, with how it was run.",
    "debug": "Run one test on this terminal, for breakpoint() or gdb.",
    "reproducer": "Write a script that runs one test without this tool.",
    "stress": "Repeat tests, and measure how often and why they fail.",
    "bisect": "Find the earlier tests, or the commit, behind a failure.",
    "report": "Write the CSV, Markdown, JUnit XML or HTML of a stored run.",
    "triage": "Group the failures of a run by root cause.",
    "operators": "List the operators that are missing or fall back to the CPU.",
    "compare": "Show what changed between two runs; fail on a regression.",
    "history": "Show the pass rate over time and the flakiest tests.",
    "suggest": "Propose the list edits that a run supports.",
    "merge": "Join the runs of shards into one.",
    "import": "Read CTest, Bazel, a skip list or an old log.",
    "doctor": "Show where each option comes from; check the machine.",
    "completion": "Print the script for completion in bash, zsh or fish.",
}
#: The shell completion script sets this environment variable when it calls `runtests`.
COMPLETION_VARIABLE = "_RUNTESTS_COMPLETE"
#: These commands only read runs, and exit too soon to need the garbage collector.
_READ_ONLY_COMMANDS = ("log", "reproducer", "report", "triage", "operators", "compare", "history", "suggest", "merge")
#: These commands print while tests run, and must not block on the reader of their output.
_TEST_RUNNING_COMMANDS = ("run", "stress", "bisect")
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2
_USAGE_ERROR_STATUS = 2
_SIGNAL_STATUS_BASE = 128


def get_program_name() -> str:
    """Return the command that the user invoked, for use in suggested command lines."""
    program = os.environ.get("FAULTCAGE_PROGRAM") or sys.argv[0]
    if program.endswith(".py"):
        return f"python {shlex.quote(program)}"
    if program.endswith(".sh"):
        return shlex.quote(program)
    return "runtests"


def split_subcommand(arguments: list[str]) -> tuple[str, list[str]]:
    """Return the name of the subcommand in `arguments`, by default `run`, and the remaining arguments."""
    if arguments and arguments[0] in SUBCOMMANDS:
        return arguments[0], arguments[1:]
    return "run", arguments


def load_subcommand(name: str) -> click.Command:
    """Import the subcommand `name`, whose function returns the exit status."""
    command: click.Command = import_module(f"faultcage.cli.{name}_command").command
    return command


def main() -> None:
    """Run the subcommand in `sys.argv`, and exit with its status."""
    _prepare_standard_streams()
    name, arguments = split_subcommand(sys.argv[1:])
    # Imports, plans and tables create many objects and few cycles, so frequent collections would only cost time.
    if name in _READ_ONLY_COMMANDS:
        gc.set_threshold(0)
    else:
        gc.set_threshold(100_000)
    with contextlib.ExitStack() as stack:
        if name in _TEST_RUNNING_COMMANDS:
            stack.enter_context(spool_output(is_stop_requested))
        exit_status = _invoke_subcommand(name, arguments)
        ignore_interruptions()
    if is_stop_requested():
        # Python flushes its streams at exit, which would block on a stalled reader.
        for descriptor in (_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    gc.freeze()  # Otherwise the collection at interpreter shutdown traverses every test.
    sys.exit(exit_status)


def _prepare_standard_streams() -> None:
    """Open /dev/null for each closed standard stream, and make output tolerate unencodable text."""
    # Otherwise the journal or a lock file could get that descriptor, and receive everything that is printed.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR_DESCRIPTOR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _invoke_subcommand(name: str, arguments: list[str]) -> int:
    """Run the subcommand `name` with `arguments`, print any error, and return the exit status."""
    try:
        install_stop_handlers()
        if request := os.environ.get(COMPLETION_VARIABLE):
            import_module("faultcage.cli.completion_command").print_completions(request)
            return 0
        command = load_subcommand(name)
        usage_name = "runtests"
        if name != "run":
            usage_name += f" {name}"
        with command.make_context(usage_name, arguments) as context:
            exit_status: int = command.invoke(context)
        return exit_status
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except click.ClickException as error:
        error.show()
        return _USAGE_ERROR_STATUS
    except BrokenPipeError:
        return _SIGNAL_STATUS_BASE + signal.SIGPIPE
    except (SetupError, OSError) as error:
        message_lines = map(make_printable, mask_secrets(str(error)).splitlines())
        click.echo("runtests: " + "\n".join(message_lines), err=True)
        return _USAGE_ERROR_STATUS
    except Interrupted as interruption:
        return _SIGNAL_STATUS_BASE + interruption.signal_number
