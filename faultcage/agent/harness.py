"""The main module of a Python test's process. It loads a file, and lists its tests, runs them or forks for them."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import importlib.util
import os
import signal
import sys
import traceback
import warnings

# These are bound now, since a test file may mock them.
from os import _exit, getpid
from random import getstate, setstate
from time import monotonic
from typing import Any, Callable, Iterator, NoReturn

from . import unittest_loader
from .channel import CHANNEL_VARIABLE, CONTINUES, DECLINES, LOADING, READY, STAYS_KEY, Channel, flush_output
from .checkpoints import ForkableCheckpointTracker, watch_imports
from .child_crashes import watch_children
from .fork_safety import (
    find_fork_obstacle,
    get_file_offsets,
    has_open_device,
    has_temporary_files,
    track_temporary_files,
)
from .forks import serve_forks
from .frameworks import synchronize_devices
from .identity import CaseIndex
from .interception import forbid_unittest_main
from .job import BEFORE_FILE, COMPILED, LOADED, SEED_VARIABLE, Job
from .protocol import Command
from .ranks import watch_ranks
from .script_listing import ScriptListing
from .seeds import GeneratorStates, RandomSeeder
from .shutdown import install_unfreeze_hooks
from .verdicts import FAILURE_OUTCOMES, Verdict, classify_exception, log_causes_of_skips
from .versions import get_loaded_versions
from .worker import TestRunner, Worker

#: The time that exit handlers get in a process that has run no test.
_CLEANUP_TIMEOUT_SECONDS = 5


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    install_unfreeze_hooks()
    track_temporary_files()
    watch_children()
    watch_ranks()
    log_causes_of_skips()
    Harness(Job.from_json(sys.argv[1])).run_job()


class Harness:
    """Communicates with the supervisor and forks, on behalf of a loader (unittest's or pytest's) that knows the tests.

    A script's suite runs are served in order, so none can be revisited. The driver gives each its own process.
    """

    def __init__(self, job: Job) -> None:
        self.seeder = RandomSeeder(int(os.environ[SEED_VARIABLE]))
        self._worker = Worker(self.seeder)
        self._generator_states_before_file: GeneratorStates = {}
        #: What must be undone when the file that is being loaded is ready.
        self._file_loading = contextlib.ExitStack()

        #: The number of suite runs that the script has completed.
        self.suite_run_index = 0
        #: The number of suite runs that it made during discovery.
        self.listed_suite_run_count = 0
        self._script_listing = ScriptListing()
        self._is_default_suite_run = False

        self._channel: Channel | None = None
        self._messages: Iterator[dict[str, Any]] | None = None
        self._pending_command: Command | None = None
        self._has_commands_ended = False
        self._has_interim_failure = False
        self._has_sent_listing = False
        self._loaded_files: set[str] = set()

        self._is_fork_of_loaded_file = False
        self._import_end_time: float | None = None
        #: The number of shared fork servers that this process descends from, and of the statements that they executed.
        self._shared_server_count = 0
        self._preloaded_count = 0
        #: For the listing: where tests can be forked, why not later, and how long the rest of the import takes.
        self._fork_obstacle_fields: dict[str, Any] = {}
        self._take_channel_address()
        # A wrapper must observe each test's whole process. The channel's paths contain the supervisor's pid.
        self._is_wrapped = not self._channel_address.startswith(f"/proc/{os.getppid()}/")
        self._start_job(job)

    def run_job(self) -> None:
        """Load the job's file, and serve commands until there are no more."""
        sys.path[:0] = self.job.import_paths
        try:
            self._run_loader()
        except BaseException as error:
            if self._has_commands_ended:
                raise
            traceback.print_exc()
            verdict = classify_exception(error)
            if verdict.outcome != "skip":
                verdict = Verdict("error", f"at import: {verdict.message}")
            self.abort_job(verdict)
        if self._has_sent_listing:
            self._exit_without_shutdown()
        self._exit_if_teardown_failed()

    def _run_loader(self) -> None:
        has_pytest = bool(importlib.util.find_spec("pytest"))
        if self.job.role == "report":
            from .pytest_replay import run_report_session

            run_report_session(self)
        if self.job.pytest_anchor and has_pytest:
            from .pytest_scripts import ScriptAwareSession

            ScriptAwareSession(self).run_job()
            return
        self.run_shared_fork_servers()
        if self.job.role == "search":
            self.finish_search({"no_pytest": True})
        for _ in self.iterate_files():
            unittest_loader.serve_file(self, has_pytest)

    # Loading

    def run_shared_fork_servers(self) -> None:
        """Act as each shared fork server that the job calls for. Return in the process that is to load a file."""
        while self.job.role == "shared":
            with forbid_unittest_main():
                for statement in self.job.preload_statements[self._preloaded_count :]:
                    exec(statement, {})
            obstacle = find_fork_obstacle()
            if obstacle and self.job.reuses_process:
                self._continue_without_forking(obstacle)
                break
            if obstacle:
                self.abort_job(Verdict("error", obstacle))
            self._shared_server_count += 1
            self._preloaded_count = len(self.job.preload_statements)
            self._start_job(Job.from_json(self._serve_forks()[-1]))
        self._generator_states_before_file = self.seeder.save_states()
        self._pass_checkpoint(BEFORE_FILE)

    def iterate_files(self) -> Iterator[None]:
        """Yield whenever `job.file` is to be loaded and served: at first, and when a command names another file."""
        yield
        while not self._has_sent_listing and (command := self.wait_for_command()):
            file = command.listed_file
            if command.test:
                file = command.test.file
                self.send_message(LOADING)
                self._file_loading.callback(self.send_message, READY)
            self._start_job(self.job._replace(file=file, module=command.module))
            if not self._worker.test_count and file not in self._loaded_files and self._has_loading_used_generators():
                # The driver gives such a spare only a file whose own load would leave the same states.
                self._file_loading.callback(self.seeder.restore_states, self.seeder.save_states())
            self.seeder.restore_states(self._generator_states_before_file)
            self._file_loading.enter_context(self._worker.suspend_test_changes())
            yield

    def execute_module(self, code: Any, namespace: dict[str, Any]) -> None:
        """Execute a module's `code` in `namespace`. It is a checkpoint, since compiling a large file takes long."""
        if code.co_filename == self.job.file:
            self._pass_checkpoint(COMPILED)
        exec(code, namespace)

    def mark_import_finished(self) -> None:
        """Record that the file is imported. The rest of its loading need not grow with the file."""
        self._import_end_time = monotonic()

    # Commands

    def wait_for_command(self) -> Command | None:
        """Return the command that has no reply yet, or None if there will be no more."""
        if self._pending_command is None and not self._has_commands_ended:
            self._messages = self._messages or self._open_channel().iterate_commands()
            message = next(self._messages, None)
            if message is None and not self._worker.test_count:
                self._exit_unused_process()
            if message is None:
                self._has_commands_ended = True
            else:
                self._pending_command = Command.from_message(message)
                self.listed_suite_run_count = self._pending_command.suite_run_count
        return self._pending_command

    def is_listing(self) -> bool:
        """Return True if the pending command asks for the file's tests. This waits for a command."""
        command = self.wait_for_command()
        return command is not None and command.test is None

    def serve_tests(
        self, cases: CaseIndex, build_listing: Callable[[], dict[str, Any]], runner: TestRunner, only_one: bool = False
    ) -> None:
        """Serve the commands for the loaded file, or `only_one` of them: run `cases` with `runner`, or list them."""
        self._file_loading.close()
        self._pass_checkpoint(LOADED)
        self._loaded_files.add(self.job.file)
        if self.is_listing():
            listing = {**build_listing(), **cases.build_listing()}
            if self.job.is_script:
                self._script_listing.add_suite_run(listing, self.suite_run_index, self._is_default_suite_run)
                return
            listing["random_state"] = self.seeder.compute_fingerprint()
            if not self._can_stay():
                self._send_listing(listing)
                return
            self._send_listing_and_stay(listing)
        while command := self.get_command_for_current_suite_run():
            self._has_interim_failure = False
            verdict = self._worker.run_test(command, cases, runner)
            self._exit_if_forked_by_test(has_failed=verdict.outcome in ("fail", "error"))
            self.send_message(self._worker.finish_test(command, verdict))
            self._pending_command = None
            if only_one:
                return
        self._worker.leave_file(runner, self._pending_command)

    def get_command_for_current_suite_run(self) -> Command | None:
        """Wait for a command, and return it if its test is in the current file and suite run."""
        command = self.wait_for_command()
        test = command and command.test
        if test and test.file == self.job.file and test.suite_run_index == self.suite_run_index:
            return command
        return None

    def release_fixtures(self, runner: TestRunner) -> None:
        """Tear down all that `runner` has set up, since the process is about to exit."""
        self._worker.leave_file(runner, None)

    # Scripts

    def is_suite_run_requested(self) -> bool:
        """Return True if the script's current suite run must be served. The first always is, since it forks."""
        return not self.suite_run_index or self.is_listing() or bool(self.get_command_for_current_suite_run())

    def mark_default_suite_run(self) -> None:
        """Declare that the next suite run has the module's remaining tests, since the script called no runner."""
        self._is_default_suite_run = True

    def finish_script(self, failure: Verdict | None) -> None:
        """Report the end of the script, and its `failure` if it has one.

        Discovery ignores a failure, which may be the result of running no test. Each test's process then decides.
        """
        self._exit_if_forked_by_test(has_failed=failure is not None)
        if self.is_listing():
            if failure and not self._script_listing.has_selected_tests:
                self.abort_job(failure._replace(outcome="error"), reason_in_output=True)
            self._send_listing({**self._script_listing.build_reply(), "suite_run_count": self.suite_run_index})
            return
        counts = f"{self.suite_run_index} suite runs, and {self.listed_suite_run_count} during discovery"
        if self.wait_for_command():
            self.abort_job(failure or Verdict("error", f"the main block did not reach this test: it made {counts}"))
        if self._worker.test_count and not failure and self.suite_run_index > self.listed_suite_run_count:
            failure = Verdict("error", f"some tests of the file have no row: its main block made {counts}")
        if failure:
            self.exit_with_failure(failure)
        self._exit_if_teardown_failed()

    # Messages

    def send_message(self, message: dict[str, Any]) -> None:
        flush_output()
        self._open_channel().send(message)

    def add_reply_fields(self, fields: dict[str, Any]) -> None:
        """Add `fields` to the next reply that has an outcome."""
        self._worker.reply_fields.update(fields)

    def report_interim_failure(self, verdict: Verdict) -> None:
        """Report the running test's first failing `verdict` at once, in case its tear-down hangs or crashes."""
        if verdict.outcome in FAILURE_OUTCOMES and not self._has_interim_failure and self.is_own_process():
            self._has_interim_failure = True
            self.send_message({"interim_failure": verdict.to_reply()})

    def finish_search(self, reply: dict[str, Any]) -> NoReturn:
        """Send `reply` for the only command of a search or a report session, and exit."""
        self.wait_for_command()
        self._send_last_reply(reply)
        if self._shared_server_count:
            _exit(0)  # The fork server still owns what the conftests created.
        self._exit_without_shutdown()

    def report_skipped_file(self, verdict: Verdict) -> bool:
        """Reply with `verdict` and return True, if it skips the file that is being listed and this process can stay."""
        if verdict.outcome != "skip" or not (self._loaded_files and self.is_listing() and self._can_stay()):
            return False
        self._file_loading.close()
        reply = verdict._replace(unreached=True).to_reply()
        self.send_message({**reply, STAYS_KEY: not self._has_loading_used_generators()})
        self._pending_command = None
        return True

    def abort_job(self, verdict: Verdict, reason_in_output: bool = False) -> NoReturn:
        """Report `verdict` as the reason why the file cannot be served, and exit.

        `reason_in_output` tells the driver to complete the message from the process's output.
        """
        if self.job.role == "shared":
            self._send_last_reply(DECLINES)
            self._exit_without_shutdown()
        reply = verdict._replace(unreached=True).to_reply()
        reply.update(self._worker.reply_fields, reason_in_output=reason_in_output, requires_own_process=True)
        if not self._worker.test_count:
            self._send_last_reply(reply)
            self._exit_without_shutdown()
        # The earlier tests still need the whole shutdown.
        self.send_message(reply)
        self._pending_command = None
        self.wait_for_command()
        self._has_commands_ended = True
        self._exit_if_teardown_failed()
        sys.exit(0)

    def exit_with_failure(self, failure: Verdict) -> NoReturn:
        """Report `failure`, which occurred after the last test's result, as in a tear-down. Exit with status 1."""
        interim_failure = failure.to_reply()
        # After several tests, an unexplained exit status makes the driver search for the test that causes it.
        if self._worker.test_count == 1:
            interim_failure["exit_code"] = 1
        if self._worker.test_count:
            self.send_message({"interim_failure": interim_failure})
        sys.exit(1)

    def is_own_process(self) -> bool:
        """Return False in a process that the test file has forked."""
        return getpid() == self._pid

    def _exit_if_teardown_failed(self) -> None:
        if self._worker.unreported_failures:
            self.exit_with_failure(self._worker.unreported_failures[0])

    def _send_listing(self, listing: dict[str, Any]) -> None:
        """Send `listing` as the last reply."""
        self._has_sent_listing = True
        self._send_last_reply(self._complete_listing(listing))
        if not self._needs_cleanup():
            _exit(0)

    def _can_stay(self) -> bool:
        """Return True if this process may outlive its listing. An import's device error must not reach other files."""
        return self.job.reuses_process and not self._is_wrapped and not synchronize_devices().failures

    def _send_listing_and_stay(self, listing: dict[str, Any]) -> None:
        """Send `listing`, and keep this process for the listings of other files, and then as a worker."""
        self._exit_if_forked_by_test(has_failed=True)
        if len(self._loaded_files) > 1 and not self._fork_obstacle_fields and has_open_device():
            self._fork_obstacle_fields = {"fork_at": BEFORE_FILE, "obstacle": "a device is open"}
        # A module that has used a generator is not imported again, so another file would not get its usual states.
        accepts_other_files = not self._has_loading_used_generators()
        self.send_message({**self._complete_listing(listing), STAYS_KEY: accepts_other_files})
        self._pending_command = None

    def _complete_listing(self, listing: dict[str, Any]) -> dict[str, Any]:
        """Return `listing` with the versions and with what this process knows about forking."""
        versions = get_loaded_versions(include_plugins=True)
        return {**listing, "shared": self._shared_server_count, "versions": versions, **self._fork_obstacle_fields}

    def _has_loading_used_generators(self) -> bool:
        return self.seeder.has_changed_since(self._generator_states_before_file)

    def _needs_cleanup(self) -> bool:
        """Return False if what the imports created is still the fork server's, or needs no exit handler."""
        if self._is_fork_of_loaded_file and len(self._loaded_files) == 1:
            return False
        return bool(self._fork_obstacle_fields) or has_temporary_files()

    def _exit_unused_process(self) -> NoReturn:
        """Exit a spare that the driver no longer needs."""
        if self._needs_cleanup():
            self._exit_without_shutdown()
        _exit(0)

    def _send_last_reply(self, reply: dict[str, Any]) -> None:
        self._exit_if_forked_by_test(has_failed=True)
        self.send_message(reply)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_CLEANUP_TIMEOUT_SECONDS)

    def _exit_without_shutdown(self) -> NoReturn:
        """Exit a process that has run no test. Only its exit handlers run, which may remove temporary files."""
        atexit._run_exitfuncs()
        _exit(0)

    def _take_channel_address(self) -> None:
        """Remove the address from the environment, which a test may clear or pass to its children."""
        self._channel_address = os.environ.pop(CHANNEL_VARIABLE)
        self._pid = getpid()

    def _open_channel(self) -> Channel:
        self._exit_if_forked_by_test(has_failed=False)
        self._channel = self._channel or Channel(self._channel_address)
        return self._channel

    def _exit_if_forked_by_test(self, has_failed: bool) -> None:
        """Exit if the test forked this process, which has returned to the harness and must not reply."""
        if not self.is_own_process():
            flush_output()
            _exit(has_failed)

    # Forking

    def _start_job(self, job: Job) -> None:
        self.job = job
        sys.argv = [job.file or job.pytest_anchor or os.path.join(job.import_paths[0], "test"), *job.arguments]
        if self._is_wrapped and job.role == "shared":
            self.abort_job(Verdict("error"))
        if job.role == "file":
            self._checkpoint_tracker = ForkableCheckpointTracker()
            self._stop_watching_imports = watch_imports(self._pass_checkpoint)

    def _pass_checkpoint(self, checkpoint: str) -> None:
        """Become the file's fork server if the job says to fork at `checkpoint`, and nothing prevents that."""
        if self.job.role != "file":
            return
        if checkpoint not in (self.job.fork_checkpoint, LOADED):
            if self.job.fork_checkpoint == LOADED and not self._is_wrapped:
                self._checkpoint_tracker.record_checkpoint(checkpoint)
            return
        self._stop_watching_imports()
        self.job = self.job._replace(role="test")
        if self._is_wrapped:
            obstacle = "--python is a wrapper that surrounds the process"
        else:
            obstacle = find_fork_obstacle()
        if obstacle:
            # So that the import is not wasted, this process takes the command that a child would have had.
            tracker = self._checkpoint_tracker
            seconds = max((self._import_end_time or monotonic()) - tracker.checkpoint_time, 0)
            self._fork_obstacle_fields = {"fork_at": tracker.checkpoint, "obstacle": obstacle, "seconds": seconds}
        else:
            self._serve_forks()
            self._is_fork_of_loaded_file = checkpoint == LOADED

    def _continue_without_forking(self, obstacle: str) -> None:
        """Take over the job of the test's process, since `obstacle` keeps this shared fork server from forking."""
        channel = Channel(self._channel_address)
        request = next(channel.iterate_commands(CONTINUES))
        channel.close()
        self._fork_obstacle_fields = {"fork_at": None, "obstacle": obstacle}
        self._start_job(Job.from_json(request["argv"][-1]))

    def _serve_forks(self) -> list[str]:
        """Become a fork server. Return in each child, with the command line that it stands for."""
        random_state = getstate()
        with warnings.catch_warnings():
            # Python warns of threads that are known to be harmless, and the suite may turn warnings into errors.
            warnings.filterwarnings("ignore", r".*use of fork\(\)", DeprecationWarning)
            argv = serve_forks(self._channel_address, get_file_offsets())
        self._take_channel_address()
        setstate(random_state)  # Python seeds `random` again in a child.
        return argv
