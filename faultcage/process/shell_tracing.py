"""Finding the commands of a shell test that a signal kills.

A shell reaps every child and discards most exit statuses, so only a tracer sees them all. The supervisor traces each
shell process, and the main thread of each program that a shell starts. The children of other programs are not traced,
since a program that reaps a child has obtained its status.
"""

import contextlib
import os
import re
import shlex
import signal
import stat
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from faultcage.agent.child_crashes import CRASH_SIGNALS
from faultcage.model.launch import SELF_TRACING_MARKERS, Argv, ShellCrash
from faultcage.process import ptrace
from faultcage.process.python_path import restore_startup_module

_SHELL_NAMES = frozenset({"ash", "bash", "dash", "ksh", "sh", "zsh"})
_SHELL_OPTIONS = ptrace.TRACE_FORK | ptrace.TRACE_VFORK | ptrace.TRACE_EXEC
_REPORTED_SIGNALS = CRASH_SIGNALS | {signal.SIGKILL, signal.SIGTERM}
#: How much is read of a script, and of an executable, whose dynamic symbols are at its start.
_MAX_READ_BYTES = 2**23


@dataclass(eq=False)
class _TracedProcess:
    parent: _TracedProcess | None
    #: The source of the shell that forked it.
    parent_source: str
    #: The source that it interprets, while it is a shell.
    source: str
    #: The arguments of its first `exec`, which are the command that its parent ran. Empty for a subshell.
    argv: Argv = ()
    #: The signals that other processes have sent to it.
    received_signals: set[int] = field(default_factory=set)
    #: The children that a signal killed, with that signal.
    crashed_children: dict[_TracedProcess, int] = field(default_factory=dict)


class ShellTracer:
    """Traces one test, whose shell interprets `source` with the variables in `environment`."""

    def __init__(self, source: str, environment: dict[str, str]) -> None:
        self._root = _TracedProcess(None, "", source)
        self._environment = environment
        self._processes: dict[int, _TracedProcess] = {}
        #: The wait status of each new child that stopped before its parent reported the fork.
        self._early_stops: dict[int, int] = {}
        self._crashes: dict[_TracedProcess, int] = {}

    def attach_process(self, pid: int) -> None:
        """Trace the shell `pid`, which must be waiting for the script from `build_startup_script`."""
        if not self._names_privileged_program(self._root.source):
            self._processes[pid] = self._root
            ptrace.seize_thread(pid, _SHELL_OPTIONS)

    def is_traced(self, pid: int) -> bool:
        return pid in self._processes

    def get_crashes(self) -> tuple[ShellCrash, ...]:
        crashes = (
            ShellCrash(signal.Signals(signal_number).name, process.argv, process.parent_source)
            for process, signal_number in self._crashes.items()
        )
        return tuple(dict.fromkeys(crashes))

    def handle_stop(self, pid: int, wait_status: int) -> None:
        """Record the fork, `exec` or signal at which `pid` stopped with `wait_status`, and resume it."""
        process = self._processes.get(pid)
        if process is None:
            self._early_stops[pid] = wait_status
            return
        event = ptrace.get_event(wait_status)
        if event in (ptrace.EVENT_FORK, ptrace.EVENT_VFORK):
            self._add_child(ptrace.get_forked_pid(pid), process)
        elif event == ptrace.EVENT_EXEC:
            with contextlib.suppress(OSError):  # It has been killed meanwhile, or its executable is unreadable.
                self._handle_exec(pid, process)
        elif not event and ptrace.get_sender_pid(pid) not in (None, pid):
            process.received_signals.add(os.WSTOPSIG(wait_status))
        ptrace.resume_thread(pid, wait_status)

    def handle_exit(self, pid: int, wait_status: int) -> None:
        """Record a crash if `wait_status` shows that `pid` died of a signal that no other process sent."""
        process = self._processes.pop(pid)
        exit_code = os.waitstatus_to_exitcode(wait_status)
        if -exit_code in _REPORTED_SIGNALS - process.received_signals:
            self._record_crash(process, -exit_code)
        elif process.argv:
            # A script that exits with the status of a crashed command passes the crash on to its own caller.
            for child, signal_number in process.crashed_children.items():
                if exit_code == 128 + signal_number:
                    del self._crashes[child]
                    self._record_crash(process, signal_number)

    def _record_crash(self, process: _TracedProcess, signal_number: int) -> None:
        self._crashes[process] = signal_number
        script_process = process.parent
        while script_process and not script_process.argv:
            script_process = script_process.parent
        if script_process:
            # Only the latest crash can be the cause of the script's exit status.
            script_process.crashed_children = {process: signal_number}

    def _add_child(self, child_pid: int, parent: _TracedProcess) -> None:
        self._processes[child_pid] = _TracedProcess(parent, parent.source, parent.source)
        if child_pid in self._early_stops:
            self.handle_stop(child_pid, self._early_stops.pop(child_pid))

    def _handle_exec(self, pid: int, process: _TracedProcess) -> None:
        ptrace.set_options(pid, ptrace.TRACE_EXEC)
        argv = tuple(os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1])
        process.argv = process.argv or argv
        with contextlib.suppress(OSError):  # The kernel may forbid writing to the process's memory.
            restore_startup_module(pid, len(argv))
        if argv and os.path.basename(argv[0]) in _SHELL_NAMES:
            process.source = _read_shell_source(pid, argv)
            if self._names_privileged_program(process.source):
                self._detach_process(pid)
            else:
                ptrace.set_options(pid, _SHELL_OPTIONS)
        elif _must_not_be_traced(pid) or (process is self._root and not _is_launcher(argv)):
            self._detach_process(pid)

    def _detach_process(self, pid: int) -> None:
        del self._processes[pid]
        ptrace.detach_thread(pid)

    def _names_privileged_program(self, source: str) -> bool:
        """Return True if `source` names a set-user-ID program, which gains no privileges while it is traced."""
        if os.geteuid() == 0:
            return False
        names = _find_privileged_programs(self._environment.get("PATH", os.defpath))
        return not names.isdisjoint(re.findall(r"[\w.+-]+", source))


def build_startup_script(environment: dict[str, str]) -> bytes:
    """Return the script that bash reads from standard input, through BASH_ENV, once its tracer is attached.

    The script restores standard input, and the BASH_ENV of `environment`.
    """
    script = "exec </dev/null; unset BASH_ENV\n"
    if user_script := environment.get("BASH_ENV"):
        script += f'export BASH_ENV={shlex.quote(user_script)}; if [ -r "$BASH_ENV" ]; then . "$BASH_ENV"; fi\n'
    return os.fsencode(script)


def _is_launcher(argv: Argv) -> bool:
    """Return True if the program `argv` may replace itself with a shell, as `env bash` does, or replace PYTHONPATH."""
    if any(argument.startswith("PYTHONPATH=") for argument in argv):
        return True
    return any(os.path.basename(argument) in _SHELL_NAMES or argument.endswith(".sh") for argument in argv[1:])


def _read_shell_source(pid: int, argv: Argv) -> str:
    """Return the `-c` argument or the script of the shell `pid`, whose arguments are `argv`."""
    has_inline_source = False
    previous_argument = ""
    for argument in argv[1:]:
        if re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", argument):
            has_inline_source = True
        is_option = argument.startswith(("-", "+")) or re.fullmatch(r"[-+][a-zA-Z]*[oO]", previous_argument)
        previous_argument = argument
        if is_option:
            continue
        if has_inline_source:
            return argument
        script_path = os.path.join(f"/proc/{pid}/cwd", argument)
        if not os.path.isfile(script_path):
            break
        with open(script_path, "rb") as script_file:
            return os.fsdecode(script_file.read(_MAX_READ_BYTES))
    return ""


def _must_not_be_traced(pid: int) -> bool:
    """Return True if the program that `pid` has just loaded may trace its own threads."""
    if re.search(rb"(?:^|\0)LD_PRELOAD=[^\0]*san", Path(f"/proc/{pid}/environ").read_bytes()):
        return True
    executable_path = os.readlink(f"/proc/{pid}/exe")
    return _has_self_tracing_marker(executable_path, os.stat(executable_path).st_mtime_ns)


@lru_cache(maxsize=1024)
def _has_self_tracing_marker(executable_path: str, _modification_time: int) -> bool:
    with open(executable_path, "rb") as executable:
        content = executable.read(_MAX_READ_BYTES)
    return any(marker in content for marker in SELF_TRACING_MARKERS)


@cache
def _find_privileged_programs(search_path: str) -> frozenset[str]:
    """Return the names of the set-user-ID programs in the directories of `search_path`."""
    names = set()
    for directory in set(map(os.path.realpath, search_path.split(os.pathsep))):
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if entry.stat().st_mode & stat.S_ISUID:
                        names.add(entry.name)
    return frozenset(names)
