"""The supervisor: a small process that runs one test at a time, and outlives the driver just long enough to clean up.

Every descendant of a supervisor belongs to one test or is a fork server, so none can be lost or attributed wrongly.
"""

import contextlib
import errno
import json
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

from faultcage.agent.channel import CONTINUES, DECLINES, FORKS, LOADING, READY, STAYS_KEY
from faultcage.agent.peak_memory import convert_to_megabytes
from faultcage.model.launch import (
    EVENT_ADDRESS,
    PRELOAD_STEP,
    REPORT_FILE,
    RUN_STEP,
    SUPERVISOR_VARIABLE,
    Argv,
    Launch,
    ProcessExit,
    Step,
)
from faultcage.process import tree
from faultcage.process.batch_logs import BatchCapture
from faultcage.process.child import Child
from faultcage.process.children import Children, DriverDisconnected
from faultcage.process.ranks import RankObserver, format_rank_traceback
from faultcage.process.rendezvous import export_rendezvous_port
from faultcage.process.scratch import ScratchDirectory
from faultcage.process.terminal import Capture
from faultcage.util.errors import SetupError
from faultcage.util.masking import Masker

if TYPE_CHECKING:
    from faultcage.process.progress import BatchProgress
    from faultcage.process.report_files import ReportFileWatcher

_PROGRESS_POLL_SECONDS = 0.1
#: A process that cannot start for one of these reasons is not at fault.
_RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


class Supervisor:
    """Runs each step that the driver sends, and keeps the fork servers and a worker between steps."""

    def __init__(self, children: Children, scratch: ScratchDirectory) -> None:
        self._children = children
        self._scratch = scratch
        self._ranks = RankObserver(scratch.rank_directory)
        #: For the logs. It has all the run's secrets, since one test can print another's.
        self.masker = Masker(())
        self._progress: BatchProgress | None = None
        self._file_watcher: ReportFileWatcher | None = None
        #: Outermost first. Each was forked from the one before it.
        self._fork_servers: list[Child] = []
        #: The identities of the fork servers that declined, and are not started again.
        self._declined_identities: set[object] = set()
        self._process: Child | None = None
        #: False while the process is a spare, which may have listed tests but has run none.
        self._has_process_run_step = False

    def preload_step(self, step: Step) -> None:
        """Start the process of `step` ahead of its turn. Any error occurs again, and is reported, in `run_step`."""
        with contextlib.suppress(OSError, ValueError):
            self._process = self._start_process(step)
            self._children.wait_until(self._process.has_message_or_exited, step.load_timeout_seconds)

    def run_step(self, step: Step) -> ProcessExit:
        """Run `step` in the current process, which is started first if there is none."""
        self._discard_exited_preload()
        try:
            self._process = process = self._process or self._start_process(step)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _RESOURCE_ERRNOS:
                raise
            self._children.capture.write(f"cannot start: {error}\n".encode(errors="backslashreplace"))
            self._children.capture.open_log(step.log_path, self.masker)
            return self._add_output(step, ProcessExit(error_message=f"cannot start: {error}"))
        if step.test_log_paths:
            log_paths = dict(zip(step.launch.test_boundaries, step.test_log_paths, strict=True))
            self._children.capture = BatchCapture(step.launch.boundary_pattern, log_paths, self.masker)
        if not (self._has_process_run_step or step.is_discovery):
            # As in a cold start, the log of the first test begins with what was printed while loading.
            self._children.capture.write(process.startup_output)
        self._children.capture.open_log(step.log_path, self.masker)
        needs_greeting = step.launch.uses_harness and not process.is_ready
        if needs_greeting and (load_failure := self._wait_until_ready(process, step)):
            return load_failure
        has_run_other_tests = self._has_process_run_step
        self._has_process_run_step = True
        process_exit = self._run_command(process, step, has_run_other_tests)
        if process_exit.is_running and STAYS_KEY in (process_exit.reply or {}):
            self._has_process_run_step = False
            if needs_greeting:
                process.startup_output = process_exit.output.encode()
        return process_exit

    def discard_spare(self) -> None:
        """End the process if it has run no test. One that has loaded may first remove its temporary files."""
        process = self._process
        if not process or self._has_process_run_step:
            return
        self._process = None
        if process.has_channel and (process.is_ready or READY in process.messages):
            process.send_command(b"")
            self._children.wait_for_exit(process, tree.GRACE_SECONDS)
        self._children.terminate_child(process, 0)

    def close(self) -> None:
        self._children.ignore_driver()
        self.discard_spare()
        if not self._process:
            self._trim_fork_servers(0)

    def _discard_exited_preload(self) -> None:
        if not self._process or self._has_process_run_step:
            return
        self._children.drain_events()
        if self._process.has_exited:
            self.discard_spare()

    def _wait_until_ready(self, process: Child, step: Step) -> ProcessExit | None:
        """Wait for the harness in `process` to load. Return the exit of `step` if it does not."""
        start_time = time.monotonic()
        timeout = 0 if process.has_load_timed_out else step.load_timeout_seconds
        is_in_time = self._children.wait_until(process.has_message_or_exited, timeout)
        greeting = None
        if process.messages:
            greeting = process.messages.popleft()
        if greeting == READY:
            process.is_ready = True
            process.is_wrapped = process.is_wrapper()
            return None
        if is_in_time and self._children.wait_for_exit(process, step.load_timeout_seconds):
            return self._finish_process(step, start_time, ProcessExit(reply=greeting))
        return self._finish_process(step, start_time, ProcessExit(reply=greeting, timed_out=step.load_timeout_seconds))

    def _run_command(self, process: Child, step: Step, has_run_other_tests: bool) -> ProcessExit:
        """Send the command of `step` to `process`, and wait for its reply or, in a last step, for its exit.

        With `has_run_other_tests` the shutdown has the load timeout, since it is not the work of one test.
        """
        start_time = time.monotonic()
        timeout_seconds = step.timeout_seconds
        if has_run_other_tests and not step.command:
            timeout_seconds = step.load_timeout_seconds
        if step.command:
            process.send_command(step.command)
        if step.is_last and step.launch.uses_harness:
            process.send_command(b"")
        is_in_time = self._wait_with_progress(process.has_message_or_exited, timeout_seconds)
        if process.messages and process.messages[0] == LOADING:
            # The import of a worker's later file has the load timeout, and is not part of the test's duration.
            process.messages.popleft()
            is_in_time = self._children.wait_until(process.has_message_or_exited, step.load_timeout_seconds)
            if process.messages and process.messages[0] == READY:
                process.messages.popleft()
                start_time = time.monotonic()
                is_in_time = self._children.wait_until(process.has_message_or_exited, step.timeout_seconds)
        reply_time = time.monotonic()
        if is_in_time and step.is_last and has_run_other_tests:
            timeout_seconds = step.load_timeout_seconds
            is_in_time = self._children.wait_for_exit(process, timeout_seconds)
        elif is_in_time and step.is_last:
            is_in_time = self._children.wait_for_exit(process, start_time + step.timeout_seconds - reply_time)
        elif is_in_time and not process.has_exited:
            self._children.drain_events()
            process_exit = ProcessExit(
                reply=process.messages.popleft(),
                ready=True,
                is_running=True,
                duration=time.monotonic() - start_time,
                pid=process.pid,
                forked=process.is_forked,
                descendant_crashes=process.get_descendant_crashes(),
            )
            return self._add_output(step, self._ranks.add_events(process_exit))
        process_exit = ProcessExit(ready=step.launch.uses_harness, shutdown_seconds=time.monotonic() - reply_time)
        if not is_in_time:
            process_exit = process_exit._replace(timed_out=timeout_seconds)
        elif has_run_other_tests:
            # The shutdown of a worker is not part of its last test's duration.
            start_time += process_exit.shutdown_seconds
        return self._finish_process(step, start_time, process_exit)

    def _wait_with_progress(self, condition: Callable[[], object], timeout: float) -> bool:
        """Wait until `condition` holds. In a batch, `timeout` applies to each test."""
        if not self._progress:
            return self._children.wait_until(condition, timeout)
        while not self._children.wait_until(condition, min(timeout, _PROGRESS_POLL_SECONDS)):
            if self._progress.measure_idle_seconds() >= timeout:
                return False
        return True

    def _finish_process(self, step: Step, start_time: float, process_exit: ProcessExit) -> ProcessExit:
        """Terminate the current process with its descendants, and return `process_exit` completed."""
        process = self._process
        assert process
        self._process = None
        self._has_process_run_step = False
        process_exit = process_exit._replace(
            duration=time.monotonic() - start_time, pid=process.pid, forked=process.is_forked
        )
        grace_seconds = 0.0
        if process_exit.timed_out:
            grace_seconds = tree.GRACE_SECONDS
            if step.launch.dump_stacks_on_timeout:
                self._children.stack_tracer.write_all_stacks(process.pid, self._children.wait_until)
            if step.launch.observes_ranks:
                self._write_rank_stacks()
        # The crashes are read first, since terminating one process can make another abort.
        self._children.drain_events()
        process_exit = process_exit._replace(descendant_crashes=process.get_descendant_crashes())
        process_exit = self._ranks.add_events(process_exit)
        if self._children.shell_tracer:
            process_exit = process_exit._replace(shell_crashes=self._children.shell_tracer.get_crashes())
        is_stuck = not self._children.terminate_child(process, grace_seconds)
        process_exit = process_exit._replace(
            survived_sigkill=is_stuck, wrapped=process.is_wrapped, interim_failure=process.interim_failure
        )
        if process.messages and not process_exit.reply:
            process_exit = process_exit._replace(reply=process.messages[0])
        expected_reply_count = 1 if step.command else 0
        if len(process.messages) > expected_reply_count:
            error_message = "it gave more than one verdict, as when a forked copy of a test runs on"
            process_exit = process_exit._replace(error_message=error_message)
        if process.wait_status is None:
            self._trim_fork_servers(0)
        else:
            process_exit = process_exit.with_return_code(os.waitstatus_to_exitcode(process.wait_status))
            process_exit = process_exit._replace(peak_memory_mb=convert_to_megabytes(process.peak_memory_kb))
        return self._add_output(step, process_exit)

    def _write_rank_stacks(self) -> None:
        """Add the stack of every Python process below the current test to its log."""
        pids = tree.find_descendants([server.pid for server in self._fork_servers])
        stacks = self._ranks.collect_stacks(pids, partial(self._children.wait_until, lambda: False))
        self._children.capture.write(stacks)

    def _add_output(self, step: Step, process_exit: ProcessExit) -> ProcessExit:
        """Close the log of `step`, and return `process_exit` with the step's output and report."""
        capture = self._children.capture
        self._children.capture = Capture()
        if process_exit.rank_failure:
            capture.write(format_rank_traceback(process_exit))
        if step.launch.writes_report:
            report = self._scratch.take_report()
            process_exit = process_exit._replace(report=report.decode(errors="replace"))
            if step.launch.log_report:
                capture.write(report)
        if self._file_watcher and step.launch.watched_path:
            written_files, stale_files = self._file_watcher.classify_files()
            process_exit = process_exit._replace(written_files=written_files, stale_files=stale_files)
        if self._progress:
            process_exit = process_exit._replace(events=self._progress.close().decode(errors="replace"))
            self._progress = None
        process_exit = process_exit._replace(
            stop_signal_received=self._children.has_received_stop_signal,
            output=capture.close().decode(errors="replace"),
            output_truncated=capture.is_truncated,
            output_overflowed=capture.has_overflowed,
            log_path=step.log_path,
        )
        if isinstance(capture, BatchCapture):
            process_exit = process_exit._replace(boundaries=tuple(capture.boundaries))
        self._children.has_received_stop_signal = False
        return process_exit

    def _start_process(self, step: Step) -> Child:
        """Make the chain of fork servers the one that `step` asks for, and start its process from the last."""
        launch = step.launch
        identities = [(argv, launch.cwd, launch.env) for argv in launch.fork_servers]
        identities = [identity for identity in identities if identity not in self._declined_identities]
        if self._fork_servers:
            self._children.drain_events()
        reusable_count = 0
        for server, identity in zip(self._fork_servers, identities, strict=False):
            if server.has_exited or server.identity != identity:
                break
            reusable_count += 1
        # A cold check leaves the servers alone. An earlier test may have damaged what they loaded, as by removing a
        # directory, and the forks that follow the check must meet that too.
        if not self._is_cold_check(launch):
            self._trim_fork_servers(reusable_count)
        if self._fork_servers:
            self._scratch.clear_test_directory(self._fork_servers[-1].temporary_files)
        else:
            self._scratch.clear_test_directory(frozenset())
        self._ranks.clear_directory()
        self._children.terminal.reset()
        if launch.watched_path:
            from faultcage.process.report_files import ReportFileWatcher

            self._file_watcher = ReportFileWatcher(launch.cwd, launch.watched_path)
        for identity in identities[reusable_count:]:
            if identity not in self._declined_identities and (process := self._add_fork_server(identity[0], step)):
                return process
        return self._create_child(self._resolve_arguments(launch), step, is_test=True)

    def _is_cold_check(self, launch: Launch) -> bool:
        """Return True if `launch` is a cold start of the program that the innermost fork server runs."""
        if launch.fork_servers or not self._fork_servers or self._fork_servers[-1].temporary_files:
            return False
        argv, cwd, env = self._fork_servers[-1].identity
        return (argv[0], cwd, env) == (launch.argv[0], launch.cwd, launch.env)

    def _resolve_arguments(self, launch: Launch) -> Argv:
        """Return the arguments of `launch` with REPORT_FILE and EVENT_ADDRESS replaced."""
        if not launch.writes_report:
            return launch.argv
        argv = [argument.replace(REPORT_FILE, self._scratch.report_path) for argument in launch.argv]
        if launch.progress_pattern:
            from faultcage.process.progress import BatchProgress

            self._progress = BatchProgress(self._children, launch.progress_pattern, self._scratch.report_path)
            for index, argument in enumerate(argv):
                if EVENT_ADDRESS in argument:
                    argv[index] = argument.replace(EVENT_ADDRESS, self._progress.open_event_socket())
        return tuple(argv)

    def _create_child(self, argv: Argv, step: Step, is_test: bool) -> Child:
        """Fork a process for `argv` from the innermost fork server, or spawn it if that fails or `step` is cold."""
        self._children.capture = Capture()
        if self._fork_servers and step.launch.fork_servers:
            server = self._fork_servers[-1]
            # As in a cold start, the log begins with what was printed while loading.
            self._children.capture.write(server.startup_output)
            if child := self._children.fork_child(server, argv, step.launch, is_test, step.load_timeout_seconds):
                return child
            self._trim_fork_servers(0)
        return self._children.spawn_child(argv, step.launch, self._scratch.report_path)

    def _add_fork_server(self, argv: Argv, step: Step) -> Child | None:
        """Start `argv` as a fork server. If it neither forks nor declines, return it as the process of `step`."""
        launch = step.launch
        server = self._create_child(argv, step, is_test=False)
        server.has_load_timed_out = not self._children.wait_until(
            server.has_message_or_exited, step.load_timeout_seconds
        )
        self._children.drain_events()
        if list(server.messages) == [FORKS]:
            server.startup_output = self._children.capture.close()
            server.temporary_files = self._scratch.list_test_directory()
            self._fork_servers.append(server)
            return None
        if list(server.messages) == [CONTINUES]:
            self._record_declined_server(argv, launch)
            server.messages.clear()
            server.send_command(json.dumps({"argv": launch.argv}).encode())
        elif list(server.messages) == [DECLINES]:
            self._record_declined_server(argv, launch)
            self._children.wait_for_exit(server, tree.GRACE_SECONDS)
            self._children.terminate_child(server, 0)
            return None
        server.was_started_as_fork_server = True
        return server

    def _record_declined_server(self, argv: Argv, launch: Launch) -> None:
        """Skip from now on the fork server `argv` of `launch`, and the later ones, which would load the same first."""
        # The last server can still be the step's process.
        later_servers = launch.fork_servers[launch.fork_servers.index(argv) + 1 : -1]
        for declined_argv in (argv, *later_servers):
            self._declined_identities.add((declined_argv, launch.cwd, launch.env))

    def _trim_fork_servers(self, kept_count: int) -> None:
        """Terminate all but the outermost `kept_count` fork servers."""
        while len(self._fork_servers) > kept_count:
            server = self._fork_servers.pop()
            if not server.has_exited:
                tree.send_signal([server.pid], signal.SIGKILL)
                self._children.wait_for_exit(server, 1)
            self._children.terminate_child(server, 0)


def _serve_requests(supervisor: Supervisor, requests: BinaryIO, replies: BinaryIO) -> None:
    """Handle each pickled request in `requests`, until the driver sends None or disconnects."""
    launch: Launch
    while True:
        try:
            request = pickle.load(requests)
        except EOFError, ConnectionError, pickle.UnpicklingError:
            request = None
        if request is None:
            supervisor.close()
            return
        action, changed_launch, step_fields, secrets = request
        if changed_launch is not None:
            launch = changed_launch
        if secrets is not None:
            supervisor.masker = Masker(secrets)
        if action == RUN_STEP:
            _send_reply(replies, tuple(supervisor.run_step(Step(launch, *step_fields))))
        elif action == PRELOAD_STEP:
            supervisor.preload_step(Step(launch, *step_fields))
        else:
            supervisor.discard_spare()


def _send_reply(replies: BinaryIO, reply: tuple[object, ...] | Exception) -> None:
    """Write `reply`, which is an error or the fields of a `ProcessExit`, to `replies`."""
    with contextlib.suppress(ConnectionError):
        replies.write(pickle.dumps(reply))
        replies.flush()


def _describe_failure(error: Exception) -> Exception:
    """Return the exception with which the driver stops the run, since no test is at fault for `error`."""
    if isinstance(error, OSError):  # A full disk, for example.
        return error
    import traceback

    details = "".join(traceback.format_exception(error)).rstrip()
    return SetupError(f"A supervisor process failed with {type(error).__name__}: {error}\n{details}")


def main() -> None:
    """Serve the driver on standard input, which is a socket. The arguments are device locks to hold."""
    for lock_fd in sys.argv[1:]:
        os.set_inheritable(int(lock_fd), False)
    requests = os.fdopen(0, "rb")
    replies = os.fdopen(os.dup(0), "wb")
    with contextlib.ExitStack() as cleanup:
        try:
            scratch = ScratchDirectory(os.environ[SUPERVISOR_VARIABLE])
            cleanup.callback(scratch.close)
            if port_reservation := export_rendezvous_port():
                cleanup.enter_context(port_reservation)
            children = Children(requests.fileno())
            cleanup.callback(children.terminate_all)
            _serve_requests(Supervisor(children, scratch), requests, replies)
        except DriverDisconnected:
            pass
        except Exception as error:
            _send_reply(replies, _describe_failure(error))
    os._exit(0)
