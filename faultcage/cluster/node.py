"""The process on a node: a `HostExecutor` that receives its commands from the coordinator."""

import contextlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from faultcage.adapters.registry import get_entry_parser
from faultcage.cluster import messages
from faultcage.cluster.log_shipper import LogShipper
from faultcage.devices.detection import find_accelerator_evidence
from faultcage.devices.hardware import Hardware
from faultcage.devices.variables import collect_recorded_variables
from faultcage.driver.build import identify_build, verify_build_unchanged
from faultcage.driver.discovery import discover_plan
from faultcage.driver.driver import read_boot_id
from faultcage.driver.host.executor import HostExecutor
from faultcage.driver.loop import EventLoop
from faultcage.model.records import Note, Plan, ProbePassed, Record, RunHeader
from faultcage.plan.preparation import resolve_setup
from faultcage.policy.messages import Event, StepFinished
from faultcage.results.journal import Journal
from faultcage.results.store import LOGS
from faultcage.state.run_state import RunState
from faultcage.util.errors import SetupError

#: New log data is sent with each heartbeat, so a node that crashes loses at most this much of a test's output.
_HEARTBEAT_INTERVAL_SECONDS = 0.5


class _RemoteJournal(Journal):
    """The journal of a discovery on a node. It sends its records to the coordinator."""

    def __init__(self, shipper: LogShipper, run: RunState) -> None:
        super().__init__(-1, run)
        self._shipper = shipper

    def send_record(self, record: Record) -> None:
        """Redact `record` and send it. The coordinator does not know the secrets in this node's environment."""
        self._redactor.redact_record(record)
        self._shipper.send_message(record)

    def _persist_records(self, records: Sequence[Record]) -> None:
        for record in records:
            if not isinstance(record, ProbePassed):
                self.send_record(record)


class Node:
    #: The run's header, with the interpreter that this node has resolved.
    _resolved_header: RunHeader

    def __init__(self, connection: Connection, directory: Path) -> None:
        """Serve the coordinator at `connection`. `directory` is a temporary substitute for the run directory."""
        self._connection = connection
        self._directory = directory
        self._shipper = LogShipper(connection, directory / LOGS)
        self._message_queue: SimpleQueue[Any] = SimpleQueue()
        self._latest_logs_by_slot: dict[int, set[str]] = {}
        self._wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def serve_coordinator(self) -> None:
        """Run a session until the coordinator stops the node or an error occurs, and send the remaining logs."""
        try:
            self._run_session()
        except KeyboardInterrupt:
            pass
        except (SetupError, OSError) as error:
            self._shipper.send_message(messages.Failure(str(error)))
        except Exception as error:
            self._shipper.send_message(messages.Failure(repr(error)))
        self._shipper.send_new_log_data()

    def _run_session(self) -> None:
        with contextlib.ExitStack() as stack:
            try:
                threading.Thread(target=self._enqueue_messages, daemon=True).start()
                threading.Thread(target=self._send_heartbeats, daemon=True).start()
                executor = self._create_executor(self._message_queue.get())
                stack.callback(executor.close)
                stack.callback(self._send_kernel_log_warning, executor)
                self._begin_session(executor, self._message_queue.get())
                self._execute_commands(executor)
            finally:
                # A further signal must not interrupt the clean-up.
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def _create_executor(self, request: messages.PrepareNode) -> HostExecutor:
        """Return an executor for the run in `request`, and send `NodeReady`."""
        header = request.header
        if not os.path.isdir(header.cwd):
            raise SetupError(f"It has no directory {header.cwd}. Every node needs the tests at the same path.")
        os.chdir(header.cwd)
        setup = resolve_setup(header)
        if setup.hardware.backend == "cpu" and not request.core_count:
            raise SetupError("Ray counts accelerators there, and none was found. To run on the CPU, add --devices cpu.")
        assert setup.planner
        self._resolved_header = setup.header
        settings = setup.header.settings
        if not any("python" in get_entry_parser(entry.kind).runtime_options for entry in setup.planner.entries):
            # No test uses the interpreter, so the nodes need not agree on one.
            settings = replace(settings, python=header.settings.python)
        executor = HostExecutor(replace(setup, header=replace(setup.header, settings=settings)), request.core_count)
        reply = messages.NodeReady(
            spec=executor.spec,
            boot_id=read_boot_id(),
            kernel_log_position=executor.monitor.kernel_log_position,
            hardware=setup.hardware,
            backend_description=_describe_backend(setup.hardware),
            settings=settings,
            variables=collect_recorded_variables(setup.hardware),
            kernel_log_unreadable=executor.monitor.kernel_log_unreadable,
        )
        self._shipper.send_message(reply)
        return executor

    def _begin_session(self, executor: HostExecutor, request: messages.BeginSession) -> None:
        executor.spec = replace(executor.spec, name=request.node_name)
        executor.open(self._directory, request.session_number, self._shipper.send_message)
        executor.monitor.start_reading(request.kernel_log_position, request.position_age_seconds)
        executor.register_wakeup_fd(self._wakeup_fd)

    def _execute_commands(self, executor: HostExecutor) -> None:
        """Pass the coordinator's messages to `executor`, and send its events back, until a signal ends the loop."""
        while True:
            while not self._message_queue.empty():
                match self._message_queue.get():
                    case messages.DiscoverTests():
                        self._discover_tests(executor)
                    case messages.IdentifyBuild() as request:
                        self._send_build(request)
                    case messages.KillProcesses():
                        executor.kill_processes()
                    case command:
                        executor.execute_command(command)
            if events := executor.poll_events(1.0):
                self._send_logs(events)
                self._shipper.send_message(events)

    def _send_logs(self, events: Sequence[Event]) -> None:
        """Send all new log data, so that it precedes `events`, and delete the logs that are complete after them.

        A worker can still write to its latest test's log, so a log is kept until its slot finishes another step.
        """
        self._shipper.send_new_log_data()
        for event in events:
            if isinstance(event, StepFinished):
                log_paths = {result.log_path for result in (*event.results, event.process_result) if result}
                self._shipper.send_finished_logs(self._latest_logs_by_slot.get(event.slot, set()) - log_paths)
                self._latest_logs_by_slot[event.slot] = log_paths

    def _discover_tests(self, executor: HostExecutor) -> None:
        """Discover the tests with `executor`, and send the logs, the records and the plan."""
        journal = _RemoteJournal(self._shipper, RunState(self._directory, executor.setup.header))
        plan = discover_plan(executor, EventLoop(executor, [executor.spec], journal), journal)
        self._shipper.send_new_log_data()
        journal.send_record(plan)

    def _send_build(self, request: messages.IdentifyBuild) -> None:
        """Send the fingerprints of the code that the tests in `request` use on this node."""
        run = RunState(request.run_directory, self._resolved_header)
        run.apply_records(Plan(request.tests))
        run.all_test_names = request.all_test_names
        run.builds = request.stored_builds
        verify_build_unchanged(run)
        self._shipper.send_message(identify_build(run))

    def _send_kernel_log_warning(self, executor: HostExecutor) -> None:
        if executor.monitor.kernel_log_warning:
            self._shipper.send_message(Note(executor.monitor.kernel_log_warning))

    def _enqueue_messages(self) -> None:
        """Queue the coordinator's messages until it sends `StopNode` or disconnects, then interrupt the main thread."""
        try:
            with contextlib.suppress(EOFError, OSError):
                while not isinstance(message := self._connection.recv(), messages.StopNode):
                    self._message_queue.put(message)
                    os.eventfd_write(self._wakeup_fd, 1)
        finally:
            # Only a signal reaches the main thread everywhere, such as while it waits for another run's device lock.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _send_heartbeats(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_INTERVAL_SECONDS)
            self._shipper.send_message(messages.Heartbeat())
            self._shipper.send_new_log_data()


def _describe_backend(hardware: Hardware) -> str:
    """Return the backend name of `hardware`, or a phrase that says why it has none."""
    if hardware.backend:
        return hardware.backend
    if find_accelerator_evidence():
        return "an unknown accelerator"
    return "no accelerator"


def _handle_sigterm(*_: object) -> None:
    """Report the SIGTERM of a machine that shuts down, so that the coordinator does not attribute it to a test."""
    raise SetupError("it was told to stop.")


def main() -> None:
    """Serve the coordinator. Standard input is the connection to the actor."""
    # Ray blocks signals, and tests would inherit the mask.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _handle_sigterm)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with tempfile.TemporaryDirectory(prefix="faultcage-node-", ignore_cleanup_errors=True) as directory:
        Node(Connection(0), Path(directory)).serve_coordinator()
    os._exit(0)
