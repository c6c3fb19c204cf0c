"""The messages between the driver and a supervisor."""

import os
import signal
import sys
from typing import Any, NamedTuple

Argv = tuple[str, ...]
#: Marks every process under one supervisor, so that they can be found if the supervisor itself is killed.
SUPERVISOR_VARIABLE = "FAULTCAGE_SUPERVISOR"
#: In the arguments of a launch with `writes_report`, the supervisor replaces this with the path of a private file.
REPORT_FILE = "@faultcage-report@"
#: In the same arguments, it replaces this with a HOST:PORT that it listens at.
EVENT_ADDRESS = "@faultcage-events@"
#: Strings in an executable that needs to be its own tracer, as LeakSanitizer does. A thread can have only one.
SELF_TRACING_MARKERS = (b"LeakSanitizer", b"libasan.so", b"liblsan.so", b"__asan_init", b"__lsan_init", b"\0ptrace\0")
#: The actions that the driver requests of a supervisor. See the methods of `SupervisorClient`.
RUN_STEP = "run"
PRELOAD_STEP = "preload"
DISCARD_PROCESS = "discard"
_MIN_LOAD_TIMEOUT_SECONDS = 15.0


class WorkerIdentity(NamedTuple):
    """Which commands a harness accepts, beyond those for the file that it was started with."""

    #: Harnesses with the same group, directory and environment can list and run each other's files.
    group: str
    #: The file that it loads first.
    file: str
    #: A checksum of the states that loading `file` leaves the random generators in; None before its discovery.
    random_state: int | None = None


class Launch(NamedTuple):
    """How to start a process. Tests with equal launches can share a worker, or use the same spare."""

    argv: Argv
    cwd: str
    #: Changes to the inherited environment, applied in order. None unsets a variable.
    env: tuple[tuple[str, str | None], ...] = ()
    #: The process uses the protocol of `faultcage.agent.channel`.
    uses_harness: bool = False
    #: The fork servers that it descends from, outermost first. Each is forked from the one before it, and all have
    #: this directory and environment. One that declines to fork is skipped, so `argv` must also work cold.
    fork_servers: tuple[Argv, ...] = ()
    #: It prints to a pipe rather than to a terminal.
    piped: bool = False
    #: It writes to REPORT_FILE, which comes back in `ProcessExit.report`.
    writes_report: bool = False
    #: Its standard output is that report.
    reports_on_stdout: bool = False
    #: The file, directory or glob, relative to `cwd`, that `ProcessExit.written_files` and `stale_files` describe.
    watched_path: str = ""
    #: The report is added to the log too.
    log_report: bool = False
    #: For a batch: a regular expression that restarts the timeout whenever it matches the report or the events.
    progress_pattern: bytes = b""
    #: For a batch: a regular expression for the line of output that starts a test or a suite. The last group that
    #: matches is the *boundary*: the text that identifies that test or suite.
    boundary_pattern: bytes = b""
    #: The boundary of each test of the batch.
    test_boundaries: tuple[str, ...] = ()
    #: Its native stacks go to the log if it times out.
    dump_stacks_on_timeout: bool = False
    #: It runs under ptrace, so that its stack goes to the log when it crashes too.
    traced: bool = False
    #: It is `bash -c`, and the crashes of its commands come back in `ProcessExit.shell_crashes`.
    traces_shell: bool = False
    #: Its Python descendants report their ranks' failures and their children's crashes. See `process/ranks.py`.
    observes_ranks: bool = False
    #: Set if a spare that was started differently may stand in for the process.
    worker_identity: WorkerIdentity | None = None


class Step(NamedTuple):
    """One test or discovery request for the supervisor's process, which is started first if there is none."""

    launch: Launch
    #: The line to send to a harness; empty to send none.
    command: bytes
    log_path: str
    timeout_seconds: float
    #: Wait for the process to exit. Otherwise it keeps running for the next step.
    is_last: bool = True
    #: The command asks for a listing, and runs no test.
    is_discovery: bool = False
    #: For a batch: the log of each test. `log_path` then has the output of the whole process.
    test_log_paths: tuple[str, ...] = ()
    #: Loading may take this long, even if `timeout_seconds` is shorter.
    min_load_timeout_seconds: float = 0.0

    @property
    def load_timeout_seconds(self) -> float:
        """The timeout for loading, which is separate so that a short timeout means the same with and without a fork."""
        return max(self.timeout_seconds, self.min_load_timeout_seconds, _MIN_LOAD_TIMEOUT_SECONDS)


class ShellCrash(NamedTuple):
    """A process that a shell started, and that died of a signal."""

    signal: str
    #: Empty for a subshell.
    argv: Argv
    #: The command line or script of the shell that started it.
    shell_source: str


class RankFailure(NamedTuple):
    """The exception or the signal that ended one process of a multi-process test."""

    #: Such as "rank 1". It has no colon.
    name: str
    signal: str = ""
    #: The exception's type and message, on one line.
    message: str = ""
    traceback: str = ""


def format_rank_heading(rank_name: str) -> str:
    """Return the line of a log that precedes the traceback of `rank_name`, which was the first rank to fail."""
    return f"The first process to fail was {rank_name}.\n"


class ProcessExit(NamedTuple):
    """The result of a step."""

    #: The harness's reply to the command, or the message that it sent instead of READY.
    reply: dict[str, Any] | None = None
    #: A failure that the harness reported after its last reply. See `faultcage.agent.channel`.
    interim_failure: dict[str, Any] | None = None
    #: The harness finished loading.
    ready: bool = False
    #: The process waits for another step.
    is_running: bool = False
    exit_code: int | None = None
    signal: str = ""
    #: The timeout in seconds, if the process was killed for exceeding it.
    timed_out: float | None = None
    duration: float = 0.0
    #: The part of `duration` that followed the harness's reply.
    shutdown_seconds: float = 0.0
    #: The content of the log, with secrets not masked.
    output: str = ""
    #: The middle of the output was dropped.
    output_truncated: bool = False
    #: The dropped middle had so many distinct lines that `output` lacks some of them.
    output_overflowed: bool = False
    log_path: str = ""
    pid: int = 0
    #: The process could not be started or supervised, and why.
    error_message: str = ""
    #: Some process survived SIGKILL.
    survived_sigkill: bool = False
    #: The supervisor got a stop signal, or was killed, so the test may have been stopped from outside too.
    stop_signal_received: bool = False
    #: The program that was started is a wrapper, and the harness ran in a process below it.
    wrapped: bool = False
    #: What it wrote to REPORT_FILE, and what it sent to EVENT_ADDRESS.
    report: str = ""
    events: str = ""
    #: The files at `Launch.watched_path` that were written while it ran, and the others.
    written_files: tuple[str, ...] = ()
    stale_files: tuple[str, ...] = ()
    #: Each boundary in the output of a batch, in order. See `Launch.boundary_pattern`.
    boundaries: tuple[str, ...] = ()
    #: For a discovery: the process had listed other files before.
    was_reused: bool = False
    #: The process was forked from a fork server.
    forked: bool = False
    #: The signal of each descendant that crashed, and whose exit status the test did not obtain.
    descendant_crashes: tuple[str, ...] = ()
    #: The commands of a shell that crashed, whether or not the shell checked their status.
    shell_crashes: tuple[ShellCrash, ...] = ()
    #: The first rank that failed during the step.
    rank_failure: RankFailure | None = None
    #: Once it has exited: the peak resident size of its largest process, over all its steps. 0 if unknown.
    peak_memory_mb: int = 0

    @property
    def is_supervisor_lost(self) -> bool:
        """Whether the supervisor died or stopped responding during the step."""
        return self.pid < 0

    @property
    def exited_cleanly(self) -> bool:
        """Whether the process exited with status 0 or awaits another step, and its supervision had no error."""
        if self.timed_out or self.survived_sigkill or self.error_message:
            return False
        return self.is_running or self.exit_code == 0

    def with_return_code(self, return_code: int) -> ProcessExit:
        """Return a copy with `return_code`, which is negative for a signal, as in `subprocess`."""
        if return_code >= 0:
            return self._replace(exit_code=return_code)
        signal_number = -return_code
        signal_name = f"SIG{signal_number}"
        if signal_number in set(signal.Signals):
            signal_name = signal.Signals(signal_number).name
        return self._replace(exit_code=None, signal=signal_name)


def build_module_command(module: str) -> Argv:
    """Return the command that runs `main` of `module`, from this copy of the package, in any directory."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    code = (
        f"import sys; sys.path.insert(0, {root!r}); import faultcage; del sys.path[0]; import {module} as m; m.main()"
    )
    return (sys.executable, "-P", "-c", code)
